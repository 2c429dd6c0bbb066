//! Copies between callers' tensors and a run's buffers, where a device holds 8-bit values with the
//! other sign, or every plain integer as int32.

use crate::error::Result;
use crate::tensor::{DType, Memory, Tensor, TensorRef, byte_len, encode, note_copy};

/// `to` has room for the tensor as `dtype`.
pub fn convert(from: TensorRef, dtype: DType, to: &mut Memory) {
    match (from.dtype, dtype) {
        _ if from.dtype == dtype => to.write(0, from.bytes),
        (DType::I8, DType::U8) | (DType::U8, DType::I8) => {
            note_copy(from.bytes.len());
            to.fill(0).iter_mut().zip(from.bytes).for_each(|(to, from)| *to = from ^ 0x80);
        }
        _ => to.write(0, &encode(dtype, from.reals(None))),
    }
}

pub fn converted(from: TensorRef, dtype: DType) -> Result<Tensor> {
    let mut memory = Memory::allocate(byte_len(dtype, from.shape)?)?;
    convert(from, dtype, &mut memory);
    Tensor::new(dtype, from.shape, memory)
}
