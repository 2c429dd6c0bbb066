//! What the operations with weights or windows mean.

use npuasync::graph::{Op, Pooling, Refusable, Sampling, Term, Value, Window};
use npuasync::tensor::{DType, Quantization, Shape};

use crate::builders::Call;
use crate::decode::UNKNOWN;

/// `None` for any other operation.
pub fn layer<'b>(call: Call, inputs: &[Term<'b>]) -> Option<Refusable<Term<'b>>> {
    let (x, number) = (inputs[0], |name, default| call.number(name, default));
    let flipped = |term: Term<'b>, name| {
        if number(name, 0.0) == 0.0 {
            term
        } else {
            term.move_axis(term.rank() - 1, term.rank() - 2)
        }
    };
    Some(match call.name() {
        "CONV2D" | "DEPTHWISE_CONV2D_NATIVE" | "CONV2D_TRANSPOSE" => convolution(call, inputs),
        "AVG_POOL" => pool(call, x, Pooling::Average),
        "MAX_POOL" => pool(call, x, Pooling::Max),
        "FULL_CONNECTION" => dense(call, inputs),
        "MATMUL" => {
            Ok(flipped(x, "TRANSPOSE_A").cast(DType::F32).matmul(flipped(inputs[1], "TRANSPOSE_B")))
        }
        "SOFTMAX" => x.axis(call.list("AXIS")?[0] as i64).map(|axis| x.softmax(axis, Op::Softmax)),
        "LOG_SOFTMAX" => {
            x.axis(number("AXIS", 0.0) as i64).map(|axis| x.softmax(axis, Op::LogSoftmax))
        }
        "LAYER_NORM" if number("BEGIN_NORM_AXIS", 1.0) == number("BEGIN_PARAM_AXIS", 1.0) => {
            let axes: Shape = (number("BEGIN_NORM_AXIS", 1.0) as usize..x.rank()).collect();
            Ok(x.standardized(&axes, number("EPSILON", 1e-7)) * inputs[1] + inputs[2])
        }
        "SCALE" => x.axis(number("AXIS", 0.0) as i64).map(|axis| {
            let placed = |term: Term<'b>| {
                term.reshape(&[&term.shape()[..], &vec![1; x.rank() - axis - term.rank()]].concat())
            };
            x * placed(inputs[1]) + placed(inputs[2])
        }),
        "RESIZE_BILINEAR" if number("PRESERVE_ASPECT_RATIO", 0.0) == 0.0 => {
            let modes = [Sampling::Asymmetric, Sampling::AlignCorners, Sampling::HalfPixel];
            let sampling = modes.get(number("COORDINATE_TRANSFORM_MODE", 0.0) as usize)?;
            let taps = |axis: usize, name| {
                (axis, sampling.taps(true, x.shape()[axis], number(name, 0.0) as usize))
            };
            Ok(x.resize(&[taps(1, "NEW_HEIGHT"), taps(2, "NEW_WIDTH")]))
        }
        _ => return None,
    })
}

/// One for each spatial axis. A list that is left out has no default.
fn pair(call: Call, name: &str) -> Refusable<Vec<usize>> {
    let numbers =
        call.list(name).filter(|numbers| numbers.len() == 2).ok_or(format!("it lacks {name}"))?;
    Ok(numbers.into_iter().map(|number| number as usize).collect())
}

/// Sets the pads. With the mode "same", it fits `long` as often as `short` says.
fn pad(call: Call, window: &mut Window, long: &[usize], short: &[usize]) -> Refusable<()> {
    match (call.list("PAD_MODE").as_deref(), call.list("PAD").as_deref()) {
        (Some([0.0]), None) => window.pad_evenly(long, short, false),
        (Some(_), None) => {}
        (None, Some(&[top, bottom, left, right])) => {
            window.pads = vec![[top as usize, bottom as usize], [left as usize, right as usize]]
        }
        _ => return Err("it has not exactly one of a pad and a pad mode".into()),
    }
    Ok(())
}

fn slide(call: Call, x: Term, mut window: Window) -> Refusable<Window> {
    let sizes = &x.shape()[1..3];
    let counts: Shape =
        sizes.iter().zip(&window.strides).map(|(size, &stride)| size.div_ceil(stride)).collect();
    pad(call, &mut window, sizes, &counts).map(|()| window)
}

/// In 32 bits, it has the product of the other two scales, whatever it states.
fn bias<'b>(inputs: &[Term<'b>]) -> Term<'b> {
    let (Some(input), Some(weights)) =
        (inputs[0].value().quantization, inputs[1].value().quantization)
    else {
        return inputs[2];
    };
    let scales: Vec<f32> = weights.scales.iter().map(|scale| scale * input.scales[0]).collect();
    let quantization =
        Some(Quantization { zero_points: vec![0; scales.len()], scales, axis: weights.axis });
    inputs[2].builder.add(Value { quantization, ..inputs[2].value() })
}

fn convolution<'b>(call: Call, inputs: &[Term<'b>]) -> Refusable<Term<'b>> {
    let (x, weights) = (inputs[0], inputs[1].transpose(&[1, 2, 3, 0]));
    let groups = if call.name().starts_with("DEPTHWISE") {
        x.shape()[3]
    } else {
        call.number("GROUP", 1.0) as usize
    };
    if x.shape()[3] != groups * weights.shape()[2] {
        return Err("its weights are for other channels".into());
    }
    let (size, strides, dilations) =
        (weights.shape()[..2].into(), pair(call, "STRIDES")?, pair(call, "DILATION")?);
    let mut window = Window { size, strides, dilations, ..Window::point(2) };
    if call.name() != "CONV2D_TRANSPOSE" {
        return x.conv(weights, Some(bias(inputs)), slide(call, x, window)?);
    } else if groups > 1 {
        return Err(UNKNOWN.into());
    }
    let (sizes, extra) = (&x.shape()[1..3], pair(call, "OUTPUT_PADDINGS")?);
    let spread: Shape =
        sizes.iter().zip(&window.strides).map(|(size, stride)| size * stride).collect();
    pad(call, &mut window, &spread, sizes)?;
    let size = |axis: usize| {
        window.span(axis, sizes[axis]) + extra[axis] - window.pads[axis][0] - window.pads[axis][1]
    };
    x.transpose_conv(weights, Some(bias(inputs)), window.clone(), &[size(0), size(1)])
}

/// An average does not count the padding.
fn pool<'b>(call: Call, x: Term<'b>, pooling: Pooling) -> Refusable<Term<'b>> {
    if call.number("GLOBAL", 0.0) != 0.0 {
        return x.pool(pooling, Window { size: x.shape()[1..3].into(), ..Window::point(2) });
    } else if pooling == Pooling::Average && call.number("ROUND_MODE", 0.0) != 0.0 {
        return Err(UNKNOWN.into());
    }
    let window = Window {
        size: pair(call, "KERNEL_SIZE")?,
        strides: pair(call, "STRIDE")?,
        ..Window::point(2)
    };
    x.pool(pooling, slide(call, x, window)?)
}

/// A third input counts only with HAS_BIAS.
fn dense<'b>(call: Call, inputs: &[Term<'b>]) -> Refusable<Term<'b>> {
    let (x, weights) = (inputs[0], *inputs.get(1).ok_or("it has no weights")?);
    let width = weights.shape()[1];
    let product = x
        .reshape(&[x.value().count() / width, width])
        .dense(weights, (call.number("HAS_BIAS", 0.0) != 0.0).then(|| bias(inputs)));
    Ok(match call.list("AXIS") {
        Some(axis) => product
            .reshape(&[&x.shape()[..x.axis(axis[0] as i64)?], &[weights.shape()[0]]].concat()),
        None => product,
    })
}
