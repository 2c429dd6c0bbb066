//! ONNX models on ONNX Runtime's C library. The declarations are those of `ort-sys`.

mod executable;
mod fold;
mod handles;
mod int8;
mod pool;
mod translated;
mod weights;

use std::ffi::{c_char, c_void};
use std::ptr::{NonNull, null_mut};

pub use executable::{Onnx, Source};
use handles::{Owned, call};
use ort_sys::{OrtApi, OrtApiBase, OrtEnv, OrtErrorCode, OrtLoggingLevel, OrtStatusPtr};
pub use translated::Translated;
pub use weights::Weights;

use super::Location;
use super::library::{Library, Started, c_text};
use crate::error::{FailedCall, Fault, Result};
use crate::log::{self, Level};
use crate::process::{cores, generation};

const BACKEND: &str = "onnxruntime";

/// The library with its one environment, whose thread pool every session shares.
pub struct Engine {
    api: Api,
    env: Owned<OrtEnv>,
    gate: pool::Gate,
    /// The pool's threads are that process's.
    generation: usize,
    pub library: String,
    pub version: String,
}

#[derive(Clone, Copy)]
struct Api(&'static OrtApi);

impl Engine {
    /// `ORT_DISABLE_TELEMETRY` must be set by now: nothing later stops the first upload.
    pub fn open(location: &Location) -> Result<&'static Self> {
        static STARTED: Started<Engine> = Started::engines();
        STARTED.get_or_start(BACKEND, location, Self::start)
    }

    fn start(library: Library) -> Result<Self> {
        type GetApiBase = unsafe extern "system" fn() -> *const OrtApiBase;
        // SAFETY: this entry point and the table that it returns are the same in every version.
        let (base, version) = unsafe {
            let base = &*library.function::<GetApiBase>("OrtGetApiBase")?();
            (base, c_text((base.GetVersionString)()))
        };
        // SAFETY: the table is static, or null if the library is older than our declarations.
        let table = super::stdio::capture(BACKEND, || unsafe {
            (base.GetApi)(ort_sys::ORT_API_VERSION).as_ref()
        });
        let too_old =
            || library.unusable(&format!("is version {version}; 1.24 or later is needed"));
        let api = Api(table.ok_or_else(too_old)?);

        // SAFETY: each handle comes from the call before it.
        let env = unsafe {
            let threading = call!(api, CreateThreadingOptions() => ReleaseThreadingOptions)?;
            call!(api, SetGlobalIntraOpNumThreads(threading.raw(), cores() as i32))?;
            call!(api, SetGlobalInterOpNumThreads(threading.raw(), 1))?;
            let level = OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING;
            let name = c"npuasync".as_ptr();
            let env = call!(api, CreateEnvWithCustomLoggerAndGlobalThreadPools(
                forward_log, null_mut(), level, name, threading.raw()
            ) => ReleaseEnv)?;
            // Windows' event tracing does not read the environment variable.
            call!(api, DisableTelemetryEvents(env.raw()))?;
            env
        };
        Ok(Self {
            api,
            env,
            gate: pool::Gate::default(),
            generation: generation(),
            library: library.path,
            version,
        })
    }
}

impl Api {
    /// The gateway for every call's status, which it releases.
    fn check(self, name: &'static str, status: OrtStatusPtr) -> Result<()> {
        let Some(status) = NonNull::new(status.0) else { return Ok(()) };
        // SAFETY: the status is live until released here. Its code is read as an integer, since
        // a newer library has codes that the enum lacks.
        let (code, message) = unsafe {
            type GetCode = unsafe extern "system" fn(*const ort_sys::OrtStatus) -> OrtErrorCode;
            type GetInteger = unsafe extern "system" fn(*const ort_sys::OrtStatus) -> i32;
            let code =
                std::mem::transmute::<GetCode, GetInteger>(self.0.GetErrorCode)(status.as_ptr());
            let message = c_text((self.0.GetErrorMessage)(status.as_ptr()));
            (self.0.ReleaseStatus)(status.as_ptr());
            (code, message)
        };
        let code_name = CODE_NAMES.get(code as usize).unwrap_or(&"unknown");
        let call = Some(FailedCall { name, code: code.into(), code_name });
        Err(Fault { backend: BACKEND, message, call, ..Fault::default() }.into())
    }
}

const CODE_NAMES: [&str; 12] = [
    "ORT_OK",
    "ORT_FAIL",
    "ORT_INVALID_ARGUMENT",
    "ORT_NO_SUCHFILE",
    "ORT_NO_MODEL",
    "ORT_ENGINE_ERROR",
    "ORT_RUNTIME_EXCEPTION",
    "ORT_INVALID_PROTOBUF",
    "ORT_MODEL_LOADED",
    "ORT_NOT_IMPLEMENTED",
    "ORT_INVALID_GRAPH",
    "ORT_EP_FAIL",
];

unsafe extern "system" fn forward_log(
    _: *mut c_void,
    severity: OrtLoggingLevel,
    _category: *const c_char,
    _logger: *const c_char,
    _place: *const c_char,
    message: *const c_char,
) {
    let level = match severity {
        OrtLoggingLevel::ORT_LOGGING_LEVEL_ERROR | OrtLoggingLevel::ORT_LOGGING_LEVEL_FATAL => {
            Level::Error
        }
        OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING => Level::Warning,
        _ => Level::Debug,
    };
    // SAFETY: the message lives for the length of this call.
    log::write(BACKEND, level, &unsafe { c_text(message) });
}
