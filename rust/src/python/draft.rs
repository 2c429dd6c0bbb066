//! A model that is open but not yet compiled. Its inputs are known, so a sample can be read.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::call::{Call, Work};
use super::inputs;
use super::statics::extract;
use crate::error::{Error, Result};
use crate::formats::nnapi::Parts;
use crate::plan::{self, Libraries, Options, Plan, Source};
use crate::process::threads;
use crate::scheduler::{Input, Lane, Limits, Promise, background};
use crate::sync::Mutex;
use crate::tensor::Tensor;

#[pyclass(frozen, module = "npuasync._core")]
pub struct Draft {
    plan: Mutex<Option<Plan>>,
    limits: Limits,
}

#[derive(FromPyObject)]
enum Given {
    Bytes(PyBackedBytes),
    Nnapi {
        blob: PyBackedBytes,
        buffers: Vec<PyBackedBytes>,
        memories: Vec<PyBackedBytes>,
        #[pyo3(attribute("_conversion"))]
        conversion: ([Vec<usize>; 2], bool, Option<i32>),
    },
    File(PathBuf),
}

#[pyfunction]
pub fn open(
    model: &Bound<PyAny>,
    settings: &Bound<PyAny>,
    #[pyo3(from_py_with = extract)] libraries: Libraries,
) -> PyResult<Call> {
    let shared = Bytes::from_owner::<PyBackedBytes>;
    let source = match extract(model)? {
        Given::Bytes(bytes) => Source::Bytes(shared(bytes)),
        Given::Nnapi { blob, buffers, memories, conversion } => {
            let [buffers, memories] =
                [buffers, memories].map(|all| all.into_iter().map(shared).collect());
            let (channels_last, is_relaxed, preference) = conversion;
            Source::Nnapi(Parts {
                blob: shared(blob),
                buffers,
                memories,
                channels_last,
                is_relaxed,
                preference,
            })
        }
        Given::File(path) => Source::File(path),
    };
    let (options, limits): (Options, Limits) = (extract(settings)?, extract(settings)?);
    let open = move || {
        Ok(Draft { plan: Mutex::new(Some(Plan::open(source, options, libraries)?)), limits })
    };
    Ok(Call::new(Work::Open(background::start(open))))
}

#[pyfunction]
#[pyo3(signature = (path, /))]
pub fn files_beside(py: Python, path: PathBuf) -> PyResult<Vec<String>> {
    Ok(py.detach(|| plan::files_beside(&path))?)
}

#[pyfunction]
#[pyo3(signature = (path, libraries, /))]
pub fn graphs(py: Python, path: PathBuf, libraries: Libraries) -> PyResult<Vec<String>> {
    Ok(py.detach(|| plan::graphs(&path, &libraries))?)
}

#[pymethods]
impl Draft {
    #[pyo3(signature = (sample, /))]
    fn start(&self, sample: Option<&Bound<PyAny>>) -> PyResult<Call> {
        let limits = self.limits;
        let start =
            move |mut plan: Plan, sample| plan.start(sample).map(|()| Lane::open(plan, limits));
        self.consume(sample, start).map(Work::Compile).map(Call::new)
    }

    #[pyo3(signature = (inputs, /))]
    fn verify(&self, inputs: Option<&Bound<PyAny>>) -> PyResult<Call> {
        self.consume(inputs, |plan, inputs| plan.verify(inputs)).map(Work::Verify).map(Call::new)
    }
}

impl Draft {
    fn consume<T: Send + 'static>(
        &self,
        given: Option<&Bound<PyAny>>,
        work: impl FnOnce(Plan, Option<Vec<Tensor>>) -> Result<T> + Send + 'static,
    ) -> PyResult<Arc<Promise<T>>> {
        let used = || Error::Closed("the model was compiled already");
        let signature = self.plan.lock().as_ref().ok_or_else(used)?.signature();
        let read = |given: &Bound<PyAny>| {
            let names = inputs::names(given.py(), &signature);
            let copied = |input| {
                if let Input::Copied(tensor) = input {
                    tensor
                } else {
                    unreachable!("it was copied")
                }
            };
            inputs::extract(given, &signature, &names, true)
                .map(|all| all.into_iter().map(copied).collect())
        };
        let (given, plan) =
            (given.map(read).transpose()?, self.plan.lock().take().ok_or_else(used)?);
        Ok(background::start(move || work(plan, given)))
    }
}

/// Freeing a model can take long.
impl Drop for Draft {
    fn drop(&mut self) {
        self.plan.get_mut().take().into_iter().for_each(threads::discard);
    }
}
