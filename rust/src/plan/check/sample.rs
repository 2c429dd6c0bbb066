//! Inputs for when the caller gave none, or none of these shapes.

use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_128;

use crate::error::Result;
use crate::plan::validate::tying_name;
use crate::tensor::{DType, Dim, Kind, Shape, Shapes, Tensor, TensorRef, TensorSpec};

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
    let mut known = HashMap::new();
    for (spec, shape) in inputs.iter().zip(given) {
        let dims = spec.shape.as_deref().unwrap_or_default();
        let sizes = dims.iter().zip(shape.iter().flatten());
        known.extend(sizes.filter_map(|(dim, &size)| Some((tying_name(dims, dim)?, size))));
    }
    let derive = |spec: &TensorSpec| {
        let Some(dims) = &spec.shape else { return guess.then(Shape::new) };
        let size = |(axis, dim): (usize, &Dim)| {
            let tied = || known.get(tying_name(dims, dim)?).copied();
            dim.size().or_else(tied).or(guess.then_some(if axis == 0 { 1 } else { USUAL_SIZE }))
        };
        dims.iter().enumerate().map(size).collect()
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
        let (least, most) = dtype.range();
        let next = || match limit(index) {
            _ if matches!(dtype.kind(), Kind::Float | Kind::Complex) => random.f64(),
            Some(limit) => random.u64(..limit.max(1)) as f64,
            None if spec.quantization.is_some() || dtype == DType::U8 => {
                random.i64(least as i64..=most as i64) as f64
            }
            None => 1.0,
        };
        Tensor::from_reals(dtype, &shape, std::iter::repeat_with(next))
    };
    inputs.iter().enumerate().map(generate).collect()
}

pub fn digests(sample: &[Tensor]) -> Vec<u128> {
    sample.iter().map(|tensor| xxh3_128(tensor.view().bytes)).collect()
}

/// The sample, cut or repeated along each axis. `None` if it has another rank, or nothing to repeat.
pub fn refit(sample: &[Tensor], shapes: &Shapes) -> Option<Vec<Tensor>> {
    let refit = |(tensor, shape): (&Tensor, &Shape)| {
        let from = Some(tensor.view()).filter(|from| {
            from.shape.len() == shape.len() && (!from.bytes.is_empty() || shape.contains(&0))
        })?;
        if shape.contains(&0) {
            return Tensor::zeros(from.dtype, shape).ok();
        }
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
        let shake = |x: f64| match is_stepped {
            true => x + f64::from(random.i8(-1..=1)),
            false => x * (1.0 + (random.f64() - 0.5) / 128.0),
        };
        Tensor::from_reals(tensor.dtype, tensor.shape, tensor.reals(None).into_iter().map(shake))
    };
    inputs.iter().zip(specs).map(shake).collect()
}
