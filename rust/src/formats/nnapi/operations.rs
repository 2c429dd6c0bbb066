//! NNAPI's operations in the graph's, as `NeuralNetworksTypes.h` specifies them.
//!
//! Nothing has validated a blob, so whatever would not fit the graph is refused here.

use super::Operand;
use crate::formats::lite::{activated, binary_of, softmax, unary_of};
use crate::formats::{NO_TRANSLATION, UNFIT, check_axes, require};
use crate::graph::{Binary, Op, Reduction, Refusable, Term, Unary, Value};
use crate::tensor::{DType, Shape};

const UNTRANSLATED: [&str; 12] = [
    "BOX",
    "DETECTION",
    "GENERATE",
    "HASHTABLE",
    "HEATMAP",
    "LSH",
    "LSTM",
    "RANDOM",
    "RNN",
    "ROI",
    "SVDF",
    "TOPK",
];

pub struct Node<'a, 'b> {
    pub op: &'static str,
    pub operands: Vec<&'a Operand>,
    /// `None` for one that is left out.
    pub inputs: Vec<Option<Term<'b>>>,
    /// Their shapes may not be known yet.
    pub outputs: Vec<Value>,
}

impl<'b> Node<'_, 'b> {
    pub fn knows(op: &str) -> bool {
        !["IF", "WHILE", "REDUCE_PROD"].contains(&op)
            && !UNTRANSLATED.iter().any(|word| op.contains(word))
    }

    pub fn optional(&self, slot: usize) -> Option<Term<'b>> {
        self.inputs.get(slot).copied().flatten()
    }

    pub fn input(&self, slot: usize) -> Refusable<Term<'b>> {
        self.optional(slot).ok_or_else(|| format!("its input {slot} is absent"))
    }

    pub fn numbers(&self, slot: usize) -> Refusable<Vec<f64>> {
        self.input(slot)?
            .value()
            .reals()
            .ok_or_else(|| format!("its input {slot} is not a constant"))
    }

    pub fn number(&self, slot: usize) -> Refusable<f64> {
        Ok(self.numbers(slot)?[0])
    }

    pub fn sizes(&self, slot: usize) -> Refusable<Vec<usize>> {
        let numbers = self.numbers(slot)?;
        require(numbers.iter().all(|number| (0.0..=f64::from(1 << 30)).contains(number)))?;
        Ok(numbers.into_iter().map(|number| number as usize).collect())
    }

    /// At least 1.
    pub fn count(&self, slot: usize) -> Refusable<usize> {
        Some(self.sizes(slot)?[0]).filter(|&count| count > 0).ok_or_else(|| UNFIT.into())
    }

    pub fn flag(&self, slot: usize) -> Refusable<bool> {
        self.optional(slot).map_or(Ok(false), |_| Ok(self.number(slot)? != 0.0))
    }

    pub fn axes(&self, slot: usize) -> Refusable<Vec<usize>> {
        self.numbers(slot)?.into_iter().map(|axis| self.input(0)?.axis(axis as i64)).collect()
    }

    /// By default the last.
    pub fn axis(&self, slot: usize) -> Refusable<usize> {
        self.optional(slot).map_or_else(|| self.input(0)?.axis(-1), |_| Ok(self.axes(slot)?[0]))
    }

    pub fn activated(&self, x: Term<'b>, slot: usize) -> Refusable<Term<'b>> {
        activated(x, self.number(slot)? as i64)
    }

    pub fn translate(&self) -> Refusable<Vec<Term<'b>>> {
        if !Self::knows(self.op) {
            return Err(NO_TRANSLATION.into());
        }
        let x = self.input(0)?;
        check_axes(self.op, self.inputs.iter().flatten().map(|input| input.shape()))?;
        if self.op == "SPLIT" {
            let (axis, count) = (self.axis(1)?, self.count(2)?);
            require(x.shape()[axis] % count == 0 && count == self.outputs.len())?;
            return Ok(x.split(axis, vec![x.shape()[axis] / count; count]));
        }
        let result = match (unary_of(self.op), binary_of(self.op)) {
            (Some(Unary::Elu(_)), _) => x.unary(Unary::Elu(self.number(1)? as f32)),
            (Some(unary), _) => x.unary(unary),
            (_, Some(binary)) => self.binary(x, binary)?,
            _ => self.arithmetic(x)?,
        };
        require(
            result
                .shape()
                .iter()
                .try_fold(1u32, |all, &size| all.checked_mul(size.try_into().ok()?))
                .is_some_and(|count| count > 0),
        )?;
        Ok(vec![result])
    }

    fn binary(&self, x: Term<'b>, binary: Binary) -> Refusable<Term<'b>> {
        let y = self.input(1)?;
        let (left, right) = (x.shape(), y.shape());
        require(left.iter().rev().zip(right.iter().rev()).all(|(a, b)| a == b || *a.min(b) == 1))?;
        let result = match (binary, x.value().dtype) {
            (Binary::Div, DType::I32) => x.floor_div(y),
            (_, DType::Bool) if binary.compares() => {
                x.cast(DType::F32).binary(binary, y.cast(DType::F32))
            }
            _ => x.binary(binary, y),
        };
        if self.inputs.len() > 2 { self.activated(result, 2) } else { Ok(result) }
    }

    fn arithmetic(&self, x: Term<'b>) -> Refusable<Term<'b>> {
        let reduced = |result: Term<'b>, axes: &[usize], keeps: bool| {
            let kept =
                |(axis, size): (usize, usize)| (keeps || !axes.contains(&axis)).then_some(size);
            result.reshape(
                &result.shape().into_iter().enumerate().filter_map(kept).collect::<Shape>(),
            )
        };
        let reduce = |reduction| {
            let axes = self.axes(1)?;
            Ok::<_, String>(reduced(x.reduce(reduction, &axes), &axes, self.flag(2)?))
        };
        let softmax = |op| Ok::<_, String>(softmax(x, self.number(1)?, self.axis(2)?, op));
        Ok(match self.op {
            "QUANTIZE" | "DEQUANTIZE" => x,
            "CAST" if x.value().is_stored_like(&self.outputs[0]) => x,
            "CAST" => cast(x, &self.outputs[0]),
            "RELU" => x.relu(),
            "RELU1" => x.clip(-1.0, 1.0),
            "RELU6" => x.clip(0.0, 6.0),
            "POW" => self.binary(x, Binary::Pow)?,
            "SELECT" => {
                require(
                    [1, 2]
                        .iter()
                        .all(|&slot| self.optional(slot).is_some_and(|it| it.shape() == x.shape())),
                )?;
                x.select(self.input(1)?, self.input(2)?)
            }
            "MEAN" => reduce(Reduction::Mean)?,
            "REDUCE_SUM" => reduce(Reduction::Sum)?,
            "REDUCE_MAX" | "REDUCE_ANY" => reduce(Reduction::Max)?,
            "REDUCE_MIN" | "REDUCE_ALL" => reduce(Reduction::Min)?,
            "ARGMAX" => reduce(Reduction::ArgMax)?,
            "ARGMIN" => reduce(Reduction::ArgMin)?,
            "SOFTMAX" => softmax(Op::Softmax)?,
            "LOG_SOFTMAX" => softmax(Op::LogSoftmax)?,
            "L2_NORMALIZATION" => x.unit(&[self.axis(1)?], true),
            "LOCAL_RESPONSE_NORMALIZATION" => {
                let (axis, radius) = (self.axis(5)?, self.sizes(1)?[0]);
                let reach = radius.min(x.shape()[axis] - 1);
                let sum = x.square().mean_of_neighbours(axis, [reach; 2])? * (2 * reach + 1) as f64;
                x * (sum * self.number(3)? + self.number(2)?).pow(x.number(-self.number(4)?))
            }
            "FULLY_CONNECTED" => {
                let weights = self.input(1)?;
                let &[units, width] = &weights.shape()[..] else { return Err(UNFIT.into()) };
                require(x.value().count().is_multiple_of(width))?;
                let rows = x.reshape(&[x.value().count() / width, width]);
                self.activated(rows.dense(weights, Some(self.bias(units)?)), 3)?
            }
            "BATCH_MATMUL" => {
                let (rank, y) = (x.rank(), self.input(1)?);
                require(
                    rank > 1 && y.rank() == rank && x.shape()[..rank - 2] == y.shape()[..rank - 2],
                )?;
                let adjoint =
                    |x: Term<'b>, swaps| if swaps { x.move_axis(rank - 1, rank - 2) } else { x };
                let (x, y) = (adjoint(x, self.flag(2)?), adjoint(y, self.flag(3)?));
                require(x.shape()[rank - 1] == y.shape()[rank - 2])?;
                x.matmul(y)
            }
            _ => self.movement(x)?,
        })
    }

    /// Beside weights with a scale for each channel it states none, and has the products.
    pub fn bias(&self, channels: usize) -> Refusable<Term<'b>> {
        let (bias, weights) = (self.input(2)?, self.operands[1]);
        require(*bias.shape() == [channels])?;
        let Some(mut products) = weights.quantization().filter(|it| it.axis.is_some()) else {
            return Ok(bias);
        };
        products.scales.iter_mut().for_each(|scale| *scale *= self.operands[0].scale);
        require(bias.is_constant() && products.scales.len() == channels)?;
        products.axis = Some(0);
        Ok(bias.builder.add(Value { quantization: Some(products), ..bias.value() }))
    }
}

/// It takes stored integers for plain ones.
fn cast<'b>(mut x: Term<'b>, output: &Value) -> Term<'b> {
    if let Some(stored) = x.value().quantization {
        x = (x / f64::from(stored.scales[0])).unary(Unary::Round) + stored.zero_points[0] as f64;
    }
    match &output.quantization {
        Some(stored) => {
            (x.cast(DType::I32).cast(DType::F32) - stored.zero_points[0] as f64)
                * f64::from(stored.scales[0])
        }
        None => x.cast(output.dtype),
    }
}
