//! Sends to the log what a library prints through C's `stdout` and `stderr`.
//!
//! Redirecting the descriptors would also swallow what Python prints meanwhile, and a subprocess
//! started then would keep the redirection. glibc lets a program swap the stream variables
//! instead; elsewhere nothing is captured.

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn capture<T>(_backend: &'static str, call: impl FnOnce() -> T) -> T {
    call()
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub use glibc::capture;

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod glibc {
    use std::cell::RefCell;
    use std::ffi::{c_char, c_void};
    use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

    use libc::FILE;

    use crate::log::{self, Level};
    use crate::sync::Mutex;

    #[repr(C)]
    struct CookieFunctions {
        read: usize,
        write: unsafe extern "C" fn(*mut c_void, *const c_char, usize) -> isize,
        seek: usize,
        close: usize,
    }

    unsafe extern "C" {
        safe static stdout: AtomicPtr<FILE>;
        safe static stderr: AtomicPtr<FILE>;
        fn fopencookie(cookie: *mut c_void, mode: *const c_char, io: CookieFunctions) -> *mut FILE;
    }

    thread_local! {
        static PRINTED: RefCell<Option<Vec<u8>>> = const { RefCell::new(None) };
    }

    struct Swap {
        /// The streams that are not in the variables now. Never closed: a library may keep one.
        spare: [AtomicPtr<FILE>; 2],
        captures: usize,
    }

    static SWAP: Mutex<Swap> = Mutex::new(Swap {
        spare: [const { AtomicPtr::new(std::ptr::null_mut()) }; 2],
        captures: 0,
    });

    /// Runs `call`, logging what it prints. Other threads' output passes through.
    pub fn capture<T>(backend: &'static str, call: impl FnOnce() -> T) -> T {
        PRINTED.set(Some(Vec::new()));
        count_capture(1);
        let _ends_even_in_a_panic = Capture(backend);
        call()
    }

    struct Capture(&'static str);

    impl Drop for Capture {
        fn drop(&mut self) {
            count_capture(-1);
            let printed = PRINTED.take().unwrap_or_default();
            log::write(self.0, Level::Debug, &String::from_utf8_lossy(&printed));
        }
    }

    /// Swaps the streams for the first capture and back after the last.
    fn count_capture(change: isize) {
        let mut swap = SWAP.lock();
        let before = swap.captures;
        swap.captures = before.wrapping_add_signed(change);
        if before == 0 || swap.captures == 0 {
            for (variable, spare) in [&stdout, &stderr].into_iter().zip(&mut swap.spare) {
                let spare = spare.get_mut();
                if spare.is_null() {
                    *spare = stand_in(variable.load(SeqCst));
                }
                *spare = variable.swap(*spare, SeqCst);
            }
        }
    }

    fn stand_in(original: *mut FILE) -> *mut FILE {
        let functions = CookieFunctions { read: 0, write, seek: 0, close: 0 };
        // SAFETY: `write` takes its cookie for the original stream.
        let stream = unsafe { fopencookie(original.cast(), c"w".as_ptr(), functions) };
        if stream.is_null() {
            return original;
        }
        // SAFETY: the stream is new. Unbuffered, it calls `write` on the thread that prints.
        unsafe { libc::setvbuf(stream, std::ptr::null_mut(), libc::_IONBF, 0) };
        stream
    }

    unsafe extern "C" fn write(original: *mut c_void, text: *const c_char, len: usize) -> isize {
        // SAFETY: glibc passes `len` bytes.
        let bytes = unsafe { std::slice::from_raw_parts(text.cast(), len) };
        let keep = |printed: &RefCell<Option<Vec<u8>>>| {
            printed.borrow_mut().as_mut().map(|printed| printed.extend_from_slice(bytes))
        };
        if let Ok(Some(())) = PRINTED.try_with(keep) {
            return len as isize;
        }
        // SAFETY: the cookie is the stream that this one stands in for.
        unsafe { libc::fwrite(text.cast(), 1, len, original.cast()) as isize }
    }
}
