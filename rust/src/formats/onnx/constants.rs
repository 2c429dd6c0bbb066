//! The elements of a model's weights.

use bytes::Bytes;

use super::{Model, decode, dtype_of, proto};
use crate::error::Result;
use crate::graph::Value;
use crate::tensor::{DType, Shape, byte_len};

const UINT4: i32 = 21;
const INT4: i32 = 22;

impl Model {
    /// Each weight by name, with `None` for one of a type that the graph lacks.
    pub(super) fn constants(&self) -> Result<Vec<(String, Option<Value>)>> {
        let dense = self.graph.initializer.iter().map(|encoded| {
            decode(encoded).map(|tensor: proto::Elements| (tensor.name.clone(), read(&tensor)))
        });
        let sparse = self.graph.sparse_initializer.iter().map(|encoded| {
            decode(encoded).map(|it: proto::SparseTensor| (it.values.name.clone(), densify(&it)))
        });
        dense.chain(sparse).collect()
    }
}

fn shape_of(dims: &[i64]) -> Option<Shape> {
    dims.iter().map(|&size| usize::try_from(size).ok()).collect()
}

fn read(tensor: &proto::Elements) -> Option<Value> {
    let shape = shape_of(&tensor.dims)?;
    let is_nibbles = [UINT4, INT4].contains(&tensor.data_type);
    let dtype = match tensor.data_type {
        UINT4 => DType::U8,
        INT4 => DType::I8,
        other => dtype_of(other)?,
    };
    let len = byte_len(dtype, &shape).ok()?;
    let mut data: Bytes = tensor.raw_data.clone();
    if data.is_empty() {
        // Narrow types lie in the low bytes of the wider ones.
        let narrow = |bytes: [u8; 8]| bytes.into_iter().take(dtype.size());
        let signed = tensor.int32_data.iter().map(|&x| x.into()).chain(tensor.int64_data.clone());
        data = (signed.flat_map(|x| narrow(x.to_le_bytes())))
            .chain(tensor.uint64_data.iter().flat_map(|x| narrow(x.to_le_bytes())))
            .chain(tensor.float_data.iter().flat_map(|x| x.to_le_bytes()))
            .chain(tensor.double_data.iter().flat_map(|x| x.to_le_bytes()))
            .collect();
    }
    if is_nibbles {
        data = crate::formats::widen_nibbles(&data, dtype, len);
    }
    (data.len() == len).then(|| Value { data: Some(data), ..Value::plain(dtype, &shape) })
}

/// An index is a position among all elements, or a row of coordinates.
fn densify(sparse: &proto::SparseTensor) -> Option<Value> {
    let (values, indices) = (read(&sparse.values)?, read(&sparse.indices)?);
    let (shape, size) = (shape_of(&sparse.dims)?, values.dtype.size());
    let mut data = vec![0; byte_len(values.dtype, &shape).ok()?];
    let width = indices.shape.get(1).copied().unwrap_or(1).max(1);
    let places = indices.tensor()?.integers();
    for (place, element) in places.chunks(width).zip(values.data?.chunks(size)) {
        let step = |at: usize, (&index, &size): (&i64, &usize)| {
            at.checked_mul(size)?.checked_add(index as usize)
        };
        let at = place.iter().zip(&shape).try_fold(0, step)?;
        data.chunks_mut(size).nth(at)?.copy_from_slice(element);
    }
    Some(Value { data: Some(data.into()), ..Value::plain(values.dtype, &shape) })
}
