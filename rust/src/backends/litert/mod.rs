//! TFLite models on LiteRT's C library.

mod executable;
mod handles;
mod instance;
mod sys;

use std::ffi::c_char;
use std::ptr::null;

pub use executable::Tflite;

use super::Location;
use super::library::{Library, Started, c_text};
use crate::error::Result;

const BACKEND: &str = "litert";

pub struct Engine {
    api: sys::Functions,
    pub library: String,
    /// The version of the runtime ABI; the library tells no other.
    pub version: String,
}

impl Engine {
    pub fn open(location: &Location) -> Result<&'static Self> {
        static STARTED: Started<Engine> = Started::engines();
        STARTED.get_or_start(BACKEND, location, Self::start)
    }

    /// Signatures have changed under the same names in patch releases, and calling the wrong one
    /// aborts. So the version is checked before any other call.
    fn start(library: Library) -> Result<Self> {
        type GetVersion = unsafe extern "C" fn(*mut *const c_char) -> sys::Status;
        let untested = |has: &str| {
            library.unusable(&format!("has {has}, which is untested; install ai-edge-litert 2.5.1"))
        };
        // SAFETY: this is the function's type; it gives a static string, or leaves null.
        let version = unsafe {
            let get_version = library.function::<GetVersion>("LiteRtGetRuntimeAbiVersion");
            let mut text = null();
            get_version.map_err(|_| untested("an ABI without a version"))?(&mut text);
            c_text(text)
        };
        if !version.starts_with(sys::TESTED_ABI) {
            return Err(untested(&format!("ABI {version}")));
        }
        // SAFETY: the ABI was just checked.
        let api = unsafe { sys::Functions::find(&library) }?;
        Ok(Self { api, library: library.path, version })
    }
}
