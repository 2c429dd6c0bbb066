//! Slow work that is no request: compiling, finding devices and freeing. Each gets a thread, so
//! that none holds up a worker or another compile.

use std::sync::Arc;

use super::Promise;
use crate::error::{Result, contain_panic};
use crate::process::threads::detach;

/// Settles `promise` with what `work` returns, or drops that if it was settled meanwhile.
pub fn run<T: Send + 'static>(
    promise: &Arc<Promise<T>>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) {
    let kept = promise.clone();
    if let Err(no_thread) = detach(move || _ = kept.settle(contain_panic(work))) {
        promise.settle(Err(no_thread));
    }
}

pub fn start<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Arc<Promise<T>> {
    let promise = Arc::default();
    run(&promise, work);
    promise
}
