//! Inputs for when the caller gave none, or none of these shapes.

use xxhash_rust::xxh3::xxh3_128;

use super::recipe::Shapes;
use crate::error::Result;
use crate::tensor::{DType, Dim, Kind, Shape, Tensor, TensorRef, TensorSpec, byte_len, encode};

/// It suits the lengths of text models and the strides of image models.
pub const USUAL_SIZE: usize = 64;

pub fn pinned(inputs: &[TensorSpec], shapes: &Shapes) -> Vec<TensorSpec> {
    let mut pinned = inputs.to_vec();
    pinned.iter_mut().zip(shapes).for_each(|(spec, shape)| spec.set_shape(shape));
    pinned
}

/// `complete`, with one row and a usual size for the dimensions that are still free.
pub fn guess(inputs: &[TensorSpec], given: &[Option<Shape>]) -> Shapes {
    complete(inputs, given, true).into_iter().flatten().collect()
}

/// The shapes that are `given`, and those that follow from them by the names of dimensions.
pub fn complete(inputs: &[TensorSpec], given: &[Option<Shape>], guess: bool) -> Vec<Option<Shape>> {
    let known = inputs
        .iter()
        .zip(given)
        .flat_map(|(spec, shape)| spec.shape.iter().flatten().zip(shape.iter().flatten()));
    let size = |(axis, dim): (usize, &Dim)| {
        let same = || {
            known
                .clone()
                .find(|(other, _)| *other == dim && *dim != Dim::Free)
                .map(|(_, &size)| size)
        };
        dim.size().or_else(same).or(guess.then_some(if axis == 0 { 1 } else { USUAL_SIZE }))
    };
    let derive = |spec: &TensorSpec| match &spec.shape {
        Some(dims) => dims.iter().enumerate().map(size).collect(),
        None => guess.then(Shape::new),
    };
    inputs.iter().zip(given).map(|(spec, shape)| shape.clone().or_else(|| derive(spec))).collect()
}

/// Seeded noise for floats, bytes, quantized values and the indices that have a `limit`. Ones for
/// the rest, which are valid as masks and nearly always as indices.
pub fn generate(
    inputs: &[TensorSpec],
    limit: impl Fn(usize) -> Option<u64>,
) -> Result<Vec<Tensor>> {
    let mut random = fastrand::Rng::with_seed(0);
    let generate = |(index, spec): (usize, &TensorSpec)| {
        let (dtype, shape) = (spec.dtype, spec.fixed_shape().unwrap_or_default());
        let count = byte_len(dtype, &shape)? / dtype.size()
            * if dtype.kind() == Kind::Complex { 2 } else { 1 };
        let (least, most) = dtype.range();
        let mut next = || match limit(index) {
            _ if matches!(dtype.kind(), Kind::Float | Kind::Complex) => random.f64(),
            Some(limit) => random.u64(..limit.max(1)) as f64,
            None if spec.quantization.is_some() || dtype == DType::U8 => {
                random.i64(least as i64..=most as i64) as f64
            }
            None => 1.0,
        };
        TensorRef { dtype, shape: &shape, bytes: &encode(dtype, (0..count).map(|_| next())) }
            .to_tensor()
    };
    inputs.iter().enumerate().map(generate).collect()
}

pub fn digests(sample: &[Tensor]) -> Vec<u128> {
    sample.iter().map(|tensor| xxh3_128(tensor.view().bytes)).collect()
}

/// The sample, cut or repeated along each axis. `None` if it has no element, or another rank.
pub fn refit(sample: &[Tensor], shapes: &Shapes) -> Option<Vec<Tensor>> {
    let refit = |(tensor, shape): (&Tensor, &Shape)| {
        let from = Some(tensor.view())
            .filter(|from| from.shape.len() == shape.len() && !from.bytes.is_empty())?;
        let bytes =
            from.rearranged(shape, |axis, index| index % from.shape[axis] * from.stride(axis));
        TensorRef { dtype: from.dtype, shape, bytes: &bytes }.to_tensor().ok()
    };
    sample.iter().zip(shapes).map(refit).collect()
}

/// The inputs with noise of the size that a device's own rounding has.
pub fn shaken(inputs: &[Tensor], specs: &[TensorSpec], seed: u64) -> Result<Vec<Tensor>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let shake = |(tensor, spec): (&Tensor, &TensorSpec)| {
        let tensor = tensor.view();
        let is_stepped = spec.quantization.is_some() || tensor.dtype == DType::U8;
        if !is_stepped && !tensor.dtype.is_float() {
            return tensor.to_tensor();
        }
        let mut shake = |x: f64| match is_stepped {
            true => x + f64::from(random.i8(-1..=1)),
            false => x * (1.0 + (random.f64() - 0.5) / 128.0),
        };
        TensorRef {
            bytes: &encode(tensor.dtype, tensor.reals(None).into_iter().map(&mut shake)),
            ..tensor
        }
        .to_tensor()
    };
    inputs.iter().zip(specs).map(shake).collect()
}
