//! Packed elements as numbers and back, and in another order. For compiling and checking; the
//! path of a request has `Strided`.

use half::f16;

use super::{DType, Kind, Quantization, Tensor, TensorRef, byte_len};
use crate::error::Result;

pub const LARGEST_HALF: f64 = f16::MAX.to_f64_const();

macro_rules! decode {
    ($tensor:expr, $number:ty) => {{
        macro_rules! each {
            ($stored:ty, $convert:expr) => {
                ($tensor.bytes.as_chunks().0.iter())
                    .map(|bytes| $convert(<$stored>::from_ne_bytes(*bytes)) as $number)
                    .collect()
            };
            ($stored:ty) => {
                each!($stored, std::convert::identity)
            };
        }
        match $tensor.dtype {
            DType::Bool | DType::U8 => each!(u8),
            DType::I8 => each!(i8),
            DType::I16 => each!(i16),
            DType::I32 => each!(i32),
            DType::I64 => each!(i64),
            DType::U16 => each!(u16),
            DType::U32 => each!(u32),
            DType::U64 => each!(u64),
            DType::F16 => each!(f16, f16::to_f32),
            DType::F32 | DType::C64 => each!(f32),
            DType::F64 | DType::C128 => each!(f64),
        }
    }};
}

impl TensorRef<'_> {
    pub fn integers(self) -> Vec<i64> {
        decode!(self, i64)
    }

    /// Dequantized, if a quantization is given. A complex element gives two.
    pub fn reals(self, quantization: Option<&Quantization>) -> Vec<f64> {
        let mut numbers: Vec<f64> = decode!(self, f64);
        if let Some(Quantization { scales, zero_points, axis }) = quantization {
            let run = axis.map_or(numbers.len(), |axis| self.shape[axis + 1..].iter().product());
            let channels = scales.iter().zip(zero_points).cycle();
            for (chunk, (&scale, &zero)) in numbers.chunks_mut(run.max(1)).zip(channels) {
                chunk.iter_mut().for_each(|x| *x = (*x - zero as f64) * f64::from(scale));
            }
        }
        numbers
    }

    /// The elements of a new tensor of `shape`. `offset(axis, index)` is what an index of that
    /// axis adds to an element's position in this one.
    pub fn rearranged(self, shape: &[usize], offset: impl Fn(usize, usize) -> usize) -> Vec<u8> {
        fn copy<const N: usize>(from: &[[u8; N]], tables: &[Vec<usize>], to: &mut Vec<[u8; N]>) {
            match tables {
                [] => to.push(from[0]),
                [last] => to.extend(last.iter().map(|&at| from[at])),
                [first, rest @ ..] => first.iter().for_each(|&at| copy(&from[at..], rest, to)),
            }
        }
        fn sized<const N: usize>(from: &[u8], tables: &[Vec<usize>]) -> Vec<u8> {
            let mut to = Vec::with_capacity(tables.iter().map(Vec::len).product());
            copy::<N>(from.as_chunks().0, tables, &mut to);
            to.into_flattened()
        }
        let table = |(axis, &size)| (0..size).map(|index| offset(axis, index)).collect();
        let tables: Vec<Vec<usize>> = shape.iter().enumerate().map(table).collect();
        match self.dtype.size() {
            1 => sized::<1>(self.bytes, &tables),
            2 => sized::<2>(self.bytes, &tables),
            4 => sized::<4>(self.bytes, &tables),
            8 => sized::<8>(self.bytes, &tables),
            _ => sized::<16>(self.bytes, &tables),
        }
    }

    /// How many elements lie between neighbours along `axis`.
    pub fn stride(self, axis: usize) -> usize {
        self.shape[axis + 1..].iter().product()
    }
}

impl Tensor {
    /// Takes as many numbers as it needs, by the rules of `encode`.
    pub fn from_reals(
        dtype: DType,
        shape: &[usize],
        numbers: impl Iterator<Item = f64>,
    ) -> Result<Self> {
        let parts = if dtype.kind() == Kind::Complex { 2 } else { 1 };
        let count = byte_len(dtype, shape)? / dtype.size() * parts;
        TensorRef { dtype, shape, bytes: &encode(dtype, numbers.take(count)) }.to_tensor()
    }
}

/// Integers are truncated and saturate. A complex element takes two numbers.
pub fn encode(dtype: DType, numbers: impl IntoIterator<Item = f64>) -> Vec<u8> {
    let numbers = numbers.into_iter();
    macro_rules! each {
        ($stored:ty) => {
            numbers.flat_map(|x| (x as $stored).to_ne_bytes()).collect()
        };
    }
    match dtype {
        DType::Bool => numbers.map(|x| u8::from(x != 0.0)).collect(),
        DType::I8 => each!(i8),
        DType::I16 => each!(i16),
        DType::I32 => each!(i32),
        DType::I64 => each!(i64),
        DType::U8 => each!(u8),
        DType::U16 => each!(u16),
        DType::U32 => each!(u32),
        DType::U64 => each!(u64),
        DType::F16 => numbers.flat_map(|x| f16::from_f64(x).to_ne_bytes()).collect(),
        DType::F32 | DType::C64 => each!(f32),
        DType::F64 | DType::C128 => each!(f64),
    }
}
