//! Rewrites a graph into the operators that NNRt has, and writes it as a model.

use super::compiler::Compiler;
use super::model::Model;
use super::sys::MOST_OPERANDS;
use super::writer::Writer;
use crate::backends::Accelerator;
use crate::backends::lowering::{self, Dialect, checks, storage, substitute};
use crate::graph::passes::Arithmetic;
use crate::graph::{Binary, Graph, Node, Op, Reduction, Refusable, Term, Value};
use crate::tensor::DType;

/// The error has the step of the node that has no lowering.
pub fn lower(graph: &Graph, compiler: &Compiler) -> Result<Model, (usize, String)> {
    Writer::whole(&lowering::lower(graph, compiler)?, graph)
}

impl Dialect for Compiler<'_> {
    fn arithmetic(&self) -> Arithmetic {
        self.device.arithmetic()
    }

    fn validate(&self, values: &[Value], node: &Node) -> Refusable<()> {
        self.supports(&Writer::new(values).alone(node)?)?;
        match node.op {
            Op::Convert => self.check_casts(
                values[node.inputs[0]].is_quantized() || values[node.output].is_quantized(),
            ),
            _ => Ok(()),
        }
    }

    /// MindSpore Lite has few kernels for truth values, and a cast may not work at all.
    fn substitute<'b>(
        &self,
        op: &Op,
        inputs: &[Term<'b>],
        output: &Value,
    ) -> Option<Refusable<Term<'b>>> {
        let (x, input) = (inputs[0], inputs[0].value());
        let filled = |number: f64| {
            x.builder.add(Value::constant(output.real_dtype(), &[], [number])).tile(&output.shape)
        };
        Some(Ok(match *op {
            Op::Convert if input.is_quantized() || output.is_quantized() => {
                let is_plainest = [&input, output].iter().any(|value| value.dtype == DType::F32);
                (!is_plainest).then_some(x.cast(DType::F32))?
            }
            Op::Convert if input.dtype == DType::Bool => x.select(filled(1.0), filled(0.0)),
            Op::Convert if output.dtype == DType::Bool => x.binary(Binary::NotEqual, x.number(0.0)),
            Op::Slice(_) if input.dtype == DType::Bool => {
                x.cast(DType::I32).moved(op.clone(), &[], &output.shape)
            }
            Op::Reduce(Reduction::ArgMin, ref axes) => (-x).reduce(Reduction::ArgMax, axes),
            Op::Reduce(Reduction::Max, ref axes) if input.dtype.is_float() => {
                -(-x).reduce(Reduction::Min, axes)
            }
            _ => return substitute(op, inputs, output, self.arithmetic()),
        }))
    }

    fn emit<'b>(&self, op: &Op, inputs: &[Term<'b>], output: &Value) -> Refusable<Term<'b>> {
        let (x, input) = (inputs[0], inputs[0].value());
        let on = |x: Term<'b>, output: &Value| {
            x.builder.node(op.clone(), &[&[x], &inputs[1..]].concat(), output.clone())
        };
        let (rows, width) = (input.count() / input.shape[x.rank() - 1], input.shape[x.rank() - 1]);
        let result = match *op {
            Op::Convert => x,
            Op::Pad(padding, ref amounts) => x.pad(padding, amounts),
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
            Op::CumSum { axis, exclusive, reverse }
                if input.is_plain_integer() && !self.arithmetic().is_half =>
            {
                x.cast(DType::F32).running_sum(axis, exclusive, reverse)?
            }
            Op::Clip { min, max } if input.is_quantized() => {
                saturated(x.convert(output), min, max)?
            }
            _ if op.moves() => on(x, &input.shaped(&output.shape)),
            _ => on(x, output),
        };
        Ok(result.convert(output))
    }
}

/// Most bounds lie at the ends of the stored range, and do nothing.
fn saturated(x: Term, min: f32, max: f32) -> Refusable<Term> {
    let value = x.value();
    let ((least, most), stored) =
        value.real_range().zip(value.quantization.as_ref()).ok_or(checks::NEEDS_FLOATS)?;
    let margin = f64::from(stored.scales[0]) / 2.0;
    Ok(match (f64::from(min) > least + margin, f64::from(max) < most - margin) {
        (false, false) => x,
        (_, has_top) => x.builder.node(
            Op::Clip { min, max: if has_top { max } else { f32::INFINITY } },
            &[x],
            value,
        ),
    })
}
