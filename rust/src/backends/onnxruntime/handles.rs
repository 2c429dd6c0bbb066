//! Owning types for ONNX Runtime's handles.

use std::ffi::{CStr, CString, c_char};
use std::path::Path;
use std::ptr::{NonNull, null, null_mut};

use ort_sys::{
    ONNXTensorElementDataType, ONNXType, OrtAllocator, OrtAllocatorType, OrtMemType, OrtMemoryInfo,
    OrtSession, OrtSessionOptions, OrtTypeInfo, OrtValue,
};
use smallvec::SmallVec;

use super::{Api, Engine, Source, Weights};
use crate::backends::library::{c_slice, c_text};
use crate::error::{Error, Result};
use crate::formats::not_numeric;
use crate::formats::onnx::{dtype_of, element_type_of};
use crate::process::fork::Section;
use crate::tensor::{Dim, Memory, Shape, Tensor, TensorRef, TensorSpec, byte_len};

/// Calls a function of the table. `=> value` appends an out-pointer and returns what it got;
/// `=> ReleaseX` does so for a handle, which is released on drop.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $api.check(stringify!($function), ($api.0.$function)($($argument),*))
    };
    ($api:expr, $function:ident($($argument:expr),*) => value) => {{
        let mut out = std::mem::MaybeUninit::zeroed();
        call!($api, $function($($argument,)* out.as_mut_ptr())).map(|()| out.assume_init())
    }};
    ($api:expr, $function:ident($($argument:expr),*) => $release:ident) => {
        call!($api, $function($($argument),*) => value).map(|raw| Owned::new(raw, $api.0.$release))
    };
}
pub(super) use call;

pub struct Owned<T> {
    raw: *mut T,
    release: unsafe extern "system" fn(*mut T),
}

// SAFETY: handles belong to no thread, and those that we share are documented as thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `raw` must be a handle that `release` frees and that nothing else does.
    pub unsafe fn new(raw: *mut T, release: unsafe extern "system" fn(*mut T)) -> Self {
        Self { raw, release }
    }

    pub fn raw(&self) -> *mut T {
        self.raw
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: by the contract of `new`.
        unsafe { (self.release)(self.raw) }
    }
}

/// Outputs from this size on stay in the engine's memory; smaller ones are cheaper to copy.
const ADOPT_BYTES: usize = 64 << 10;

pub struct Session {
    pub(super) api: Api,
    pub handle: Owned<OrtSession>,
    host_memory: Owned<OrtMemoryInfo>,
}

#[derive(Clone, Copy)]
pub enum Side {
    Input,
    Output,
}

impl Session {
    /// With `threads`, a session has a pool of its own; otherwise it uses the shared one.
    pub fn options(
        engine: &Engine,
        threads: Option<usize>,
        weights: &Weights,
    ) -> Result<Owned<OrtSessionOptions>> {
        let api = engine.api;
        // SAFETY: the options are live, and the texts outlive the call that copies them.
        unsafe {
            let options = call!(api, CreateSessionOptions() => ReleaseSessionOptions)?;
            match threads {
                Some(threads) => call!(api, SetIntraOpNumThreads(options.raw(), threads as i32))?,
                None => call!(api, DisablePerSessionThreads(options.raw()))?,
            }
            if let Some(folder) = weights
                .folder
                .as_ref()
                .and_then(|folder| CString::new(folder.as_os_str().as_encoded_bytes()).ok())
            {
                let key = c"session.model_external_initializers_file_folder_path";
                call!(api, AddSessionConfigEntry(options.raw(), key.as_ptr(), folder.as_ptr()))?;
            }
            Ok(options)
        }
    }

    pub fn create(
        engine: &Engine,
        source: Source,
        weights: &Weights,
        threads: Option<usize>,
        setting: Option<&CStr>,
    ) -> Result<Self> {
        let (api, env) = (engine.api, engine.env.raw());
        let _no_fork = Section::enter();
        let options = Self::options(engine, threads, weights)?;
        // SAFETY: the handles are live, and the path and bytes outlive the calls that read them.
        unsafe {
            if let Some(key) = setting {
                call!(api, AddSessionConfigEntry(options.raw(), key.as_ptr(), c"1".as_ptr()))?;
            }
            let handle = weights.detach(|| match source {
                Source::File(path) => {
                    call!(api, CreateSession(env, os_string(path).as_ptr(), options.raw()) => ReleaseSession)
                }
                Source::Bytes(model) => {
                    let (start, len) = (model.as_ptr().cast(), model.len());
                    call!(api, CreateSessionFromArray(env, start, len, options.raw()) => ReleaseSession)
                }
            })?;
            let (allocator, memory) =
                (OrtAllocatorType::OrtDeviceAllocator, OrtMemType::OrtMemTypeDefault);
            let host_memory =
                call!(api, CreateCpuMemoryInfo(allocator, memory) => ReleaseMemoryInfo)?;
            Ok(Self { api, handle, host_memory })
        }
    }

    pub fn specs(&self, side: Side) -> Result<Vec<TensorSpec>> {
        let (api, session) = (self.api, self.handle.raw());
        // SAFETY: indices are below the count, and each name goes back to its allocator.
        unsafe {
            let allocator: *mut OrtAllocator =
                call!(api, GetAllocatorWithDefaultOptions() => value)?;
            let count = match side {
                Side::Input => call!(api, SessionGetInputCount(session) => value)?,
                Side::Output => call!(api, SessionGetOutputCount(session) => value)?,
            };
            let spec = |i| {
                let (role, info, raw_name) = match side {
                    Side::Input => (
                        "input",
                        call!(api, SessionGetInputTypeInfo(session, i) => ReleaseTypeInfo)?,
                        call!(api, SessionGetInputName(session, i, allocator) => value)?,
                    ),
                    Side::Output => (
                        "output",
                        call!(api, SessionGetOutputTypeInfo(session, i) => ReleaseTypeInfo)?,
                        call!(api, SessionGetOutputName(session, i, allocator) => value)?,
                    ),
                };
                let name = c_text(raw_name);
                call!(api, AllocatorFree(allocator, raw_name.cast()))?;
                self.spec(role, name, &info)
            };
            (0..count).map(spec).collect()
        }
    }

    fn spec(&self, role: &str, name: String, info: &Owned<OrtTypeInfo>) -> Result<TensorSpec> {
        let api = self.api;
        let refuse = |what| Err(not_numeric(role, &name, what));
        // SAFETY: `tensor` and the dimension names live as long as `info`; arrays hold `rank`.
        unsafe {
            match call!(api, GetOnnxTypeFromTypeInfo(info.raw()) => value)? {
                ONNXType::ONNX_TYPE_TENSOR => {}
                ONNXType::ONNX_TYPE_SEQUENCE => return refuse("a sequence"),
                ONNXType::ONNX_TYPE_MAP => return refuse("a map"),
                _ => return refuse("an optional, sparse or opaque value"),
            }
            let tensor = call!(api, CastTypeInfoToTensorInfo(info.raw()) => value)?;
            let mut element_type = 0i32;
            call!(api, GetTensorElementType(tensor, (&raw mut element_type).cast()))?;
            let dtype = match dtype_of(element_type) {
                Some(dtype) => dtype,
                None if element_type == 8 => return refuse("a string tensor"),
                None => return refuse("a bfloat16, float8 or sub-byte tensor"),
            };
            let rank = call!(api, GetDimensionsCount(tensor) => value)?;
            let (mut sizes, mut names) = (vec![0; rank], vec![null::<c_char>(); rank]);
            call!(api, GetDimensions(tensor, sizes.as_mut_ptr(), rank))?;
            call!(api, GetSymbolicDimensions(tensor, names.as_mut_ptr(), rank))?;
            let dims =
                sizes.into_iter().zip(names).map(|(size, name)| Dim::new(size, &c_text(name)));
            let shape = (api.0.TensorTypeAndShape_HasShape)(tensor).then(|| dims.collect());
            Ok(TensorSpec { name, dtype, shape, quantization: None })
        }
    }

    /// # Safety
    /// The tensor's memory must outlive every use of the value. As an output, nothing else may use it.
    pub unsafe fn wrap(&self, tensor: &TensorRef) -> Result<Owned<OrtValue>> {
        let shape: SmallVec<i64, 5> = tensor.shape.iter().map(|&size| size as i64).collect();
        let (data, len) = (tensor.bytes.as_ptr().cast_mut().cast(), tensor.bytes.len());
        // SAFETY: the number is one of the enum's, and the engine writes only to outputs.
        unsafe {
            let element_type = std::mem::transmute::<i32, ONNXTensorElementDataType>(
                element_type_of(tensor.dtype),
            );
            call!(self.api, CreateTensorWithDataAsOrtValue(
                self.host_memory.raw(), data, len, shape.as_ptr(), shape.len(), element_type
            ) => ReleaseValue)
        }
    }

    /// Makes an output the caller's own. `in_use` tells whether other tensors lie at an address:
    /// an output that is a model input, or another output, shares its memory.
    pub fn unwrap(
        &self,
        value: Owned<OrtValue>,
        in_use: impl Fn(*const u8) -> bool,
    ) -> Result<Tensor> {
        let (mut element_type, mut dims, mut rank) = (0i32, null(), 0);
        // SAFETY: the shape and the data live as long as the value.
        unsafe {
            let element_type_out = (&raw mut element_type).cast();
            call!(
                self.api,
                GetTensorElementTypeAndShapeDataReference(
                    value.raw(),
                    element_type_out,
                    &mut dims,
                    &mut rank
                )
            )?;
            let shape: Shape = c_slice(dims, rank).iter().map(|&size| size as usize).collect();
            let dtype = dtype_of(element_type)
                .ok_or_else(|| Error::Unsupported("an output is not a numeric tensor".into()))?;
            let len = byte_len(dtype, &shape)?;
            let mut data = null_mut();
            call!(self.api, GetTensorMutableData(value.raw(), &mut data))?;
            match NonNull::new(data.cast::<u8>()) {
                Some(start) if len >= ADOPT_BYTES && !in_use(start.as_ptr()) => {
                    Tensor::new(dtype, &shape, Memory::adopt(start, len, Box::new(value)))
                }
                _ => {
                    TensorRef { dtype, shape: &shape, bytes: c_slice(data.cast(), len) }.to_tensor()
                }
            }
        }
    }
}

#[cfg(unix)]
fn os_string(path: &Path) -> Vec<ort_sys::os_char> {
    path.as_os_str().as_encoded_bytes().iter().chain(&[0]).map(|&byte| byte as c_char).collect()
}

#[cfg(windows)]
fn os_string(path: &Path) -> Vec<ort_sys::os_char> {
    std::os::windows::ffi::OsStrExt::encode_wide(path.as_os_str()).chain([0]).collect()
}
