//! NNRt's C API, as of API 11. API 12 added operations, but no function.

use std::ffi::{c_char, c_int, c_void};

use crate::backends::library::functions;

pub type Handle = *mut c_void;
pub type Status = c_int;

pub const DEVICE_CPU: i32 = 1;
pub const DEVICE_GPU: i32 = 2;
pub const DEVICE_ACCELERATOR: i32 = 3;
pub const PERFORMANCE_LOW: i32 = 1;
pub const PERFORMANCE_HIGH: i32 = 3;
pub const PERFORMANCE_EXTREME: i32 = 4;
pub const FAILED: i64 = 1;
pub const INVALID_PARAMETER: i64 = 2;
pub const OPERATION_FORBIDDEN: i64 = 4;
/// It has a second number, with a misspelt name.
pub const UNAVAILABLE_DEVICE: [i64; 2] = [7, 14];
/// Of an operation, and of a model.
pub const MOST_OPERANDS: usize = 200;

pub const RESULTS: [&str; 15] = [
    "SUCCESS",
    "FAILED",
    "INVALID_PARAMETER",
    "MEMORY_ERROR",
    "OPERATION_FORBIDDEN",
    "NULL_PTR",
    "INVALID_FILE",
    "UNAVALIDABLE_DEVICE",
    "INVALID_PATH",
    "TIMEOUT",
    "UNSUPPORTED",
    "CONNECTION_EXCEPTION",
    "SAVE_CACHE_EXCEPTION",
    "DYNAMIC_SHAPE",
    "UNAVAILABLE_DEVICE",
];

#[repr(C)]
pub struct Indices {
    pub data: *const u32,
    pub size: u32,
}

functions! {
    "OH_NN";
    Device_GetAllDevicesID(*mut *const usize, *mut u32) -> Status;
    Device_GetName(usize, *mut *const c_char) -> Status;
    Device_GetType(usize, *mut i32) -> Status;
    TensorDesc_Create() -> Handle;
    TensorDesc_Destroy(*mut Handle) -> Status;
    TensorDesc_SetDataType(Handle, i32) -> Status;
    TensorDesc_GetDataType(Handle, *mut i32) -> Status;
    TensorDesc_SetShape(Handle, *const i32, usize) -> Status;
    TensorDesc_GetShape(Handle, *mut *const i32, *mut usize) -> Status;
    QuantParam_Create() -> Handle;
    QuantParam_Destroy(*mut Handle) -> Status;
    QuantParam_SetScales(Handle, *const f64, usize) -> Status;
    QuantParam_SetZeroPoints(Handle, *const i32, usize) -> Status;
    QuantParam_SetNumBits(Handle, *const u32, usize) -> Status;
    Model_Construct() -> Handle;
    Model_Destroy(*mut Handle);
    Model_AddTensorToModel(Handle, Handle) -> Status;
    Model_SetTensorType(Handle, u32, i32) -> Status;
    Model_SetTensorData(Handle, u32, *const u8, usize) -> Status;
    Model_SetTensorQuantParams(Handle, u32, Handle) -> Status;
    Model_AddOperation(Handle, i32, *const Indices, *const Indices, *const Indices) -> Status;
    Model_SpecifyInputsAndOutputs(Handle, *const Indices, *const Indices) -> Status;
    Model_Finish(Handle) -> Status;
    Model_GetAvailableOperations(Handle, usize, *mut *const u8, *mut u32) -> Status;
    Compilation_Construct(Handle) -> Handle;
    Compilation_ConstructForCache() -> Handle;
    Compilation_Destroy(*mut Handle);
    Compilation_SetDevice(Handle, usize) -> Status;
    Compilation_SetCache(Handle, *const c_char, u32) -> Status;
    Compilation_SetPerformanceMode(Handle, i32) -> Status;
    Compilation_SetPriority(Handle, i32) -> Status;
    Compilation_EnableFloat16(Handle, bool) -> Status;
    Compilation_Build(Handle) -> Status;
    Executor_Construct(Handle) -> Handle;
    Executor_Destroy(*mut Handle);
    Executor_CreateInputTensorDesc(Handle, usize) -> Handle;
    Executor_CreateOutputTensorDesc(Handle, usize) -> Handle;
    Executor_RunSync(Handle, *const Handle, usize, *const Handle, usize) -> Status;
    Tensor_Create(usize, Handle) -> Handle;
    Tensor_CreateWithSize(usize, Handle, usize) -> Handle;
    Tensor_CreateWithFd(usize, Handle, c_int, usize, usize) -> Handle;
    Tensor_GetFd(Handle, *mut c_int) -> Status;
    Tensor_Destroy(*mut Handle) -> Status;
    Tensor_GetTensorDesc(Handle) -> Handle;
    Tensor_GetDataBuffer(Handle) -> *mut u8;
}

#[cfg(test)]
#[path = "sys_test.rs"]
mod tests;
