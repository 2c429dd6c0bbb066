//! The Python objects that we, PyO3 and numpy's crate keep in statics.
//!
//! A thread that fills one lets go of the GIL and keeps the static locked. A child that is forked
//! just then would hang on it, so they are filled on import.

use numpy::PyArrayDescr;
use pyo3::panic::PanicException;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyMapping, PySequence, PyString};

use super::outputs::OutputMemory;
use super::waiter::Waiter;
use crate::process::fork::Section;

/// The methods that are called for each result.
pub struct Names {
    pub call_later: Py<PyString>,
    pub call_soon: Py<PyString>,
    pub cancel: Py<PyString>,
    pub poll: Py<PyString>,
    pub recv: Py<PyString>,
    pub run: Py<PyString>,
}

pub fn names(py: Python) -> &'static Names {
    static NAMES: PyOnceLock<Names> = PyOnceLock::new();
    let name = |text| PyString::intern(py, text).unbind();
    NAMES.get_or_init(py, || Names {
        call_later: name("call_later"),
        call_soon: name("call_soon"),
        cancel: name("cancel"),
        poll: name("poll"),
        recv: name("recv"),
        run: name("run"),
    })
}

pub fn as_array(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static AS_ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    AS_ARRAY.import(py, "npuasync._arrays", "as_array")
}

pub fn fill(py: Python) -> PyResult<()> {
    names(py);
    as_array(py)?;
    PyArrayDescr::new(py, "float32")?;
    numpy::npyffi::is_numpy_2(py);
    py.get_type::<OutputMemory>();
    py.get_type::<Waiter>();
    py.get_type::<PanicException>();
    py.get_type::<PyMapping>();
    py.get_type::<PySequence>();
    Ok(())
}

/// For a derived `FromPyObject`, which has a static for each field that nothing else can fill.
pub fn extract<'py, T: FromPyObjectOwned<'py>>(object: &Bound<'py, PyAny>) -> PyResult<T> {
    let _no_fork = object.py().detach(Section::enter);
    object.extract().map_err(Into::into)
}
