//! The devices of one NNRt library.

use std::ptr::null;

use super::model::{Model, Operation, Port, Tensor};
use super::sys::{self, Functions};
use super::{BACKEND, Libraries, call, codes, handles};
use crate::backends::library::{Library, Started, c_slice, c_text};
use crate::backends::{Device, choose, rank_of_kind};
use crate::error::{Error, Result};
use crate::tensor::DType;

const TOO_OLD: &str = "NNRt of API 12 (OpenHarmony 5.0) or later is needed";

pub struct Driver {
    pub(super) api: &'static Functions,
    /// NNRt's id of the device.
    pub(super) number: usize,
    pub(super) system_build: String,
    kind: i32,
    pub device: Device,
}

impl Driver {
    /// The likeliest to be an NPU first. There is at least one.
    pub fn all(libraries: &Libraries) -> Result<&'static [Self]> {
        static STARTED: Started<Vec<Driver>> = Started::drivers();
        Ok(STARTED
            .get_or_start(BACKEND, &libraries.runtime, |library| Self::list(&library, libraries))?)
    }

    /// By its id, or else the first.
    pub fn open(libraries: &Libraries, id: Option<&str>) -> Result<&'static Self> {
        choose(Self::all(libraries)?, |driver| &driver.device, id)
    }

    fn list(library: &Library, libraries: &Libraries) -> Result<Vec<Self>> {
        let too_old = |error| Error::device(BACKEND, format!("{error}; {TOO_OLD}"));
        // SAFETY: the library was looked for as NNRt.
        let api = &*Box::leak(Box::new(unsafe { Functions::find(library) }.map_err(too_old)?));
        handles::Model::new(api, &absolute_value()).map_err(|error| match error.code() {
            Some(sys::INVALID_PARAMETER) => too_old(library.unusable("has no operation ABS")),
            _ => error,
        })?;
        let (mut numbers, mut count) = (null(), 0);
        // SAFETY: the list is NNRt's own, and is copied at once.
        let numbers = unsafe {
            call!(api, Device_GetAllDevicesID(&mut numbers, &mut count))?;
            c_slice(numbers, count as usize).to_vec()
        };
        let describe = |number| {
            let (mut name, mut kind) = (null(), 0);
            // SAFETY: as above, for the name.
            let name = unsafe {
                call!(api, Device_GetType(number, &mut kind))?;
                call!(api, Device_GetName(number, &mut name)).map(|()| c_text(name))?
            };
            let device = Device {
                id: format!("{BACKEND}:{name}").leak(),
                backend: BACKEND,
                name,
                is_hardware: libraries.on_openharmony && kind != sys::DEVICE_CPU,
                library: library.path.clone(),
                version: "API 12 or later".into(),
            };
            Ok(Self { api, number, system_build: libraries.system_build.clone(), kind, device })
        };
        let mut drivers: Vec<Self> = numbers.into_iter().map(describe).collect::<Result<_>>()?;
        let kinds = [sys::DEVICE_ACCELERATOR, sys::DEVICE_GPU, sys::DEVICE_CPU];
        drivers.sort_by_key(|driver| rank_of_kind(driver.kind, kinds));
        if drivers.is_empty() { Err(library.unusable("has no device")) } else { Ok(drivers) }
    }
}

/// Only an operation that came with API 12 tells it from API 11.
fn absolute_value() -> Model {
    let tensor =
        Tensor { data_type: codes::data_type(DType::F32), shape: vec![1], ..Tensor::default() };
    let port = |tensor| vec![Port { tensor, ..Port::default() }];
    Model {
        tensors: vec![tensor; 2],
        operations: vec![Operation {
            code: codes::named("ABS").0,
            parameters: vec![],
            inputs: vec![0],
            output: 1,
        }],
        inputs: port(0),
        outputs: port(1),
    }
}
