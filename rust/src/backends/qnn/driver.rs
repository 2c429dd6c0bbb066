//! One started backend library. It lives until the process ends, as each restart leaks.

use std::ffi::{c_char, c_int, c_void};
use std::fmt;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::memory::Sharing;
use super::sys::{self, Handle};
use super::{BACKEND, Libraries, Unit, call, names, providers};
use crate::backends::library::{Library, Started, c_slice, c_text};
use crate::backends::{Device, stdio};
use crate::error::{Error, Result};
use crate::log::{self, Level};

/// The emulator's own default, V68, is unlike current chips and crashes beside them.
const EMULATED_CHIP: Chip = Chip { soc_model: 60, architecture: 73 };

pub struct Driver {
    pub(super) api: &'static sys::Functions,
    pub(super) logger: Handle,
    pub(super) backend: Handle,
    pub(super) device_handle: Handle,
    pub(super) is_emulator: bool,
    /// Whether it can both compile and load graphs that share their weights.
    pub shares_weights: bool,
    chip: Chip,
    restarts: AtomicU64,
    pub(super) sharing: Option<Sharing>,
    pub device: Device,
}

// SAFETY: QNN's handles may be used from any thread.
unsafe impl Send for Driver {}
// SAFETY: as above.
unsafe impl Sync for Driver {}

/// Either number is 0 where it is not known.
#[derive(Clone, Copy, Default)]
pub struct Chip {
    pub soc_model: u32,
    pub architecture: u32,
}

impl Driver {
    pub fn open(libraries: &Libraries, unit: Unit) -> Result<&'static Self> {
        static STARTED: Started<Driver> = Started::drivers();
        let location = match unit {
            Unit::Htp => &libraries.htp,
            Unit::Gpu => &libraries.gpu,
            Unit::Cpu => &libraries.cpu,
        };
        STARTED.get_or_start(BACKEND, location, |library| {
            let started = stdio::capture(BACKEND, || Self::start(library, libraries, unit))?;
            let sharing = (unit == Unit::Htp).then(|| Sharing::open(&libraries.fast_rpc));
            Ok(Self { sharing: sharing.flatten(), ..started })
        })
    }

    /// How often the device has been seen to restart. Each time, all its contexts and votes died.
    pub(super) fn restarts(&self) -> u64 {
        self.restarts.load(Relaxed)
    }

    /// For an error of a handle that was made after so many `restarts`.
    pub(super) fn note_restart(&self, error: &Error, restarts: u64) {
        if error.is_lost() {
            self.restarts.fetch_max(restarts + 1, Relaxed);
        }
    }

    /// The SoC model that it compiles for. Only the emulator can stand for another chip.
    pub fn chip(&self, wanted: Option<u32>) -> u32 {
        wanted.filter(|_| self.is_emulator).unwrap_or(self.chip.soc_model)
    }

    fn start(library: Library, libraries: &Libraries, unit: Unit) -> Result<Self> {
        let sys::Provider { functions: api, core_version, .. } = select_provider(&library, unit)?;
        let is_emulator = unit == Unit::Htp && !libraries.on_arm;
        let soc_model = is_emulator.then_some(EMULATED_CHIP.soc_model);
        let (mut logger, mut backend, mut device_handle) = (null_mut(), null_mut(), null_mut());
        let mut build_id = null();
        // SAFETY: each handle comes from an earlier call, and the configs outlive theirs.
        let started = unsafe {
            call!(api, logCreate(forward_log, sys::LOG_LEVEL_WARN, &mut logger))
                .and_then(|()| call!(api, backendGetBuildId(&mut build_id)))
                .and_then(|()| call!(api, backendCreate(logger, null(), &mut backend)))
                .and_then(|()| {
                    match create_device(api, logger, soc_model).map(|made| device_handle = made) {
                        // Only the HTP is sure to have a device API.
                        Err(error)
                            if unit != Unit::Htp && error.code() == Some(sys::NOT_SUPPORTED) =>
                        {
                            Ok(())
                        }
                        other => other,
                    }
                })
        };
        if let Err(mut error) = started {
            for (handle, free) in [(backend, api.backendFree), (logger, api.logFree)] {
                // SAFETY: the handle was made above, and is not used again.
                free.filter(|_| !handle.is_null()).map(|free| unsafe { free(handle) });
            }
            if let Error::Device(fault) = &mut error {
                let on_dsp = unit == Unit::Htp && !is_emulator;
                let hint = if on_dsp { libraries.skeletons.as_str() } else { "" };
                fault.message = format!("{} did not start. {hint}", library.path).trim_end().into();
            }
            return Err(error);
        }
        let chip = match unit {
            Unit::Htp if is_emulator => EMULATED_CHIP,
            Unit::Htp => read_chip(api, logger),
            _ => Chip::default(),
        };
        let name = match unit {
            Unit::Htp if is_emulator => format!("HTP emulator of {chip}"),
            Unit::Htp => format!("HTP of {chip}"),
            Unit::Gpu => "Adreno GPU".into(),
            Unit::Cpu => "QNN's reference CPU backend".into(),
        };
        let device = Device {
            id: unit.device_id(),
            backend: BACKEND,
            name,
            is_hardware: unit != Unit::Cpu && libraries.on_arm,
            library: library.path,
            // SAFETY: the build id is static.
            version: unsafe { c_text(build_id) },
        };
        let shares_weights = unit == Unit::Htp && !is_emulator && *core_version >= sys::SHARING_API;
        Ok(Self {
            api,
            logger,
            backend,
            device_handle,
            is_emulator,
            shares_weights,
            chip,
            restarts: 0.into(),
            sharing: None,
            device,
        })
    }
}

/// Has `call` see a backend's custom configuration, if any, as the list that QNN takes.
pub(super) fn with_config<C, T>(custom: Option<C>, call: impl FnOnce(sys::Configs) -> T) -> T {
    let Some(custom) = custom else { return call(null()) };
    let config = sys::Config { option: 0, custom: (&raw const custom).cast() };
    call([&raw const config, null()].as_ptr())
}

/// # Safety
/// `logger` must be a live log handle of `api`.
pub(super) unsafe fn create_device(
    api: &sys::Functions,
    logger: Handle,
    soc_model: Option<u32>,
) -> Result<Handle> {
    let config = soc_model.map(|soc_model| sys::HtpDeviceConfig { option: 0, soc_model, _rest: 0 });
    let mut device = null_mut();
    // SAFETY: by the contract above; the configuration outlives the call.
    with_config(config, |configs| unsafe {
        call!(api, deviceCreate(logger, configs, &mut device))
    })?;
    Ok(device)
}

/// Older interfaces number their functions differently.
fn select_provider(library: &Library, unit: Unit) -> Result<&'static sys::Provider> {
    // SAFETY: this is the entry point of a backend library.
    let offered = unsafe { providers::<sys::Provider>(library, "QnnInterface_getProviders") }?;
    let usable = |provider: &&&sys::Provider| {
        provider.backend_id == unit as u32
            && provider.core_version.major == sys::OLDEST_API.major
            && provider.core_version >= sys::OLDEST_API
    };
    offered.iter().find(usable).copied().ok_or_else(|| {
        let describe = |provider: &&sys::Provider| {
            let sys::Version { major, minor, .. } = provider.core_version;
            format!("backend {} with API {major}.{minor}", provider.backend_id)
        };
        library.unusable(&format!(
            "offers {}, but {} needs backend {} with API 2.{} or a later 2.x (SDK 2.36 or later)",
            offered.iter().map(describe).collect::<Vec<_>>().join(", "),
            unit.device_id(),
            unit as u32,
            sys::OLDEST_API.minor,
        ))
    })
}

fn read_chip(api: &sys::Functions, logger: Handle) -> Chip {
    let mut info = null();
    // SAFETY: the info is read before it is freed.
    unsafe {
        if call!(api, deviceGetPlatformInfo(logger, &mut info)).is_err() {
            return Chip::default();
        }
        let chip = Chip::of_platform(info);
        call!(api, deviceFreePlatformInfo(logger, info)).ok();
        chip
    }
}

impl Chip {
    /// # Safety
    /// `info` must be null or the live platform info of an HTP.
    pub(super) unsafe fn of_platform(info: *const sys::PlatformInfo) -> Self {
        // SAFETY: by the contract above; only version 1 is read.
        let on_chip = unsafe {
            let platform = info.as_ref().filter(|info| info.version == 1).map(|info| &info.body);
            let devices =
                platform.map_or(&[][..], |all| c_slice(all.devices, all.device_count as usize));
            let known = devices.iter().filter(|device| device.version == 1);
            known
                .filter_map(|device| device.body.extension.as_ref())
                .find(|htp| htp.device_type == 0)
        };
        on_chip.map_or_else(Self::default, |htp| Self {
            soc_model: htp.soc_model,
            architecture: htp.architecture,
        })
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.soc_model, names::chip_name(self.soc_model)) {
            (0, _) => f.write_str("an unnamed chip")?,
            (number, Some(name)) => write!(f, "{name}, SoC {number}")?,
            (number, None) => write!(f, "SoC {number}")?,
        }
        if self.architecture == 0 { Ok(()) } else { write!(f, ", V{}", self.architecture) }
    }
}

#[cfg_attr(target_env = "msvc", link(name = "legacy_stdio_definitions"))]
unsafe extern "C" {
    fn vsnprintf(
        text: *mut c_char,
        size: usize,
        format: *const c_char,
        arguments: *mut c_void,
    ) -> c_int;
}

/// Without a callback the driver prints its errors to stdout.
unsafe extern "C" fn forward_log(
    format: *const c_char,
    level: u32,
    _time: u64,
    arguments: *mut c_void,
) {
    let level = match level {
        sys::LOG_LEVEL_ERROR => Level::Error,
        // It warns of its own internals a dozen times in each compile.
        sys::LOG_LEVEL_WARN => Level::Info,
        _ => Level::Debug,
    };
    let mut text = [0; 2048];
    // SAFETY: the driver passes a format with its arguments; the result ends within `text`.
    let message = unsafe {
        vsnprintf(text.as_mut_ptr(), text.len(), format, arguments);
        c_text(text.as_ptr())
    };
    log::write(BACKEND, level, &message);
}
