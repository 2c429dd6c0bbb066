//! Rewrites a graph into the operators that NNAPI has, and writes it as a model.

use super::compiler::Compiler;
use super::sys;
use super::writer::Writer;
use crate::backends::Accelerator;
use crate::backends::lowering::{self, Dialect, checks, storage};
use crate::formats::nnapi;
use crate::graph::passes::Arithmetic;
use crate::graph::{
    Graph, Node, Op, Padding, Pooling, Reduction, Refusable, Term, Unary, Value, Window,
};
use crate::tensor::Quantization;

/// Below feature level 6, each matrix of a batch is an operation of its own.
const LARGEST_BATCH: usize = 256;

/// The error has the step of the node that has no lowering.
pub fn lower(graph: &Graph, compiler: &Compiler) -> Result<nnapi::Model, (usize, String)> {
    let lowered = lowering::lower(graph, compiler)?;
    let (mut writer, uses) = (Writer::new(&lowered.values, compiler.device), lowered.uses());
    for node in &lowered.nodes {
        writer.write(node, uses[node.inputs[0]] == 1).map_err(|reason| (node.step, reason))?;
    }
    Ok(writer.finish(&lowered, graph))
}

impl Dialect for Compiler<'_> {
    fn arithmetic(&self) -> Arithmetic {
        self.device.arithmetic()
    }

    fn validate(&self, values: &[Value], node: &Node) -> Refusable<()> {
        self.supports(Writer::new(values, self.device).alone(node)?)
    }

    fn emit<'b>(&self, op: &Op, inputs: &[Term<'b>], output: &Value) -> Refusable<Term<'b>> {
        let (x, input) = (inputs[0], inputs[0].value());
        let on = |op: &Op, x: Term<'b>, output: &Value| {
            x.builder.node(op.clone(), &[&[x], &inputs[1..]].concat(), output.clone())
        };
        let result = match *op {
            Op::Convert => x,
            Op::Pad(padding, ref amounts) => x.pad(padding, amounts),
            Op::MatMul => matmul(x, inputs[1], &output.shape, self.device.driver.level)?,
            Op::FullyConnected => dense(inputs, output)?,
            Op::Conv { ref window, groups } => conv(inputs, window.clone(), groups, output)?,
            Op::Clip { .. } if input.is_quantized() => on(op, x.convert(output), output),
            Op::Softmax | Op::Unary(Unary::Sigmoid | Unary::Tanh) if input.is_quantized() => {
                on(op, x, &fixed_output(op, output)?)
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
                return Err(checks::NEEDS_FLOATS.into());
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
    is_fine_enough.then_some(fixed).ok_or_else(|| checks::NEEDS_FLOATS.into())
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
    let bias = storage::bias_or_zeros(inputs);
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
