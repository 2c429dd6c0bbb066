//! What an asyncio task waits on: the part of the future protocol that a task uses.
//!
//! An `asyncio.Future` would wake its task through `call_soon`, a turn of the loop later and at
//! a cost above a small model's run, and would pass a cancellation on only in that later turn.

use pyo3::exceptions::PyStopIteration;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use pyo3::{PyTraverseError, PyVisit};

use super::call::Call;
use super::errors::exception;
use super::statics::names;

#[pyclass(module = "npuasync._core")]
pub struct Waiter {
    call: Py<Call>,
    event_loop: Py<PyAny>,
    /// The task's wake-up function, and the context to call it in.
    wake_up: Option<(Py<PyAny>, Py<PyAny>)>,
    stage: Stage,
    #[pyo3(get, set, name = "_asyncio_future_blocking")]
    blocking: bool,
}

enum Stage {
    Waiting,
    Resumed,
    Cancelled { message: Option<Py<PyAny>> },
}

impl Waiter {
    pub fn new(call: Py<Call>, event_loop: Py<PyAny>) -> Self {
        Self { call, event_loop, wake_up: None, stage: Stage::Waiting, blocking: false }
    }

    /// Runs the task's next step at once, which a loop callback may do: no task is current.
    pub fn resume(slf: &Bound<Self>) -> PyResult<()> {
        let mut waiter = slf.borrow_mut();
        if waiter.done() {
            return Ok(());
        }
        waiter.stage = Stage::Resumed;
        let Some((wake_up, context)) = waiter.wake_up.take() else { return Ok(()) };
        drop(waiter);
        context.call_method1(slf.py(), &names(slf.py()).run, (wake_up, slf)).map(drop)
    }

    fn wake_soon(slf: &Bound<Self>) -> PyResult<()> {
        let py = slf.py();
        let Some((wake_up, context)) = slf.borrow_mut().wake_up.take() else { return Ok(()) };
        let (event_loop, keywords) =
            (slf.borrow().get_loop(py), [("context", context)].into_py_dict(py)?);
        event_loop.call_method(py, "call_soon", (wake_up, slf), Some(&keywords)).map(drop)
    }
}

#[pymethods]
impl Waiter {
    fn __await__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    /// Always yields once, so that a task in a loop of instant results lets others run.
    fn __next__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, Self>> {
        let mut waiter = slf.borrow_mut();
        if waiter.done() {
            drop(waiter);
            return Err(PyStopIteration::new_err((Self::result(slf)?,)));
        }
        waiter.blocking = true;
        Ok(slf.clone())
    }

    /// The coroutine that awaits this is being closed.
    fn close(&mut self) {
        if !self.done() {
            self.stage = Stage::Cancelled { message: None };
            self.call.get().cancel();
        }
    }

    fn get_loop(&self, py: Python) -> Py<PyAny> {
        self.event_loop.clone_ref(py)
    }

    fn done(&self) -> bool {
        matches!(self.stage, Stage::Resumed | Stage::Cancelled { .. })
    }

    fn cancelled(&self) -> bool {
        matches!(self.stage, Stage::Cancelled { .. })
    }

    #[pyo3(signature = (wake_up, *, context))]
    fn add_done_callback(
        slf: &Bound<Self>,
        wake_up: Py<PyAny>,
        context: Py<PyAny>,
    ) -> PyResult<()> {
        slf.borrow_mut().wake_up = Some((wake_up, context));
        if slf.borrow().done() { Self::wake_soon(slf) } else { Ok(()) }
    }

    #[pyo3(signature = (msg = None))]
    fn cancel(slf: &Bound<Self>, msg: Option<Py<PyAny>>) -> PyResult<bool> {
        let mut waiter = slf.borrow_mut();
        if waiter.done() {
            return Ok(false);
        }
        waiter.stage = Stage::Cancelled { message: msg };
        waiter.call.get().cancel();
        drop(waiter);
        Self::wake_soon(slf).map(|()| true)
    }

    fn result(slf: &Bound<Self>) -> PyResult<Py<PyAny>> {
        let (py, waiter) = (slf.py(), slf.borrow());
        match &waiter.stage {
            Stage::Cancelled { message: Some(message) } => {
                Err(exception("asyncio", "CancelledError", (message.clone_ref(py),)))
            }
            Stage::Cancelled { message: None } => Err(exception("asyncio", "CancelledError", ())),
            _ => {
                // Not borrowed while log handlers run.
                let call = waiter.call.clone_ref(py);
                drop(waiter);
                call.get().result(py)
            }
        }
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.event_loop)?;
        self.wake_up
            .iter()
            .try_for_each(|(wake_up, context)| visit.call(wake_up).and(visit.call(context)))
    }

    fn __clear__(&mut self) {
        self.wake_up = None;
    }
}
