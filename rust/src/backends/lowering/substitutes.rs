//! Operators in terms of simpler ones, for a device that lacks them.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2};

use crate::graph::passes::Arithmetic;
use crate::graph::{Binary, Op, Refusable, Term, Unary, Value};
use crate::tensor::{DType, Shape};

/// `shape` is the output's. `None` where there is nothing simpler.
pub fn substitute<'b>(
    op: &Op,
    inputs: &[Term<'b>],
    shape: &[usize],
    arithmetic: Arithmetic,
) -> Option<Refusable<Term<'b>>> {
    let (x, last) = (inputs[0], inputs[0].rank() - 1);
    Some(Ok(match *op {
        Op::Unary(unary) => function(x, unary)?,
        Op::Binary(Binary::Prelu) => x.relu() - (-x).relu() * inputs[1],
        Op::Clip { min, max } if !x.value().is_quantized() => x.bounded(min, max),
        Op::Pad(padding, ref amounts) => x.pad_piecewise(padding, amounts),
        Op::GatherElements { axis } => {
            return Some(gather_elements(x, axis, inputs[1], arithmetic));
        }
        Op::CumSum { axis, exclusive, reverse } => {
            return Some(x.running_sum(axis, exclusive, reverse));
        }
        Op::LayerNorm { epsilon } => {
            x.standardized(&[last], epsilon.into()) * inputs[1] + inputs[2]
        }
        Op::InstanceNorm { epsilon } => {
            x.standardized(&(1..last).collect::<Shape>(), epsilon.into()) * inputs[1] + inputs[2]
        }
        Op::RmsNorm { epsilon } => x.over_deviation(&[last], epsilon.into()) * inputs[1],
        Op::Resize { linear, sampling } => {
            let resize = |x: Term<'b>, axis: usize| {
                x.resample(axis, &sampling.taps(linear, x.shape()[axis], shape[axis]))
            };
            [1, 2].into_iter().fold(x, resize)
        }
        Op::DepthToSpace | Op::SpaceToDepth => {
            let is_spread = *op == Op::DepthToSpace;
            let (deep, wide) =
                if is_spread { (&x.shape()[..], shape) } else { (shape, &x.shape()[..]) };
            let block = wide[1] / deep[1];
            let middle = if is_spread { [deep[2], block] } else { [block, deep[2]] };
            x.reshape(&[deep[0] * deep[1], middle[0], middle[1], block * wide[3]])
                .transpose(&[0, 2, 1, 3])
                .reshape(shape)
        }
        _ => return None,
    }))
}

fn function<'b>(x: Term<'b>, unary: Unary) -> Option<Term<'b>> {
    let is = |binary, y: Term<'b>, number| {
        y.binary(binary, y.number(number)).cast(x.value().real_dtype())
    };
    Some(match unary {
        Unary::Ceil => -(-x).unary(Unary::Floor),
        Unary::Cos => (x + FRAC_PI_2).unary(Unary::Sin),
        Unary::Erf => erf(x),
        Unary::Gelu => x * 0.5 * (erf(x * FRAC_1_SQRT_2) + 1.0),
        Unary::Sign => is(Binary::Greater, x, 0.0) - is(Binary::Less, x, 0.0),
        Unary::Round => {
            let floor = x.unary(Unary::Floor);
            let (rest, odd) = (x - floor, floor - (floor * 0.5).unary(Unary::Floor) * 2.0);
            floor + is(Binary::Greater, rest, 0.5) + is(Binary::Equal, rest, 0.5) * odd
        }
        Unary::HardSwish => x * (x + 3.0).clip(0.0, 6.0) * (1.0 / 6.0),
        Unary::Elu(alpha) => {
            x.relu() + (x.clip(f32::NEG_INFINITY, 0.0).unary(Unary::Exp) - 1.0) * f64::from(alpha)
        }
        _ => return None,
    })
}

/// Within 2e-5.
fn erf(x: Term) -> Term {
    let x = x.clip(-3.8, 3.8);
    let square = x.square();
    (x * (((square * -0.000_154_878_767 - 0.001_099_930_8) * square + 0.103_369_504_3) * square
        + 1.128_288_245_3))
        .unary(Unary::Tanh)
}

/// As a gather from the flattened tensor.
fn gather_elements<'b>(
    x: Term<'b>,
    axis: usize,
    indices: Term<'b>,
    arithmetic: Arithmetic,
) -> Refusable<Term<'b>> {
    let (shape, picks) = (x.shape(), indices.shape());
    if x.value().count() as u64 > arithmetic.integer_limit {
        return Err("it has too many elements to index".into());
    }
    let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>();
    let spread = |starts: Vec<usize>, other: usize| {
        let step = if other == axis { 0 } else { stride(other) };
        starts
            .into_iter()
            .flat_map(|start| (0..picks[other]).map(move |at| start + at * step))
            .collect()
    };
    let starts = (0..shape.len()).fold(vec![0], spread).into_iter().map(|start| start as f64);
    let flat =
        indices * stride(axis) as f64 + x.builder.add(Value::constant(DType::I32, &picks, starts));
    Ok(x.reshape(&[x.value().count()]).moved(Op::Gather { axis: 0 }, &[flat], &picks))
}
