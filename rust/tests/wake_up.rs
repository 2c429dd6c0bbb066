//! The handshakes by which a result reaches its caller, in every interleaving that loom can find.
//!
//! The scheduler's own files are compiled here, over loom's locks.

#![expect(dead_code, reason = "the files have more than the handshakes")]

#[path = "../src/scheduler/mailbox.rs"]
mod mailbox;
#[path = "../src/scheduler/promise.rs"]
mod promise;
#[path = "../src/scheduler/spin.rs"]
mod spin;

use std::collections::VecDeque;
use std::sync::Arc;

use loom::sync::mpsc::{Receiver, channel};
use loom::thread::spawn;
use mailbox::Mailbox;
use npuasync::error::{self, Error};
use npuasync::process;
use promise::Promise;

mod sync {
    pub use loom::sync::MutexGuard;
    pub use loom::sync::atomic::AtomicBool;

    #[derive(Default)]
    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

/// A loop that sleeps until its bell rings. A ring that is lost is a deadlock, which loom reports.
struct EventLoop {
    mailbox: Arc<Mailbox>,
    bell: Receiver<()>,
}

impl EventLoop {
    fn new() -> Self {
        let (ring, bell) = channel();
        Self { mailbox: Arc::new(Mailbox::new(move || ring.send(()).unwrap())), bell }
    }

    /// Until each token has come with its promise settled. It asks to be woken for `batch` at once.
    fn wait_for(&self, promises: &[Arc<Promise<usize>>], batch: usize) {
        for (token, promise) in promises.iter().enumerate() {
            promise.signal().listen(self.mailbox.listener(token));
        }
        let (mut due, mut missing): (_, Vec<usize>) =
            (VecDeque::new(), (0..promises.len()).collect());
        while !missing.is_empty() {
            self.mailbox.ring_at(batch.min(missing.len()));
            self.bell.recv().unwrap();
            self.mailbox.collect(&mut due);
            for token in due.drain(..) {
                assert!(promises[token].signal().is_settled());
                missing.retain(|&other| other != token);
            }
        }
    }
}

impl Drop for EventLoop {
    fn drop(&mut self) {
        while self.bell.try_recv().is_ok() {}
    }
}

#[test]
fn a_loop_hears_of_every_result_however_it_sets_its_bell() {
    for batch in [1, 2] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            let (event_loop, promises) = (EventLoop::new(), [Arc::default(), Arc::default()]);
            let workers =
                promises.clone().map(|it: Arc<Promise<_>>| spawn(move || it.settle(Ok(7))));
            event_loop.wait_for(&promises, batch);
            assert!(promises.iter().all(|promise| matches!(promise.take(), Some(Ok(7)))));
            workers.into_iter().for_each(|worker| assert!(worker.join().unwrap()));
        });
    }
}

#[test]
fn a_batch_is_posted_before_its_one_wake_up() {
    loom::model(|| {
        let (event_loop, promises) = (EventLoop::new(), [Arc::default(), Arc::default()]);
        let batch: [Arc<Promise<usize>>; 2] = promises.clone();
        let worker = spawn(move || {
            let posted = batch.map(|promise| promise.post(Ok(7), |_| {}).1);
            posted.iter().flatten().for_each(|listener| listener.wake());
        });
        event_loop.wait_for(&promises, 2);
        worker.join().unwrap();
    });
}

#[test]
fn of_a_result_and_a_deadline_exactly_one_counts() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(4);
    model.check(|| {
        let (event_loop, promise) = (EventLoop::new(), Arc::<Promise<usize>>::default());
        let racers = [Ok(7), Err(Error::Timeout)].map(|outcome| {
            let promise = promise.clone();
            spawn(move || promise.settle(outcome))
        });
        event_loop.wait_for(std::slice::from_ref(&promise), 1);
        let heard = promise.take().unwrap();
        assert_eq!(racers.map(|racer| racer.join().unwrap()), [heard.is_ok(), heard.is_err()]);
    });
}
