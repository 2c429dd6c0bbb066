//! Operators that the HTP lacks, limits or gets wrong, and what runs in their place.

use super::storage::MAX_RANK;
use crate::graph::{Binary, Op, Refusable, Term, Unary, Value};

/// `shapes` are those of the first input and the output before they were fitted to the device.
pub fn emit<'b>(
    op: &Op,
    inputs: &[Term<'b>],
    output: &Value,
    shapes: (&[usize], &[usize]),
) -> Refusable<Term<'b>> {
    let (x, builder) = (inputs[0], inputs[0].builder);
    let node = |op: Op, inputs: &[Term<'b>], shape: &[usize]| {
        builder.node(op, inputs, output.shaped(shape))
    };
    // With `x` as a matrix of its last axis.
    let by_rows = |leading: &[usize]| {
        let (width, new_width) = (x.shape()[x.rank() - 1], output.shape[output.shape.len() - 1]);
        let rows = [leading, &[x.value().count() / width]].concat();
        let inputs = [&[x.reshape(&[&rows[..], &[width]].concat())], &inputs[1..]].concat();
        node(op.clone(), &inputs, &[&rows[..], &[new_width]].concat()).reshape(&output.shape)
    };
    Ok(match op {
        Op::Reshape => x.reshape(&output.shape).convert(output),
        Op::Convert => x.convert(output),
        Op::Transpose(order) if order.len() > MAX_RANK => {
            transpose_in_steps(x, shapes.0, order).reshape(&output.shape)
        }
        Op::Unary(Unary::Erf) => erf(x).convert(output),
        Op::FullyConnected => by_rows(&[]),
        Op::Softmax | Op::LogSoftmax | Op::LayerNorm { .. } | Op::RmsNorm { .. }
            if x.rank() > 4 =>
        {
            by_rows(&[1])
        }
        &Op::Clip { min, max } if is_implied(min, max, &x.value()) => x.convert(output),
        Op::Unary(_) | Op::Clip { .. } => node(op.clone(), inputs, &output.shape),
        _ if shapes.0.len().max(shapes.1.len()) > MAX_RANK => {
            return Err(format!(
                "the device has no tensors of rank {}",
                shapes.0.len().max(shapes.1.len())
            ));
        }
        Op::Binary(Binary::Prelu) => prelu(x, inputs[1], output),
        _ => node(op.clone(), inputs, &output.shape),
    })
}

/// Whether a quantized value lies between the bounds anyway.
fn is_implied(min: f32, max: f32, value: &Value) -> bool {
    let step = value.quantization.as_ref().map_or(0.0, |stored| f64::from(stored.scales[0]));
    let is_inside = |(least, most): (f64, f64)| {
        least + step / 2.0 > min.into() && most - step / 2.0 < max.into()
    };
    value.real_range().is_some_and(is_inside)
}

/// Within 4e-4, which is float16's precision.
fn erf(x: Term) -> Term {
    let x = x.clip(-4.0, 4.0);
    (x * (x.square() * 0.10279 + 1.12838)).unary(Unary::Tanh)
}

/// The driver takes one slope for each channel.
fn prelu<'b>(x: Term<'b>, slope: Term<'b>, output: &Value) -> Term<'b> {
    let (count, channels) = (slope.value().count(), output.shape[output.shape.len() - 1]);
    if slope.is_constant()
        && (count == 1 || slope.is_per_channel(channels))
        && x.shape() == output.shape
    {
        return x.builder.node(
            Op::Binary(Binary::Prelu),
            &[x, slope.reshape(&[count])],
            output.clone(),
        );
    }
    (x.relu() + x.clip(f32::NEG_INFINITY, 0.0) * slope).convert(output)
}

/// Joins the axes that stay neighbours. If too many are left, moves one at a time.
fn transpose_in_steps<'b>(mut x: Term<'b>, shape: &[usize], order: &[usize]) -> Term<'b> {
    let order: Vec<usize> = order.iter().copied().filter(|&axis| shape[axis] > 1).collect();
    let follows = |&a: &usize, &b: &usize| b > a && shape[a + 1..b].iter().all(|&size| size == 1);
    let runs: Vec<&[usize]> = order.chunk_by(follows).collect();
    let size = |runs: &[&[usize]]| {
        runs.iter().flat_map(|run| *run).map(|&axis| shape[axis]).product::<usize>()
    };
    let mut current = runs.clone();
    current.sort();
    let position = |current: &[&[usize]], run| {
        current.iter().position(|other| other == run).expect("it is a run")
    };
    if (1..=MAX_RANK).contains(&runs.len()) {
        let sizes: Vec<usize> = current.chunks(1).map(size).collect();
        return x
            .reshape(&sizes)
            .transpose(&runs.iter().map(|run| position(&current, run)).collect::<Vec<_>>());
    }
    for (to, run) in runs.iter().enumerate() {
        let from = position(&current, run);
        if from > to {
            let parts =
                [&current[..to], &current[to..from], &current[from..=from], &current[from + 1..]];
            x = x.reshape(&parts.map(size)).transpose(&[0, 2, 1, 3]);
            current[to..=from].rotate_right(1);
        }
    }
    x
}
