//! Pools and pads, which the HTP gets wrong at the borders in all but their usual forms.

use super::ARITHMETIC;
use crate::backends::lowering::{checks, storage};
use crate::graph::{Op, Padding, Pooling, Refusable, Term, Value, Window};
use crate::tensor::{DType, Quantization};

pub fn pool<'b>(
    x: Term<'b>,
    pooling: Pooling,
    window: &Window,
    output: &Value,
) -> Refusable<Term<'b>> {
    let (axes, shape) = (0..window.size.len(), x.shape());
    let bare = Window { pads: vec![[0, 0]; axes.len()], ..window.clone() };
    // The driver would take that padding for the pool's own.
    let follows_pad = matches!(x.maker(), Some(Op::Pad(..) | Op::Concat { .. }));
    let own = |x: Term<'b>, window: &Window| {
        Ok(x.builder.node(Op::Pool(pooling, window.clone()), &[x], output.clone()))
    };
    if pooling == Pooling::Average {
        let tiles =
            |axis: usize| [window.strides[axis], shape[axis + 1]].contains(&window.size[axis]);
        return match *window == bare {
            true if !follows_pad && axes.clone().all(tiles) => own(x, window),
            true => box_filter(x, window, output),
            false => {
                let real = Value::plain(x.value().real_dtype(), &output.shape);
                let padded_mean = box_filter(x.cast(real.dtype), window, &real)?;
                Ok((padded_mean * window.coverage(x, &output.shape)).convert(output))
            }
        };
    }
    if follows_pad && x.value().real_range().is_none_or(|(least, _)| least < 0.0) {
        let real = x.cast(x.value().real_dtype());
        let copy = box_filter(real, &Window::point(axes.len()), &real.value())?;
        return Ok(
            pool(copy, pooling, window, &real.value().shaped(&output.shape))?.convert(output)
        );
    }
    let is_usual = |axis: usize| {
        let ([front, back], size) = (window.pads[axis], window.size[axis]);
        2 * front < size && (window.strides[axis] > 1 || front + back + 1 == size)
    };
    if *window == bare || axes.clone().all(is_usual) {
        return own(x, window);
    }
    own(x.pad_piecewise(Padding::Edge, &[&[[0, 0]], &window.pads[..], &[[0, 0]]].concat()), &bare)
}

/// An average that counts the padding, as a depthwise convolution.
fn box_filter<'b>(x: Term<'b>, window: &Window, output: &Value) -> Refusable<Term<'b>> {
    let &[height, width] = &window.size[..] else {
        return Err("the driver is often wrong for such a pool over a volume".into());
    };
    let (groups, share) = (x.shape()[3], 1.0 / (height * width) as f64);
    let mut weights = x.numbers(&[height, width, 1, groups], vec![share; height * width * groups]);
    if x.value().is_quantized() {
        let quantization = Some(Quantization::whole(share as f32, 0));
        weights = weights.convert(&Value { quantization, ..Value::plain(DType::U8, &[]) });
    }
    let op = Op::Conv { window: window.clone(), groups };
    let inputs =
        storage::operands(&op, &[x, weights, x.numbers(&[groups], vec![0.0; groups])], output)?;
    Ok(x.builder.node(op, &inputs, output.clone()))
}

pub fn pad<'b>(x: Term<'b>, padding: Padding, amounts: &[[usize; 2]]) -> Refusable<Term<'b>> {
    if let Padding::Constant(filler) = padding {
        checks::range(&[filler.into()], x.value().real_dtype(), true, ARITHMETIC)?;
    }
    let (&[front, back], others) = amounts.split_last().expect("it has an axis");
    let is_float_image = x.value().dtype.is_float() && others == [[0, 0]; 3] && x.shape()[3] >= 8;
    if front == 0 && back > 0 && !is_float_image {
        // The end of the last axis would be left unwritten.
        let x = pad(x, padding, &[others, &[[0, 0]]].concat())?;
        let mut shape = x.shape();
        let rows = x.reshape(&[x.value().count() / shape[others.len()], shape[others.len()], 1]);
        shape[others.len()] += back;
        return Ok(pad(rows, padding, &[[0, 0], [0, back], [0, 0]])?.reshape(&shape));
    }
    let is_sound = match padding {
        Padding::Constant(0.0) | Padding::Reflect => true,
        Padding::Constant(_) | Padding::Symmetric => matches!(amounts, [[0, 0], _, _, [0, 0]]),
        Padding::Edge | Padding::Wrap => false,
    };
    Ok(match is_sound && !x.value().is_plain_integer() {
        true => x.pad(padding, amounts),
        false => x.pad_piecewise(padding, amounts),
    })
}
