//! The devices of this machine, and the one that a caller asks for.

use crate::backends::qnn::{self, Driver, Unit};
use crate::backends::{Device, Location, litert, onnxruntime};
use crate::error::{Error, Result};

pub const CPU: &str = "cpu";

#[derive(Clone, Debug)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Libraries {
    pub onnxruntime: Location,
    pub litert: Location,
    pub qnn: qnn::Libraries,
}

/// A device or engine that cannot be used, and why.
pub struct Absence {
    pub id: &'static str,
    pub reason: String,
}

/// Starts every library that can be found. Accelerators come first.
pub fn discover(libraries: &Libraries) -> (Vec<Device>, Vec<Absence>) {
    let (mut devices, mut absent) = (Vec::new(), Vec::new());
    let mut missing = |id, error: Error| absent.push(Absence { id, reason: error.to_string() });
    for unit in Unit::ALL {
        match Driver::open(&libraries.qnn, unit) {
            Ok(driver) => devices.push(driver.device.clone()),
            Err(error) => missing(unit.device_id(), error),
        }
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

#[derive(Clone, Copy)]
pub enum Wanted {
    Auto,
    Cpu,
    Qnn(Option<Unit>),
}

impl Wanted {
    pub fn parse(device: &str) -> Result<Self> {
        let unit = Unit::ALL.into_iter().find(|unit| unit.device_id() == device);
        match device {
            "auto" => Ok(Self::Auto),
            CPU => Ok(Self::Cpu),
            _ if device == "qnn" || unit.is_some() => Ok(Self::Qnn(unit)),
            _ => {
                let ids = Unit::ALL.map(Unit::device_id).join(", ");
                let known = format!("this version of npuasync has auto, cpu, qnn, {ids}");
                Err(Error::device("npuasync", format!("there is no device {device:?}; {known}")))
            }
        }
    }

    /// For a precompiled model: the unit that it must run on, if one is named.
    pub fn qnn_unit(self) -> Result<Option<Unit>> {
        match self {
            Self::Auto => Ok(None),
            Self::Qnn(unit) => Ok(unit),
            Self::Cpu => Err(Error::Unsupported(
                "the model is compiled for QNN and cannot run on the CPU; use device=\"qnn\", \
                 or the model that it was made from"
                    .into(),
            )),
        }
    }

    pub fn is_named(self) -> bool {
        !matches!(self, Self::Auto)
    }

    /// For a portable model: the unit to compile it for, or why it stays on the CPU.
    pub fn accelerator(self, libraries: &Libraries) -> std::result::Result<Unit, String> {
        match self {
            Self::Qnn(unit) => Ok(unit.unwrap_or(Unit::Htp)),
            Self::Cpu => Err("the CPU was asked for".into()),
            Self::Auto if !libraries.qnn.on_arm => Err("this machine has no NPU".into()),
            Self::Auto => match Driver::open(&libraries.qnn, Unit::Htp) {
                Ok(_) => Ok(Unit::Htp),
                Err(error) => Err(format!("no NPU was found: {error}")),
            },
        }
    }
}
