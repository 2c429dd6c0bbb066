//! The end of the process. Vendor libraries crash if their destructors run under a live call,
//! and drivers also if they run in a forked child.

use std::time::Duration;

use crate::backends::has_inherited_a_driver;
use crate::scheduler::wind_down;

const PATIENCE: Duration = Duration::from_secs(if cfg!(target_env = "gnu") { 2 } else { 30 });

/// The hook runs after the interpreter is gone, so no new work can come, and before C's `exit`.
pub fn register() {
    // SAFETY: the hook does not touch Python.
    unsafe { pyo3::ffi::Py_AtExit(Some(wait_for_drivers)) };
}

extern "C" fn wait_for_drivers() {
    if !wind_down(PATIENCE) || has_inherited_a_driver() {
        skip_destructors();
    }
}

/// Only glibc tells an exit handler the status. The handler added last runs first.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn skip_destructors() {
    use std::ffi::{c_int, c_void};
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn leave(status: c_int, _: *mut c_void) {
        // SAFETY: both may be called at any time.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(status)
        }
    }
    // SAFETY: the handler ignores its argument.
    unsafe { on_exit(leave, std::ptr::null_mut()) };
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn skip_destructors() {}
