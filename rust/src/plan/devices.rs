//! The devices of this machine, and the one that a caller asks for.

use super::Options;
use crate::backends::nnapi::{self, Nnapi};
use crate::backends::nnrt::{self, Nnrt};
use crate::backends::qnn::{self, Driver, Qnn, Unit};
use crate::backends::{Accelerator, Device, Location, litert, onnxruntime};
use crate::error::{Error, Result};
use crate::graph::Refusable;

pub const CPU: &str = "cpu";

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Libraries {
    pub onnxruntime: Location,
    pub litert: Location,
    pub qnn: qnn::Libraries,
    pub nnapi: nnapi::Libraries,
    pub nnrt: nnrt::Libraries,
}

/// A device or engine that cannot be used, and why.
pub struct Absence {
    pub id: &'static str,
    pub reason: String,
}

/// Starts every library that can be found. Hardware comes first, then the CPU, then emulators.
pub fn discover(libraries: &Libraries) -> (Vec<Device>, Vec<Absence>) {
    let (mut devices, mut absent) = (Vec::new(), Vec::new());
    let mut missing = |id, error: Error| absent.push(Absence { id, reason: error.to_string() });
    for unit in Unit::ALL {
        match Driver::open(&libraries.qnn, unit) {
            Ok(driver) => devices.push(driver.device.clone()),
            Err(error) => missing(unit.device_id(), error),
        }
    }
    match nnapi::Driver::all(&libraries.nnapi) {
        Ok(drivers) => devices.extend(drivers.iter().map(|driver| driver.device.clone())),
        Err(error) => missing(nnapi::BACKEND, error),
    }
    match nnrt::Driver::all(&libraries.nnrt) {
        Ok(drivers) => devices.extend(drivers.iter().map(|driver| driver.device.clone())),
        Err(error) => missing(nnrt::BACKEND, error),
    }
    let onnx = onnxruntime::Engine::open(&libraries.onnxruntime)
        .map(|engine| (engine.library.clone(), format!("ONNX Runtime {}", engine.version)))
        .map_err(|error| missing("cpu (ONNX)", error));
    let tflite = litert::Engine::open(&libraries.litert)
        .map(|engine| (engine.library.clone(), format!("LiteRT ABI {}", engine.version)))
        .map_err(|error| missing("cpu (TFLite)", error));
    let (paths, versions): (Vec<_>, Vec<_>) = onnx.into_iter().chain(tflite).unzip();
    if !paths.is_empty() {
        devices.push(Device {
            id: CPU,
            backend: CPU,
            name: format!("{} CPU", std::env::consts::ARCH),
            is_hardware: false,
            library: paths.join(", "),
            version: versions.join(", "),
        });
    }
    devices.sort_by_key(|device| (!device.is_hardware, device.id != CPU));
    (devices, absent)
}

#[derive(Clone)]
pub enum Wanted {
    Auto,
    Cpu,
    Qnn(Option<Unit>),
    /// With the id of a device, like the next.
    Nnapi(Option<String>),
    Nnrt(Option<String>),
}

impl Wanted {
    pub fn parse(device: &str) -> Result<Self> {
        let unit = Unit::ALL.into_iter().find(|unit| unit.device_id() == device);
        match device {
            "auto" => Ok(Self::Auto),
            CPU => Ok(Self::Cpu),
            nnapi::BACKEND => Ok(Self::Nnapi(None)),
            _ if device.starts_with("nnapi:") => Ok(Self::Nnapi(Some(device.into()))),
            nnrt::BACKEND => Ok(Self::Nnrt(None)),
            _ if device.starts_with("nnrt:") => Ok(Self::Nnrt(Some(device.into()))),
            _ if device == "qnn" || unit.is_some() => Ok(Self::Qnn(unit)),
            _ => {
                let ids = Unit::ALL.map(Unit::device_id).join(", ");
                let known = format!(
                    "this version of npuasync has auto, cpu, qnn, {ids}, nnapi, nnapi:<name>, nnrt and nnrt:<name>"
                );
                Err(Error::device("npuasync", format!("there is no device {device:?}; {known}")))
            }
        }
    }

    /// For a precompiled model: the unit that it must run on, if one is named.
    pub fn qnn_unit(&self) -> Result<Option<Unit>> {
        let other = match self {
            Self::Auto => return Ok(None),
            Self::Qnn(unit) => return Ok(*unit),
            Self::Cpu => "the CPU",
            Self::Nnapi(_) => "NNAPI",
            Self::Nnrt(_) => "NNRt",
        };
        Err(Error::Unsupported(format!(
            "the model is compiled for QNN and cannot run on {other}; use device=\"qnn\", \
             or the model that it was made from"
        )))
    }

    pub fn is_named(&self) -> bool {
        !matches!(self, Self::Auto)
    }

    /// For a portable model: the device to compile it for, or why it stays on the CPU.
    pub fn accelerator(
        &self,
        libraries: &Libraries,
        options: &Options,
    ) -> Result<Refusable<Box<dyn Accelerator>>> {
        Ok(Ok(match self {
            Self::Cpu => return Ok(Err("the CPU was asked for".into())),
            Self::Auto => {
                return Self::find_hardware(libraries).map_or_else(
                    |why| Ok(Err(why)),
                    |found| found.accelerator(libraries, options),
                );
            }
            Self::Qnn(unit) => Box::new(Qnn::open(
                &libraries.qnn,
                unit.unwrap_or(Unit::Htp),
                options.soc_model,
                options.performance(),
            )?),
            Self::Nnapi(id) => Box::new(Nnapi::new(
                nnapi::Driver::open(&libraries.nnapi, id.as_deref())?,
                options.nnapi.unwrap_or_default(),
                options.performance(),
                options.cache.driver_folder(),
            )),
            Self::Nnrt(id) => Box::new(Nnrt::new(
                nnrt::Driver::open(&libraries.nnrt, id.as_deref())?,
                options.nnrt.unwrap_or_default(),
                options.performance(),
                options.cache.driver_folder(),
            )),
        }))
    }

    fn find_hardware(libraries: &Libraries) -> Refusable<Self> {
        let qnn = libraries.qnn.on_arm.then(|| Driver::open(&libraries.qnn, Unit::Htp));
        let has_nnapi = || {
            nnapi::Driver::open(&libraries.nnapi, None)
                .is_ok_and(|driver| driver.device.is_hardware)
        };
        let has_nnrt = || {
            nnrt::Driver::open(&libraries.nnrt, None).is_ok_and(|driver| driver.device.is_hardware)
        };
        match qnn {
            Some(Ok(_)) => Ok(Self::Qnn(None)),
            _ if libraries.nnapi.on_android && has_nnapi() => Ok(Self::Nnapi(None)),
            _ if libraries.nnrt.on_openharmony && has_nnrt() => Ok(Self::Nnrt(None)),
            Some(Err(error)) => Err(format!("no NPU was found: {error}")),
            None => Err("this machine has no NPU".into()),
        }
    }
}
