//! QNN's C ABI, core API 2.27 and later. Tables and versioned structs stop at the last member
//! that we use, unless they lie in arrays.

use std::ffi::{c_char, c_void};

use crate::tensor::{DType, Kind};

pub type Handle = *mut c_void;
/// The code is in the low 16 bits.
pub type Status = u64;
type Slot = *const c_void;
pub type Configs = *const *const Config;
/// The last argument is a `va_list`, which every 64-bit ABI passes as a pointer.
pub type LogCallback = unsafe extern "C" fn(*const c_char, u32, u64, *mut c_void);
pub type GetProviders<T> = unsafe extern "C" fn(*mut *const *const T, *mut u32) -> Status;

pub const OLDEST_API: Version = Version { major: 2, minor: 27, patch: 0 };
/// From this one on, a chip itself can compile graphs with shared weights.
pub const SHARING_API: Version = Version { major: 2, minor: 34, patch: 0 };
pub const LOG_LEVEL_ERROR: u32 = 1;
pub const LOG_LEVEL_WARN: u32 = 2;
pub const INPUT: u32 = 0;
pub const OUTPUT: u32 = 1;
pub const INTERNAL: u32 = 3;
pub const STATIC: u32 = 4;
pub const UNDEFINED: u32 = i32::MAX as u32;
pub const ENCODING_DEFINED: u32 = 1;
pub const SCALE_OFFSET: u32 = 0;
pub const AXIS_SCALE_OFFSET: u32 = 1;
pub const BW_SCALE_OFFSET: u32 = 2;
pub const BW_AXIS_SCALE_OFFSET: u32 = 3;
pub const CORNER_SVS: u32 = 0x40;
pub const CORNER_NOMINAL_PLUS: u32 = 0x70;
pub const CORNER_TURBO: u32 = 0x80;
pub const CORNER_MAX: u32 = 0xa0;
pub const MEMORY_HANDLE: u32 = 1;
pub const CUSTOM_MEMORY: u32 = 2;
pub const SHARED_BUFFER: u32 = 1;
pub const NOT_SUPPORTED: i64 = 1000;
/// The subsystem restarted, or cannot be reached any more.
pub const DEVICE_LOST: [i64; 2] = [1007, 1011];

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
#[repr(C)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

#[repr(C)]
pub struct Provider {
    pub backend_id: u32,
    pub name: *const c_char,
    pub core_version: Version,
    pub backend_version: Version,
    pub functions: Functions,
}

#[repr(C)]
#[expect(non_snake_case, reason = "the names of the C members")]
pub struct Functions {
    _0: Slot,
    pub backendCreate: Option<unsafe extern "C" fn(Handle, Configs, *mut Handle) -> Status>,
    _2: [Slot; 2],
    pub backendGetBuildId: Option<unsafe extern "C" fn(*mut *const c_char) -> Status>,
    _5: [Slot; 2],
    pub backendValidateOpConfig: Option<unsafe extern "C" fn(Handle, OpConfig) -> Status>,
    pub backendFree: Option<unsafe extern "C" fn(Handle) -> Status>,
    pub contextCreate: Option<unsafe extern "C" fn(Handle, Handle, Configs, *mut Handle) -> Status>,
    _10: Slot,
    pub contextGetBinarySize: Option<unsafe extern "C" fn(Handle, *mut u64) -> Status>,
    pub contextGetBinary: Option<unsafe extern "C" fn(Handle, *mut u8, u64, *mut u64) -> Status>,
    pub contextCreateFromBinary: Option<
        unsafe extern "C" fn(
            Handle,
            Handle,
            Configs,
            *const u8,
            u64,
            *mut Handle,
            Handle,
        ) -> Status,
    >,
    pub contextFree: Option<unsafe extern "C" fn(Handle, Handle) -> Status>,
    pub graphCreate:
        Option<unsafe extern "C" fn(Handle, *const c_char, Configs, *mut Handle) -> Status>,
    _16: [Slot; 2],
    pub graphAddNode: Option<unsafe extern "C" fn(Handle, OpConfig) -> Status>,
    pub graphFinalize: Option<unsafe extern "C" fn(Handle, Handle, Handle) -> Status>,
    pub graphRetrieve: Option<unsafe extern "C" fn(Handle, *const c_char, *mut Handle) -> Status>,
    pub graphExecute: Option<
        unsafe extern "C" fn(
            Handle,
            *const Tensor,
            u32,
            *mut Tensor,
            u32,
            Handle,
            Handle,
        ) -> Status,
    >,
    _22: [Slot; 2],
    pub tensorCreateGraphTensor: Option<unsafe extern "C" fn(Handle, *mut Tensor) -> Status>,
    pub logCreate: Option<unsafe extern "C" fn(LogCallback, u32, *mut Handle) -> Status>,
    _26: Slot,
    pub logFree: Option<unsafe extern "C" fn(Handle) -> Status>,
    pub profileCreate: Option<unsafe extern "C" fn(Handle, u32, *mut Handle) -> Status>,
    _29: Slot,
    pub profileGetEvents: Option<unsafe extern "C" fn(Handle, *mut *const u64, *mut u32) -> Status>,
    pub profileGetSubEvents: Option<unsafe extern "C" fn(u64, *mut *const u64, *mut u32) -> Status>,
    pub profileGetEventData: Option<unsafe extern "C" fn(u64, *mut ProfileEvent) -> Status>,
    _33: Slot,
    pub profileFree: Option<unsafe extern "C" fn(Handle) -> Status>,
    pub memRegister:
        Option<unsafe extern "C" fn(Handle, *const MemoryDescriptor, u32, *mut Handle) -> Status>,
    pub memDeRegister: Option<unsafe extern "C" fn(*const Handle, u32) -> Status>,
    pub deviceGetPlatformInfo:
        Option<unsafe extern "C" fn(Handle, *mut *const PlatformInfo) -> Status>,
    pub deviceFreePlatformInfo: Option<unsafe extern "C" fn(Handle, *const PlatformInfo) -> Status>,
    pub deviceGetInfrastructure: Option<unsafe extern "C" fn(*mut *const Infrastructure) -> Status>,
    pub deviceCreate: Option<unsafe extern "C" fn(Handle, Configs, *mut Handle) -> Status>,
    _41: [Slot; 2],
    pub deviceFree: Option<unsafe extern "C" fn(Handle) -> Status>,
}

#[repr(C)]
pub struct SystemProvider {
    pub backend_id: u32,
    pub name: *const c_char,
    pub version: Version,
    pub functions: SystemFunctions,
}

#[repr(C)]
#[expect(non_snake_case, reason = "the names of the C members")]
pub struct SystemFunctions {
    pub systemContextCreate: Option<unsafe extern "C" fn(*mut Handle) -> Status>,
    pub systemContextGetBinaryInfo: Option<
        unsafe extern "C" fn(Handle, *const u8, u64, *mut *const BinaryInfo, *mut u64) -> Status,
    >,
    _2: Slot,
    pub systemContextFree: Option<unsafe extern "C" fn(Handle) -> Status>,
}

/// Option 0 is a backend's custom configuration.
#[repr(C)]
pub struct Config {
    pub option: u32,
    pub custom: *const c_void,
}

/// Option 0 sets the SoC.
#[repr(C)]
pub struct HtpDeviceConfig {
    pub option: u32,
    pub soc_model: u32,
    pub _rest: u32,
}

/// Option 1 shares weights between the graphs of a context.
#[repr(C)]
pub struct HtpContextConfig {
    pub option: u32,
    pub value: [u64; 2],
}

#[repr(C)]
#[expect(non_snake_case, reason = "the names of the C members")]
pub struct Infrastructure {
    /// 0 for the one that has these functions.
    pub kind: u32,
    pub createPowerConfigId: Option<unsafe extern "C" fn(u32, u32, *mut u32) -> Status>,
    pub destroyPowerConfigId: Option<unsafe extern "C" fn(u32) -> Status>,
    pub setPowerConfig: Option<unsafe extern "C" fn(u32, *const *const PowerConfig) -> Status>,
}

/// Option 1, for clock scaling. Each setting follows a flag that says whether it applies.
#[repr(C)]
pub struct PowerConfig {
    pub option: u32,
    pub id: u32,
    pub scaling: [u32; 2],
    pub mode: u32,
    pub sleep_latency: [u32; 2],
    pub sleep_disabled: [u32; 2],
    /// The least, wanted and greatest voltage corner.
    pub bus: [u32; 4],
    pub core: [u32; 4],
}

#[repr(C)]
pub struct MemoryDescriptor {
    pub rank: u32,
    pub dimensions: *const u32,
    pub shape_config: *const c_char,
    pub data_type: u32,
    pub memory_type: u32,
    /// The second word belongs to other kinds of memory.
    pub custom: [*const HtpMemory; 2],
}

#[repr(C)]
pub struct HtpMemory {
    pub kind: u32,
    /// Of the whole file.
    pub size: u64,
    pub fd: i32,
    pub offset: u64,
}

/// `libcdsprpc`.
pub mod rpc {
    use std::ffi::c_int;

    pub const SYSTEM_HEAP: c_int = 25;
    pub const CACHED: u32 = 1;

    crate::backends::library::functions! {
        "";
        rpcmem_alloc(c_int, u32, c_int) -> *mut u8;
        rpcmem_free(*mut u8);
        rpcmem_to_fd(*mut u8) -> c_int;
        remote_register_buf(*mut u8, c_int, c_int);
    }
}

pub type OpConfig = Versioned<Operation>;

#[repr(C)]
pub struct Operation {
    pub name: *const c_char,
    pub package: *const c_char,
    pub type_name: *const c_char,
    pub parameter_count: u32,
    pub parameters: *const Parameter,
    pub input_count: u32,
    pub inputs: *const Tensor,
    pub output_count: u32,
    pub outputs: *const Tensor,
}

#[repr(C)]
pub struct Parameter {
    pub is_tensor: u32,
    pub name: *const c_char,
    pub value: ParameterValue,
}

#[repr(C)]
pub union ParameterValue {
    pub scalar: Scalar,
    pub tensor: Tensor,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Scalar {
    pub data_type: u32,
    pub bits: u64,
}

#[repr(C)]
pub struct Versioned<T> {
    pub version: u32,
    pub body: T,
}

pub type PlatformInfo = Versioned<Platform>;

#[repr(C)]
pub struct Platform {
    pub device_count: u32,
    pub devices: *const Versioned<HardwareDevice>,
}

#[repr(C)]
pub struct HardwareDevice {
    _ids: [u32; 3],
    _cores: Slot,
    pub extension: *const HtpDeviceInfo,
}

#[repr(C)]
pub struct HtpDeviceInfo {
    /// 0 for a device on the chip, to which the rest applies.
    pub device_type: u32,
    _vtcm_size: usize,
    pub soc_model: u32,
    _features: [u8; 2],
    pub architecture: u32,
}

pub type BinaryInfo = Versioned<BinaryHeader>;

/// How all three versions begin.
#[repr(C)]
pub struct BinaryHeader {
    pub backend_id: u32,
    pub build_id: *const c_char,
    _api_versions: [Version; 2],
    pub soc_version: *const c_char,
}

#[repr(C)]
pub struct BinaryV1 {
    header: BinaryHeader,
    _blob_versions: [Version; 2],
    _hardware_blob: [u64; 2],
    pub contents: BinaryContents,
}

#[repr(C)]
pub struct BinaryV2 {
    pub v1: BinaryV1,
    pub platform: *const PlatformInfo,
}

#[repr(C)]
pub struct BinaryV3 {
    header: BinaryHeader,
    _blob_version: Version,
    pub contents: BinaryContents,
    pub platform: *const PlatformInfo,
    pub metadata_size: u32,
    /// On the HTP: version 1, then the architecture.
    pub metadata: *const [u32; 2],
    pub soc_model: u32,
}

#[repr(C)]
pub struct BinaryContents {
    _blob_size: u64,
    _context_tensors: [u64; 2],
    pub graph_count: u32,
    pub graphs: *const Versioned<GraphInfo>,
}

/// Versions 2 and 3 only append.
#[repr(C)]
pub struct GraphInfo {
    pub name: *const c_char,
    pub input_count: u32,
    pub inputs: *const Tensor,
    pub output_count: u32,
    pub outputs: *const Tensor,
    _later_versions: [u64; 5],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tensor {
    pub version: u32,
    _padding: u32,
    pub id: u32,
    pub name: *const c_char,
    pub tensor_type: u32,
    pub data_format: u32,
    pub data_type: u32,
    pub quantization: QuantizeParams,
    pub rank: u32,
    pub dimensions: *const u32,
    /// 0 for a client buffer. With `MEMORY_HANDLE`, `data` is the handle.
    pub memory_type: u32,
    pub data: *mut u8,
    pub data_size: u32,
    /// From version 2 on: null, or a flag for each dimension.
    pub dynamic_dimensions: *const u8,
    _sparsity: [u32; 4],
}

impl Tensor {
    pub fn with_handle(self, handle: Handle) -> Self {
        Self { memory_type: MEMORY_HANDLE, data: handle.cast(), data_size: 0, ..self }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct QuantizeParams {
    pub definition: u32,
    pub encoding: u32,
    pub values: Encoding,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Encoding {
    pub whole: ScaleOffset,
    pub per_axis: AxisScaleOffset,
    pub narrow: NarrowScaleOffset,
    pub narrow_per_axis: NarrowAxisScaleOffset,
}

/// real = (stored + offset) * scale
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ScaleOffset {
    pub scale: f32,
    pub offset: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct AxisScaleOffset {
    pub axis: i32,
    pub count: u32,
    pub pairs: *const ScaleOffset,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct NarrowScaleOffset {
    _bits: u32,
    pub pair: ScaleOffset,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct NarrowAxisScaleOffset {
    _bits: u32,
    pub axis: i32,
    pub count: u32,
    pub scales: *const f32,
    /// Null where all are zero.
    pub offsets: *const i32,
}

/// The high byte is the kind, and the low byte the bit width in decimal digits.
pub fn dtype_of(data_type: u32) -> Option<DType> {
    Some(match data_type {
        0x008 | 0x308 => DType::I8,
        0x016 | 0x316 => DType::I16,
        0x032 | 0x332 => DType::I32,
        0x064 => DType::I64,
        0x108 | 0x408 => DType::U8,
        0x116 | 0x416 => DType::U16,
        0x132 | 0x432 => DType::U32,
        0x164 => DType::U64,
        0x216 => DType::F16,
        0x232 => DType::F32,
        0x264 => DType::F64,
        0x508 => DType::Bool,
        _ => return None,
    })
}

pub fn data_type_of(dtype: DType, is_quantized: bool) -> u32 {
    let kind = match dtype.kind() {
        Kind::Signed if is_quantized => 3,
        Kind::Unsigned if is_quantized => 4,
        Kind::Signed => 0,
        Kind::Unsigned => 1,
        Kind::Float | Kind::Complex => 2,
        Kind::Bool => 5,
    };
    let bits = dtype.size() as u32 * 8;
    (kind << 8) | ((bits / 10) << 4) | (bits % 10)
}

pub fn is_fixed_point(data_type: u32) -> bool {
    matches!(data_type >> 8, 3 | 4)
}

#[repr(C)]
pub struct ProfileEvent {
    pub kind: u32,
    pub unit: u32,
    pub value: u64,
    pub name: *const c_char,
}

#[cfg(test)]
#[path = "sys_test.rs"]
mod tests;
