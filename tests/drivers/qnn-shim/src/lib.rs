//! A QNN backend and system library for tests.
//!
//! It forwards to the library that `QNN_SHIM_BACKEND` names, and to the `libQnnSystem.so` beside
//! that. On the way it counts calls and handles, and holds, delays or fails calls as told through
//! `control`. Offsets are taken from Qualcomm's headers, not from the declarations under test.

mod backend;
mod compiler;
mod control;
mod power;
mod system;

use std::ffi::c_void;
use std::path::{Path, PathBuf};

type Pointer = *mut c_void;
type Status = u64;

/// A provider struct as words: a header, then the function table.
struct Provider(&'static mut [usize]);

impl Provider {
    fn copy(library: &Path, entry: &str, words: usize) -> Self {
        type GetProviders = unsafe extern "C" fn(*mut *const *const usize, *mut u32) -> Status;
        // SAFETY: the tests name a real QNN library, whose first provider has `words` words.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(library).unwrap()));
            let (mut list, mut count) = (std::ptr::null(), 0);
            assert_eq!(library.get::<GetProviders>(entry).unwrap()(&mut list, &mut count), 0);
            Self(std::slice::from_raw_parts(*list, words).to_vec().leak())
        }
    }

    unsafe fn offer(self, list: *mut *const *const usize, count: *mut u32) -> Status {
        // SAFETY: the caller of `getProviders` passes two out-pointers.
        unsafe { (*list, *count) = (Box::leak(Box::new(self.0.as_ptr())), 1) };
        0
    }
}

fn real_backend() -> PathBuf {
    std::env::var_os("QNN_SHIM_BACKEND").expect("QNN_SHIM_BACKEND names the emulator").into()
}

/// Puts a function in word `$word` of a provider that goes through `control::intercept`. In
/// `$body`, `$forward()` calls the real one, which `REAL` holds.
macro_rules! intercept {
    ($provider:ident[$word:expr] = $name:ident($($argument:ident: $type:ty),*) |$forward:ident| $body:expr) => {{
        type Function = unsafe extern "C" fn($($type),*) -> Status;
        static REAL: std::sync::OnceLock<Function> = std::sync::OnceLock::new();
        unsafe extern "C" fn wrapper($($argument: $type),*) -> Status {
            // SAFETY: the arguments are those of the real function, and go to it unchanged.
            crate::control::intercept(stringify!($name), || unsafe {
                let $forward = || REAL.get().unwrap()($($argument),*);
                $body
            })
        }
        // SAFETY: this word of the table holds a function of this type.
        REAL.get_or_init(|| unsafe { std::mem::transmute::<usize, Function>($provider.0[$word]) });
        $provider.0[$word] = wrapper as Function as usize;
    }};
}
use intercept;

/// The `T` that lies `offset` bytes into a C struct.
fn member<T>(base: Pointer, offset: usize) -> *mut T {
    base.wrapping_byte_add(offset).cast()
}
