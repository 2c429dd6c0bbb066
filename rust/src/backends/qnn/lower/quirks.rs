//! Operators that the HTP lacks, limits or gets wrong, and what runs in their place.

use std::collections::{HashMap, HashSet};

use super::borders::{pad, pool};
use super::{Validate, floats, widely};
use crate::graph::{Binary, Builder, Graph, Id, Op, Port, Refusable, Term, Unary, Value, Window};
use crate::tensor::DType;

const LONGEST_SOFTMAX: usize = 1 << 19;

pub fn emit<'b>(op: &Op, inputs: &[Term<'b>], output: &Value) -> Refusable<Term<'b>> {
    let (x, input) = (inputs[0], inputs[0].value());
    let on = |x: Term<'b>, shape: &[usize]| {
        x.builder.node(op.clone(), &[&[x], &inputs[1..]].concat(), output.shaped(shape))
    };
    Ok(match *op {
        Op::Convert if output.dtype == DType::Bool && input.dtype != DType::Bool => {
            x.cast(input.real_dtype()).binary(Binary::NotEqual, x.number(0.0))
        }
        Op::Convert => x.convert(output),
        Op::FullyConnected | Op::RmsNorm { .. } => {
            let width = input.shape[x.rank() - 1];
            let rows = input.count() / width;
            on(x.reshape(&[rows, width]), &[rows, output.count() / rows]).reshape(&output.shape)
        }
        Op::Softmax if input.shape[x.rank() - 1] > LONGEST_SOFTMAX => {
            return Err("the driver would take minutes to compile so long a softmax".into());
        }
        Op::Clip { min, max } => clip(x, min, max, output),
        // A depthwise kernel of one element is misapplied with strides.
        Op::Conv { ref window, groups: groups @ 2.. }
            if window.size == [1, 1] && window.strides != [1, 1] && window.pads == [[0, 0]; 2] =>
        {
            let picked = [1, 2].into_iter().fold(x, |x, axis| {
                x.slice(axis, 0, window.strides[axis - 1] as i64, output.shape[axis])
            });
            emit(
                &Op::Conv { window: Window::point(2), groups },
                &[picked, inputs[1], inputs[2]],
                output,
            )?
        }
        // It would give the wider range to the operators before it, which then saturate later.
        Op::Concat { .. } if output.is_quantized() => {
            let bounded = |&part: &Term<'b>| match part.value().real_range() {
                Some((least, most))
                    if !part.is_constant() && !part.value().is_stored_like(output) =>
                {
                    widely(part, |x| {
                        clip(
                            x.convert(output),
                            least as f32,
                            most as f32,
                            &output.shaped(&x.shape()),
                        )
                    })
                }
                _ => part,
            };
            let parts: Vec<Term> = inputs.iter().map(bounded).collect();
            x.builder.node(op.clone(), &parts, output.clone())
        }
        // With an activation behind it, this would not compile.
        Op::Conv { ref window, groups }
            if matches!(window.dilations.iter().max(), Some(2..=4))
                && input.dtype.is_float()
                && input.shape[x.rank() - 1] <= 4 =>
        {
            let mut window = window.clone();
            let weights = window.undilate(inputs[1])?;
            emit(&Op::Conv { window, groups }, &[x, weights, inputs[2]], output)?
        }
        // A large float kernel is misapplied to an input of the graph, but not to a copy of it.
        Op::Conv { ref window, .. }
            if window.size.iter().any(|&size| size > 8)
                && output.dtype.is_float()
                && x.maker().is_none() =>
        {
            on(x.clip(f32::NEG_INFINITY, f32::INFINITY), &output.shape)
        }
        Op::Binary(Binary::Prelu) => prelu(x, inputs[1], output),
        // The driver's own is sound only for integers.
        Op::CumSum { axis, exclusive, reverse } if !input.is_plain_integer() => {
            x.running_sum(axis, exclusive, reverse)?.convert(output)
        }
        Op::Unary(Unary::Neg) if input.is_plain_integer() => 0.0 - x,
        Op::Pool(pooling, ref window) => pool(x, pooling, window, output)?,
        Op::Pad(padding, ref amounts) => pad(x, padding, amounts)?.convert(output),
        _ => floats::rewritten(op, inputs)
            .map_or_else(|| on(x, &output.shape), |it| it.convert(output)),
    })
}

/// Leaves out the bounds that a quantized value keeps anyway. The driver joins a clip with the
/// operator before it, and is then wrong for a bound at the top of the range, or in 16 bits.
fn clip<'b>(x: Term<'b>, min: f32, max: f32, output: &Value) -> Term<'b> {
    let input = x.value();
    let slack = input.quantization.as_ref().map_or(0.0, |stored| f64::from(stored.scales[0]) / 2.0);
    let (least, most) = input.real_range().unwrap_or((f64::NEG_INFINITY, f64::INFINITY));
    let max = if most - slack < max.into() { f32::INFINITY } else { max };
    if least + slack > min.into() && max.is_infinite() {
        return x.convert(output);
    }
    // Beside a ReLU and a `Quantize`, this clip crashes it.
    if min.is_infinite() && max == 0.0 {
        return x.cast(input.real_dtype()).binary(Binary::Min, x.number(0.0)).convert(output);
    }
    let is_sound = if max.is_finite() {
        input.dtype != DType::U16
    } else {
        min == 0.0 || !input.is_quantized()
    };
    match is_sound {
        true => x.builder.node(Op::Clip { min, max }, &[x], output.clone()),
        false => x.cast(DType::F32).clip(min, max).convert(output),
    }
}

/// The driver drops a `Quantize` together with the `Dequantize` behind it, so their rounding and
/// saturation are done in floats as well.
pub fn keep_rounding(graph: Graph, validate: Validate) -> Graph {
    let builder = Builder::over(graph.values.clone());
    let (mut was_float, mut terms) = (HashSet::new(), HashMap::new());
    for node in &graph.nodes {
        builder.step.set(node.step);
        let (input, output) = (&graph.values[node.inputs[0]], &graph.values[node.output]);
        let term = |id: &Id| terms.get(id).copied().unwrap_or(builder.term(*id));
        let inputs: Vec<Term> = node.inputs.iter().map(term).collect();
        let mut x = builder.node(node.op.clone(), &inputs, output.clone());
        let (converts, follows) = (node.op == Op::Convert, was_float.contains(&node.inputs[0]));
        if output.is_quantized() {
            if (converts && input.dtype.is_float()) || (follows && (converts || node.op.moves())) {
                was_float.insert(node.output);
            }
        } else if let Some((least, most)) = input.real_range().filter(|_| converts && follows) {
            let (step, clipped) = ((most - least) / 255.0, || x.clip(least as f32, most as f32));
            // Finer steps are lost in float16 anyway.
            let restore = || {
                Ok(match input.dtype.size() == 1 && step > 1e-4 {
                    true => (clipped() * (1.0 / step)).unary(Unary::Round) * step,
                    false => clipped(),
                })
            };
            x = builder.attempt(&restore, validate, &|_| None).unwrap_or(x);
        }
        terms.insert(node.output, x);
    }
    let outputs =
        graph.outputs.into_iter().map(|port| Port { id: terms[&port.id].id, ..port }).collect();
    builder.finish(graph.inputs, outputs)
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
    let positive = x.relu();
    (positive + (x - positive) * slope).convert(output)
}
