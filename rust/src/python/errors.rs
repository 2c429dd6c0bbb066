//! Errors become exceptions, and driver log lines go to the `npuasync` logger.

use std::convert::identity;

use pyo3::PyErrArguments;
use pyo3::exceptions::{PyMemoryError, PyOSError, PyTimeoutError};
use pyo3::prelude::*;

use crate::error::{Error, FailedCall};
use crate::log;

const OURS: &str = "npuasync._errors";

/// Looks its class up each time: a static would have to be filled on import, asyncio's too.
pub fn exception(module: &str, class: &str, arguments: impl PyErrArguments + 'static) -> PyErr {
    Python::attach(|py| {
        let class = py.import(module)?.getattr(class)?.cast_into()?;
        Ok(PyErr::from_type(class, arguments))
    })
    .unwrap_or_else(identity)
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let text = error.to_string();
        match error {
            Error::Model(_) => exception(OURS, "ModelError", text),
            Error::Unsupported(_) => exception(OURS, "UnsupportedError", text),
            Error::Input(_) => exception(OURS, "InputError", text),
            Error::Overloaded { .. } => exception(OURS, "OverloadedError", text),
            Error::Closed(_) => exception(OURS, "ClosedError", text),
            Error::OutOfMemory { .. } => PyMemoryError::new_err(text),
            Error::Timeout => PyTimeoutError::new_err(text),
            Error::Cancelled => exception("npuasync._loops.cancelled", "FutureCancelled", text),
            // `OSError` picks its subclass by the code, which on Windows is the fourth argument.
            Error::File { path, os_code, message } => {
                let reason = message.split(" (os error").next().unwrap_or_default().to_owned();
                PyOSError::new_err((os_code, reason, path.into_os_string(), os_code))
            }
            Error::Device(fault) => {
                let call = fault.call.map(|FailedCall { name, .. }| name);
                let (code, code_name) = fault.call.map(|call| (call.code, call.code_name)).unzip();
                let arguments = (text, fault.backend, call, code, code_name, fault.log);
                exception(
                    OURS,
                    if fault.lost { "DeviceLostError" } else { "DeviceError" },
                    arguments,
                )
            }
        }
    }
}

/// Without a handler the lines are dropped, where `logging` would print the graver ones.
pub fn forward_logs(py: Python) -> PyResult<()> {
    let lines = log::take_unforwarded();
    if lines.is_empty() || !py.import("sys")?.getattr("modules")?.contains("logging")? {
        return Ok(());
    }
    let logger = py.import("logging")?.call_method1("getLogger", ("npuasync",))?;
    if logger.call_method0("hasHandlers")?.is_truthy()? {
        for line in lines {
            logger.call_method1("log", (line.level as u8, "%s: %s", line.backend, line.text))?;
        }
    }
    Ok(())
}
