//! How workers tell an event loop of results without touching Python: a list and a bell.
//!
//! The bell rings once, when the list reaches the length that the loop last asked for.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::promise::Listener;
use crate::sync::{Mutex, MutexGuard};

pub struct Mailbox {
    state: Mutex<State>,
    bell: Box<dyn Fn() + Send + Sync>,
}

struct State {
    tokens: Vec<usize>,
    /// `None` while the loop will come without being called.
    ring_at: Option<usize>,
}

struct Notice {
    mailbox: Weak<Mailbox>,
    token: usize,
}

impl State {
    fn is_due(&self) -> bool {
        self.ring_at.is_some_and(|count| self.tokens.len() >= count)
    }
}

impl Mailbox {
    pub fn new(bell: impl Fn() + Send + Sync + 'static) -> Self {
        let state = Mutex::new(State { tokens: Vec::new(), ring_at: Some(1) });
        Self { state, bell: Box::new(bell) }
    }

    /// It posts `token`, for as long as the loop's mailbox exists.
    pub fn listener(self: &Arc<Self>, token: usize) -> Arc<dyn Listener> {
        Arc::new(Notice { mailbox: Arc::downgrade(self), token })
    }

    /// Empties the list into `due`, and silences the bell until `ring_at`.
    pub fn collect(&self, due: &mut VecDeque<usize>) {
        let mut state = self.state.lock();
        state.ring_at = None;
        due.extend(state.tokens.drain(..));
    }

    pub fn ring_at(&self, count: usize) {
        let mut state = self.state.lock();
        state.ring_at = Some(count);
        self.ring_if_due(state);
    }

    fn ring_if_due(&self, mut state: MutexGuard<State>) {
        if state.is_due() {
            state.ring_at = None;
            drop(state);
            (self.bell)();
        }
    }
}

impl Listener for Notice {
    fn post(&self) -> bool {
        self.mailbox.upgrade().is_some_and(|mailbox| {
            let mut state = mailbox.state.lock();
            state.tokens.push(self.token);
            state.is_due()
        })
    }

    fn wake(&self) {
        self.mailbox.upgrade().inspect(|mailbox| mailbox.ring_if_due(mailbox.state.lock()));
    }
}
