//! Work in progress on another thread, as Python holds it.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use super::draft::Draft;
use super::errors::forward_logs;
use super::outputs::Outputs;
use super::reports;
use super::session::{Session, deadline_in};
use crate::backends::Device;
use crate::error::Error;
use crate::plan::{Absence, Report};
use crate::process::generation;
use crate::scheduler::{BRIEF, Lane, Promise, Request, Signal};

/// How long Ctrl-C may go unnoticed by a blocking wait.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

pub enum Work {
    Run(Arc<Request>, Arc<Outputs>),
    Open(Arc<Promise<Draft>>),
    Compile(Arc<Promise<Lane>>),
    Verify(Arc<Promise<Report>>),
    /// Any other work on a plan.
    Done(Arc<Promise<()>>),
    Discover(Arc<Promise<(Vec<Device>, Vec<Absence>)>>),
    Close(Arc<Lane>),
    /// Others may wait for the same, so it cannot be cancelled.
    Idle(Arc<Promise<()>>),
}

#[pyclass(frozen, generic, module = "npuasync._core")]
pub struct Call {
    work: Work,
    /// Not a `PyOnceLock`, which lets go of the GIL each time that one is filled.
    value: Mutex<Option<Py<PyAny>>>,
    generation: usize,
}

impl Call {
    pub fn new(work: Work) -> Self {
        Self { work, value: Mutex::new(None), generation: generation() }
    }

    /// Fails in a forked child for work that only the parent's threads would finish.
    pub fn check_awaitable(&self) -> Result<(), Error> {
        if self.generation != generation() && !self.done() {
            return Err(Error::Closed(
                "the request was inherited through fork, and ends in the parent",
            ));
        }
        Ok(())
    }

    pub fn signal(&self) -> &Signal {
        match &self.work {
            Work::Run(request, _) => request.promise.signal(),
            Work::Open(promise) => promise.signal(),
            Work::Compile(promise) => promise.signal(),
            Work::Verify(promise) => promise.signal(),
            Work::Done(promise) | Work::Idle(promise) => promise.signal(),
            Work::Discover(promise) => promise.signal(),
            Work::Close(lane) => lane.freed.signal(),
        }
    }

    /// How long the run should take, if that is less than it takes to sleep and wake.
    pub fn brief_run_time(&self) -> Option<Duration> {
        let Work::Run(request, _) = &self.work else { return None };
        request.expected_run_time().filter(|&expected| expected < BRIEF)
    }

    fn convert(&self, py: Python) -> PyResult<Py<PyAny>> {
        fn taken<T>(promise: &Promise<T>) -> Result<T, Error> {
            promise.take().unwrap_or(Err(Error::Cancelled))
        }
        match &self.work {
            Work::Run(request, outputs) => {
                let tensors = taken(&request.promise)?;
                let started = request.stats.is_profiled().then(Instant::now);
                let arrays = request.stats.counting_copies(|| outputs.to_dict(py, tensors))?;
                started.inspect(|&started| request.note_copy("outputs", (started, Instant::now())));
                arrays.into_py_any(py)
            }
            Work::Open(promise) => taken(promise)?.into_py_any(py),
            Work::Verify(promise) => reports::report(py, &taken(promise)?),
            Work::Done(promise) => Ok(taken(promise).map(|()| py.None())?),
            Work::Compile(promise) => Session::new(py, taken(promise)?)?.into_py_any(py),
            Work::Discover(promise) => {
                let (devices, absent) = taken(promise)?;
                let device =
                    |d: Device| (d.id, d.backend, d.name, d.is_hardware, d.library, d.version);
                let absent: Vec<_> =
                    absent.into_iter().map(|absence| (absence.id, absence.reason)).collect();
                (devices.into_iter().map(device).collect::<Vec<_>>(), absent).into_py_any(py)
            }
            Work::Close(_) | Work::Idle(_) => Ok(py.None()),
        }
    }
}

#[pymethods]
impl Call {
    pub fn done(&self) -> bool {
        self.signal().is_settled()
    }

    /// In all the inputs of a run.
    fn elements(&self) -> usize {
        if let Work::Run(request, _) = &self.work { request.elements } else { 0 }
    }

    fn cancelled(&self) -> bool {
        matches!(&self.work, Work::Run(request, _) if request.promise.is_cancelled())
    }

    /// Gives the work up, and tells whether that decided its outcome.
    pub fn cancel(&self) -> bool {
        fn give_up<T>(promise: &Promise<T>) -> bool {
            let in_time = promise.settle(Err(Error::Cancelled));
            // A model that was ready but not yet collected is freed as well.
            drop(promise.take());
            in_time
        }
        match &self.work {
            _ if self.generation != generation() => false,
            Work::Idle(_) => false,
            Work::Run(request, _) => request.abort(Error::Cancelled),
            Work::Open(promise) => give_up(promise),
            Work::Compile(promise) => give_up(promise),
            Work::Verify(promise) => give_up(promise),
            Work::Done(promise) => give_up(promise),
            Work::Discover(promise) => give_up(promise),
            Work::Close(lane) => {
                lane.abort_queued();
                false
            }
        }
    }

    /// The outcome of work that is done.
    pub fn result(&self, py: Python) -> PyResult<Py<PyAny>> {
        forward_logs(py)?;
        if let Work::Run(_, outputs) = &self.work {
            outputs.forward_warnings(py)?;
        }
        let mut value = self.value.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        let converted = value.take().map_or_else(|| self.convert(py), Ok)?;
        Ok(value.insert(converted).clone_ref(py))
    }

    /// Blocks without the GIL until the work is done or `timeout` is over, and tells which.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<bool> {
        self.check_awaitable()?;
        let (deadline, signal) = (deadline_in(timeout)?, self.signal());
        let mut imminent = self.brief_run_time().is_some();
        while !signal.is_settled() {
            let left =
                deadline.map_or(SIGNAL_CHECK, |end| end.saturating_duration_since(Instant::now()));
            if left.is_zero() {
                return Ok(false);
            }
            py.detach(|| signal.wait(left.min(SIGNAL_CHECK), imminent));
            py.check_signals()?;
            imminent = false;
        }
        Ok(true)
    }

    /// Blocks for the outcome. An interrupt gives the work up.
    fn join(&self, py: Python) -> PyResult<Py<PyAny>> {
        self.wait(py, None).inspect_err(|_| _ = self.cancel())?;
        self.result(py)
    }
}
