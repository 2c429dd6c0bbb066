//! Rewrites a graph into the operators that NNRt has, and writes it as a model.

use super::compiler::Compiler;
use super::model::Model;
use super::sys::MOST_OPERANDS;
use super::writer::Writer;
use crate::backends::Accelerator;
use crate::backends::lowering::ranks::{USUAL_RANK, transpose_in_steps};
use crate::backends::lowering::{self, Dialect, storage, substitute};
use crate::graph::passes::Arithmetic;
use crate::graph::{Binary, Graph, Node, Op, Padding, Reduction, Refusable, Term, Value};
use crate::tensor::DType;

/// The error has the step of the node that has no lowering.
pub fn lower(graph: &Graph, compiler: &Compiler) -> Result<Model, (usize, String)> {
    let lowered = lowering::lower(graph, compiler)?;
    let (mut writer, uses) = (Writer::new(&lowered.values), lowered.uses());
    for node in &lowered.nodes {
        writer.write(node, uses[node.inputs[0]] == 1).map_err(|reason| (node.step, reason))?;
    }
    Ok(writer.finish(&lowered, graph))
}

impl Dialect for Compiler<'_> {
    fn arithmetic(&self) -> Arithmetic {
        self.device.arithmetic()
    }

    /// Inputs and outputs are converted on the host, as they are copied.
    fn port(&self, value: &Value) -> Refusable<Value> {
        storage::inner(value)
    }

    fn validate(&self, values: &[Value], node: &Node) -> Refusable<()> {
        storage::check_shapes(values, node, USUAL_RANK)?;
        self.supports(&Writer::new(values).alone(node)?)
    }

    /// Devices differ widely in what they have, so a refused operator is tried in simpler ones.
    fn emit<'b>(
        &self,
        op: &Op,
        inputs: &[Term<'b>],
        output: &Value,
        source: &[usize],
    ) -> Refusable<Term<'b>> {
        let direct = || Ok(self.direct(op, inputs, output, source)?.convert(output));
        inputs[0].builder.attempt(direct, |values, node| self.validate(values, node)).or_else(
            |reason| {
                let simpler =
                    substitute(op, inputs, &output.shape, self.arithmetic()).ok_or(reason)?;
                Ok(simpler?.convert(output))
            },
        )
    }
}

impl Compiler<'_> {
    fn direct<'b>(
        &self,
        op: &Op,
        inputs: &[Term<'b>],
        output: &Value,
        source: &[usize],
    ) -> Refusable<Term<'b>> {
        let (x, input) = (inputs[0], inputs[0].value());
        let on = |x: Term<'b>, output: &Value| {
            x.builder.node(op.clone(), &[&[x], &inputs[1..]].concat(), output.clone())
        };
        let (rows, width) = (input.count() / input.shape[x.rank() - 1], input.shape[x.rank() - 1]);
        Ok(match *op {
            Op::Reshape => x.reshape(&output.shape),
            Op::Convert => x,
            Op::Transpose(ref order) if order.len() > x.rank() => {
                transpose_in_steps(x, source, order, USUAL_RANK).reshape(&output.shape)
            }
            Op::Pad(padding, ref amounts) if !input.real_dtype().is_float() => {
                x.pad_piecewise(padding, amounts)
            }
            Op::Pad(padding @ Padding::Constant(_), ref amounts) => x.pad(padding, amounts),
            Op::Concat { axis } if inputs.len() > MOST_OPERANDS => {
                let joined: Vec<Term> =
                    inputs.chunks(MOST_OPERANDS).map(|parts| Term::concat(parts, axis)).collect();
                Term::concat(&joined, axis)
            }
            // These do not broadcast.
            Op::Select | Op::Binary(Binary::Pow) => {
                let fit = |term: &Term<'b>| term.tile(&output.shape);
                x.builder.node(
                    op.clone(),
                    &inputs.iter().map(fit).collect::<Vec<_>>(),
                    output.clone(),
                )
            }
            Op::Binary(Binary::Prelu) => on(x.tile(&output.shape), output),
            Op::LayerNorm { .. } => {
                on(x.reshape(&[rows, width]), &output.shaped(&[rows, width])).reshape(&output.shape)
            }
            Op::FullyConnected => {
                let operands =
                    [x.reshape(&[rows, width]), inputs[1], storage::bias_or_zeros(inputs)];
                x.builder
                    .node(op.clone(), &operands, output.shaped(&[rows, output.count() / rows]))
                    .reshape(&output.shape)
            }
            Op::Reduce(Reduction::ArgMin, ref axes) => {
                (-x.cast(input.real_dtype())).reduce(Reduction::ArgMax, axes)
            }
            Op::CumSum { axis, exclusive, reverse }
                if input.is_plain_integer() && !self.arithmetic().is_half =>
            {
                x.cast(DType::F32).running_sum(axis, exclusive, reverse)?
            }
            Op::Clip { .. } if input.is_quantized() => on(x.convert(output), output),
            _ if op.moves() => on(x, &input.shaped(&output.shape)),
            _ => on(x, output),
        })
    }
}
