//! A tensor of the graph: its type, and its elements if it is a constant.

use bytes::Bytes;

use crate::tensor::{DType, Quantization, Shape, TensorRef, encode};

#[derive(Clone, Debug)]
pub struct Value {
    pub dtype: DType,
    pub shape: Shape,
    /// Only a constant's may have an axis.
    pub quantization: Option<Quantization>,
    pub data: Option<Bytes>,
}

impl Value {
    pub fn plain(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: Shape::from(shape), quantization: None, data: None }
    }

    pub fn constant(dtype: DType, shape: &[usize], numbers: impl IntoIterator<Item = f64>) -> Self {
        Self { data: Some(encode(dtype, numbers).into()), ..Self::plain(dtype, shape) }
    }

    /// The same type in another shape, without data.
    pub fn shaped(&self, shape: &[usize]) -> Self {
        Self { quantization: self.quantization.clone(), ..Self::plain(self.dtype, shape) }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_quantized(&self) -> bool {
        self.quantization.is_some()
    }

    /// Whether it holds integers that stand for themselves.
    pub fn is_plain_integer(&self) -> bool {
        self.dtype.is_integer() && !self.is_quantized()
    }

    /// The dtype that arithmetic on it gives.
    pub fn real_dtype(&self) -> DType {
        if self.is_quantized() { DType::F32 } else { self.dtype }
    }

    pub fn is_stored_like(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.quantization == other.quantization
    }

    pub fn tensor(&self) -> Option<TensorRef<'_>> {
        Some(TensorRef { dtype: self.dtype, shape: &self.shape, bytes: self.data.as_ref()? })
    }

    pub fn reals(&self) -> Option<Vec<f64>> {
        Some(self.tensor()?.reals(self.quantization.as_ref()))
    }

    /// The number that a constant of one element holds.
    pub fn scalar(&self) -> Option<f64> {
        (self.count() == 1).then(|| self.reals()).flatten().map(|numbers| numbers[0])
    }

    /// The least and greatest real value that a quantized tensor can hold.
    pub fn real_range(&self) -> Option<(f64, f64)> {
        let Quantization { scales, zero_points, .. } = self.quantization.as_ref()?;
        let real = |stored: f64| (stored - zero_points[0] as f64) * f64::from(scales[0]);
        Some((real(self.dtype.range().0), real(self.dtype.range().1)))
    }

    /// A constant's real values, stored as `like` stores them.
    pub fn converted(&self, like: &Self) -> Option<Self> {
        let store = |real: f64| match &like.quantization {
            Some(Quantization { scales, zero_points, .. }) => {
                (real / f64::from(scales[0])).round_ties_even() + zero_points[0] as f64
            }
            None => real,
        };
        let data = encode(like.dtype, self.reals()?.into_iter().map(store));
        Some(Self { data: Some(data.into()), ..like.shaped(&self.shape) })
    }

    pub fn transposed(&self, order: &[usize]) -> Option<Self> {
        let tensor = self.tensor()?;
        let shape: Shape = order.iter().map(|&axis| self.shape[axis]).collect();
        let data = tensor.rearranged(&shape, |axis, index| index * tensor.stride(order[axis]));
        let mut result = Self { data: Some(data.into()), ..self.shaped(&shape) };
        if let Some(Quantization { axis: Some(axis), .. }) = &mut result.quantization {
            *axis = order.iter().position(|other| other == axis)?;
        }
        Some(result)
    }

    /// A quantized axis that does not survive is dequantized.
    pub(super) fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut result = Self { data: Some(self.data.clone()?), ..self.shaped(shape) };
        if let Some(Quantization { axis: Some(axis), .. }) = &mut result.quantization {
            let place = |shape: &[usize], axis: usize| {
                (shape[..axis].iter().product::<usize>(), shape[axis])
            };
            match (0..shape.len()).find(|&new| place(shape, new) == place(&self.shape, *axis)) {
                Some(new) => *axis = new,
                None => return self.converted(&Self::plain(DType::F32, &[]))?.reshaped(shape),
            }
        }
        Some(result)
    }
}
