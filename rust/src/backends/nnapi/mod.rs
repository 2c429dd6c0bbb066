//! Android's NNAPI. A build holds models in NNAPI's own terms, which the driver compiles on loading.

mod accelerator;
mod compiler;
mod driver;
mod executable;
mod handles;
mod lower;
mod memory;
mod operations;
mod slot;
mod sys;
mod writer;

pub use accelerator::{Nnapi, Settings};
pub use driver::Driver;

use super::Location;
use crate::error::{FailedCall, Fault, Result};

pub const BACKEND: &str = "nnapi";

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Libraries {
    pub runtime: Location,
    /// Elsewhere, no device is hardware.
    pub on_android: bool,
}

/// Calls a function, and turns its status into a result. A `later` one that is absent does nothing.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        super::check(concat!("ANeuralNetworks", stringify!($function)), ($api.$function)($($argument),*))
    };
    ($api:expr, later $function:ident($($argument:expr),*)) => {{
        let status = $api.$function.map_or(0, |function| function($($argument),*));
        super::check(concat!("ANeuralNetworks", stringify!($function)), status)
    }};
}
use call;

fn check(name: &'static str, status: sys::Status) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let (code, code_name) =
        (status.into(), sys::RESULTS.get(status as usize).unwrap_or(&"unknown"));
    let call = Some(FailedCall { name, code, code_name });
    let lost = [sys::DEAD_OBJECT, sys::UNAVAILABLE_DEVICE].contains(&code);
    Err(Fault { backend: BACKEND, call, lost, ..Fault::default() }.into())
}
