//! Matrix products and normalizations.

use super::node::{Node, Translation};
use crate::graph::{Op, Reduction, Refusable, Term, Unary};

impl<'b> Node<'_, 'b> {
    pub fn layer(&self) -> Translation<'b> {
        let (x, shape) = (self.x()?, self.x()?.shape());
        let epsilon = self.float("epsilon", 1e-5);
        let per_channel =
            |term: Term<'b>| term.reshape(&[&term.shape()[..1], &vec![1; x.rank() - 2]].concat());
        let result = match self.op() {
            "MatMul" => x.matmul(self.input(1)?),
            "QLinearMatMul" => self.quantized(0)?.matmul(self.quantized(3)?),
            "Gemm" => {
                let flipped =
                    |term: Term<'b>, flip| if flip { term.transpose(&[1, 0]) } else { term };
                let (x, weights) = (
                    flipped(x, self.flag("transA")),
                    flipped(self.input(1)?, !self.flag("transB")),
                );
                let times =
                    |term: Term<'b>, factor| if factor == 1.0 { term } else { term * factor };
                match (self.real("alpha", 1.0), self.real("beta", 1.0), self.optional(2)) {
                    (1.0, 1.0, bias) => x.dense(weights, bias),
                    (alpha, _, None) => times(x.dense(weights, None), alpha),
                    (alpha, beta, Some(bias)) => {
                        times(x.dense(weights, None), alpha) + times(bias, beta)
                    }
                }
            }
            "Einsum" => self.einsum()?,
            "LayerNormalization" => {
                let (first, op) = (self.axis(-1)?, Op::LayerNorm { epsilon });
                let mut results = vec![x.normalize(op, first, self.optional(1), self.optional(2))];
                if self.outputs.len() > 1 {
                    let axes: Vec<usize> = (first..x.rank()).collect();
                    let mean = x.reduce(Reduction::Mean, &axes);
                    let variance = (x - mean).square().reduce(Reduction::Mean, &axes);
                    results.extend([mean, (variance + f64::from(epsilon)).unary(Unary::Rsqrt)]);
                }
                return Ok(Some(results));
            }
            "RMSNormalization" | "SimplifiedLayerNormalization" => {
                x.normalize(Op::RmsNorm { epsilon }, self.axis(-1)?, self.optional(1), None)
            }
            "SkipLayerNormalization" => {
                let sum = self.optional(4).map_or(x, |bias| x + bias) + self.input(1)?;
                let op = Op::LayerNorm { epsilon: self.float("epsilon", 1e-12) };
                sum.normalize(op, x.rank() - 1, self.optional(2), self.optional(3))
            }
            "InstanceNormalization" if x.rank() == 4 => {
                let others = [self.input(1)?, self.input(2)?];
                x.along(1, |image| {
                    image.compute(Op::InstanceNorm { epsilon }, &others, &image.shape())
                })
            }
            "InstanceNormalization" | "GroupNormalization" => {
                let groups = self.int("num_groups", shape[1] as i64) as usize;
                if *self.input(1)?.shape() != [shape[1]] {
                    return Err("its scale is not one for each channel".into());
                }
                let rows = x.reshape(&[shape[0], groups, x.value().count() / shape[0] / groups]);
                let normal =
                    rows.normalize(Op::LayerNorm { epsilon }, 2, None, None).reshape(&shape);
                normal * per_channel(self.input(1)?) + per_channel(self.input(2)?)
            }
            "BatchNormalization"
                if !self.flag("training_mode") && self.int("spatial", 1) == 1 && x.rank() > 1 =>
            {
                let operand =
                    |slot| self.constant(slot)?.ok_or_else(|| "an operand is absent".to_owned());
                let (scale, bias, mean, variance) =
                    (operand(1)?, operand(2)?, operand(3)?, operand(4)?);
                let factor = |i: usize| scale[i] / (variance[i] + f64::from(epsilon)).sqrt();
                let column = |number: &dyn Fn(usize) -> f64| {
                    per_channel(x.numbers(&[shape[1]], (0..shape[1]).map(number)))
                };
                x * column(&factor) + column(&|i| bias[i] - mean[i] * factor(i))
            }
            "LRN" if x.rank() == 4 => {
                // Unscaled squares overflow float16.
                let size = self.int("size", 1) as usize;
                let squares = (x * self.real("alpha", 1e-4).sqrt()).square();
                let mean = squares.mean_of_neighbours(1, [(size - 1) / 2, size / 2])?;
                let base = mean + self.real("bias", 1.0);
                x / base.pow(x.number(self.real("beta", 0.75)))
            }
            _ => return Ok(None),
        };
        Ok(Some(vec![result]))
    }

    /// Of one operand or two, each of which names an axis once.
    fn einsum(&self) -> Refusable<Term<'b>> {
        let equation = self.text("equation", "").replace(' ', "");
        let refusal = || format!("its equation {equation:?} has no translation");
        let (operands, output) = equation.split_once("->").ok_or_else(refusal)?;
        let operands: Vec<&str> = operands.split(',').collect();
        let repeats =
            |axes: &&str| axes.chars().any(|axis| axis == '.' || axes.matches(axis).count() > 1);
        if operands.len() > 2 || operands.iter().any(repeats) {
            return Err(refusal());
        }
        let (left, right) = (operands[0], operands.get(1).copied().unwrap_or(""));
        let pick = |from: &str, keep: &dyn Fn(char) -> bool| {
            from.chars().filter(|&axis| keep(axis)).collect::<String>()
        };
        let batch = pick(output, &|axis| left.contains(axis) && right.contains(axis));
        let inner = pick(left, &|axis| right.contains(axis) && !output.contains(axis));
        let (rows, columns) = (
            pick(output, &|axis| !right.contains(axis)),
            pick(output, &|axis| !left.contains(axis)),
        );
        let order = |from: &str, to: &str| {
            to.chars().filter_map(|axis| from.find(axis)).collect::<Vec<_>>()
        };
        // Sums the axes that are in no group, and makes one axis of each group.
        let grouped = |term: Term<'b>, axes: &str, groups: [&str; 3]| {
            let lone = pick(axes, &|axis| !groups.concat().contains(axis));
            let size =
                |group| order(axes, group).into_iter().map(|axis| term.shape()[axis]).product();
            let summed = term.reduce(Reduction::Sum, &order(axes, &lone));
            summed.transpose(&order(axes, &(lone + &groups.concat()))).reshape(&groups.map(size))
        };
        let mut product = grouped(self.x()?, left, [&batch, &rows, &inner]);
        if operands.len() == 2 {
            let other = grouped(self.input(1)?, right, [&batch, &inner, &columns]);
            let size = |slot: usize, axis: char| {
                Some(self.optional(slot)?.shape()[operands[slot].find(axis)?])
            };
            if batch.chars().chain(inner.chars()).any(|axis| size(0, axis) != size(1, axis)) {
                return Err(refusal());
            }
            product = product.matmul(other);
        }
        let (made, shape) = (batch + &rows + &columns, self.shape()?);
        let sizes: Vec<usize> = order(output, &made).into_iter().map(|axis| shape[axis]).collect();
        Ok(product.reshape(&sizes).transpose(&order(&made, output)))
    }
}
