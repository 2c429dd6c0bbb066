//! Named numbers that tests read and write. `F` is the name of a QNN function.
//!
//! | Set | Meaning |
//! |---|---|
//! | `hold.F` | While not 0, calls wait before they are forwarded |
//! | `delay_us.F` | Calls sleep first |
//! | `error.F` | Calls log a line and return this code instead |
//! | `info_version` | Binary and graph info are given in version 1 or 2 |
//! | `per_axis` | Each graph's first input gets per-axis quantization in this encoding, 1 or 3 |
//! | `backend_id`, `api_minor` | What the provider claims to be |
//! | `other_sdk` | It claims another build id |
//! | `corrupt` | The last output is 1: zeroed, 2: given a NaN, 3: given an infinity, 4: shifted |
//! | `unfinished.T` | A graph with a node of type `T` fails to finalize, and the log names the node |
//! | `tanh_for.T` | A node of type `T` is compiled as a tanh |
//!
//! | Get | Meaning |
//! |---|---|
//! | `calls.F`, `inside.F`, `peak.F` | Calls in all, now, and the most at once |
//! | `live.context`, `live.system`, `live.backend`, `live.log` | Handles not yet freed |
//! | `nodes.T` | Nodes of type `T` that were added to graphs |
//! | `live.vote`, `corner` | Power votes not yet withdrawn, and the voltage that the last asked for |
//! | `seen.N` | The first four bytes of the first input of execution N, read after any hold |
//! | `violations` | Frees of a context that is running, and runs of a freed one |

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

use crate::Status;

pub struct Numbers(BTreeMap<String, i64>);

static NUMBERS: Mutex<Numbers> = Mutex::new(Numbers(BTreeMap::new()));
static CHANGED: Condvar = Condvar::new();

impl Numbers {
    pub fn get(&self, name: &str) -> i64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn set(&mut self, name: &str, value: i64) {
        self.0.insert(name.into(), value);
    }

    pub fn add(&mut self, name: &str, change: i64) -> i64 {
        self.set(name, self.get(name) + change);
        self.get(name)
    }
}

pub fn numbers() -> MutexGuard<'static, Numbers> {
    NUMBERS.lock().unwrap()
}

pub fn intercept(function: &str, forward: impl FnOnce() -> Status) -> Status {
    let key = |kind: &str| format!("{kind}.{function}");
    let mut state = numbers();
    state.add(&key("calls"), 1);
    let peak = state.add(&key("inside"), 1).max(state.get(&key("peak")));
    state.set(&key("peak"), peak);
    let state = CHANGED.wait_while(state, |state| state.get(&key("hold")) != 0).unwrap();
    let (delay, error) = (state.get(&key("delay_us")), state.get(&key("error")));
    drop(state);
    std::thread::sleep(Duration::from_micros(delay as u64));
    if error != 0 {
        crate::backend::log_error(&format!("the shim failed {function}"));
    }
    let status = if error == 0 { forward() } else { error as Status };
    numbers().add(&key("inside"), -1);
    status
}

/// Adds `change` to the live handles of a kind if `status` is success, and passes it on.
pub fn count_handle(kind: &str, change: i64, status: Status) -> Status {
    numbers().add(&format!("live.{kind}"), if status == 0 { change } else { 0 });
    status
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_shim_get(name: *const c_char) -> i64 {
    // SAFETY: tests pass a C string.
    numbers().get(&unsafe { CStr::from_ptr(name) }.to_string_lossy())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_shim_set(name: *const c_char, value: i64) {
    // SAFETY: tests pass a C string.
    numbers().set(&unsafe { CStr::from_ptr(name) }.to_string_lossy(), value);
    CHANGED.notify_all();
}

/// Clears everything but what describes live handles and calls.
#[unsafe(no_mangle)]
pub extern "C" fn qnn_shim_reset() {
    let lasting = ["live.", "inside.", "handle."];
    numbers().0.retain(|name, _| lasting.iter().any(|kind| name.starts_with(kind)));
    CHANGED.notify_all();
}
