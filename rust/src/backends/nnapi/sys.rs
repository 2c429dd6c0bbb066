//! NNAPI's C API. Functions later than feature level 3 may be absent.

use std::ffi::{c_char, c_int, c_void};

use crate::backends::library::functions;

pub type Handle = *mut c_void;
pub type Status = c_int;

pub const LEVEL_3: i64 = 29;
pub const LEVEL_6: i64 = 1_000_006;
pub const DEVICE_CPU: i32 = 2;
pub const DEVICE_GPU: i32 = 3;
pub const DEVICE_ACCELERATOR: i32 = 4;
pub const PREFER_LOW_POWER: i32 = 0;
pub const PREFER_FAST_SINGLE_ANSWER: i32 = 1;
pub const PREFER_SUSTAINED_SPEED: i32 = 2;
pub const BAD_DATA: i64 = 4;
pub const OUTPUT_INSUFFICIENT_SIZE: i64 = 8;
pub const UNAVAILABLE_DEVICE: i64 = 9;
pub const DEAD_OBJECT: i64 = 14;

pub const RESULTS: [&str; 15] = [
    "NO_ERROR",
    "OUT_OF_MEMORY",
    "INCOMPLETE",
    "UNEXPECTED_NULL",
    "BAD_DATA",
    "OP_FAILED",
    "BAD_STATE",
    "UNMAPPABLE",
    "OUTPUT_INSUFFICIENT_SIZE",
    "UNAVAILABLE_DEVICE",
    "MISSED_DEADLINE_TRANSIENT",
    "MISSED_DEADLINE_PERSISTENT",
    "RESOURCE_EXHAUSTED_TRANSIENT",
    "RESOURCE_EXHAUSTED_PERSISTENT",
    "DEAD_OBJECT",
];

#[repr(C)]
pub struct OperandType {
    pub code: i32,
    pub dimension_count: u32,
    pub dimensions: *const u32,
    pub scale: f32,
    pub zero_point: i32,
}

#[repr(C)]
pub struct ChannelScales {
    pub axis: u32,
    pub count: u32,
    pub scales: *const f32,
}

functions! {
    "ANeuralNetworks";
    _getDeviceCount(*mut u32) -> Status;
    _getDevice(u32, *mut Handle) -> Status;
    Device_getName(Handle, *mut *const c_char) -> Status;
    Device_getType(Handle, *mut i32) -> Status;
    Device_getVersion(Handle, *mut *const c_char) -> Status;
    Device_getFeatureLevel(Handle, *mut i64) -> Status;
    Model_create(*mut Handle) -> Status;
    Model_free(Handle);
    Model_addOperand(Handle, *const OperandType) -> Status;
    Model_setOperandValue(Handle, i32, *const u8, usize) -> Status;
    Model_setOperandSymmPerChannelQuantParams(Handle, i32, *const ChannelScales) -> Status;
    Model_addOperation(Handle, i32, u32, *const u32, u32, *const u32) -> Status;
    Model_identifyInputsAndOutputs(Handle, u32, *const u32, u32, *const u32) -> Status;
    Model_relaxComputationFloat32toFloat16(Handle, bool) -> Status;
    Model_finish(Handle) -> Status;
    Model_getSupportedOperationsForDevices(Handle, *const Handle, u32, *mut bool) -> Status;
    Compilation_createForDevices(Handle, *const Handle, u32, *mut Handle) -> Status;
    Compilation_free(Handle);
    Compilation_setPreference(Handle, i32) -> Status;
    Compilation_setCaching(Handle, *const c_char, *const u8) -> Status;
    Compilation_finish(Handle) -> Status;
    Memory_createFromFd(usize, c_int, c_int, usize, *mut Handle) -> Status;
    Memory_free(Handle);
    Burst_create(Handle, *mut Handle) -> Status;
    Burst_free(Handle);
    Execution_create(Handle, *mut Handle) -> Status;
    Execution_free(Handle);
    Execution_setInput(Handle, i32, *const OperandType, *const u8, usize) -> Status;
    Execution_setOutput(Handle, i32, *const OperandType, *mut u8, usize) -> Status;
    Execution_setInputFromMemory(Handle, i32, *const OperandType, Handle, usize, usize) -> Status;
    Execution_setOutputFromMemory(Handle, i32, *const OperandType, Handle, usize, usize) -> Status;
    Execution_compute(Handle) -> Status;
    Execution_burstCompute(Handle, Handle) -> Status;
    Execution_getOutputOperandRank(Handle, i32, *mut u32) -> Status;
    Execution_getOutputOperandDimensions(Handle, i32, *mut u32) -> Status;
    @later
    Compilation_setPriority(Handle, i32);
    Compilation_setTimeout(Handle, u64);
    Execution_setTimeout(Handle, u64);
    Execution_setReusable(Handle, bool);
    Execution_enableInputAndOutputPadding(Handle, bool);
    Compilation_getPreferredMemoryAlignmentForInput(Handle, u32, *mut u32);
    Compilation_getPreferredMemoryAlignmentForOutput(Handle, u32, *mut u32);
    Compilation_getPreferredMemoryPaddingForInput(Handle, u32, *mut u32);
    Compilation_getPreferredMemoryPaddingForOutput(Handle, u32, *mut u32);
}

#[cfg(test)]
#[path = "sys_test.rs"]
mod tests;
