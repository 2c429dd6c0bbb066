//! OpenHarmony's NNRt. A build holds models in NNRt's own terms, which the driver compiles on
//! loading.

mod accelerator;
mod casts;
mod codes;
mod compilation;
mod compiler;
mod driver;
mod executable;
mod handles;
mod lower;
mod memory;
mod model;
mod operations;
mod sys;
mod writer;

pub use accelerator::{Nnrt, Settings};
pub use driver::Driver;

use super::Location;
use crate::error::{FailedCall, Fault, Result};

pub const BACKEND: &str = "nnrt";

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Libraries {
    pub runtime: Location,
    /// Elsewhere, no device is hardware.
    pub on_openharmony: bool,
    /// It changes with an update of the system, which a device's name does not.
    pub system_build: String,
}

/// Calls a function, and turns its status into a result.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        super::check(concat!("OH_NN", stringify!($function)), ($api.$function)($($argument),*))
    };
}
use call;

fn check(name: &'static str, status: sys::Status) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let (code, code_name) =
        (status.into(), sys::RESULTS.get(status as usize).unwrap_or(&"unknown"));
    let (call, lost) =
        (Some(FailedCall { name, code, code_name }), sys::UNAVAILABLE_DEVICE.contains(&code));
    Err(Fault { backend: BACKEND, call, lost, ..Fault::default() }.into())
}
