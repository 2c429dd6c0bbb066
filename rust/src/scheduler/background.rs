//! Slow work that is no request: compiling, finding devices and freeing. Each gets a thread, so
//! that none holds up a worker or another compile.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::Promise;
use crate::error::{Error, Result, contain_panic};
use crate::process::PerProcess;

/// Engines recurse over graphs, and expect the stack that a main thread has.
const STACK_BYTES: usize = 8 << 20;

static BUSY: PerProcess<AtomicUsize> = PerProcess::new();

/// Settles `promise` with what `work` returns, or drops that if it was settled meanwhile.
pub fn run<T: Send + 'static>(
    promise: &Arc<Promise<T>>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) {
    BUSY.get().fetch_add(1, SeqCst);
    let kept = promise.clone();
    let started = spawn("npuasync-task", move || {
        kept.settle(contain_panic(work));
        drop(kept);
        BUSY.get().fetch_sub(1, SeqCst);
    });
    if let Err(error) = started {
        BUSY.get().fetch_sub(1, SeqCst);
        promise.settle(Err(error));
    }
}

pub fn start<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Arc<Promise<T>> {
    let promise = Arc::default();
    run(&promise, work);
    promise
}

/// For what can take long to drop.
pub fn discard(value: impl Send + 'static) {
    start(move || {
        drop(value);
        Ok(())
    });
}

pub(super) fn is_busy() -> bool {
    BUSY.get().load(SeqCst) > 0
}

pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    match std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(body) {
        Ok(_) => Ok(()),
        Err(error) => Err(Error::device("npuasync", format!("cannot start a thread: {error}"))),
    }
}
