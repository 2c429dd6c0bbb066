//! Tensors become numpy arrays that the caller owns for good.

use std::ptr::null_mut;
use std::sync::Arc;

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, PyArrayObject, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::reports::forward_warnings;
use crate::plan::Status;
use crate::tensor::{Tensor, TensorSpec, Tensors, note_copy};

/// Up to here numpy's own memory and a copy are cheaper than an object that owns ours.
const SMALL_BYTES: usize = 4 << 10;

/// The Python objects that every result of a session needs.
pub struct Outputs {
    fields: Vec<(Py<PyString>, Py<PyArrayDescr>)>,
    /// A shape that is compiled on first use may bring a warning.
    status: Option<Arc<Status>>,
}

/// The `base` of an array that lies in a tensor.
#[pyclass(frozen, module = "npuasync._core")]
pub struct OutputMemory {
    _tensor: Tensor,
}

impl Outputs {
    pub fn new(py: Python, specs: &[TensorSpec], status: Option<Arc<Status>>) -> PyResult<Self> {
        let describe = |spec: &TensorSpec| {
            Ok((
                PyString::intern(py, &spec.name).unbind(),
                PyArrayDescr::new(py, spec.dtype.name())?.unbind(),
            ))
        };
        Ok(Self { fields: specs.iter().map(describe).collect::<PyResult<_>>()?, status })
    }

    pub fn forward_warnings(&self, py: Python) -> PyResult<()> {
        self.status.as_ref().map_or(Ok(()), |status| forward_warnings(py, status))
    }

    pub fn to_dict<'py>(&self, py: Python<'py>, tensors: Tensors) -> PyResult<Bound<'py, PyDict>> {
        let dict = PyDict::new(py);
        for ((name, dtype), tensor) in self.fields.iter().zip(tensors) {
            dict.set_item(name, to_array(dtype.bind(py), tensor)?)?;
        }
        Ok(dict)
    }
}

pub fn to_array<'py>(
    dtype: &Bound<'py, PyArrayDescr>,
    mut tensor: Tensor,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, start) = (dtype.py(), tensor.as_mut_ptr());
    let view = tensor.view();
    assert_eq!(dtype.itemsize(), view.dtype.size(), "an output has its declared dtype");
    let is_small = view.bytes.len() <= SMALL_BYTES && tensor.region().is_none();
    let is_writable = tensor.region().is_none_or(|region| region.is_writable);
    let (data, flags) = if is_small {
        (null_mut(), 0)
    } else {
        (start.cast(), NPY_ARRAY_WRITEABLE * i32::from(is_writable))
    };
    // SAFETY: numpy reads the shape, whose sizes fit `npy_intp`. The array either has room for
    // the bytes, or lies in the tensor and holds it as its base. Both calls steal a reference.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            dtype.clone().into_dtype_ptr(),
            view.shape.len() as i32,
            view.shape.as_ptr().cast_mut().cast::<npy_intp>(),
            null_mut(),
            data,
            flags,
            null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        let raw = array.as_ptr().cast::<PyArrayObject>();
        if is_small {
            (*raw).fields.data.cast::<u8>().copy_from_nonoverlapping(start, view.bytes.len());
            note_copy(view.bytes.len());
        } else {
            let base = Bound::new(py, OutputMemory { _tensor: tensor })?;
            PY_ARRAY_API.PyArray_SetBaseObject(py, raw, base.into_ptr());
        }
        Ok(array)
    }
}
