//! What the translation of an operator takes for granted. LiteRT checks it too, but may be absent.

use super::operators::Node;
use crate::formats::{check_axes, require};
use crate::graph::Refusable;
use crate::tensor::Shape;

impl Node<'_, '_> {
    pub(super) fn check(&self) -> Refusable<()> {
        let shape = |slot| self.input(slot).map(|input| input.shape());
        let filled = |slot| shape(slot).and_then(|it| require(!it.contains(&0)).map(|()| it));
        let has_rank = |slot, rank| filled(slot).and_then(|it| require(it.len() == rank));
        let count = |slot| self.input(slot).map(|input| input.value().count());
        let (x, output) = (shape(0)?, &self.outputs[0].shape);
        let made = || self.outputs.iter().map(|it| it.shape.clone());
        let read = || self.inputs.iter().flatten().map(|it| it.shape());
        require(made().all(|shape| !shape.contains(&0)))?;
        check_axes(self.op, read().chain(made()))?;
        let is_image = || has_rank(0, 4).and(require(output.len() == 4));
        let is_like = |it: Shape| it.len() == output.len();
        match self.op {
            "CONV_2D" | "DEPTHWISE_CONV_2D" => is_image().and(has_rank(1, 4)),
            "TRANSPOSE_CONV" => has_rank(1, 4).and(has_rank(2, 4)).and(require(output.len() == 4)),
            "AVERAGE_POOL_2D" | "MAX_POOL_2D" => is_image(),
            "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" => is_image(),
            "DEPTH_TO_SPACE" | "SPACE_TO_DEPTH" => {
                is_image().and(require((1..1 << 15).contains(&self.int(0))))
            }
            "FULLY_CONNECTED" => {
                let rows: usize = output.iter().rev().skip(1).product();
                has_rank(1, 2)?;
                require(Some(count(0)?) == rows.checked_mul(shape(1)?[1]))
            }
            "BATCH_MATMUL" => require(filled(0)?.len().min(filled(1)?.len()) > 1),
            "RESHAPE" | "SQUEEZE" | "EXPAND_DIMS" => require(count(0)? == self.outputs[0].count()),
            "SPLIT" => require(count(0)? == 1 && made().all(is_like) && is_like(shape(1)?)),
            "SPLIT_V" => require(count(2)? == 1 && made().all(is_like) && is_like(x)),
            "UNPACK" => {
                let parts = self.outputs.len();
                require(x[self.input(0)?.axis(self.int(1))?] == parts)?;
                require(count(0)? == parts * self.outputs[0].count())
            }
            "PACK" => {
                let axis = self.int(1).checked_rem_euclid(output.len() as i64).unwrap_or(0);
                let layer = output.get(axis as usize).map(|size| self.outputs[0].count() / size);
                require(read().all(|it| Some(it.iter().product()) == layer))
            }
            "CONCATENATION" => require(read().all(is_like)),
            "TRANSPOSE" => {
                let order = self.axes()?;
                require(order.len() == x.len() && (0..x.len()).all(|axis| order.contains(&axis)))
            }
            "SLICE" => require(count(1)? == x.len() && is_like(x)),
            "STRIDED_SLICE" => {
                let is_short = |stride: &i64| (1..1 << 31).contains(&stride.unsigned_abs());
                filled(0).and(require(self.integers(3)?.iter().all(is_short)))
            }
            "PAD" | "PADV2" | "MIRROR_PAD" => {
                let is_short = |amount: &i64| (0..1 << 31).contains(amount);
                require(count(1)? == 2 * x.len() && self.integers(1)?.iter().all(is_short))
            }
            "REVERSE_V2" => filled(0).and(require(count(1)? <= x.len())),
            "CUMSUM" => require(count(1)? == 1),
            "EMBEDDING_LOOKUP" => require(!shape(1)?.is_empty()),
            "GATHER_ND" => require(shape(1)?.last().is_some_and(|&depth| depth <= x.len())),
            "ONE_HOT" => require(output.len() == x.len() + 1),
            _ => Ok(()),
        }?;
        let reduces = self.op.starts_with("REDUCE") || ["MEAN", "SUM"].contains(&self.op);
        if reduces || self.op.starts_with("ARG_") {
            let axes = self.axes()?;
            let kept = shape(0)?.into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
            filled(0)?;
            require(kept.map(|(_, size)| size).product::<usize>() == self.outputs[0].count())?;
        }
        Ok(())
    }
}
