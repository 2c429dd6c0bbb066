//! Every failure as a value. Each variant is one Python exception type.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
pub enum Error {
    Model(String),
    Unsupported(String),
    Input(String),
    Device(Box<Fault>),
    Overloaded { limit: usize },
    Closed(&'static str),
    OutOfMemory { bytes: usize },
    File { path: PathBuf, os_code: Option<i32>, message: String },
    Timeout,
    Cancelled,
}

/// A driver that is absent or has failed.
#[derive(Clone, Debug, Default)]
pub struct Fault {
    pub backend: &'static str,
    pub message: String,
    pub call: Option<FailedCall>,
    pub log: Vec<String>,
    /// The device restarted, and its handles are dead.
    pub lost: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct FailedCall {
    pub name: &'static str,
    pub code: i64,
    pub code_name: &'static str,
}

impl Error {
    pub fn device(backend: &'static str, message: impl Into<String>) -> Self {
        Fault { backend, message: message.into(), ..Fault::default() }.into()
    }

    pub fn file(path: &Path, error: &std::io::Error) -> Self {
        Self::File { path: path.into(), os_code: error.raw_os_error(), message: error.to_string() }
    }

    /// Says which input an input error is about.
    pub fn in_input(self, name: &str) -> Self {
        match self {
            Self::Input(text) => Self::Input(format!("input {name:?}: {text}")),
            other => other,
        }
    }

    pub fn is_lost(&self) -> bool {
        matches!(self, Self::Device(fault) if fault.lost)
    }

    /// The status of the driver call that failed, if one did.
    pub fn code(&self) -> Option<i64> {
        match self {
            Self::Device(fault) => fault.call.map(|call| call.code),
            _ => None,
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Device(Box::new(fault))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Model(text) | Self::Unsupported(text) | Self::Input(text) => f.write_str(text),
            Self::Device(fault) => fault.fmt(f),
            Self::Overloaded { limit } => write!(f, "the queue is full (max_queue={limit})"),
            Self::Closed(text) => f.write_str(text),
            Self::OutOfMemory { bytes } => write!(f, "cannot allocate {bytes} bytes"),
            Self::File { path, message, .. } => write!(f, "{path:?}: {message}"),
            Self::Timeout => f.write_str("the request missed its deadline"),
            Self::Cancelled => f.write_str("the request was cancelled"),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(FailedCall { name, code, code_name }) = self.call {
            write!(f, "{}: {name} failed with {code} ({code_name})", self.backend)?;
            if !self.message.is_empty() {
                f.write_str(": ")?;
            }
        }
        f.write_str(&self.message)?;
        self.log.iter().try_for_each(|line| write!(f, "\n  {line}"))
    }
}

/// Runs `work`, turning a panic into an error so that its thread and its caller both go on.
pub fn contain_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("unknown cause");
        Err(Error::device("npuasync", format!("internal error: {text}")))
    })
}
