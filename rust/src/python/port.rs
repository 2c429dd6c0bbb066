//! One event loop's end of the mailbox: the calls that it waits for, and their delivery.
//!
//! On asyncio the port also chooses how to wait, since a wake-up costs more than a brief run.
//! With little in flight it polls, once in each turn of the loop, so that other tasks and I/O go
//! on. With much in flight it has the bell ring once for many results.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit, intern};
use slab::Slab;

use super::call::Call;
use super::mailbox::Mailbox;
use super::waiter::Waiter;
use crate::scheduler::{BRIEF, Backoff};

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
    spare_list: Vec<usize>,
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
    fn add(&mut self, call: &Bound<Call>, listener: Listener) {
        let token = self.watches.insert(Watch { call: call.clone().unbind(), listener });
        match call.get().brief_run_time() {
            Some(run_time) => self.brief = (self.brief.0 + 1, self.brief.1 + run_time),
            // Also mends a port whose follow-up was lost to a `KeyboardInterrupt` in the loop.
            None if self.follow_up.is_some() => self.mailbox.ring_at(1),
            None => {}
        }
        call.get().signal().listen(self.mailbox.waker(token));
    }

    /// A token may come twice, and by then stand for another call.
    fn remove_if_done(&mut self, token: usize) -> Option<Listener> {
        self.watches.get(token).filter(|watch| watch.call.get().done())?;
        let Watch { call, listener } = self.watches.remove(token);
        if let Some(run_time) = call.get().brief_run_time() {
            self.brief = (self.brief.0 - 1, self.brief.1 - run_time);
        }
        Some(listener)
    }

    /// Tells the listeners of every result that has come, and whether there was any.
    fn notify(slf: &Bound<Self>) -> PyResult<bool> {
        let py = slf.py();
        let mut tokens = std::mem::take(&mut slf.borrow_mut().spare_list);
        slf.borrow().mailbox.collect(&mut tokens);
        let any = !tokens.is_empty();
        for (position, &token) in tokens.iter().enumerate() {
            // Not borrowed while a listener runs, as it will come back with its next call.
            let listener = slf.borrow_mut().remove_if_done(token);
            let told = match listener {
                Some(Listener::Task(waiter)) => Waiter::resume(waiter.bind(py)),
                Some(Listener::Callback(callback)) => callback.call0(py).map(drop),
                None => Ok(()),
            };
            told.inspect_err(|_| {
                tokens[position + 1..].iter().for_each(|&rest| slf.borrow().mailbox.post(rest))
            })?;
        }
        tokens.clear();
        slf.borrow_mut().spare_list = tokens;
        Ok(any)
    }

    /// Sets the bell, and returns in how many seconds to look again without it, if at all.
    fn choose_wait(&mut self, had_results: bool) -> Option<f64> {
        let (count, run_time) = self.brief;
        if let Some(until) = self.polling_until {
            if !had_results && Instant::now() < until {
                return Some(0.0);
            }
            self.backoff.record(had_results);
            self.polling_until = None;
        }
        if had_results && count > 0 && run_time < BRIEF && self.backoff.allows() {
            self.polling_until = Some(Instant::now() + BRIEF);
            return Some(0.0);
        }
        // Half of what is in flight keeps the workers busy while the loop deals with the rest.
        let affordable = BATCH_TIME.as_nanos() * u128::from(count) / run_time.as_nanos().max(1);
        let batch = if had_results { affordable.min((count / 2).into()).max(1) } else { 1 };
        self.mailbox.ring_at(batch as usize);
        (batch > 1).then_some(BATCH_TIMEOUT)
    }

    fn deliver_and_wait(slf: &Bound<Self>) -> PyResult<()> {
        let py = slf.py();
        let had_results = Self::notify(slf)?;
        let Some(delay) = slf.borrow_mut().choose_wait(had_results) else { return Ok(()) };
        let (event_loop, poll) = (Self::event_loop(slf), slf.getattr(intern!(py, "poll"))?);
        let handle = match delay {
            0.0 => event_loop.call_method1(intern!(py, "call_soon"), (poll,))?,
            _ => event_loop.call_method1(intern!(py, "call_later"), (delay, poll))?,
        };
        slf.borrow_mut().follow_up = Some(handle.unbind());
        Ok(())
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
        Ok(Self {
            // SAFETY: `detach` gave up the socket.
            mailbox: Arc::new(unsafe { Mailbox::new(socket) }),
            reader,
            event_loop,
            watches: Slab::new(),
            brief: Default::default(),
            spare_list: Vec::new(),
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
    fn watch(&mut self, call: &Bound<Call>, callback: Py<PyAny>) {
        self.add(call, Listener::Callback(callback));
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
        slf.borrow_mut().add(&call, Listener::Task(waiter.clone().unbind()));
        Ok(waiter)
    }

    /// For a loop that reads the bell itself.
    fn deliver(slf: &Bound<Self>) -> PyResult<()> {
        let notified = Self::notify(slf);
        slf.borrow().mailbox.ring_at(1);
        notified.map(drop)
    }

    /// asyncio's reader callback.
    fn on_bell(slf: &Bound<Self>) -> PyResult<()> {
        let py = slf.py();
        let reader = slf.borrow().reader.clone_ref(py);
        // With nothing to read after all, there is still no harm in looking.
        reader.call_method1(py, intern!(py, "recv"), (64,)).ok();
        let follow_up = slf.borrow_mut().follow_up.take();
        let cancelled = follow_up.map(|handle| handle.call_method0(py, intern!(py, "cancel")));
        Self::poll(slf)?;
        cancelled.transpose().map(drop)
    }

    fn poll(slf: &Bound<Self>) -> PyResult<()> {
        slf.borrow_mut().follow_up = None;
        Self::deliver_and_wait(slf).inspect_err(|_| slf.borrow().mailbox.ring_at(1))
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
