//! Operators that combine the elements along axes.

use super::node::{Node, Translation};
use crate::graph::{Op, Reduction, Refusable, Term, Unary};

impl<'b> Node<'_, 'b> {
    pub fn reduction(&self) -> Translation<'b> {
        let x = self.x()?;
        let spatial: Vec<usize> = (2..x.rank()).collect();
        let result = match self.op() {
            op if op.starts_with("Reduce") => self.reduce(x)?.reshape(&self.shape()?),
            "GlobalAveragePool" => x.reduce(Reduction::Mean, &spatial),
            "QLinearGlobalAveragePool" if !self.flag("channels_last") => {
                self.quantized(0)?.reduce(Reduction::Mean, &spatial)
            }
            "GlobalMaxPool" => x.reduce(Reduction::Max, &spatial),
            "ArgMax" | "ArgMin" => {
                let axis = self.axis(0)?;
                let kind =
                    if self.op() == "ArgMax" { Reduction::ArgMax } else { Reduction::ArgMin };
                let index = match self.flag("select_last_index") {
                    true => (x.shape()[axis] - 1) as f64 - x.flip(axis).reduce(kind, &[axis]),
                    false => x.reduce(kind, &[axis]),
                };
                index.reshape(&self.shape()?)
            }
            "Softmax" | "LogSoftmax" | "Hardmax" => {
                let (shape, axis) = (x.shape(), self.axis(if self.opset < 13 { 1 } else { -1 })?);
                // Before opset 13, all axes from this one on counted as one.
                let flat = [&shape[..axis], &[shape[axis..].iter().product()]].concat();
                let x = if self.opset < 13 { x.reshape(&flat) } else { x };
                let result = match self.op() {
                    "Softmax" => x.softmax(axis, Op::Softmax),
                    "LogSoftmax" => x.softmax(axis, Op::LogSoftmax),
                    _ => {
                        let mut rest = x.shape();
                        let depth = rest.remove(axis);
                        x.reduce(Reduction::ArgMax, &[axis]).reshape(&rest).one_hot(axis, depth)
                    }
                };
                result.reshape(&shape)
            }
            "CumSum" => {
                let axis = x.axis(self.constant(1)?.ok_or("it has no axis")?[0] as i64)?;
                let (exclusive, reverse) = (self.flag("exclusive"), self.flag("reverse"));
                x.compute(Op::CumSum { axis, exclusive, reverse }, &[], &x.shape())
            }
            "LpNormalization" => x.unit(&[self.axis(-1)?], self.int("p", 2) != 1),
            _ => return Ok(None),
        };
        Ok(Some(vec![result]))
    }

    fn reduce(&self, x: Term<'b>) -> Refusable<Term<'b>> {
        let axes = self.axes(1, if self.flag("noop_with_empty_axes") { 0 } else { x.rank() })?;
        let sum = |x: Term<'b>| x.reduce(Reduction::Sum, &axes);
        Ok(match &self.op()["Reduce".len()..] {
            "Sum" => sum(x),
            "Min" => x.reduce(Reduction::Min, &axes),
            "Max" => x.reduce(Reduction::Max, &axes),
            "L1" => sum(x.unary(Unary::Abs)),
            "SumSquare" => sum(x.square()),
            _ if x.value().is_plain_integer() => return Err("it rounds an integer result".into()),
            "Mean" => x.reduce(Reduction::Mean, &axes),
            "L2" => x.norm(&axes),
            "LogSum" => sum(x).unary(Unary::Log),
            "LogSumExp" => {
                let largest = x.reduce(Reduction::Max, &axes);
                sum((x - largest).unary(Unary::Exp)).unary(Unary::Log) + largest
            }
            _ => return Err(crate::formats::NO_TRANSLATION.into()),
        })
    }
}
