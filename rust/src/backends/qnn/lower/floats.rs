//! Functions that the HTP lacks, or gets wrong towards the ends of float16's range.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::widely;
use crate::graph::{Binary, Op, Reduction, Term, Unary};

/// `None` where the driver's own operator is sound.
pub fn rewritten<'b>(op: &Op, inputs: &[Term<'b>]) -> Option<Term<'b>> {
    let x = inputs[0];
    Some(match op {
        Op::Unary(Unary::Erf) => erf(x),
        _ if !x.value().dtype.is_float() => return None,
        // It squares its operand.
        Op::Unary(Unary::Atan) => x.clip(-250.0, 250.0).unary(Unary::Atan),
        Op::Unary(Unary::Exp) => exp(x),
        // It gives ordinary numbers for zero and below.
        Op::Unary(Unary::Log) => {
            let is_positive = x.binary(Binary::Greater, x.number(0.0));
            is_positive.select(x.unary(Unary::Log), x.number(f64::NEG_INFINITY))
        }
        Op::LogSoftmax => {
            let last = [x.rank() - 1];
            let centered = x - x.reduce(Reduction::Max, &last);
            centered - exp(centered).reduce(Reduction::Sum, &last).unary(Unary::Log)
        }
        // It multiplies by a reciprocal, which is zero from 16384 on.
        Op::Binary(Binary::Div) if !inputs[1].is_constant() => {
            let is_large = inputs[1].unary(Unary::Abs).binary(Binary::Greater, x.number(1024.0));
            let scale = is_large.select(x.number(0.125), x.number(1.0));
            x / (inputs[1] * scale) * scale
        }
        _ => return None,
    })
}

/// Far outside these bounds, within which it reaches zero and overflows, it gives any number.
fn exp(x: Term) -> Term {
    widely(x, |x| x.clip(-18.0, 12.0).unary(Unary::Exp))
}

/// Within 4e-4, which is float16's precision.
fn erf(x: Term) -> Term {
    let x = x.clip(-4.0, 4.0);
    (x * (x.square() * 0.10279 + FRAC_2_SQRT_PI)).unary(Unary::Tanh)
}
