//! The devices of one NNAPI library.

use std::cmp::Reverse;
use std::ptr::{null, null_mut};

use super::sys::{self, Functions, Handle};
use super::{BACKEND, Libraries, call};
use crate::backends::library::{Library, Started, c_text};
use crate::backends::{Device, choose, rank_of_kind};
use crate::error::{Error, Result};

pub struct Driver {
    pub(super) api: &'static Functions,
    pub(super) handle: Handle,
    pub(super) level: i64,
    kind: i32,
    pub device: Device,
}

// SAFETY: a device's handle is constant, and lives as long as the process.
unsafe impl Send for Driver {}
// SAFETY: as above.
unsafe impl Sync for Driver {}

impl Driver {
    /// Those of feature level 3 and up, the likeliest to be an NPU first. There is at least one.
    pub fn all(libraries: &Libraries) -> Result<&'static [Self]> {
        static STARTED: Started<Vec<Driver>> = Started::drivers();
        Ok(STARTED.get_or_start(BACKEND, &libraries.runtime, |library| {
            Self::list(&library, libraries.on_android)
        })?)
    }

    /// By its id, or else the first.
    pub fn open(libraries: &Libraries, id: Option<&str>) -> Result<&'static Self> {
        choose(Self::all(libraries)?, |driver| &driver.device, id)
    }

    fn list(library: &Library, on_android: bool) -> Result<Vec<Self>> {
        // SAFETY: the library was looked for as NNAPI.
        let api = unsafe { Functions::find(library) }.map_err(|error| {
            Error::device(BACKEND, format!("{error}; NNAPI of Android 10 or later is needed"))
        })?;
        let (api, mut count) = (&*Box::leak(Box::new(api)), 0);
        // SAFETY: it writes one number.
        unsafe { call!(api, _getDeviceCount(&mut count)) }?;
        let describe = |index| Self::describe(api, index, library, on_android);
        let mut drivers: Vec<Self> = (0..count).map(describe).collect::<Result<_>>()?;
        drivers.retain(|driver| driver.level >= sys::LEVEL_3);
        let kinds = [sys::DEVICE_ACCELERATOR, sys::DEVICE_GPU, sys::DEVICE_CPU];
        drivers.sort_by_key(|it| {
            (!it.device.is_hardware, rank_of_kind(it.kind, kinds), Reverse(it.level))
        });
        if drivers.is_empty() {
            Err(library.unusable("has no device of feature level 3 or later"))
        } else {
            Ok(drivers)
        }
    }

    fn describe(
        api: &'static Functions,
        index: u32,
        library: &Library,
        on_android: bool,
    ) -> Result<Self> {
        let (mut handle, mut name, mut version, mut kind, mut level) =
            (null_mut(), null(), null(), 0, 0);
        // SAFETY: the handle comes from the first call, and the texts are static.
        let (name, version) = unsafe {
            call!(api, _getDevice(index, &mut handle))?;
            call!(api, Device_getName(handle, &mut name))?;
            call!(api, Device_getVersion(handle, &mut version))?;
            call!(api, Device_getType(handle, &mut kind))?;
            call!(api, Device_getFeatureLevel(handle, &mut level))?;
            (c_text(name), c_text(version))
        };
        // Android's own devices, `nnapi-reference` and the emulator's samples, compute on the CPU.
        let is_hardware = on_android && kind != sys::DEVICE_CPU && !name.starts_with("nnapi-");
        let ordinal =
            if level >= sys::LEVEL_6 { level - sys::LEVEL_6 + 6 } else { level - sys::LEVEL_3 + 3 };
        let device = Device {
            id: format!("{BACKEND}:{name}").leak(),
            backend: BACKEND,
            name,
            is_hardware,
            library: library.path.clone(),
            version: format!("{version}, feature level {ordinal}"),
        };
        Ok(Self { api, handle, level, kind, device })
    }
}
