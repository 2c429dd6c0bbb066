//! An array as its owner holds it, and the one pass that packs and converts it.

use half::f16;
use smallvec::SmallVec;

use super::{DType, Kind, Memory, Shape, Tensor, TensorRef, byte_len, note_copy};
use crate::error::{Error, Result};

const STRIP_BYTES: usize = 16 << 10;
const NARROWEST_STRIP: usize = 64;

/// Elements with any strides, alignment and byte order.
pub struct Strided {
    start: *const u8,
    dtype: DType,
    swapped: bool,
    shape: Shape,
    strides: SmallVec<isize, 5>,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: the elements are only read, and the owner keeps them alive on any thread.
unsafe impl Send for Strided {}
// SAFETY: as above.
unsafe impl Sync for Strided {}

#[derive(Clone, Copy)]
struct Axis {
    count: usize,
    stride: isize,
}

/// The two innermost axes, and where their packed form goes. Rows may be as short as a pixel.
struct Plane {
    source: *const u8,
    rows: Axis,
    columns: Axis,
    swapped: bool,
    target: *mut u8,
}

/// Converts a plane, and returns whether every value fitted.
type Kernel = unsafe fn(&Plane) -> bool;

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
        let (shape, strides) = (Shape::from(shape), SmallVec::from(strides));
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
        let (axes, size) = (self.merged_axes(), dtype.size());
        let Axis { count, stride } = axes[0];
        let packed = axes[1].count == 1 && stride == size as isize && count > 0;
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
        let mut memory = Memory::for_request(byte_len(dtype, &self.shape)?)?;
        note_copy(memory.len());
        let axes = self.merged_axes();
        let (columns, rows, outer) = (axes[0], axes[1], &axes[2..]);
        let (source, swapped, target) = (self.start, self.swapped, memory.as_mut_ptr());
        let mut plane = Plane { source, rows, columns, swapped, target };
        let plane_bytes = rows.count * columns.count * dtype.size();
        let mut index: Shape = std::iter::repeat_n(0, outer.len()).collect();
        let convert = kernel(self.dtype, dtype);
        for _ in 0..memory.len().checked_div(plane_bytes).unwrap_or(0) {
            // SAFETY: `plane` walks the source by its own strides and the new memory in order.
            if !unsafe { convert(&plane) } {
                let source = self.dtype;
                return Err(Error::Input(format!("some {source} values do not fit {dtype}")));
            }
            plane.target = plane.target.wrapping_add(plane_bytes);
            for (axis, position) in outer.iter().zip(&mut index) {
                *position += 1;
                plane.source = plane.source.wrapping_offset(axis.stride);
                if *position < axis.count {
                    break;
                }
                plane.source = plane.source.wrapping_offset(-axis.stride * axis.count as isize);
                *position = 0;
            }
        }
        Tensor::new(dtype, &self.shape, memory)
    }

    /// At least two axes, innermost first, with neighbours that one stride walks made one.
    fn merged_axes(&self) -> SmallVec<Axis, 5> {
        let mut axes = SmallVec::<Axis, 5>::new();
        let given = self.shape.iter().zip(&self.strides).rev();
        for (&count, &stride) in given.filter(|(count, _)| **count != 1) {
            match axes.last_mut() {
                Some(inner) if stride == inner.stride.wrapping_mul(inner.count as isize) => {
                    inner.count *= count
                }
                _ => axes.push(Axis { count, stride }),
            }
        }
        axes.resize(axes.len().max(2), Axis { count: 1, stride: self.dtype.size() as isize });
        axes
    }
}

/// # Safety
/// The plane's source must hold values of `S`, and its target have room for as many `T`.
#[inline(always)]
unsafe fn map_plane<S: Copy, T: Default>(
    plane: &Plane,
    swap: impl Fn(S) -> S,
    convert: impl Fn(S) -> Option<T>,
) -> bool {
    let Plane { source, rows, columns, swapped, target } = *plane;
    let mut all_fit = true;
    // No closure: each use must be compiled for its own constants, and the caller's instructions.
    macro_rules! walk {
        ($outer:ident in $outers:expr, $inner:ident in $inners:expr; $at:expr, $strides:expr) => {
            for $outer in $outers {
                for $inner in $inners {
                    let ((row, column), (row_stride, stride)) = ($at, $strides);
                    let offset = row as isize * row_stride + column as isize * stride;
                    // SAFETY: an element of the source, by the contract above.
                    let value = unsafe { source.offset(offset).cast::<S>().read_unaligned() };
                    let value = convert(if swapped { swap(value) } else { value });
                    all_fit &= value.is_some();
                    // SAFETY: its place in the target, which is aligned.
                    unsafe {
                        let place = target.cast::<T>().add(row * columns.count + column);
                        place.write(value.unwrap_or_default())
                    };
                }
            }
        };
    }
    // In a transposed array each row reads the same cache lines as the last, so it goes in strips.
    let is_transposed = rows.count > 1 && rows.stride.abs() < columns.stride.abs();
    let width = match is_transposed {
        true => (STRIP_BYTES / columns.stride.unsigned_abs()).max(NARROWEST_STRIP),
        false => columns.count.max(1),
    };
    let (dense, stride) = (size_of::<S>() as isize, columns.stride);
    let has_pixels = rows.count == 3 && stride == 3 * dense;
    for first in (0..columns.count).step_by(width) {
        let (all, strip) = (0..rows.count, |count| first..first + count);
        // Constants let the compiler vectorize rows, and unroll a pixel's channels.
        match width.min(columns.count - first) {
            n if swapped => walk!(r in all, c in strip(n); (r, c), (rows.stride, stride)),
            3 => walk!(r in all, c in strip(3); (r, c), (rows.stride, stride)),
            n if stride == dense => walk!(r in all, c in strip(n); (r, c), (rows.stride, dense)),
            n if has_pixels && rows.stride == dense => {
                walk!(c in strip(n), r in 0..3; (r, c), (dense, 3 * dense))
            }
            n if has_pixels && rows.stride == -dense => {
                walk!(c in strip(n), r in 0..3; (r, c), (-dense, 3 * dense))
            }
            n if stride == 3 * dense => {
                walk!(r in all, c in strip(n); (r, c), (rows.stride, 3 * dense))
            }
            n => walk!(r in all, c in strip(n); (r, c), (rows.stride, stride)),
        }
    }
    all_fit
}

/// Plain x86-64 has no byte shuffle, and would part an image's channels one value at a time.
///
/// # Safety
/// As for `map_plane`, on a processor with AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn shuffle_bytes(plane: &Plane) -> bool {
    // SAFETY: by the contract above.
    unsafe { map_plane::<u8, u8>(plane, |v| v, Some) }
}

fn kernel(source: DType, target: DType) -> Kernel {
    macro_rules! kernel {
        ($source:ty, $swap:expr, $convert:expr) => {
            // SAFETY: each arm below names the types of its `source` and `target`.
            |plane| unsafe { map_plane::<$source, _>(plane, $swap, $convert) }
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
    #[cfg(target_arch = "x86_64")]
    if source == target && source.size() == 1 && is_x86_feature_detected!("avx2") {
        return shuffle_bytes;
    }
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
