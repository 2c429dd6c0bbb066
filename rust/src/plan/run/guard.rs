//! Keeps from a device the values that it would get wrong, and from the caller its overflows.

use half::f16;

use crate::error::{Error, Result};
use crate::plan::store::recipe::Spec;
use crate::tensor::{DType, LARGEST_HALF, Tensor, TensorRef};

/// Up to here, float16 holds a logit to within 1% of its weight.
const LARGEST_LOGIT: f32 = 32.0;

impl Spec {
    /// Refuses what is outside the domain, with an input error.
    pub fn admit(&self, tensor: TensorRef) -> Result<()> {
        let name = &self.name;
        let outside = if tensor.dtype.is_float() {
            // The device saturates to just below the largest float16.
            let most = LARGEST_HALF as f32 - 512.0;
            let least = if self.domain.has_masks { f32::NEG_INFINITY } else { -most };
            (!self.domain.is_exact && !is_within(tensor, least, most))
                .then(|| "NaN or a number past float16's range".into())
        } else {
            self.domain.limit.map(|limit| limit as i64).and_then(|limit| {
                let number =
                    tensor.integers().into_iter().find(|x| !(-limit..limit).contains(x))?;
                Some(format!("{number}, and it takes only -{limit} to {}", limit - 1))
            })
        };
        outside.map_or(Ok(()), |what: String| {
            Err(Error::Input(format!("on the device {name:?} holds {what}")))
        })
    }

    /// Large logits less the largest of their row, which float16 can then tell apart.
    pub fn center(&self, tensor: TensorRef) -> Result<Option<Tensor>> {
        if !self.domain.is_logits
            || self.domain.is_exact
            || tensor.dtype != DType::F32
            || is_within(tensor, -LARGEST_LOGIT, LARGEST_LOGIT)
        {
            return Ok(None);
        }
        let numbers = tensor.reals(None);
        let rows = numbers.chunks(tensor.shape.last().copied().unwrap_or(1)).flat_map(|row| {
            let largest = row.iter().copied().fold(f64::MIN, f64::max);
            row.iter().map(move |x| x - largest)
        });
        Tensor::from_reals(DType::F32, tensor.shape, rows).map(Some)
    }
}

/// Without an early exit, so that it is vectorized.
fn is_within(tensor: TensorRef, least: f32, most: f32) -> bool {
    let both = |all: bool, x: f32| all & (least <= x) & (x <= most);
    match tensor.dtype {
        DType::F16 => {
            let halves = tensor.bytes.as_chunks().0.iter().map(|&bytes| f16::from_ne_bytes(bytes));
            halves.map(f16::to_f32_const).fold(true, both)
        }
        _ => tensor.bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).fold(true, both),
    }
}
