//! Values and nodes as the C structs that QNN takes, with the memory that those point to.

use std::ffi::CString;

use bytes::Bytes;

use super::{operations, sys};
use crate::error::{Error, Result};
use crate::graph::{Node, Value};

pub struct Tensor {
    /// Points into the fields below, whose heap memory does not move.
    pub raw: sys::Tensor,
    _name: CString,
    _dimensions: Vec<u32>,
    _pairs: Vec<sys::ScaleOffset>,
    _data: Option<Bytes>,
}

impl Tensor {
    /// `role` applies unless the value is a constant.
    pub fn new(value: &Value, name: &str, role: u32) -> Result<Self> {
        let refuse = |why| Error::Unsupported(format!("the tensor {name:?} {why}"));
        let name = CString::new(name).map_err(|_| refuse("has a NUL in its name"))?;
        let size = value.count().checked_mul(value.dtype.size());
        let size = size
            .and_then(|size| i32::try_from(size).ok())
            .ok_or_else(|| refuse("is over 2 GiB"))?;
        let dimensions: Vec<u32> = value.shape.iter().map(|&size| size as u32).collect();
        let stored = value.quantization.iter().flat_map(|it| it.scales.iter().zip(&it.zero_points));
        let pairs: Vec<sys::ScaleOffset> = stored
            .map(|(&scale, &zero)| sys::ScaleOffset { scale, offset: -zero as i32 })
            .collect();

        // SAFETY: the struct has only numbers and pointers.
        let mut raw: sys::Tensor = unsafe { std::mem::zeroed() };
        (raw.version, raw.name, raw.tensor_type) = (1, name.as_ptr(), role);
        raw.data_type = sys::data_type_of(value.dtype, value.is_quantized());
        (raw.rank, raw.dimensions) = (dimensions.len() as u32, dimensions.as_ptr());
        let quantization = &mut raw.quantization;
        (quantization.definition, quantization.encoding) =
            match value.quantization.as_ref().map(|it| it.axis) {
                None => (sys::UNDEFINED, sys::UNDEFINED),
                Some(None) => {
                    quantization.values.whole = pairs[0];
                    (sys::ENCODING_DEFINED, sys::SCALE_OFFSET)
                }
                Some(Some(axis)) => {
                    let (axis, count) = (axis as i32, pairs.len() as u32);
                    quantization.values.per_axis =
                        sys::AxisScaleOffset { axis, count, pairs: pairs.as_ptr() };
                    (sys::ENCODING_DEFINED, sys::AXIS_SCALE_OFFSET)
                }
            };
        // The driver reads elements in place, and a file need not have aligned them.
        let aligned = |data: &Bytes| match data.as_ptr().addr() % value.dtype.size() {
            0 => data.clone(),
            _ => Bytes::copy_from_slice(data),
        };
        let data = value.data.as_ref().map(aligned);
        if let Some(data) = &data {
            assert_eq!(data.len(), size as usize, "a constant has all its elements");
            (raw.tensor_type, raw.data, raw.data_size) =
                (sys::STATIC, data.as_ptr().cast_mut(), size as u32);
        }
        Ok(Self { raw, _name: name, _dimensions: dimensions, _pairs: pairs, _data: data })
    }
}

/// Has `call` see the node. `register` first gets each parameter that is a tensor.
pub fn with_operation<T>(
    (values, node): (&[Value], &Node),
    name: &str,
    (inputs, output): (&[sys::Tensor], &sys::Tensor),
    register: impl Fn(&mut sys::Tensor) -> Result<()>,
    call: impl FnOnce(sys::OpConfig) -> Result<T>,
) -> Result<T> {
    let (type_name, described) = operations::describe(values, node);
    let (mut parameters, mut tensors) = (Vec::new(), Vec::new());
    for (key, value) in &described {
        let mut tensor =
            Tensor::new(value, &format!("{name}.{}", key.to_string_lossy()), sys::STATIC)?;
        let is_tensor = !value.shape.is_empty();
        let value = if is_tensor {
            register(&mut tensor.raw)?;
            sys::ParameterValue { tensor: tensor.raw }
        } else {
            let bytes = value.data.iter().flatten().rev();
            let bits = bytes.fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            sys::ParameterValue { scalar: sys::Scalar { data_type: tensor.raw.data_type, bits } }
        };
        parameters.push(sys::Parameter { is_tensor: is_tensor.into(), name: key.as_ptr(), value });
        tensors.push(tensor);
    }
    let name = CString::new(name).expect("a node's name is our own");
    let body = sys::Operation {
        name: name.as_ptr(),
        package: c"qti.aisw".as_ptr(),
        type_name: type_name.as_ptr(),
        parameter_count: parameters.len() as u32,
        parameters: parameters.as_ptr(),
        input_count: inputs.len() as u32,
        inputs: inputs.as_ptr(),
        output_count: 1,
        outputs: output,
    };
    call(sys::OpConfig { version: 1, body })
}
