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

/// Before 3.14, Python ends a daemon thread with `pthread_exit`, for which glibc unwinds its stack.
/// That aborts the process if the thread is in Python code that we called. So this thread is to
/// hang instead, as it would in 3.14.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn prepare_to_call_python() {
    use std::ffi::c_void;
    use std::mem::MaybeUninit;
    type Cleanup = MaybeUninit<[usize; 4]>;
    unsafe extern "C" {
        fn _pthread_cleanup_push(
            entry: *mut Cleanup,
            handler: extern "C" fn(*mut c_void),
            argument: *mut c_void,
        );
    }
    extern "C" fn hang(_: *mut c_void) {
        // SAFETY: it may be called at any time.
        while unsafe { pyo3::ffi::Py_IsInitialized() } == 0 {
            std::thread::sleep(Duration::MAX);
        }
    }
    thread_local! {
        // A handler whose entry lies outside the stack runs before any frame is unwound.
        static ENTRY: Box<Cleanup> = {
            let mut entry = Box::new(Cleanup::uninit());
            // SAFETY: it is as large as glibc's entry, and lasts as long as the thread runs.
            unsafe { _pthread_cleanup_push(&raw mut *entry, hang, std::ptr::null_mut()) };
            entry
        };
    }
    ENTRY.try_with(|_| ()).ok();
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn prepare_to_call_python() {}
