//! An outcome that is decided exactly once: by a worker, a deadline or a cancellation.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::Thread;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::spin::Backoff;
use crate::error::{Error, Result};
use crate::sync::{AtomicBool, Mutex};

/// Hears of an outcome in two steps, so that a whole batch can be posted before a thread wakes and
/// perhaps takes over the core.
pub trait Listener: Send + Sync {
    /// Tells whether `wake` is needed.
    fn post(&self) -> bool {
        true
    }
    fn wake(&self);
}

pub type Listeners = SmallVec<Arc<dyn Listener>, 1>;

pub struct Promise<T> {
    signal: Signal,
    outcome: Mutex<Option<Result<T>>>,
}

/// The part of a promise that waiting needs.
#[derive(Default)]
pub struct Signal {
    settled: AtomicBool,
    listeners: Mutex<Listeners>,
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
        let (first, listeners) = self.post(outcome, |_| {});
        listeners.iter().for_each(|listener| listener.wake());
        first
    }

    /// `settle`, but the listeners are still to be woken. `note` sees the outcome if it is the
    /// first, before any of them can.
    pub(super) fn post(
        &self,
        outcome: Result<T>,
        note: impl FnOnce(&Result<T>),
    ) -> (bool, Listeners) {
        let mut slot = self.outcome.lock();
        let first = !self.signal.is_settled();
        if first {
            note(slot.insert(outcome));
            self.signal.settled.store(true, Ordering::Release);
        }
        drop(slot);
        let listeners =
            self.signal.listeners.lock().iter().filter(|it| it.post()).cloned().collect();
        (first, listeners)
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

    /// `listener` hears at least once after the promise is settled.
    pub fn listen(&self, listener: Arc<dyn Listener>) {
        let mut listeners = self.listeners.lock();
        let due = self.is_settled().then(|| listener.clone());
        if !listeners.iter().any(|known| Arc::ptr_eq(known, &listener)) {
            listeners.push(listener);
        }
        drop(listeners);
        due.filter(|listener| listener.post()).inspect(|listener| listener.wake());
    }

    /// Blocks for at most `limit`, spinning first if the outcome is `imminent`.
    pub fn wait(&self, limit: Duration, imminent: bool) -> bool {
        thread_local! {
            static THREAD: Arc<Thread> = std::thread::current().into();
            static BACKOFF: RefCell<Backoff> = RefCell::default();
        }
        if imminent && BACKOFF.with_borrow_mut(|backoff| backoff.spin_until(|| self.is_settled())) {
            return true;
        }
        let end = Instant::now() + limit;
        self.listen(THREAD.with(Arc::clone));
        while !self.is_settled() {
            let Some(left) = end.checked_duration_since(Instant::now()) else { return false };
            std::thread::park_timeout(left);
        }
        true
    }
}

impl Listener for Thread {
    fn wake(&self) {
        self.unpark();
    }
}
