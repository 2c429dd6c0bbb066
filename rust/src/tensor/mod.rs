//! Element types, shapes, quantization and the memory behind them.

mod blocks;
mod dtype;
mod heap;
#[cfg_attr(not(any(target_os = "linux", target_os = "android")), path = "no_mapping.rs")]
mod mapping;
mod memory;
mod numbers;
mod region;
mod spec;
mod strided;

pub use blocks::Corner;
pub use dtype::{DType, Kind};
pub use heap::return_free_memory;
pub use memory::{ALIGNMENT, Memory, SLACK, bytes_copied, note_copy};
pub use numbers::{LARGEST_HALF, encode};
pub use region::{Backing, Buffer, Region, Registry};
pub use spec::{Dim, Quantization, TensorSpec, show_shape};
pub use strided::Strided;

use crate::error::{Error, Result};

pub type Shape = smallvec::SmallVec<usize, 5>;
/// One for each input of a model.
pub type Shapes = Vec<Shape>;
/// The outputs of a run. Most models have one, and that needs no allocation.
pub type Tensors = smallvec::SmallVec<Tensor, 1>;

/// No tensor may be larger: a broadcast view can claim any size without holding it.
const MAX_TENSOR_BYTES: u64 = 16 << 30;

/// A packed, native-endian tensor that owns its memory.
pub struct Tensor {
    dtype: DType,
    shape: Shape,
    byte_len: usize,
    memory: Memory,
}

/// A packed, native-endian tensor in memory that someone else owns.
#[derive(Clone, Copy)]
pub struct TensorRef<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

pub fn byte_len(dtype: DType, shape: &[usize]) -> Result<usize> {
    let bytes = shape.iter().fold(dtype.size(), |bytes, &dim| bytes.saturating_mul(dim));
    if bytes as u64 > MAX_TENSOR_BYTES {
        let (shape, limit) = (show_shape(shape), MAX_TENSOR_BYTES >> 30);
        return Err(Error::Input(format!("{dtype} {shape} is over the limit of {limit} GiB")));
    }
    Ok(bytes)
}

pub fn shapes_of<'a>(tensors: impl IntoIterator<Item = TensorRef<'a>>) -> Shapes {
    tensors.into_iter().map(|tensor| tensor.shape.into()).collect()
}

impl Tensor {
    /// A tensor over the start of `memory`, which the caller has filled.
    pub fn new(dtype: DType, shape: &[usize], memory: Memory) -> Result<Self> {
        let byte_len = byte_len(dtype, shape)?;
        assert!(byte_len <= memory.len(), "a tensor must fit its memory");
        Ok(Self { dtype, shape: Shape::from(shape), byte_len, memory })
    }

    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut zeros = Self::blank(dtype, shape)?;
        zeros.memory.fill(0);
        Ok(zeros)
    }

    pub fn view(&self) -> TensorRef<'_> {
        let bytes = &self.memory.as_ref()[..self.byte_len];
        TensorRef { dtype: self.dtype, shape: &self.shape, bytes }
    }

    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        Self::new(self.dtype, shape, self.memory)
    }

    /// The region that it lies in, unless its memory is its own.
    pub fn region(&self) -> Option<&Region> {
        self.memory.region()
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr()
    }
}

impl TensorRef<'_> {
    pub fn to_tensor(self) -> Result<Tensor> {
        let mut memory = Memory::for_request(self.bytes.len())?;
        memory.write(0, self.bytes);
        Tensor::new(self.dtype, self.shape, memory)
    }
}
