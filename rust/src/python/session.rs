//! The core of a `Session`, and the calls that need none.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::call::{Call, Work};
use super::outputs::Outputs;
use super::{inputs, reports, statics};
use crate::backends;
use crate::error::Error;
use crate::plan::{self, Cache, CacheEntry, Libraries, Signature, sample};
use crate::scheduler::{Lane, Operands, Overflow, Terms, background};
use crate::tensor::{Dim, Shape, TensorSpec};

#[pyfunction]
pub fn discover(#[pyo3(from_py_with = statics::extract)] libraries: Libraries) -> Call {
    Call::new(Work::Discover(background::start(move || Ok(plan::discover(&libraries)))))
}

/// (folder, [(path, bytes, when it was last used)]), after any `clear`.
#[pyfunction]
#[pyo3(signature = (cache, clear, /))]
pub fn cache_entries(py: Python, cache: Cache, clear: bool) -> (Option<PathBuf>, Vec<CacheEntry>) {
    py.detach(|| {
        if clear {
            cache.clear();
        }
        (cache.folder(), cache.entries())
    })
}

#[pyclass(frozen, module = "npuasync._core")]
pub struct Session {
    pub lane: Arc<Lane>,
    input_names: Vec<Py<PyString>>,
    outputs: Arc<Outputs>,
}

/// The state of one step of a stream, where the model keeps it inside.
#[pyclass(frozen, module = "npuasync._core")]
pub struct Variables(Arc<backends::Variables>);

#[pymethods]
impl Variables {
    /// For a step that starts from where this one has ended.
    fn next(&self) -> Self {
        Self(self.0.next().into())
    }
}

impl Session {
    pub fn new(py: Python, lane: Lane) -> PyResult<Self> {
        reports::forward_warnings(py, &lane.status)?;
        Ok(Self {
            input_names: inputs::names(py, &lane.signature),
            outputs: Arc::new(Outputs::new(
                py,
                &lane.signature.outputs,
                Some(lane.status.clone()),
            )?),
            lane: Arc::new(lane),
        })
    }
}

#[pymethods]
impl Session {
    #[getter]
    fn device(&self) -> &'static str {
        self.lane.status.device()
    }

    #[getter]
    fn cache_state(&self) -> &'static str {
        self.lane.status.cache().name()
    }

    #[getter]
    fn placement(&self, py: Python) -> PyResult<Py<PyAny>> {
        reports::placement(py, &self.lane.status.placement())
    }

    #[getter]
    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.lane.signature.inputs.iter().map(|spec| describe(py, spec)).collect()
    }

    #[getter]
    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.lane.signature.outputs.iter().map(|spec| describe(py, spec)).collect()
    }

    /// ({name: batch axis}, max_size, max_wait), under `batching` or `pad`.
    #[getter]
    fn batching(&self) -> Option<(BTreeMap<&String, usize>, usize, f64)> {
        let (batcher, Signature { inputs, outputs, .. }) =
            (self.lane.batcher.as_ref()?, &self.lane.signature);
        let roles = inputs
            .iter()
            .zip(&batcher.axes.inputs)
            .chain(outputs.iter().zip(&batcher.axes.outputs));
        let axes = roles.filter_map(|(spec, role)| Some((&spec.name, role.batch()?)));
        Some((axes.collect(), batcher.max_rows, batcher.max_wait.as_secs_f64()))
    }

    /// How many rows can run at once.
    #[getter]
    fn capacity(&self) -> usize {
        self.lane.workers * self.lane.batcher.as_ref().map_or(1, |batcher| batcher.capacity())
    }

    /// For the first step of a stream, if the model may have any.
    fn variables(&self) -> Option<Variables> {
        self.lane.may_have_variables.then(|| Variables(Arc::default()))
    }

    fn stats(&self, py: Python) -> PyResult<Py<PyAny>> {
        self.lane.check_own()?;
        reports::stats(py, &self.lane)
    }

    #[pyo3(signature = (inputs, out, timeout, priority, copy, reject, variables = None, /))]
    #[expect(clippy::too_many_arguments, reason = "an object for them would slow each request")]
    fn enqueue(
        &self,
        inputs: &Bound<PyAny>,
        out: Option<&Bound<PyAny>>,
        timeout: Option<f64>,
        priority: i64,
        copy: bool,
        reject: bool,
        variables: Option<&Bound<Variables>>,
    ) -> PyResult<Call> {
        self.lane.check_own()?;
        let terms = Terms {
            deadline: deadline_in(timeout)?,
            priority,
            overflow: if reject { Overflow::Reject } else { Overflow::Wait },
            variables: variables.map(|variables| variables.get().0.clone()),
        };
        let Lane { accepted, stats, .. } = &*self.lane;
        let extract = || {
            let inputs = inputs::extract(inputs, accepted, &self.input_names, copy)?;
            let out = out.map_or(Ok(Vec::new()), |out| inputs::claim_out(out, accepted))?;
            PyResult::Ok(Operands { inputs, out })
        };
        let started = stats.is_profiled().then(Instant::now);
        let operands = stats.counting_copies(extract).inspect_err(|_| stats.count_refusal(true))?;
        let copying = started.map(|started| (started, Instant::now()));
        let refused = |error: &Error| stats.count_refusal(matches!(error, Error::Input(_)));
        let request = self.lane.submit(operands, terms).inspect_err(refused)?;
        copying.inspect(|&times| request.note_copy("inputs", times));
        Ok(Call::new(Work::Run(request, self.outputs.clone())))
    }

    /// A value for each input. `shapes` has those that are known, in the model's order.
    #[pyo3(signature = (shapes, /))]
    fn generate<'py>(
        &self,
        py: Python<'py>,
        shapes: Vec<Option<Vec<usize>>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let inputs = &self.lane.signature.inputs;
        let given: Vec<Option<Shape>> =
            shapes.into_iter().map(|shape| shape.map(Into::into)).collect();
        let tensors =
            sample::generate(&sample::pinned(inputs, &sample::guess(inputs, &given)), |_| None)?;
        Outputs::new(py, inputs, None)?.to_dict(py, tensors.into())
    }

    #[pyo3(signature = (path, as_context, /))]
    fn export(&self, path: PathBuf, as_context: bool) -> PyResult<Call> {
        let write = if as_context { plan::Plan::export_context } else { plan::Plan::export };
        Ok(Call::new(Work::Done(self.lane.with_plan(move |plan| write(plan, &path))?)))
    }

    #[pyo3(signature = (mode, /))]
    fn set_performance(&self, mode: &str) -> PyResult<Call> {
        let mode = backends::Performance::parse(mode).unwrap_or_default();
        Ok(Call::new(Work::Done(self.lane.with_plan(move |plan| plan.set_performance(mode))?)))
    }

    fn begin_profile(&self) -> PyResult<bool> {
        self.lane.check_own()?;
        Ok(self.lane.stats.begin_profile())
    }

    fn end_profile(&self, py: Python) -> PyResult<Py<PyAny>> {
        self.lane.check_own()?;
        reports::spans(py, self.lane.stats.end_profile().map(|it| it.take()).unwrap_or_default())
    }

    fn close(&self) -> Call {
        self.lane.close();
        Call::new(Work::Close(self.lane.clone()))
    }
}

/// A negative timeout has passed already, and one beyond the clock's range never does.
pub fn deadline_in(timeout: Option<f64>) -> PyResult<Option<Instant>> {
    let Some(seconds) = timeout else { return Ok(None) };
    if seconds.is_nan() {
        return Err(PyValueError::new_err("timeout must be a number of seconds, not NaN"));
    }
    Ok(Duration::try_from_secs_f64(seconds.max(0.0))
        .ok()
        .and_then(|left| Instant::now().checked_add(left)))
}

/// (name, dtype, shape, (scales, zero points, axis))
fn describe<'py>(py: Python<'py>, spec: &TensorSpec) -> PyResult<Bound<'py, PyAny>> {
    let dim = |dim: &Dim| match dim {
        Dim::Named(name) => name.into_py_any(py),
        other => other.size().into_py_any(py),
    };
    let shape = spec.shape.as_ref().map(|dims| dims.iter().map(dim).collect::<PyResult<Vec<_>>>());
    let quantization = spec.quantization.as_ref().map(|q| (&q.scales, &q.zero_points, q.axis));
    (&spec.name, spec.dtype.name(), shape.transpose()?, quantization).into_bound_py_any(py)
}
