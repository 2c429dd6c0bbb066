//! How workers tell an event loop of results without touching Python: a list and a bell.
//!
//! The bell is a socket, which every loop on every system can wait for. It rings once, when the
//! list reaches the length that the loop last asked for.

use std::collections::VecDeque;
use std::io::Write;
use std::net::TcpStream;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use crate::scheduler::Listener;

pub struct Mailbox {
    state: Mutex<State>,
    /// One end of a socket pair. Only `send` is used, which any stream socket has.
    bell: TcpStream,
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
    /// # Safety
    /// `socket` must be a connected, non-blocking socket that nothing else closes.
    pub unsafe fn new(socket: u64) -> Self {
        // SAFETY: by the contract above.
        #[cfg(unix)]
        let bell = unsafe { std::os::fd::FromRawFd::from_raw_fd(socket as _) };
        // SAFETY: by the contract above.
        #[cfg(windows)]
        let bell = unsafe { std::os::windows::io::FromRawSocket::from_raw_socket(socket as _) };
        Self { state: Mutex::new(State { tokens: Vec::new(), ring_at: Some(1) }), bell }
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
            // It fails only if the socket is full, so already ringing, or the loop is gone.
            (&self.bell).write_all(&[0]).ok();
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
