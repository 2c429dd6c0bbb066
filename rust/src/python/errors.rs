//! Errors become exceptions, and driver log lines go to the `npuasync` logger.

use pyo3::exceptions::{PyMemoryError, PyOSError, PyTimeoutError};
use pyo3::import_exception;
use pyo3::prelude::*;

use crate::error::{Error, FailedCall};
use crate::log;

import_exception!(npuasync._errors, ModelError);
import_exception!(npuasync._errors, UnsupportedError);
import_exception!(npuasync._errors, InputError);
import_exception!(npuasync._errors, DeviceError);
import_exception!(npuasync._errors, DeviceLostError);
import_exception!(npuasync._errors, OverloadedError);
import_exception!(npuasync._errors, ClosedError);
import_exception!(npuasync._loops.cancelled, FutureCancelled);

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let text = error.to_string();
        match error {
            Error::Model(_) => ModelError::new_err(text),
            Error::Unsupported(_) => UnsupportedError::new_err(text),
            Error::Input(_) => InputError::new_err(text),
            Error::Overloaded { .. } => OverloadedError::new_err(text),
            Error::Closed(_) => ClosedError::new_err(text),
            Error::OutOfMemory { .. } => PyMemoryError::new_err(text),
            Error::Timeout => PyTimeoutError::new_err(text),
            Error::Cancelled => FutureCancelled::new_err(text),
            // `OSError` picks its subclass by the code, which on Windows is the fourth argument.
            Error::File { path, os_code, message } => {
                let reason = message.split(" (os error").next().unwrap_or_default().to_owned();
                PyOSError::new_err((os_code, reason, path.into_os_string(), os_code))
            }
            Error::Device(fault) => {
                let call = fault.call.map(|FailedCall { name, .. }| name);
                let (code, code_name) = fault.call.map(|call| (call.code, call.code_name)).unzip();
                let arguments = (text, fault.backend, call, code, code_name, fault.log);
                if fault.lost {
                    DeviceLostError::new_err(arguments)
                } else {
                    DeviceError::new_err(arguments)
                }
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
