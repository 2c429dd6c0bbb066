//! A QNN backend, system library and `libcdsprpc` for tests.
//!
//! It forwards to the library that `QNN_SHIM_BACKEND` names, and to the `libQnnSystem.so` beside
//! that. On the way it counts calls and handles, and holds, delays or fails calls as told through
//! `driver-control`. Offsets are taken from Qualcomm's headers, not from the declarations under test.
//!
//! Beside the numbers of `driver-control`, where `F` is a name such as `graphExecute`:
//!
//! | Set | Meaning |
//! |---|---|
//! | `info_version` | Binary and graph info are given in version 1 or 2 |
//! | `per_axis` | Each graph's first input gets per-axis quantization in this encoding, 1 or 3 |
//! | `backend_id`, `api_minor` | What the provider claims to be |
//! | `other_sdk` | It claims another build id |
//! | `corrupt` | The last output is 1: zeroed, 2: given a NaN, 3: given an infinity, 4: shifted |
//! | `fatal` | A run whose first input begins with this 32-bit number restarts the device |
//! | `unfinished.T` | A graph with a node of type `T` fails to finalize, and the log names the node |
//! | `tanh_for.T` | A node of type `T` is compiled as a tanh |
//!
//! | Get | Meaning |
//! |---|---|
//! | `live.context`, `live.system`, `live.backend`, `live.device`, `live.log` | Handles not yet freed |
//! | `nodes.T` | Nodes of type `T` that were added to graphs |
//! | `live.vote`, `corner` | Power votes not yet withdrawn, and the voltage that the last asked for |
//! | `seen.N` | The first four bytes of the first input of execution N, read after any hold |
//! | `live.rpcmem`, `live.registration` | Memory that FastRPC knows, and its handles in contexts |
//! | `violations` | Frees of what is running or still registered, and runs of what is freed |

mod backend;
mod compiler;
mod memory;
mod power;
mod system;

use std::ffi::c_void;
use std::path::{Path, PathBuf};

use driver_control::numbers;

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

/// Puts a function in word `$word` of a provider that goes through `driver_control::intercept`. In
/// `$body`, `$forward()` calls the real one, which `REAL` holds.
macro_rules! intercept {
    ($provider:ident[$word:expr] = $name:ident($($argument:ident: $type:ty),*) |$forward:ident| $body:expr) => {{
        type Function = unsafe extern "C" fn($($type),*) -> Status;
        static REAL: std::sync::OnceLock<Function> = std::sync::OnceLock::new();
        unsafe extern "C" fn wrapper($($argument: $type),*) -> Status {
            // SAFETY: the arguments are those of the real function, and go to it unchanged.
            crate::forward_or_fail(stringify!($name), || unsafe {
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

/// Adds `change` to the live handles of a kind if `status` is success, and passes it on.
fn count_handle(kind: &str, change: i64, status: Status) -> Status {
    numbers().add(&format!("live.{kind}"), if status == 0 { change } else { 0 });
    status
}

fn forward_or_fail(function: &str, forward: impl FnOnce() -> Status) -> Status {
    driver_control::intercept(function, forward, |code| {
        backend::log_error(&format!("the shim failed {function}"));
        code as Status
    })
}
