//! One event loop's end of the mailbox: the calls that it waits for, and their delivery.
//!
//! On asyncio the port also chooses how to wait, since a wake-up costs more than a brief run.
//! With little in flight it polls, once in each turn of the loop, so that other tasks and I/O go
//! on. With much in flight it has the bell ring once for many results.

use std::collections::VecDeque;
use std::io::Write;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};
use slab::Slab;

use super::call::Call;
use super::statics::names;
use super::waiter::Waiter;
use crate::scheduler::{BRIEF, Backoff, Mailbox, WORTH_A_WORKER, in_burst};

/// How much run time one ring of the bell may cover.
const BATCH_TIME: Duration = Duration::from_micros(600);
/// Results whose batch does not fill are collected after this many seconds.
const BATCH_TIMEOUT: f64 = 0.001;

#[pyclass(weakref, module = "npuasync._core")]
pub struct Port {
    mailbox: Arc<Mailbox>,
    /// The socket on which the bell is heard.
    reader: Py<PyAny>,
    /// Set where the port is a reader callback of this asyncio loop.
    event_loop: Option<Py<PyAny>>,
    watches: Slab<Watch>,
    /// How many watched calls are brief, and their run times summed.
    brief: (u32, Duration),
    /// Tokens that are collected and not yet delivered.
    due: VecDeque<usize>,
    delivering: bool,
    /// Whether the last look found results.
    had_results: bool,
    /// Whether the bell is set for a batch.
    batching: bool,
    /// The loop's handle of the next poll, or of the batch timeout.
    follow_up: Option<Py<PyAny>>,
    polling_until: Option<Instant>,
    backoff: Backoff,
}

struct Watch {
    call: Py<Call>,
    listener: Listener,
}

enum Listener {
    Task(Py<Waiter>),
    Callback(Py<PyAny>),
}

impl Port {
    fn add(&mut self, call: &Bound<Call>, listener: Listener) -> PyResult<()> {
        call.get().check_awaitable()?;
        let token = self.watches.insert(Watch { call: call.clone().unbind(), listener });
        let run_time = call.get().brief_run_time();
        if let Some(run_time) = run_time {
            self.brief = (self.brief.0 + 1, self.brief.1 + run_time);
        }
        // A `KeyboardInterrupt` can make the loop drop the follow-up, so new work does not rely
        // on it, except to join a batch.
        let joins_batch = self.batching && run_time.is_some();
        if self.follow_up.is_some() && !self.delivering && !joins_batch {
            self.mailbox.ring_at(1);
        }
        call.get().signal().listen(self.mailbox.listener(token));
        Ok(())
    }

    fn collect(&mut self) -> bool {
        self.batching = false;
        self.mailbox.collect(&mut self.due);
        !self.due.is_empty()
    }

    fn next_listener(&mut self) -> Option<Listener> {
        // A token may come twice, and by then stand for another call.
        let is_done =
            |&token: &usize| self.watches.get(token).is_some_and(|watch| watch.call.get().done());
        let token = std::iter::from_fn(|| self.due.pop_front()).find(is_done)?;
        let Watch { call, listener } = self.watches.remove(token);
        if let Some(run_time) = call.get().brief_run_time() {
            self.brief = (self.brief.0 - 1, self.brief.1 - run_time);
        }
        Some(listener)
    }

    /// The port is not borrowed while a listener runs, as that will come back with its next call.
    fn notify(slf: &Bound<Self>) -> PyResult<()> {
        let py = slf.py();
        slf.borrow_mut().delivering = true;
        let is_burst = slf.borrow().due.len() > 1;
        let mut listeners = std::iter::from_fn(|| slf.borrow_mut().next_listener());
        let mut tell = || {
            listeners.try_for_each(|listener| match listener {
                Listener::Task(waiter) => Waiter::resume(waiter.bind(py)),
                Listener::Callback(callback) => callback.call0(py).map(drop),
            })
        };
        let told = if is_burst { in_burst(tell) } else { tell() };
        slf.borrow_mut().delivering = false;
        told
    }

    /// Sets the bell, and returns in how many seconds to look again without it, if at all.
    fn choose_wait(&mut self, has_results: bool) -> Option<f64> {
        let follows_results = std::mem::replace(&mut self.had_results, has_results);
        if let Some(until) = self.polling_until {
            if !has_results && Instant::now() < until {
                return Some(0.0);
            }
            self.backoff.record(has_results);
            self.polling_until = None;
        }
        if has_results {
            // What is in flight will be known once their tasks have run.
            return Some(0.0);
        }
        let (count, run_time) = self.brief;
        // Polling takes a core, which a second worker would put to better use.
        let leaves_a_core = count == 1 || (count > 1 && run_time < WORTH_A_WORKER);
        if follows_results && leaves_a_core && self.backoff.allows() {
            self.polling_until = Some(Instant::now() + BRIEF);
            return Some(0.0);
        }
        // Half of what is in flight keeps the workers busy while the loop deals with the rest.
        let affordable = BATCH_TIME.as_nanos() * u128::from(count) / run_time.as_nanos().max(1);
        let batch = if follows_results { affordable.min((count / 2).into()).max(1) } else { 1 };
        self.mailbox.ring_at(batch as usize);
        self.batching = batch > 1;
        self.batching.then_some(BATCH_TIMEOUT)
    }

    fn schedule_poll(slf: &Bound<Self>, delay: f64) -> PyResult<()> {
        let py = slf.py();
        let (event_loop, poll) = (Self::event_loop(slf), slf.getattr(&names(py).poll)?);
        let handle = match delay {
            0.0 => event_loop.call_method1(&names(py).call_soon, (poll,))?,
            _ => event_loop.call_method1(&names(py).call_later, (delay, poll))?,
        };
        let replaced = slf.borrow_mut().follow_up.replace(handle.unbind());
        replaced.map_or(Ok(()), |handle| handle.call_method0(py, &names(py).cancel).map(drop))
    }

    fn event_loop<'py>(slf: &Bound<'py, Self>) -> Bound<'py, PyAny> {
        let event_loop = slf.borrow().event_loop.as_ref().map(|known| known.bind(slf.py()).clone());
        event_loop.unwrap_or_else(|| slf.py().None().into_bound(slf.py()))
    }
}

#[pymethods]
impl Port {
    /// Takes over `writer`, the other end of the non-blocking `reader`.
    #[new]
    fn new(
        reader: Py<PyAny>,
        writer: &Bound<PyAny>,
        event_loop: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let socket = writer.call_method0("detach")?.extract()?;
        // SAFETY: `detach` gave up the socket. Only `send` is used, which any stream socket has.
        #[cfg(unix)]
        let bell: TcpStream = unsafe { std::os::fd::FromRawFd::from_raw_fd(socket) };
        // SAFETY: as above.
        #[cfg(windows)]
        let bell: TcpStream =
            unsafe { std::os::windows::io::FromRawSocket::from_raw_socket(socket) };
        Ok(Self {
            // It fails only if the socket is full, so already ringing, or the loop is gone.
            mailbox: Arc::new(Mailbox::new(move || _ = (&bell).write_all(&[0]))),
            reader,
            event_loop,
            watches: Slab::new(),
            brief: Default::default(),
            due: VecDeque::new(),
            delivering: false,
            had_results: false,
            batching: false,
            follow_up: None,
            polling_until: None,
            backoff: Backoff::default(),
        })
    }

    /// How many calls have not been delivered.
    #[getter]
    fn watching(&self) -> usize {
        self.watches.len()
    }

    /// Has a delivery call `callback` once `call` is done.
    fn watch(&mut self, call: &Bound<Call>, callback: Py<PyAny>) -> PyResult<()> {
        self.add(call, Listener::Callback(callback))
    }

    /// For asyncio: starts a call, and returns what a task awaits to get its outcome.
    #[pyo3(signature = (start, *arguments))]
    fn perform<'py>(
        slf: &Bound<'py, Self>,
        start: &Bound<'py, PyAny>,
        arguments: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, Waiter>> {
        let call = start.call1(arguments)?.cast_into::<Call>()?;
        let waiter = Bound::new(
            slf.py(),
            Waiter::new(call.clone().unbind(), Self::event_loop(slf).unbind()),
        )?;
        slf.borrow_mut().add(&call, Listener::Task(waiter.clone().unbind()))?;
        Ok(waiter)
    }

    /// For a loop that reads the bell itself.
    fn deliver(slf: &Bound<Self>) -> PyResult<()> {
        slf.borrow_mut().collect();
        let told = Self::notify(slf);
        slf.borrow().mailbox.ring_at(told.is_ok().into());
        told
    }

    /// asyncio's reader callback. Tasks run in another, as a loop cannot enter this one twice.
    fn on_bell(slf: &Bound<Self>) -> PyResult<()> {
        let py = slf.py();
        let reader = slf.borrow().reader.clone_ref(py);
        // With nothing to read after all, there is still no harm in looking.
        reader.call_method1(py, &names(py).recv, (64,)).ok();
        slf.borrow_mut().batching = false;
        Self::schedule_poll(slf, 0.0).inspect_err(|_| slf.borrow().mailbox.ring_at(0))
    }

    /// The next look is arranged before any task runs: a task may raise, or run the loop anew.
    fn poll(slf: &Bound<Self>) -> PyResult<()> {
        let mut port = slf.borrow_mut();
        port.follow_up = None;
        let has_results = port.collect();
        let delay = port.choose_wait(has_results);
        drop(port);
        if let Some(delay) = delay {
            Self::schedule_poll(slf, delay).inspect_err(|_| slf.borrow().mailbox.ring_at(0))?;
        }
        Self::notify(slf)
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.event_loop)?;
        visit.call(&self.follow_up)?;
        self.watches.iter().try_for_each(|(_, watch)| match &watch.listener {
            Listener::Task(waiter) => visit.call(waiter),
            Listener::Callback(callback) => visit.call(callback),
        })
    }

    fn __clear__(&mut self) {
        (self.event_loop, self.follow_up) = (None, None);
        self.watches.clear();
    }
}
