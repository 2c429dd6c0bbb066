//! What a caller passes to `run` becomes checked inputs, in the model's order.

use std::borrow::Cow;

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString, PyTuple};

use super::buffer::Buffer;
use super::statics;
use crate::error::Error;
use crate::plan::Signature;
use crate::scheduler::{Claim, Input, Inputs};
use crate::tensor::{DType, Strided, TensorSpec, byte_len};

/// From here on a copy is worth letting other Python threads run.
const LARGE_BYTES: usize = 256 << 10;
const MOST_CHECKED_AT_ONCE: usize = 1 << 20;

pub fn names(py: Python, signature: &Signature) -> Vec<Py<PyString>> {
    signature.inputs.iter().map(|spec| PyString::intern(py, &spec.name).unbind()).collect()
}

/// With `copy`, nothing of the caller's is used after this returns.
pub fn extract(
    given: &Bound<PyAny>,
    signature: &Signature,
    names: &[Py<PyString>],
    copy: bool,
) -> PyResult<Inputs> {
    let convert = |index: usize, value: &Bound<PyAny>| convert(value, signature, index, copy);
    let misfit = |problem: String| {
        let names: Vec<&str> = signature.inputs.iter().map(|spec| spec.name.as_str()).collect();
        PyErr::from(Error::Input(format!("{problem}; the model's inputs are {names:?}")))
    };
    let mut inputs = Inputs::with_capacity(names.len());
    if let Ok(tuple) = given.cast::<PyTuple>() {
        if tuple.len() != names.len() {
            let count = tuple.len();
            return Err(misfit(format!(
                "a tuple needs one item for each input, but has {count} (pass data as a list)"
            )));
        }
        for (index, value) in tuple.iter().enumerate() {
            inputs.push(convert(index, &value)?);
        }
    } else if let Some(dict) = as_dict(given)? {
        for (index, name) in names.iter().enumerate() {
            match dict.get_item(name)? {
                Some(value) if dict.len() == names.len() => inputs.push(convert(index, &value)?),
                _ => return Err(misfit(wrong_names(&dict, names)?)),
            }
        }
        if dict.len() != names.len() {
            return Err(misfit(wrong_names(&dict, names)?));
        }
    } else if names.len() == 1 {
        inputs.push(convert(0, given)?);
    } else {
        return Err(misfit("pass a dict or a tuple, not a single value".into()));
    }
    signature.check_agreement(|index| inputs[index].shape())?;
    Ok(inputs)
}

/// For each output, the buffer that `out` names for it.
pub fn claim_out(out: &Bound<PyAny>, signature: &Signature) -> PyResult<Vec<Option<Claim>>> {
    let names: Vec<&str> = signature.outputs.iter().map(|spec| spec.name.as_str()).collect();
    let misfit = |problem: &str| {
        PyErr::from(Error::Input(format!("{problem}; the model's outputs are {names:?}")))
    };
    let given: Vec<(String, Bound<PyAny>)> =
        match (as_dict(out)?, out.cast::<PyTuple>(), &names[..]) {
            (Some(dict), ..) => dict
                .iter()
                .map(|(name, it)| Ok((name.str()?.to_string(), it)))
                .collect::<PyResult<_>>()?,
            (_, Ok(tuple), _) if tuple.len() == names.len() => {
                names.iter().map(|&name| name.into()).zip(tuple).collect()
            }
            (_, _, [only]) => vec![(only.to_string(), out.clone())],
            _ => {
                return Err(misfit(
                    "`out` takes a dict of buffers, or a tuple with one for each output",
                ));
            }
        };
    let mut claims: Vec<_> = names.iter().map(|_| None).collect();
    for (name, value) in given {
        let index = names.iter().position(|known| *known == name);
        let index = index.ok_or_else(|| misfit(&format!("output {name:?} is unknown")))?;
        let advice = || {
            Error::Input(format!(
                "`out` takes only buffers; make one with session.buffer({name:?})"
            ))
        };
        let claim =
            value.cast::<Buffer>().map_err(|_| advice())?.get().claim(true).map_err(|error| {
                match error {
                    Error::Input(text) => Error::Input(format!("output {name:?}: {text}")),
                    other => other,
                }
            })?;
        signature.check_out(index, claim.buffer())?;
        claims[index] = Some(claim);
    }
    Ok(claims)
}

fn as_dict<'py>(given: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyDict>>> {
    if let Ok(dict) = given.cast_exact::<PyDict>() {
        return Ok(Some(dict.clone()));
    }
    // Arrays are ruled out first, as the test for a mapping is slow.
    if given.is_instance_of::<PyUntypedArray>() {
        return Ok(None);
    }
    let Ok(mapping) = given.cast::<PyMapping>() else { return Ok(None) };
    let dict = PyDict::new(given.py());
    dict.update(mapping)?;
    Ok(Some(dict))
}

fn wrong_names(dict: &Bound<PyDict>, names: &[Py<PyString>]) -> PyResult<String> {
    let (unknown, mut problems) = (dict.copy()?, Vec::new());
    for name in names {
        if unknown.del_item(name).is_err() {
            problems.push(format!("input {} is missing", name.bind(dict.py()).repr()?));
        }
    }
    for name in unknown.keys() {
        problems.push(format!("input {} is unknown", name.repr()?));
    }
    Ok(problems.join(", "))
}

fn convert(
    value: &Bound<PyAny>,
    signature: &Signature,
    index: usize,
    copy: bool,
) -> PyResult<Input> {
    let spec = &signature.inputs[index];
    let named = |error: Error| error.in_input(&spec.name);
    // Held while a buffer is copied or converted as any other array.
    let (mut claim, mut value) = (None, Cow::Borrowed(value));
    if let Some(buffer) = (!value.is_exact_instance_of::<PyUntypedArray>())
        .then(|| value.cast::<Buffer>().ok())
        .flatten()
    {
        let claimed = buffer.get().claim(false).map_err(named)?;
        if !copy && claimed.buffer().dtype == spec.dtype {
            signature.check_shape(index, &claimed.buffer().shape)?;
            return Ok(Input::Claimed(claimed));
        }
        (claim, value) = (Some(claimed), Cow::Owned(buffer.call_method0("numpy")?));
    }
    let (array, dtype) = as_array(&value, spec)?;
    signature.check_dtype(index, dtype)?;
    signature.check_shape(index, array.shape())?;
    let bytes = byte_len(spec.dtype, array.shape()).map_err(named)?;
    // Integers that may not fit are converted now, so that the error comes before queueing,
    // unless that would hold up an event loop.
    let check_now = dtype.may_overflow(spec.dtype) && array.len() <= MOST_CHECKED_AT_ONCE;
    let copy = copy || bytes <= Input::SMALL_BYTES || check_now;
    let swapped = array.dtype().is_native_byteorder() == Some(false);
    let owner: Box<dyn Send + Sync> =
        if copy { Box::new(()) } else { Box::new((array.clone().unbind(), claim)) };
    // SAFETY: the array keeps its elements alive: through `owner`, or through `array` for a
    // view that ends in this function. A worker that drops `owner` only queues the reference
    // for PyO3 to release on a Python thread.
    let view = unsafe {
        let start = (*array.as_array_ptr()).fields.data.cast_const().cast();
        Strided::new(start, (dtype, swapped), array.shape(), array.strides(), owner)
    };
    if !copy {
        return Ok(Input::Borrowed(view, spec.dtype));
    }
    let pack = || view.pack(spec.dtype);
    let packed = if bytes >= LARGE_BYTES { value.py().detach(pack) } else { pack() };
    Ok(Input::Copied(packed.map_err(named)?))
}

/// Plain arrays are taken here; Python deals with everything else that users hold.
fn as_array<'py>(
    value: &Bound<'py, PyAny>,
    spec: &TensorSpec,
) -> PyResult<(Bound<'py, PyUntypedArray>, DType)> {
    let known = |value: &Bound<'py, PyAny>| {
        let array = value.cast_exact::<PyUntypedArray>().ok()?;
        let descriptor = array.dtype();
        let (kind, size) = (descriptor.kind(), descriptor.itemsize());
        let dtype =
            DType::all().find(|dtype| dtype.kind() as u8 == kind && dtype.size() == size)?;
        // Numbers from 256 on are other packages' types, which may claim a kind of numpy's.
        (descriptor.num() < 256).then(|| (array.clone(), dtype))
    };
    if let Some(found) = known(value) {
        return Ok(found);
    }
    let as_array = statics::as_array(value.py())?;
    let array = as_array.call1((value, &spec.name, spec.dtype.name()))?;
    match known(&array) {
        Some(found) => Ok(found),
        None => {
            let (name, wanted, given) = (&spec.name, spec.dtype, array.getattr("dtype")?);
            let advice = format!("convert it with numpy.asarray(x, \"{wanted}\")");
            Err(Error::Input(format!("input {name:?} takes {wanted}, not {given}; {advice}"))
                .into())
        }
    }
}
