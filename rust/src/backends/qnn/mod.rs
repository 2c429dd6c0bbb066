//! Qualcomm's QNN libraries: compiling graphs to context binaries, and running those.

mod accelerator;
mod binary;
mod compiler;
mod context;
mod driver;
mod emulator;
mod executable;
mod lower;
mod memory;
mod names;
mod operations;
mod power;
mod profile;
mod sys;
mod writer;

pub use accelerator::Qnn;
pub use context::Context;
pub use driver::Driver;
pub use executable::Compiled;
pub use power::Voter;

use super::Location;
use crate::error::{FailedCall, Fault, Result};
use crate::log;

pub const BACKEND: &str = "qnn";

/// Which of QNN's backend libraries. The values are QNN's backend ids.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Htp = 6,
    Gpu = 4,
    Cpu = 3,
}

impl Unit {
    pub const ALL: [Self; 3] = [Self::Htp, Self::Gpu, Self::Cpu];

    pub fn device_id(self) -> &'static str {
        match self {
            Self::Htp => "qnn:htp",
            Self::Gpu => "qnn:gpu",
            Self::Cpu => "qnn:cpu",
        }
    }
}

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Libraries {
    pub htp: Location,
    pub gpu: Location,
    pub cpu: Location,
    pub system: Location,
    pub fast_rpc: Location,
    /// On any other host than Arm, the HTP library is an emulator.
    pub on_arm: bool,
    /// Where the DSP looks for its skeleton files, and which were found.
    pub skeletons: String,
}

/// Calls a function of a table, and turns its status into a result.
macro_rules! call {
    ($table:expr, $function:ident($($argument:expr),*)) => {{
        let log_start = crate::log::position();
        let status = $table.$function.map(|function| function($($argument),*));
        crate::backends::qnn::check(stringify!($function), status, log_start)
    }};
}
use call;

/// `status` is `None` for a function that the library leaves out.
fn check(name: &'static str, status: Option<sys::Status>, log_start: u64) -> Result<()> {
    let code = match status {
        Some(0) => return Ok(()),
        Some(status) => (status & 0xffff) as i64,
        None => sys::NOT_SUPPORTED,
    };
    Err(Fault {
        backend: BACKEND,
        message: String::new(),
        call: Some(FailedCall { name, code, code_name: names::error_name(code) }),
        log: log::complaints_since(log_start, BACKEND),
        lost: sys::DEVICE_LOST.contains(&code),
    }
    .into())
}

/// The interfaces that a library offers.
///
/// # Safety
/// `entry` must name a function that lists providers of type `T`.
unsafe fn providers<T>(library: &super::library::Library, entry: &str) -> Result<Vec<&'static T>> {
    let (mut list, mut count) = (std::ptr::null(), 0);
    // SAFETY: by the contract above; providers are static.
    unsafe {
        let status = library.function::<sys::GetProviders<T>>(entry)?(&mut list, &mut count);
        check("getProviders", Some(status), log::position())?;
        let list = super::library::c_slice(list, count as usize);
        Ok(list.iter().filter_map(|provider| provider.as_ref()).collect())
    }
}
