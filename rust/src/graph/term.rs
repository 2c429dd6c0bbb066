//! A value under construction, and the arithmetic on it. Each method infers its output's type.
//!
//! Arithmetic on quantized values gives floats, which `passes::quantize_early` takes out again.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::{Binary, Builder, Id, Op, Reduction, Refusable, Unary, Value};
use crate::tensor::{DType, Shape};

#[derive(Clone, Copy)]
pub struct Term<'b> {
    pub builder: &'b Builder,
    pub id: Id,
}

impl<'b> Term<'b> {
    pub fn value(self) -> Value {
        self.builder.values.borrow()[self.id].clone()
    }

    pub fn shape(self) -> Shape {
        self.builder.values.borrow()[self.id].shape.clone()
    }

    pub fn rank(self) -> usize {
        self.shape().len()
    }

    pub fn is_constant(self) -> bool {
        self.builder.values.borrow()[self.id].data.is_some()
    }

    /// The operator behind any reshapes. `None` for an input or a constant.
    pub fn maker(self) -> Option<Op> {
        let nodes = self.builder.nodes.borrow();
        let node = nodes.iter().rfind(|node| node.output == self.id)?;
        if node.op == Op::Reshape {
            self.builder.term(node.inputs[0]).maker()
        } else {
            Some(node.op.clone())
        }
    }

    /// Counts a negative axis from the end.
    pub fn axis(self, axis: i64) -> Refusable<usize> {
        let rank = self.rank() as i64;
        let known = (-rank..rank).contains(&axis).then(|| axis.rem_euclid(rank) as usize);
        known.ok_or_else(|| format!("its axis {axis} is out of range"))
    }

    /// A constant to compute with beside this term.
    pub fn numbers(self, shape: &[usize], numbers: impl IntoIterator<Item = f64>) -> Self {
        self.builder.add(Value::constant(self.value().real_dtype(), shape, numbers))
    }

    pub fn number(self, number: f64) -> Self {
        self.numbers(&[], [number])
    }

    /// A node on this term and `others` that does arithmetic.
    pub fn compute(self, op: Op, others: &[Self], shape: &[usize]) -> Self {
        let inputs = [&[self], others].concat();
        let plain = inputs.iter().map(|term| term.value()).find(|value| !value.is_quantized());
        let dtype = plain.map_or(DType::F32, |value| value.dtype);
        self.builder.node(op, &inputs, Value::plain(dtype, shape))
    }

    pub fn unary(self, unary: Unary) -> Self {
        self.compute(Op::Unary(unary), &[], &self.shape())
    }

    pub fn binary(self, binary: Binary, other: Self) -> Self {
        let ([left, right], shape) = broadcast([self, other]);
        match binary.compares() {
            true => {
                let output = Value::plain(DType::Bool, &shape);
                self.builder.node(Op::Binary(binary), &[left, right], output)
            }
            false => left.compute(Op::Binary(binary), &[right], &shape),
        }
    }

    pub fn select(self, then: Self, otherwise: Self) -> Self {
        let (inputs, shape) = broadcast([self, then, otherwise]);
        self.builder.node(Op::Select, &inputs, Value::plain(then.value().real_dtype(), &shape))
    }

    pub fn clip(self, min: f32, max: f32) -> Self {
        match self.value().is_plain_integer() {
            true => self.bounded(min, max),
            false => self.compute(Op::Clip { min, max }, &[], &self.shape()),
        }
    }

    /// `clip` as a maximum and a minimum.
    pub fn bounded(self, min: f32, max: f32) -> Self {
        let bounds = [(Binary::Max, min), (Binary::Min, max)];
        let finite = bounds.into_iter().filter(|bound| bound.1.is_finite());
        finite.fold(self, |x, (binary, bound)| x.binary(binary, x.number(bound.into())))
    }

    pub fn relu(self) -> Self {
        self.clip(0.0, f32::INFINITY)
    }

    /// To the dtype and quantization of `like`.
    pub fn convert(self, like: &Value) -> Self {
        let value = self.value();
        if value.is_stored_like(like) {
            return self;
        }
        match value.converted(like) {
            Some(constant) => self.builder.add(constant),
            None => self.builder.node(Op::Convert, &[self], like.shaped(&value.shape)),
        }
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.convert(&Value::plain(dtype, &[]))
    }

    /// Keeps the axes, with size 1. Of truth values, `Max` tells whether any holds and `Min` all.
    pub fn reduce(self, reduction: Reduction, axes: &[usize]) -> Self {
        if self.value().dtype == DType::Bool && !reduction.is_index() {
            return self.cast(DType::F32).reduce(reduction, axes).cast(DType::Bool);
        }
        let (mut shape, mut axes) = (self.shape(), axes.to_vec());
        axes.sort_unstable();
        axes.dedup();
        if !reduction.is_index() {
            axes.retain(|&axis| shape[axis] > 1);
        }
        axes.iter().for_each(|&axis| shape[axis] = 1);
        match (axes.is_empty(), Op::Reduce(reduction, axes)) {
            (true, _) => self,
            (_, op) if reduction.is_index() => {
                self.builder.node(op, &[self], Value::plain(DType::I32, &shape))
            }
            (_, op) => self.compute(op, &[], &shape),
        }
    }

    /// As numpy's.
    pub fn matmul(self, other: Self) -> Self {
        let (left, right) = (self.shape(), other.shape());
        match (&left[..], &right[..]) {
            (_, &[inner]) => {
                self.matmul(other.reshape(&[inner, 1])).reshape(&left[..left.len() - 1])
            }
            (_, [_, _]) if other.is_constant() => self.dense(other.transpose(&[1, 0]), None),
            (&[inner], [batch @ .., _, columns]) => {
                self.reshape(&[1, inner]).matmul(other).reshape(&[batch, &[*columns]].concat())
            }
            _ => {
                let (inputs, mut shape) = broadcast([self, other]);
                shape.truncate(shape.len() - 2);
                shape.extend([left[left.len() - 2], right[right.len() - 1]]);
                inputs[0].compute(Op::MatMul, &inputs[1..], &shape)
            }
        }
    }

    /// `weights` is (outputs, inputs).
    pub fn dense(self, weights: Self, bias: Option<Self>) -> Self {
        let (mut shape, units) = (self.shape(), weights.shape()[0]);
        *shape.last_mut().expect("a matrix product has an axis") = units;
        match bias {
            _ if !weights.is_constant() => {
                let product = self.matmul(weights.transpose(&[1, 0]));
                bias.map_or(product, |bias| product + bias)
            }
            Some(bias) if bias.is_per_channel(units) => {
                self.compute(Op::FullyConnected, &[weights, bias.reshape(&[units])], &shape)
            }
            Some(bias) => self.dense(weights, None) + bias,
            None => self.compute(Op::FullyConnected, &[weights], &shape),
        }
    }

    /// Whether it is a constant with one element for each index of a last axis of this size.
    pub fn is_per_channel(self, size: usize) -> bool {
        self.is_constant() && self.value().count() == size && self.shape().last() == Some(&size)
    }
}

/// Gives all terms one rank, and returns the shape that they broadcast to.
fn broadcast<'b, const N: usize>(terms: [Term<'b>; N]) -> ([Term<'b>; N], Shape) {
    let rank = terms.iter().map(|term| term.rank()).max().unwrap_or(0);
    let terms = terms.map(|term| term.with_rank(rank));
    let size = |axis: usize| terms.iter().map(|term| term.shape()[axis]).max().unwrap_or(1);
    (terms, (0..rank).map(size).collect())
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl<'b> $name for Term<'b> {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                self.binary(Binary::$name, other)
            }
        }

        impl<'b> $name<f64> for Term<'b> {
            type Output = Self;
            fn $method(self, other: f64) -> Self {
                self.binary(Binary::$name, self.number(other))
            }
        }

        impl<'b> $name<Term<'b>> for f64 {
            type Output = Term<'b>;
            fn $method(self, other: Term<'b>) -> Term<'b> {
                other.number(self).binary(Binary::$name, other)
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Term<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}
