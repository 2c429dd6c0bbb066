//! Named numbers that tests read and write. `F` is the name of a driver's function.
//!
//! | Number | Meaning |
//! |---|---|
//! | `hold.F` | While not 0, calls wait before they are forwarded |
//! | `delay_us.F` | Calls sleep first |
//! | `error.F` | Calls return this code instead |
//! | `fail_from`, `fail_to`, `fail_with` | The calls of any function with these numbers return this code. One that frees still does |
//! | `restarts` | Raising it kills all that is loaded, whose runs then report a lost device |
//! | `calls` | Calls of all functions, which it numbers from 1 |
//! | `calls.F`, `inside.F`, `peak.F` | Calls in all, now, and the most at once |
//! | `busy_us.F` | The time that calls have taken, without holds |
//! | `input.N`, `output.N` | Where the last run had that tensor: the inode of its file, or its address |

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::os::unix::fs::MetadataExt;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

pub struct Numbers(BTreeMap<String, i64>);

static NUMBERS: Mutex<Numbers> = Mutex::new(Numbers(BTreeMap::new()));
static CHANGED: Condvar = Condvar::new();

impl Numbers {
    pub fn get(&self, name: &str) -> i64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn set(&mut self, name: &str, value: i64) {
        _ = if value == 0 { self.0.remove(name) } else { self.0.insert(name.into(), value) };
    }

    pub fn add(&mut self, name: &str, change: i64) -> i64 {
        self.set(name, self.get(name) + change);
        self.get(name)
    }
}

pub fn numbers() -> MutexGuard<'static, Numbers> {
    NUMBERS.lock().unwrap()
}

/// When something was loaded on the device.
#[derive(Clone, Copy)]
pub struct Life(i64);

impl Life {
    pub fn now() -> Self {
        Self(numbers().get("restarts"))
    }

    pub fn goes_on(self) -> bool {
        Self::now().0 <= self.0
    }
}

pub fn file_of(fd: i32) -> i64 {
    std::fs::metadata(format!("/proc/self/fd/{fd}")).map_or(0, |file| file.ino() as i64)
}

pub fn intercept<T>(function: &str, forward: impl FnOnce() -> T, fail: impl FnOnce(i64) -> T) -> T {
    let key = |kind: &str| format!("{kind}.{function}");
    let mut state = numbers();
    state.add(&key("calls"), 1);
    let number = state.add("calls", 1);
    let is_chosen = (state.get("fail_from")..=state.get("fail_to")).contains(&number);
    let chosen = is_chosen.then(|| state.get("fail_with"));
    let peak = state.add(&key("inside"), 1).max(state.get(&key("peak")));
    state.set(&key("peak"), peak);
    let state = CHANGED.wait_while(state, |state| state.get(&key("hold")) != 0).unwrap();
    let (delay, error) = (state.get(&key("delay_us")), state.get(&key("error")));
    drop(state);
    let started = Instant::now();
    std::thread::sleep(Duration::from_micros(delay as u64));
    let frees =
        || ["free", "destroy", "deregister"].iter().any(|it| function.to_lowercase().contains(it));
    let status = match chosen {
        Some(code) if frees() => (forward(), fail(code)).1,
        Some(code) => fail(code),
        None if error != 0 => fail(error),
        None => forward(),
    };
    let mut state = numbers();
    state.add(&key("busy_us"), started.elapsed().as_micros() as i64);
    state.add(&key("inside"), -1);
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn driver_get(name: *const c_char) -> i64 {
    // SAFETY: tests pass a C string.
    numbers().get(&unsafe { CStr::from_ptr(name) }.to_string_lossy())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn driver_set(name: *const c_char, value: i64) {
    // SAFETY: tests pass a C string.
    numbers().set(&unsafe { CStr::from_ptr(name) }.to_string_lossy(), value);
    CHANGED.notify_all();
}

/// Clears everything but broken rules, and what describes live handles and calls.
#[unsafe(no_mangle)]
extern "C" fn driver_reset() {
    let lasting = ["live.", "inside.", "handle.", "violations"];
    numbers().0.retain(|name, _| lasting.iter().any(|kind| name.starts_with(kind)));
    CHANGED.notify_all();
}
