//! The inputs of trial rows.

use super::Batcher;
use super::study::Study;
use crate::error::Result;
use crate::plan::check::sample;
use crate::tensor::{DType, Shape, Shapes, Tensor, encode};

/// Of the floats in each row. A maximum hides padding unless all are below it, and the largest
/// row of a batch hides a scale that all share.
pub const RANGES: [(f64, f64); 3] = [(0.0, 1.0), (-1.0, 0.0), (-30.0, 30.0)];

pub type Row = Vec<Tensor>;

impl Study<'_> {
    /// Row 0 is the sample, if there is one. Its integers are those of all rows, as others may be
    /// invalid; so are inputs that have no batch axis.
    pub fn draw(&self, batcher: &Batcher, shapes: &Shapes, number: usize) -> Result<Row> {
        let mut shown = self.sample.and_then(|it| sample::refit(it, shapes)).into_iter().flatten();
        let is_batched = batcher.axes.inputs.iter().any(|role| role.batch_axis.is_some());
        let draw = |(index, shape): (usize, &Shape)| {
            let (spec, role) = (&self.inputs[index], &batcher.axes.inputs[index]);
            let number = if is_batched && role.batch_axis.is_none() { 0 } else { number };
            let (dtype, is_mask) = (spec.dtype, spec.name.to_lowercase().contains("mask"));
            let is_data =
                !is_mask && (spec.quantization.is_some() || dtype.is_float() || dtype == DType::U8);
            if let Some(shown) = shown.next().filter(|_| number == 0 || !is_data) {
                return Ok(shown);
            }
            let mut random = fastrand::Rng::with_seed((number * shapes.len() + index) as u64);
            let ((low, high), (least, most)) = (RANGES[number], dtype.range());
            let unlike_fill = f64::from(batcher.fills[index] != encode(dtype, [1.0]));
            let element = |position: usize| {
                let real = low + random.f64() * (high - low);
                match is_data {
                    true if dtype.is_float() => real,
                    true => least + (most - least) * (real / high.max(1.0) + 1.0) / 2.0,
                    // Nearly any table has these two entries.
                    false if !is_mask && position > 0 && number > 0 => random.u8(..2).into(),
                    false => unlike_fill,
                }
            };
            Tensor::from_reals(dtype, shape, (0..).map(element))
        };
        shapes.iter().enumerate().map(draw).collect()
    }
}
