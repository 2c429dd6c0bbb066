//! Copies a block of one tensor into another: how requests become a batch, and part again.

use super::{DType, Memory, Tensor, TensorRef, byte_len};
use crate::error::Result;

/// Where a block begins: at this index of this axis, and at 0 of the others.
pub type Corner = Option<(usize, usize)>;

impl Tensor {
    /// For the caller to fill.
    pub fn blank(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::new(dtype, shape, Memory::for_request(byte_len(dtype, shape)?)?)
    }

    /// `element` is the bytes of one.
    pub fn fill(&mut self, element: &[u8]) {
        let bytes = self.memory.fill(element[0]);
        if element.iter().any(|&byte| byte != element[0]) {
            bytes.chunks_exact_mut(element.len()).for_each(|place| place.copy_from_slice(element));
        }
    }

    /// The block has `sizes`, and must lie inside both tensors.
    pub fn write_block(&mut self, at: Corner, from: TensorRef, start: Corner, sizes: &[usize]) {
        let item = self.dtype.size();
        let offset = |shape: &[usize], corner: Corner| {
            corner.map_or(0, |(axis, index)| index * span(item, &shape[axis + 1..]))
        };
        if !sizes.contains(&0) {
            let (at, bytes) = (offset(&self.shape, at), &from.bytes[offset(from.shape, start)..]);
            copy(&mut self.memory, at, bytes, item, [&self.shape, from.shape, sizes]);
        }
    }
}

fn span(item: usize, shape: &[usize]) -> usize {
    item * shape.iter().product::<usize>()
}

/// `shapes` are those of the target, the source and the block.
fn copy(to: &mut Memory, at: usize, from: &[u8], item: usize, shapes: [&[usize]; 3]) {
    let inner = shapes.map(|shape| shape.get(1..).unwrap_or_default());
    if inner[0] == inner[2] && inner[1] == inner[2] {
        return to.write(at, &from[..span(item, shapes[2])]);
    }
    for index in 0..shapes[2][0] {
        let [ours, theirs, _] = inner.map(|shape| index * span(item, shape));
        copy(to, at + ours, &from[theirs..], item, inner);
    }
}
