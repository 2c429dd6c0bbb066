//! The core of a `Session`, and the calls that need none.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyString};

use super::call::{Call, Work};
use super::inputs;
use super::outputs::Outputs;
use crate::plan::{self, Libraries, Options, Plan, Source};
use crate::scheduler::{Lane, Limits, Overflow, background};
use crate::tensor::{Dim, TensorSpec};

#[derive(FromPyObject)]
pub struct Settings {
    device: String,
    graph: Option<String>,
    max_queue: usize,
    workers: Option<usize>,
    threads: Option<usize>,
}

/// `model` is `bytes` or a path.
#[pyfunction]
pub fn compile(model: &Bound<PyAny>, settings: Settings, libraries: Libraries) -> PyResult<Call> {
    let source = match model.cast::<PyBytes>() {
        Ok(bytes) => Source::Bytes(Bytes::from_owner(PyBackedBytes::from(bytes.clone()))),
        Err(_) => Source::File(model.extract::<PathBuf>()?),
    };
    let Settings { device, graph, max_queue, workers, threads } = settings;
    let promise = Arc::default();
    background::run(&promise, move || {
        let plan = Plan::compile(source, &Options { device, graph, threads }, &libraries)?;
        Ok(Lane::open(plan, Limits { max_queue, workers, threads }))
    });
    Ok(Call::new(Work::Compile(promise)))
}

#[pyfunction]
pub fn discover(libraries: Libraries) -> Call {
    let promise = Arc::default();
    background::run(&promise, move || Ok(plan::discover(&libraries)));
    Call::new(Work::Discover(promise))
}

#[pyclass(frozen, module = "npuasync._core")]
pub struct Session {
    lane: Arc<Lane>,
    input_names: Vec<Py<PyString>>,
    outputs: Arc<Outputs>,
}

impl Session {
    pub fn new(py: Python, lane: Lane) -> PyResult<Self> {
        let intern = |spec: &TensorSpec| PyString::intern(py, &spec.name).unbind();
        Ok(Self {
            input_names: lane.signature.inputs.iter().map(intern).collect(),
            outputs: Arc::new(Outputs::new(py, &lane.signature.outputs)?),
            lane: Arc::new(lane),
        })
    }
}

#[pymethods]
impl Session {
    #[getter]
    fn device(&self) -> &'static str {
        self.lane.device
    }

    #[getter]
    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.lane.signature.inputs.iter().map(|spec| describe(py, spec)).collect()
    }

    #[getter]
    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.lane.signature.outputs.iter().map(|spec| describe(py, spec)).collect()
    }

    #[pyo3(signature = (inputs, timeout, copy, reject, /))]
    fn enqueue(
        &self,
        inputs: &Bound<PyAny>,
        timeout: Option<f64>,
        copy: bool,
        reject: bool,
    ) -> PyResult<Call> {
        let deadline = deadline_in(timeout)?;
        let inputs = inputs::extract(inputs, &self.lane.signature, &self.input_names, copy)?;
        let overflow = if reject { Overflow::Reject } else { Overflow::Wait };
        let request = self.lane.submit(inputs, deadline, overflow)?;
        Ok(Call::new(Work::Run(request, self.outputs.clone())))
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
