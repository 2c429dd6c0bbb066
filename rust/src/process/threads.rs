//! Our threads. The end of the process waits for those that may be inside a vendor library.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use super::{PerProcess, fork};
use crate::error::{Error, Result};
use crate::sync::Mutex;

/// Engines recurse over graphs, and expect the stack that a main thread has.
const STACK_BYTES: usize = 8 << 20;

static BUSY: PerProcess<AtomicUsize> = PerProcess::new();

struct Busy;

impl Drop for Busy {
    fn drop(&mut self) {
        BUSY.get().fetch_sub(1, SeqCst);
    }
}

fn builder(name: &str) -> thread::Builder {
    thread::Builder::new().name(name.into()).stack_size(STACK_BYTES)
}

pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    // If it cannot start, `body` is dropped only after the lock, as that may start another.
    let body = Arc::new(Mutex::new(Some(body)));
    let (handed, no_fork) = (body.clone(), fork::starting_a_thread());
    let started = builder(name).spawn(move || handed.lock().take().map(|body| body()));
    drop(no_fork);
    match started {
        Ok(_) => Ok(()),
        Err(error) => Err(Error::device("npuasync", format!("cannot start a thread: {error}"))),
    }
}

/// Does `work` on a thread of its own, so that it holds up nothing else, even if it hangs.
pub fn detach(work: impl FnOnce() + Send + 'static) -> Result<()> {
    BUSY.get().fetch_add(1, SeqCst);
    let busy = Busy;
    spawn("npuasync-task", move || {
        work();
        drop(busy);
    })
}

/// Does both and waits for both: at once, if a thread can start.
pub fn beside<T>(chore: impl Fn() + Sync, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let no_fork = fork::starting_a_thread();
        let has_started = builder("npuasync-task").spawn_scoped(scope, &chore).is_ok();
        drop(no_fork);
        if !has_started {
            chore();
        }
        work()
    })
}

/// For what can take long to drop.
pub fn discard(value: impl Send + 'static) {
    detach(move || drop(value)).ok();
}

/// Whether any detached work has not ended.
pub fn is_busy() -> bool {
    BUSY.get().load(SeqCst) > 0
}
