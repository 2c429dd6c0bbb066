//! Operators in terms of simpler ones, for a device that lacks them.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2};

use crate::graph::passes::Arithmetic;
use crate::graph::{Binary, Op, Refusable, Term, Unary, Value, Window};
use crate::tensor::{DType, Quantization, Shape};

/// `None` where there is nothing simpler. No substitute leads back to its own operator.
pub fn substitute<'b>(
    op: &Op,
    inputs: &[Term<'b>],
    output: &Value,
    arithmetic: Arithmetic,
) -> Option<Refusable<Term<'b>>> {
    let shape = &output.shape[..];
    let (x, last) = (inputs[0], inputs[0].rank() - 1);
    Some(Ok(match *op {
        Op::Pad(padding, ref amounts) => x.pad_piecewise(padding, amounts),
        Op::TransposeConv(ref window) if x.rank() == 4 => {
            return by_phases(inputs, window, output).map(Ok);
        }
        Op::DepthToSpace => depth_to_space(x, [shape[1] / x.shape()[1]; 2]),
        Op::SpaceToDepth => {
            let block = x.shape()[1] / shape[1];
            let split = x.reshape(&[shape[0] * shape[1], block, shape[2], block * x.shape()[3]]);
            split.transpose(&[0, 2, 1, 3]).reshape(shape)
        }
        Op::Unary(unary) => function(x, unary)?,
        Op::Binary(Binary::Prelu) => x.relu() - (-x).relu() * inputs[1],
        Op::Clip { min, max } if !x.value().is_quantized() => x.bounded(min, max),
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
        _ => return None,
    }))
}

fn function<'b>(x: Term<'b>, unary: Unary) -> Option<Term<'b>> {
    let is = |binary, y: Term<'b>, number| {
        y.binary(binary, y.number(number)).cast(x.value().real_dtype())
    };
    Some(match unary {
        Unary::Abs => x.binary(Binary::Max, -x),
        Unary::Neg => x * -1.0,
        Unary::Rsqrt => 1.0 / x.unary(Unary::Sqrt),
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

fn depth_to_space(x: Term, [rows, columns]: [usize; 2]) -> Term {
    let &[batch, height, width, channels] = &x.shape()[..] else { unreachable!("it is an image") };
    let split = x.reshape(&[batch * height, width, rows, channels / rows]);
    split.transpose(&[0, 2, 1, 3]).reshape(&[
        batch,
        height * rows,
        width * columns,
        channels / (rows * columns),
    ])
}

/// A transposed convolution as a plain one, with channels of its own for each position within a
/// stride. That is the same amount of work.
fn by_phases<'b>(inputs: &[Term<'b>], window: &Window, output: &Value) -> Option<Term<'b>> {
    let (x, weights, bias) = (inputs[0], inputs[1].value(), inputs[2].value());
    let (strides, channels) = ([window.strides[0], window.strides[1]], output.shape[3]);
    let (taps, phases) =
        ([0, 1].map(|axis| window.size[axis].div_ceil(strides[axis])), strides[0] * strides[1]);
    let (given, depth) = (weights.tensor()?.reals(None), weights.shape[2]);
    let zero = |channel: usize| {
        weights
            .quantization
            .as_ref()
            .map_or(0.0, |it| it.zero_points[channel % it.zero_points.len()] as f64)
    };
    let shape = [taps[0], taps[1], depth, phases * channels];
    let stored = |index: usize| {
        let (channel, phase, input, tap) = (
            index % channels,
            index / channels % phases,
            index / shape[3] % depth,
            index / shape[3] / depth,
        );
        let row = (taps[0] - 1 - tap / taps[1]) * strides[0] + phase / strides[1];
        let column = (taps[1] - 1 - tap % taps[1]) * strides[1] + phase % strides[1];
        match row < window.size[0] && column < window.size[1] {
            true => given[((row * window.size[1] + column) * depth + input) * channels + channel],
            false => zero(channel),
        }
    };
    let for_each_phase = |value: &Value, shape: &[usize], numbers: Vec<f64>| {
        let quantization = value.quantization.clone().map(|it| match it.axis {
            Some(_) => Quantization {
                scales: it.scales.repeat(phases),
                zero_points: it.zero_points.repeat(phases),
                ..it
            },
            None => it,
        });
        x.builder.add(Value { quantization, ..Value::constant(value.dtype, shape, numbers) })
    };
    let operands = [
        x,
        for_each_phase(&weights, &shape, (0..shape.iter().product()).map(stored).collect()),
        for_each_phase(&bias, &shape[3..], bias.tensor()?.reals(None).repeat(phases)),
    ];
    let plain = Window {
        size: taps.into(),
        pads: taps.map(|count| [count - 1; 2]).into(),
        ..Window::point(2)
    };
    let sizes = [x.shape()[0], x.shape()[1] + taps[0] - 1, x.shape()[2] + taps[1] - 1, shape[3]];
    let whole = depth_to_space(
        x.builder.node(Op::Conv { window: plain, groups: 1 }, &operands, output.shaped(&sizes)),
        strides,
    );
    Some(
        [1, 2]
            .into_iter()
            .fold(whole, |y, axis| y.slice(axis, window.pads[axis - 1][0], 1, output.shape[axis])),
    )
}
