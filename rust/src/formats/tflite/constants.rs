//! The type of a tensor, and its elements if it is a weight.

use bytes::Bytes;

use super::flatbuffer::{Table, damaged};
use super::schema::{self, buffer, quantization, sparse_level, sparsity, tensor};
use super::{Model, read_quantization};
use crate::error::Result;
use crate::formats::widen_nibbles;
use crate::graph::Value;
use crate::tensor::{DType, Shape, byte_len};

impl Model<'_> {
    /// `None` for a tensor that the graph cannot hold. `room` is how many bytes of sparse and
    /// 4-bit weights may still be unpacked.
    pub(super) fn value(
        &self,
        table: Table,
        buffers: &[Table],
        room: &mut usize,
    ) -> Result<Option<Value>> {
        // State stays inside the engine.
        if table.scalar(tensor::IS_VARIABLE)? != [0] {
            return Ok(None);
        }
        let [tensor_type] = table.scalar(tensor::TYPE)?;
        let is_nibbles = tensor_type == schema::INT4;
        let Ok(dtype) = (if is_nibbles { Ok(DType::I8) } else { schema::dtype_of(tensor_type) })
        else {
            return Ok(None);
        };
        let sizes = table.ints(tensor::SHAPE)?.into_iter();
        let shape: Shape = sizes.map(|size| usize::try_from(size).unwrap_or(1)).collect();
        // An empty axis must not excuse the others from the limit.
        byte_len(dtype, &shape.iter().map(|&size| size.max(1)).collect::<Shape>())?;
        let (mut value, len) = (Value::plain(dtype, &shape), byte_len(dtype, &shape)?);
        if let Some(parameters) = table.table(tensor::QUANTIZATION)?.filter(|_| dtype.is_integer())
        {
            if parameters.field(quantization::DETAILS)?.is_some() {
                return Ok(None);
            }
            value.quantization = read_quantization(parameters)?;
        }
        if let Some(stored) = &mut value.quantization {
            // Converters give a bias the axis of its weights.
            stored.axis = stored.axis.map(|axis| axis.min(shape.len().max(1) - 1));
            if stored.axis.is_some_and(|axis| shape.get(axis) != Some(&stored.scales.len())) {
                return Ok(None);
            }
        }
        let stored = buffers.get(table.index(tensor::BUFFER)?).map(|&buffer| self.content(buffer));
        let Some(stored) = stored.transpose()?.filter(|stored| !stored.is_empty()) else {
            let has_axis = value.quantization.as_ref().is_some_and(|stored| stored.axis.is_some());
            value.data = (len == 0).then(Bytes::new);
            return Ok((!is_nibbles && !has_axis).then_some(value));
        };
        let layout = table.table(tensor::SPARSITY)?;
        if is_nibbles || layout.is_some() {
            let Some(left) = room.checked_sub(len) else { return Ok(None) };
            *room = left;
        }
        value.data = match layout {
            _ if is_nibbles => Some(widen_nibbles(&stored, dtype, len)),
            Some(layout) => Sparse::read(layout, &shape)?.densify(&stored, dtype.size(), len),
            None => Some(stored.slice(..len.min(stored.len()))),
        };
        Ok(Some(value).filter(|value| value.data.as_ref().is_some_and(|data| data.len() == len)))
    }

    fn content(&self, buffer: Table) -> Result<Bytes> {
        let word = |slot| buffer.scalar(slot).map(|word| u64::from_le_bytes(word) as usize);
        Ok(match word(buffer::OFFSET)? {
            0 | 1 => self.bytes.slice_ref(buffer.vector::<1>(buffer::DATA)?.as_flattened()),
            offset => self.bytes.slice(offset..offset + word(buffer::SIZE)?),
        })
    }
}

/// Nested levels, outermost first. Each is an axis, the blocks of one, or an axis inside a block.
struct Sparse(Vec<Level>);

struct Level {
    /// How many elements of the dense tensor one index of this level passes.
    stride: usize,
    size: usize,
    /// The indices under parent `p` are `indices[segments[p]..segments[p + 1]]`.
    compressed: Option<(Vec<usize>, Vec<usize>)>,
}

impl Sparse {
    /// Tensors may share their lists, so no more is read of any than this tensor can use.
    fn read(layout: Table, shape: &[usize]) -> Result<Self> {
        for slot in [sparsity::TRAVERSAL_ORDER, sparsity::BLOCK_MAP, sparsity::LEVELS] {
            if layout.vector::<4>(slot)?.len() > 2 * shape.len() {
                return Err(damaged("a sparse tensor has more levels than axes and blocks"));
            }
        }
        let (order, blocked) =
            (layout.ints(sparsity::TRAVERSAL_ORDER)?, layout.ints(sparsity::BLOCK_MAP)?);
        let (tables, most) =
            (layout.tables(sparsity::LEVELS)?, 1 + shape.iter().product::<usize>());
        let stride =
            |axis: i32| shape.iter().skip((axis as usize).saturating_add(1)).product::<usize>();
        let inner = |axis: i32| blocked.get((axis as usize).checked_sub(shape.len())?).copied();
        let mut levels = Vec::new();
        for (table, &axis) in tables.iter().zip(&order) {
            let block = order.iter().zip(&tables).find(|(other, _)| inner(**other) == Some(axis));
            let block = block.map_or(Ok(1), |(_, table)| table.index(sparse_level::DENSE_SIZE))?;
            let lists = || {
                Ok::<_, crate::error::Error>((
                    numbers(*table, sparse_level::SEGMENTS, most)?,
                    numbers(*table, sparse_level::INDICES, most)?,
                ))
            };
            let is_compressed = table.scalar(sparse_level::IS_COMPRESSED)? != [0];
            levels.push(Level {
                stride: stride(inner(axis).unwrap_or(axis)).saturating_mul(block),
                size: table.index(sparse_level::DENSE_SIZE)?,
                compressed: is_compressed.then(lists).transpose()?,
            });
        }
        Ok(Self(levels))
    }

    /// `None` if the layout does not fit its elements or its shape.
    fn densify(&self, stored: &[u8], size: usize, len: usize) -> Option<Bytes> {
        // The dense position of each entry of a level, in the order in which they are stored.
        let mut places = vec![0usize];
        for level in &self.0 {
            let mut next = Vec::new();
            for (parent, &place) in places.iter().enumerate() {
                let indices: Vec<usize> = match &level.compressed {
                    Some((segments, all)) => {
                        all.get(*segments.get(parent)?..*segments.get(parent + 1)?)?.into()
                    }
                    None => (0..level.size.min(len)).collect(),
                };
                next.extend(
                    indices
                        .into_iter()
                        .map(|i| place.saturating_add(i.saturating_mul(level.stride))),
                );
                (next.len() <= len).then_some(())?;
            }
            places = next;
        }
        let mut dense = vec![0; len];
        for (place, element) in places.into_iter().zip(stored.chunks_exact(size)) {
            dense.chunks_mut(size).nth(place)?.copy_from_slice(element);
        }
        Some(dense.into())
    }
}

/// A union of lists of 32, 16 and 8 bits.
fn numbers(level: Table, slot: usize, most: usize) -> Result<Vec<usize>> {
    let Some(list) = level.table(slot + 1)? else { return Ok(Vec::new()) };
    Ok(match level.scalar(slot)? {
        [1] => list.vector(0)?.iter().take(most).map(|&x| u32::from_le_bytes(x) as usize).collect(),
        [2] => list.vector(0)?.iter().take(most).map(|&x| u16::from_le_bytes(x).into()).collect(),
        _ => list.vector(0)?.iter().take(most).map(|&[x]| x.into()).collect(),
    })
}
