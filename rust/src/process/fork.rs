//! A forked child inherits every lock that a library holds at that moment, and none of the threads
//! that would release them. So a fork waits until the CPU engines are loading nothing.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::PerProcess;
use crate::sync::{Condvar, Mutex, MutexGuard, unpoisoned};

const PATIENCE: Duration = Duration::from_secs(30);

static GENERATION: AtomicUsize = AtomicUsize::new(0);
/// Whether the latest fork gave up waiting, and whether one that led to this process did.
static GAVE_UP: AtomicBool = AtomicBool::new(false);
static IS_TORN: AtomicBool = AtomicBool::new(false);
static GATE: PerProcess<(Mutex<Gate>, Condvar)> = PerProcess::new();

static STARTING_A_THREAD: Mutex<()> = Mutex::new(());

#[derive(Default)]
struct Gate {
    forks: usize,
    sections: usize,
}

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// How many forks lie between the process that imported us and this one.
pub fn generation() -> usize {
    GENERATION.load(Relaxed)
}

/// Whether this process may have inherited a locked engine.
pub fn is_torn() -> bool {
    IS_TORN.load(Relaxed)
}

/// No fork happens while it lives.
pub struct Section {
    is_outermost: bool,
}

impl Section {
    pub fn enter() -> Self {
        let is_outermost = !IS_INSIDE.replace(true);
        if is_outermost {
            let (gate, changed) = GATE.get();
            unpoisoned(changed.wait_while(gate.lock(), |gate| gate.forks > 0)).sections += 1;
        }
        Self { is_outermost }
    }
}

impl Drop for Section {
    fn drop(&mut self) {
        if self.is_outermost {
            IS_INSIDE.set(false);
            let (gate, changed) = GATE.get();
            gate.lock().sections -= 1;
            changed.notify_all();
        }
    }
}

/// When glibc reuses a stack, it frees the old thread's variables and only then forgets them. A
/// child that is forked in between frees them again.
///
/// This is no `Section`, as a thread that has the GIL must not wait for a fork that needs it.
pub fn starting_a_thread() -> MutexGuard<'static, ()> {
    STARTING_A_THREAD.lock()
}

/// Makes the system call wait for `starting_a_thread`.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn register() {
    thread_local! {
        static HELD: Cell<Option<MutexGuard<'static, ()>>> = const { Cell::new(None) };
    }
    extern "C" fn hold() {
        HELD.set(Some(starting_a_thread()));
    }
    extern "C" fn release() {
        HELD.take();
    }
    // SAFETY: Python never unloads an extension.
    unsafe { libc::pthread_atfork(Some(hold), Some(release), Some(release)) };
}

pub fn before() {
    let (gate, changed) = GATE.get();
    let mut gate = gate.lock();
    gate.forks += 1;
    let waited = changed.wait_timeout_while(gate, PATIENCE, |gate| gate.sections > 0);
    GAVE_UP.store(unpoisoned(waited).1.timed_out(), Relaxed);
}

pub fn after_in_parent() {
    let (gate, changed) = GATE.get();
    gate.lock().forks -= 1;
    changed.notify_all();
}

pub fn after_in_child() {
    GENERATION.fetch_add(1, Relaxed);
    IS_TORN.fetch_or(GAVE_UP.load(Relaxed), Relaxed);
}
