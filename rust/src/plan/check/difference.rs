//! How far a device's tensor is from the CPU's.

use crate::graph::passes::is_mask;
use crate::tensor::{LARGEST_HALF, Quantization, TensorRef};

/// A smaller root mean square counts as this, so that noise around zero is no large error.
const LEAST_MAGNITUDE: f64 = 0.05;

#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    Float,
    Quantized,
    /// Indices, counts and truth values.
    Integer,
}

#[derive(Clone, Copy)]
pub struct Difference {
    pub precision: Precision,
    /// The root mean square of the differences, over that of the CPU's values.
    pub relative: f64,
    /// The share of elements that differ.
    pub unequal: f64,
    pub largest: f64,
    /// Whether the device gave only zeros, and the CPU something more than noise.
    pub is_blank: bool,
    /// How many of the CPU's values are finite and no masks. The others are left out.
    pub compared: usize,
}

impl Difference {
    pub fn between(device: TensorRef, cpu: TensorRef, quantization: Option<&Quantization>) -> Self {
        let (precision, step) = match quantization {
            Some(quantization) => (Precision::Quantized, f64::from(quantization.scales[0])),
            None if cpu.dtype.is_float() => (Precision::Float, 2.5e-4),
            None => (Precision::Integer, f64::INFINITY),
        };
        let (ours, theirs) = (device.reals(quantization), cpu.reals(quantization));
        let counts = |&(&got, &wanted): &(&f64, &f64)| {
            wanted.is_finite() && !(wanted < 0.0 && is_mask(wanted) && got <= -LARGEST_HALF / 2.0)
        };
        let (mut errors, mut squares, mut unequal, mut compared) = (0.0, 0.0, 0.0, 0);
        let (mut largest, mut largest_value, mut all_zero) = (0f64, 0f64, true);
        for (&got, &wanted) in ours.iter().zip(&theirs).filter(counts) {
            let error = if got.is_finite() { (got - wanted).abs() } else { f64::INFINITY };
            (errors, squares, compared) =
                (errors + error * error, squares + wanted * wanted, compared + 1);
            (largest, largest_value) = (largest.max(error), largest_value.max(wanted.abs()));
            unequal += f64::from(error > 0.0);
            all_zero &= got == 0.0;
        }
        let count = compared.max(1) as f64;
        let (relative, unequal) = match ours.len() == theirs.len() {
            true => (
                (errors / count).sqrt() / (squares / count).sqrt().max(LEAST_MAGNITUDE),
                unequal / count,
            ),
            false => (f64::INFINITY, 1.0),
        };
        let is_blank = all_zero && largest_value > 4.0 * step;
        Self { precision, relative, unequal, largest, is_blank, compared }
    }

    /// Whether more noise than float16's is to be expected.
    pub fn is_coarse(&self, is_model_quantized: bool) -> bool {
        self.precision == Precision::Quantized || is_model_quantized
    }

    /// How large an `error` is still right.
    pub fn tolerance(&self, is_model_quantized: bool, is_float32: bool) -> f64 {
        match self.precision {
            Precision::Integer => 0.03,
            _ if self.is_coarse(is_model_quantized) => 0.1,
            _ if is_float32 => 0.001,
            _ => 0.03,
        }
    }

    /// The measure that suits the precision.
    pub fn error(&self) -> f64 {
        if self.precision == Precision::Integer { self.unequal } else { self.relative }
    }
}
