//! Copies between callers' tensors and a run's buffers, where a device holds 8-bit values with the
//! other sign, or every plain integer as int32.

use super::Load;
use crate::error::Result;
use crate::tensor::{DType, Memory, Tensor, TensorRef, byte_len, encode, note_copy};
use crate::trace;

/// `to` has room for the tensor as `dtype`.
pub fn convert(from: TensorRef, dtype: DType, to: &mut Memory) {
    trace::copy("staging", || match (from.dtype, dtype) {
        _ if from.dtype == dtype => to.write(0, from.bytes),
        (DType::I8, DType::U8) | (DType::U8, DType::I8) => {
            note_copy(from.bytes.len());
            to.fill(0).iter_mut().zip(from.bytes).for_each(|(to, from)| *to = from ^ 0x80);
        }
        _ => to.write(0, &encode(dtype, from.reals(None))),
    })
}

/// The output `index` of a run as `dtype`, in the caller's buffer if there is one.
pub fn output(from: TensorRef, dtype: DType, index: usize, load: Load) -> Result<Tensor> {
    let len = byte_len(dtype, from.shape)?;
    let given = load.buffer_for(index, dtype, len).map(|it| Memory::within(it.region.clone()));
    let mut memory = given.map_or_else(|| Memory::for_request(len), Ok)?;
    convert(from, dtype, &mut memory);
    Tensor::new(dtype, from.shape, memory)
}
