//! Rewrites a graph into the operators that NNAPI has, and writes it as a model.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2};

use super::writer::Writer;
use super::{Nnapi, sys};
use crate::backends::Accelerator;
use crate::backends::lowering::ranks::{USUAL_RANK, transpose_in_steps};
use crate::backends::lowering::{self, Dialect, storage};
use crate::formats::nnapi;
use crate::graph::passes::Arithmetic;
use crate::graph::{
    Binary, Graph, Node, Op, Padding, Pooling, Reduction, Refusable, Term, Unary, Value, Window,
};
use crate::tensor::{DType, Quantization, Shape};

/// Below feature level 6, each matrix of a batch is an operation of its own.
const LARGEST_BATCH: usize = 256;

/// The error has the step of the node that has no lowering.
pub fn lower(graph: &Graph, device: &Nnapi) -> Result<nnapi::Model, (usize, String)> {
    let lowered = lowering::lower(graph, device)?;
    let (mut writer, uses) = (Writer::new(&lowered.values, device), lowered.uses());
    for node in &lowered.nodes {
        writer.write(node, uses[node.inputs[0]] == 1).map_err(|reason| (node.step, reason))?;
    }
    Ok(writer.finish(&lowered, graph))
}

impl Dialect for Nnapi {
    fn arithmetic(&self) -> Arithmetic {
        Accelerator::arithmetic(self)
    }

    /// Inputs and outputs are converted on the host, as they are copied.
    fn port(&self, value: &Value) -> Refusable<Value> {
        storage::inner(value)
    }

    fn validate(&self, values: &[Value], node: &Node) -> Refusable<()> {
        storage::check_shapes(values, node, USUAL_RANK)?;
        self.supports(Writer::new(values, self).alone(node)?)
    }

    fn emit<'b>(
        &self,
        op: &Op,
        inputs: &[Term<'b>],
        output: &Value,
        source: &[usize],
    ) -> Refusable<Term<'b>> {
        let (x, input, last) = (inputs[0], inputs[0].value(), inputs[0].rank() - 1);
        let on = |op: &Op, x: Term<'b>, output: &Value| {
            x.builder.node(op.clone(), &[&[x], &inputs[1..]].concat(), output.clone())
        };
        let result = match *op {
            Op::Reshape => x.reshape(&output.shape),
            Op::Convert => x,
            Op::Transpose(ref order) if order.len() > x.rank() => {
                transpose_in_steps(x, source, order, USUAL_RANK).reshape(&output.shape)
            }
            Op::Pad(padding, ref amounts) if !matches!(padding, Padding::Constant(_)) => {
                x.pad_piecewise(padding, amounts)
            }
            Op::Pad(padding, ref amounts) => x.pad(padding, amounts),
            Op::GatherElements { axis } => gather_elements(x, axis, inputs[1], self)?,
            Op::CumSum { axis, exclusive, reverse } => x.running_sum(axis, exclusive, reverse)?,
            Op::LayerNorm { epsilon } => {
                x.standardized(&[last], epsilon.into()) * inputs[1] + inputs[2]
            }
            Op::InstanceNorm { epsilon } => {
                x.standardized(&(1..last).collect::<Shape>(), epsilon.into()) * inputs[1]
                    + inputs[2]
            }
            Op::RmsNorm { epsilon } => x.over_deviation(&[last], epsilon.into()) * inputs[1],
            Op::MatMul => matmul(x, inputs[1], &output.shape, self.driver.level)?,
            Op::FullyConnected => dense(inputs, output)?,
            Op::Conv { ref window, groups } => conv(inputs, window.clone(), groups, output)?,
            Op::Clip { .. } if input.is_quantized() => on(op, x.convert(output), output),
            Op::Softmax | Op::Unary(Unary::Sigmoid | Unary::Tanh) if input.is_quantized() => {
                on(op, x, &fixed_output(op, output)?)
            }
            Op::Unary(unary) => {
                function(x, unary, self.driver.level).unwrap_or_else(|| on(op, x, output))
            }
            // These keep the scale of their input, and a mean would lose what the output's resolves.
            Op::Pool(Pooling::Average, _)
            | Op::Reduce(Reduction::Mean, _)
            | Op::Resize { linear: true, .. }
                if input
                    .quantization
                    .as_ref()
                    .zip(output.quantization.as_ref())
                    .is_some_and(|(from, to)| from.scales[0] > 2.0 * to.scales[0]) =>
            {
                return Err(storage::MIXED.into());
            }
            Op::Pool(..)
            | Op::Resize { .. }
            | Op::Reduce(Reduction::Mean | Reduction::Min | Reduction::Max, _) => {
                on(op, x, &input.shaped(&output.shape))
            }
            _ if op.moves() => on(op, x, &input.shaped(&output.shape)),
            _ => on(op, x, output),
        };
        Ok(result.convert(output))
    }
}

/// NNAPI prescribes how these store their results.
fn fixed_output(op: &Op, wanted: &Value) -> Refusable<Value> {
    let (scale, zero) =
        if *op == Op::Unary(Unary::Tanh) { (1.0 / 128.0, 128) } else { (1.0 / 256.0, 0) };
    let is_fine_enough =
        wanted.quantization.as_ref().is_some_and(|stored| stored.scales[0] > 0.9 * scale);
    let fixed = Value { quantization: Some(Quantization::whole(scale, zero)), ..wanted.clone() };
    is_fine_enough.then_some(fixed).ok_or_else(|| storage::MIXED.into())
}

/// `None` where NNAPI has it.
fn function<'b>(x: Term<'b>, unary: Unary, level: i64) -> Option<Term<'b>> {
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
        Unary::HardSwish if level < sys::LEVEL_4 => x * (x + 3.0).clip(0.0, 6.0) * (1.0 / 6.0),
        Unary::Elu(alpha) if level < sys::LEVEL_4 => {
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

fn conv<'b>(
    inputs: &[Term<'b>],
    mut window: Window,
    groups: usize,
    output: &Value,
) -> Refusable<Term<'b>> {
    let (mut x, mut weights) = (inputs[0], inputs[1]);
    let is_grouped = groups > 1 && groups < x.shape()[x.rank() - 1];
    if is_grouped {
        weights = window.undilate(weights)?;
    }
    // A pad must be narrower than the window.
    if (0..window.size.len())
        .any(|axis| window.pads[axis].iter().any(|&pad| pad >= window.extent(axis)))
    {
        x = x.pad(Padding::Constant(0.0), &[&[[0, 0]], &window.pads[..], &[[0, 0]]].concat());
        window.pads.fill([0, 0]);
    }
    Ok(x.builder.node(Op::Conv { window, groups }, &[x, weights, inputs[2]], output.clone()))
}

/// Only a convolution may have a scale for each channel.
fn dense<'b>(inputs: &[Term<'b>], output: &Value) -> Refusable<Term<'b>> {
    let (x, weights) = (inputs[0], inputs[1]);
    let (units, width) = (weights.shape()[0], weights.shape()[1]);
    let rows = output.count() / units;
    let bias = match inputs.get(2) {
        Some(&bias) => bias,
        None => {
            let zeros = Value::constant(x.value().real_dtype(), &[units], vec![0.0; units]);
            x.builder.add(storage::bias(&zeros, &x.value(), &weights.value()).unwrap_or(zeros))
        }
    };
    let product = if weights.value().quantization.is_some_and(|stored| stored.axis.is_some()) {
        let (image, kernel) =
            (x.reshape(&[1, rows, 1, width]), weights.transpose(&[1, 0]).with_rank(4));
        conv(&[image, kernel, bias], Window::point(2), 1, &output.shaped(&[1, rows, 1, units]))?
    } else {
        x.builder.node(
            Op::FullyConnected,
            &[x.reshape(&[rows, width]), weights, bias],
            output.shaped(&[rows, units]),
        )
    };
    Ok(product.reshape(&output.shape))
}

fn matmul<'b>(x: Term<'b>, y: Term<'b>, shape: &[usize], level: i64) -> Refusable<Term<'b>> {
    let (batch, &[rows, columns]) = shape.split_last_chunk().expect("a product has two axes");
    let (count, width) = (batch.iter().product(), x.shape()[batch.len() + 1]);
    let (x, y) =
        (x.tile(&[batch, &[rows, width]].concat()), y.tile(&[batch, &[width, columns]].concat()));
    if level >= sys::LEVEL_6 {
        return Ok(x.compute(Op::MatMul, &[y], shape));
    } else if count > LARGEST_BATCH {
        return Err(format!(
            "it multiplies more than {LARGEST_BATCH} pairs of matrices, which needs feature level 6"
        ));
    }
    let y = y.move_axis(batch.len() + 1, batch.len()).reshape(&[count * columns, width]);
    let pairs = x
        .reshape(&[count * rows, width])
        .split(0, vec![rows; count])
        .into_iter()
        .zip(y.split(0, vec![columns; count]));
    let zeros = x.numbers(&[columns], vec![0.0; columns]);
    let products: Vec<Term> =
        pairs.map(|(x, y)| x.compute(Op::FullyConnected, &[y, zeros], &[rows, columns])).collect();
    Ok(Term::concat(&products, 0).reshape(shape))
}

/// As a gather from the flattened tensor.
fn gather_elements<'b>(
    x: Term<'b>,
    axis: usize,
    indices: Term<'b>,
    device: &Nnapi,
) -> Refusable<Term<'b>> {
    let (shape, picks) = (x.shape(), indices.shape());
    if x.value().count() as u64 > Dialect::arithmetic(device).integer_limit {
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
