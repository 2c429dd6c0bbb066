//! LiteRT's C API, as of runtime ABI 1.7.

use std::ffi::{c_char, c_int, c_void};

use crate::backends::library::functions;
use crate::tensor::{DType, Shape};

pub type Handle = *mut c_void;
pub type Status = c_int;
pub type Destroy = unsafe extern "C" fn(Handle);

pub const TESTED_ABI: &str = "1.7.";
pub const MAX_RANK: usize = 8;
pub const ACCELERATOR_CPU: c_int = 1;
pub const OPTION_ACCELERATORS: c_int = 24;
pub const OPTION_LOG_SEVERITY: c_int = 25;
pub const SEVERITY_SILENT: i64 = 4;

#[repr(C)]
pub struct EnvironmentOption {
    tag: c_int,
    value: Any,
}

#[repr(C)]
struct Any {
    value_type: c_int,
    integer: i64,
}

impl EnvironmentOption {
    pub fn integer(tag: c_int, integer: i64) -> Self {
        Self { tag, value: Any { value_type: 2, integer } }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Layout {
    /// The rank in the low seven bits, then a flag for strides.
    rank: u32,
    dimensions: [i32; MAX_RANK],
    strides: [u32; MAX_RANK],
}

impl Layout {
    /// `None` for a shape that LiteRT cannot express.
    pub fn new(shape: &[usize]) -> Option<Self> {
        let mut layout = Self { rank: shape.len() as u32, ..Self::default() };
        for (axis, &size) in shape.iter().enumerate() {
            *layout.dimensions.get_mut(axis)? = size.try_into().ok()?;
        }
        Some(layout)
    }

    pub fn rank(&self) -> usize {
        self.rank as usize & 0x7f
    }

    pub fn dimensions(&self) -> &[i32] {
        &self.dimensions[..self.rank()]
    }

    pub fn shape(&self) -> Shape {
        self.dimensions().iter().map(|&size| size.max(0) as usize).collect()
    }
}

#[repr(C)]
pub struct RankedType {
    element_type: c_int,
    layout: Layout,
}

const _: () = assert!(size_of::<EnvironmentOption>() == 24 && size_of::<RankedType>() == 72);

impl RankedType {
    pub fn new(dtype: DType, layout: Layout) -> Self {
        let element_type = match dtype {
            DType::F32 => 1,
            DType::I32 => 2,
            DType::U8 => 3,
            DType::I64 => 4,
            DType::Bool => 6,
            DType::I16 => 7,
            DType::C64 => 8,
            DType::I8 => 9,
            DType::F16 => 10,
            DType::F64 => 11,
            DType::C128 => 12,
            DType::U64 => 13,
            DType::U32 => 16,
            DType::U16 => 17,
        };
        Self { element_type, layout }
    }
}

pub fn status_name(status: Status) -> &'static str {
    match status {
        1 => "kLiteRtStatusErrorInvalidArgument",
        2 => "kLiteRtStatusErrorMemoryAllocationFailure",
        3 => "kLiteRtStatusErrorRuntimeFailure",
        5 => "kLiteRtStatusErrorUnsupported",
        6 => "kLiteRtStatusErrorNotFound",
        500 => "kLiteRtStatusErrorFileIO",
        501 => "kLiteRtStatusErrorInvalidFlatbuffer",
        504 => "kLiteRtStatusErrorCompilation",
        1000 => "kLiteRtStatusErrorIndexOOB",
        _ => "unknown",
    }
}

functions! {
    "LiteRt";
    CreateEnvironment(c_int, *const EnvironmentOption, *mut Handle) -> Status;
    DestroyEnvironment(Handle);
    CreateModelFromBuffer(Handle, *const u8, usize, *mut Handle) -> Status;
    DestroyModel(Handle);
    CreateOptions(*mut Handle) -> Status;
    DestroyOptions(Handle);
    SetOptionsHardwareAccelerators(Handle, c_int) -> Status;
    CreateOpaqueOptions(*const c_char, *mut c_void, Destroy, *mut Handle) -> Status;
    AddOpaqueOptions(Handle, Handle) -> Status;
    CreateCompiledModel(Handle, Handle, Handle, *mut Handle) -> Status;
    DestroyCompiledModel(Handle);
    CompiledModelResizeInputTensorNonStrict(Handle, usize, usize, *const i32, usize) -> Status;
    GetCompiledModelOutputTensorLayouts(Handle, usize, usize, *mut Layout, bool) -> Status;
    CompiledModelGetErrorMessages(Handle, *mut *mut c_char) -> Status;
    CompiledModelClearErrors(Handle) -> Status;
    CreateTensorBufferFromHostMemory(*const RankedType, *mut u8, usize, Option<Destroy>, *mut Handle) -> Status;
    DestroyTensorBuffer(Handle);
    SetCompiledModelCancellationFunction(Handle, *mut c_void, unsafe extern "C" fn(*mut c_void) -> bool) -> Status;
    RunCompiledModel(Handle, usize, usize, *const Handle, usize, *const Handle) -> Status;
}
