//! An array as its owner holds it, and the one pass that packs and converts it.

use half::f16;
use smallvec::SmallVec;

use super::{DType, Kind, Memory, Shape, Tensor, TensorRef, byte_len};
use crate::error::{Error, Result};

/// Elements with any strides, alignment and byte order.
pub struct Strided {
    start: *const u8,
    dtype: DType,
    swapped: bool,
    shape: Shape,
    strides: SmallVec<[isize; 5]>,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: the elements are only read, and the owner keeps them alive on any thread.
unsafe impl Send for Strided {}
// SAFETY: as above.
unsafe impl Sync for Strided {}

/// Elements at one stride, and where their packed form goes.
struct Row {
    source: *const u8,
    stride: isize,
    count: usize,
    swapped: bool,
    target: *mut u8,
}

/// Converts a row, and returns whether every value fitted.
type Kernel = unsafe fn(&Row) -> bool;

impl Strided {
    /// # Safety
    /// `owner` must keep alive every element that `start`, `shape` and `strides` describe.
    pub unsafe fn new(
        start: *const u8,
        (dtype, swapped): (DType, bool),
        shape: &[usize],
        strides: &[isize],
        owner: Box<dyn Send + Sync>,
    ) -> Self {
        let (shape, strides) = (Shape::from_slice(shape), SmallVec::from_slice(strides));
        Self { start, dtype, swapped, shape, strides, _owner: owner }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The array itself, if it is already what `pack` would make of it.
    pub fn as_packed(&self, dtype: DType) -> Option<TensorRef<'_>> {
        let (outer_rank, count, stride) = self.longest_row();
        let size = dtype.size();
        let packed = outer_rank == 0 && stride == size as isize && count > 0;
        let usable = dtype == self.dtype && !self.swapped && self.start.addr().is_multiple_of(size);
        (packed && usable).then(|| TensorRef {
            dtype,
            shape: &self.shape,
            // SAFETY: the elements are contiguous, and the owner keeps them alive.
            bytes: unsafe { std::slice::from_raw_parts(self.start, count * size) },
        })
    }

    /// A packed copy as `dtype`, which must be of the same kind, or both must be integers.
    pub fn pack(&self, dtype: DType) -> Result<Tensor> {
        if let Some(packed) = self.as_packed(dtype) {
            return packed.to_tensor();
        }
        let mut memory = Memory::allocate(byte_len(dtype, &self.shape)?)?;
        let (outer_rank, count, stride) = self.longest_row();
        let (source, swapped, target) = (self.start, self.swapped, memory.as_mut_ptr());
        let mut row = Row { source, stride, count, swapped, target };
        let mut index = Shape::from_elem(0, outer_rank);
        let convert = kernel(self.dtype, dtype);
        let rows = memory.len().checked_div(count * dtype.size()).unwrap_or(0);
        for _ in 0..rows {
            // SAFETY: `row` walks the source by its own strides and the new memory row by row.
            if !unsafe { convert(&row) } {
                let source = self.dtype;
                return Err(Error::Input(format!("some {source} values do not fit {dtype}")));
            }
            row.target = row.target.wrapping_add(count * dtype.size());
            for axis in (0..outer_rank).rev() {
                index[axis] += 1;
                row.source = row.source.wrapping_offset(self.strides[axis]);
                if index[axis] < self.shape[axis] {
                    break;
                }
                row.source = row.source.wrapping_offset(-self.strides[axis] * index[axis] as isize);
                index[axis] = 0;
            }
        }
        Tensor::new(dtype, &self.shape, memory)
    }

    /// Merges the trailing axes that one stride walks: (axes left outside, elements, stride).
    fn longest_row(&self) -> (usize, usize, isize) {
        let (mut count, mut stride) = (1, self.dtype.size() as isize);
        for axis in (0..self.shape.len()).rev().filter(|&axis| self.shape[axis] != 1) {
            if count == 1 {
                stride = self.strides[axis];
            } else if self.strides[axis] != stride.wrapping_mul(count as isize) {
                return (axis + 1, count, stride);
            }
            count *= self.shape[axis];
        }
        (0, count, stride)
    }
}

/// # Safety
/// The row's source must hold `count` values of `S`, and its target have room for as many `T`.
#[inline(always)]
unsafe fn map_row<S: Copy, T>(
    row: &Row,
    swap: impl Fn(S) -> S,
    convert: impl Fn(S) -> Option<T>,
) -> bool {
    let walk = |stride: isize, swapped: bool| {
        (0..row.count).all(|i| {
            // SAFETY: element `i` of the source, by the contract above.
            let value =
                unsafe { row.source.offset(i as isize * stride).cast::<S>().read_unaligned() };
            let value = convert(if swapped { swap(value) } else { value });
            // SAFETY: element `i` of the target, which is aligned.
            value.map(|value| unsafe { row.target.cast::<T>().add(i).write(value) }).is_some()
        })
    };
    // The constant arguments let the compiler vectorize the usual case.
    let dense = size_of::<S>() as isize;
    if row.stride == dense && !row.swapped {
        walk(dense, false)
    } else {
        walk(row.stride, row.swapped)
    }
}

fn kernel(source: DType, target: DType) -> Kernel {
    macro_rules! kernel {
        ($source:ty, $swap:expr, $convert:expr) => {
            // SAFETY: each arm below names the types of its `source` and `target`.
            |row| unsafe { map_row::<$source, _>(row, $swap, $convert) }
        };
    }
    macro_rules! integer {
        ($source:ty) => {
            integer!($source => I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
        };
        ($source:ty => $($dtype:ident $target:ty),*) => {
            match target {
                $(DType::$dtype => kernel!($source, <$source>::swap_bytes, |v| <$target>::try_from(v).ok()),)*
                _ => unreachable!("integers convert only to integers"),
            }
        };
    }
    macro_rules! float {
        ($bits:ty, $widen:expr) => {
            match target {
                DType::F16 => kernel!($bits, <$bits>::swap_bytes, |v| Some(nearest_f16($widen(v)))),
                DType::F32 => kernel!($bits, <$bits>::swap_bytes, |v| Some($widen(v) as f32)),
                DType::F64 => kernel!($bits, <$bits>::swap_bytes, |v| Some($widen(v))),
                _ => unreachable!("floats convert only to floats"),
            }
        };
    }
    assert!(source == target || source.is_integer() || source.kind() == Kind::Float);
    match source {
        DType::Bool => kernel!(u8, |v| v, Some),
        DType::I8 => integer!(i8),
        DType::I16 => integer!(i16),
        DType::I32 => integer!(i32),
        DType::I64 => integer!(i64),
        DType::U8 => integer!(u8),
        DType::U16 => integer!(u16),
        DType::U32 => integer!(u32),
        DType::U64 => integer!(u64),
        DType::F16 => float!(u16, |bits| f16::from_bits(bits).to_f64()),
        DType::F32 => float!(u32, |bits| f64::from(f32::from_bits(bits))),
        DType::F64 => float!(u64, f64::from_bits),
        DType::C64 => kernel!([u32; 2], |v| v.map(u32::swap_bytes), Some),
        DType::C128 => kernel!([u64; 2], |v| v.map(u64::swap_bytes), Some),
    }
}

/// Rounds to odd on the way through f32, since rounding to nearest twice can miss the nearest.
fn nearest_f16(value: f64) -> f16 {
    let narrow = value as f32;
    let overshoot = u32::from(f64::from(narrow).abs() > value.abs());
    let inexact = u32::from(f64::from(narrow) != value);
    f16::from_f32(f32::from_bits((narrow.to_bits() - overshoot) | inexact))
}
