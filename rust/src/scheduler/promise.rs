//! An outcome that is decided exactly once: by a worker, a deadline or a cancellation.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::spin::Backoff;
use crate::error::{Error, Result};

pub struct Promise<T> {
    signal: Signal,
    outcome: Mutex<Option<Result<T>>>,
}

/// The part of a promise that waiting needs.
#[derive(Default)]
pub struct Signal {
    settled: AtomicBool,
    wakers: Mutex<SmallVec<[Waker; 1]>>,
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        Self { signal: Signal::default(), outcome: Mutex::new(None) }
    }
}

impl<T> Promise<T> {
    pub fn signal(&self) -> &Signal {
        &self.signal
    }

    /// Tells whether this outcome was the first. A later one is dropped, but wakes listeners
    /// again: that is how a loop learns that a driver has let go of an abandoned request's inputs.
    pub fn settle(&self, outcome: Result<T>) -> bool {
        self.settle_noting(outcome, |_| {})
    }

    /// `note` sees the outcome if it is the first, before any listener can.
    pub fn settle_noting(&self, outcome: Result<T>, note: impl FnOnce(&Result<T>)) -> bool {
        let mut slot = self.outcome.lock();
        let first = !self.signal.is_settled();
        if first {
            note(slot.insert(outcome));
            self.signal.settled.store(true, Ordering::Release);
        }
        drop(slot);
        // Woken outside the lock, since the woken thread may take over this core at once.
        let wakers = self.signal.wakers.lock().clone();
        wakers.into_iter().for_each(Waker::wake);
        first
    }

    /// The value moves out, once; an error stays. `None` before it is settled, and after that move.
    pub fn take(&self) -> Option<Result<T>> {
        let mut slot = self.outcome.lock();
        match &*slot {
            Some(Err(error)) => Some(Err(error.clone())),
            _ => slot.take(),
        }
    }

    pub fn is_cancelled(&self) -> bool {
        matches!(*self.outcome.lock(), Some(Err(Error::Cancelled)))
    }
}

impl Signal {
    pub fn is_settled(&self) -> bool {
        self.settled.load(Ordering::Acquire)
    }

    /// Wakes `waker` at least once after the promise is settled.
    pub fn listen(&self, waker: Waker) {
        let mut wakers = self.wakers.lock();
        let due = self.is_settled().then(|| waker.clone());
        if !wakers.iter().any(|known| known.will_wake(&waker)) {
            wakers.push(waker);
        }
        drop(wakers);
        due.into_iter().for_each(Waker::wake);
    }

    /// Blocks for at most `limit`, spinning first if the outcome is `imminent`.
    pub fn wait(&self, limit: Duration, imminent: bool) -> bool {
        thread_local! {
            static WAKER: Waker = Arc::new(Unpark(std::thread::current())).into();
            static BACKOFF: RefCell<Backoff> = RefCell::default();
        }
        if imminent && BACKOFF.with_borrow_mut(|backoff| backoff.spin_until(|| self.is_settled())) {
            return true;
        }
        let end = Instant::now() + limit;
        self.listen(WAKER.with(Waker::clone));
        while !self.is_settled() {
            let Some(left) = end.checked_duration_since(Instant::now()) else { return false };
            std::thread::park_timeout(left);
        }
        true
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
