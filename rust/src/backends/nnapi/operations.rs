//! Each operator of a lowered graph as NNAPI's operations.

use super::writer::Writer;
use crate::backends::lowering::checks;
use crate::formats::nnapi::{Operand, codes};
use crate::graph::{
    Binary, Id, Node, Op, Padding, Pooling, Reduction, Refusable, Sampling, Unary, Value, Window,
};
use crate::tensor::DType;

/// The bounds of each activation, in the order of their numbers from 1.
const ACTIVATIONS: [(&str, f32, f32); 3] =
    [("RELU", 0.0, f32::INFINITY), ("RELU1", -1.0, 1.0), ("RELU6", 0.0, 6.0)];

/// A device is not asked about what NNAPI itself would refuse, with an error in the system's log.
fn check_types(op: &Op, inputs: &[&Value], output: &Value) -> Refusable<()> {
    let takes_quantized = match op {
        Op::Unary(unary) => matches!(unary, Unary::Sigmoid | Unary::Tanh | Unary::HardSwish),
        // The product of the scales must be below the result's.
        Op::Binary(Binary::Mul) => {
            let scale =
                |value: &Value| value.quantization.as_ref().map_or(0.0, |stored| stored.scales[0]);
            scale(inputs[0]) * scale(inputs[1]) < scale(output)
        }
        Op::Binary(Binary::Div | Binary::Pow)
        | Op::MatMul
        | Op::LogSoftmax
        | Op::Reduce(Reduction::Sum, _) => false,
        _ => true,
    };
    checks::quantized(op, inputs, output, takes_quantized)?;
    if checks::needs_reals(op) && inputs[0].is_plain_integer() {
        Err("NNAPI has no such operation on integers".into())
    } else if *op == Op::Select && output.dtype == DType::Bool {
        Err("NNAPI selects no truth values".into())
    } else {
        Ok(())
    }
}

impl Writer<'_> {
    pub fn operation(&mut self, node: &Node, is_sole_reader: bool) -> Refusable<u32> {
        let values: Vec<&Value> = node.inputs.iter().map(|&id| &self.values[id]).collect();
        let (input, output) = (values[0], &self.values[node.output]);
        check_types(&node.op, &values, output)?;
        let x = self.operand(node.inputs[0])?;
        if let Op::Conv { window, .. } | Op::TransposeConv(window) | Op::Pool(_, window) = &node.op
        {
            return self.on_window(node, x, window);
        }
        let mut inputs: Vec<u32> =
            node.inputs.iter().map(|&id| self.operand(id)).collect::<Refusable<_>>()?;
        let name = match node.op {
            Op::Unary(Unary::Elu(alpha)) => {
                inputs.push(self.float(x, alpha));
                "ELU"
            }
            Op::Unary(unary) => unary_name(unary)?,
            Op::Binary(binary @ (Binary::Add | Binary::Sub | Binary::Mul | Binary::Div)) => {
                return self.add_fusing(binary.usual_name(), &inputs, &[], output);
            }
            Op::Binary(binary) => binary.usual_name(),
            Op::Clip { min, max } => return self.clip(x, min, max, is_sole_reader),
            Op::Select => {
                inputs = inputs
                    .into_iter()
                    .map(|it| self.tile(it, &output.shape))
                    .collect::<Refusable<_>>()?;
                "SELECT"
            }
            Op::Convert => return self.convert(x, output),
            Op::FullyConnected => {
                let units = values[1].shape[0];
                if inputs.len() < 3 {
                    inputs.push(self.tensor(&Value::constant(
                        output.dtype,
                        &[units],
                        vec![0.0; units],
                    ))?);
                }
                return self.add_fusing("FULLY_CONNECTED", &inputs, &[], output);
            }
            Op::MatMul => {
                inputs.extend([self.flag(false), self.flag(false)]);
                "BATCH_MATMUL"
            }
            Op::Softmax | Op::LogSoftmax => {
                inputs.push(self.float(x, 1.0));
                inputs.extend(self.ints([input.shape.len() - 1]));
                if node.op == Op::Softmax { "SOFTMAX" } else { "LOG_SOFTMAX" }
            }
            Op::Reduce(reduction, ref axes) => return self.reduce(x, reduction, axes, output),
            Op::Resize { linear, sampling } => {
                inputs.extend(self.ints([output.shape[2], output.shape[1]]));
                inputs.push(self.flag(false));
                if sampling != Sampling::Asymmetric {
                    inputs.extend(
                        [Sampling::AlignCorners, Sampling::HalfPixel]
                            .map(|it| self.flag(it == sampling)),
                    );
                }
                if linear { "RESIZE_BILINEAR" } else { "RESIZE_NEAREST_NEIGHBOR" }
            }
            _ => return self.movement(&node.op, &inputs, output),
        };
        self.add(name, inputs, output)
    }

    fn movement(&mut self, op: &Op, inputs: &[u32], output: &Value) -> Refusable<u32> {
        let (x, input) = (inputs[0], self.value(inputs[0]));
        let (name, parameters) = match *op {
            Op::Reshape => return self.reshape(x, &output.shape),
            Op::Transpose(ref order) => return self.transpose(x, order),
            Op::Tile => return self.tile(x, &output.shape),
            Op::Concat { axis } => {
                let axis = self.ints([axis]);
                return self.add_numeric("CONCATENATION", inputs, &axis, output);
            }
            Op::Slice(ref spans) => {
                let ends = spans.iter().zip(&output.shape).map(|(span, &count)| span.end(count));
                let lists = [
                    self.list(spans.iter().map(|it| it.start)),
                    self.list(ends),
                    self.list(spans.iter().map(|it| it.stride)),
                ];
                ("STRIDED_SLICE", [&lists[..], &self.ints([0; 3])].concat())
            }
            Op::Pad(Padding::Constant(filler), ref amounts) => {
                let numbers = amounts.as_flattened().iter().map(|&amount| amount as f64);
                let amounts = self.model.add(Operand::constant(
                    codes::TENSOR_INT32,
                    &[amounts.len() as u32, 2],
                    numbers,
                ));
                match &input.quantization {
                    _ if filler == 0.0 => ("PAD", vec![amounts]),
                    Some(stored) => {
                        let filler = f64::from(filler / stored.scales[0]).round_ties_even()
                            + stored.zero_points[0] as f64;
                        ("PAD_V2", vec![amounts, self.scalar(codes::INT32, filler)])
                    }
                    None => ("PAD_V2", vec![amounts, self.float(x, filler)]),
                }
            }
            Op::Gather { axis } => ("GATHER", vec![self.ints([axis])[0], inputs[1]]),
            Op::DepthToSpace => ("DEPTH_TO_SPACE", self.ints([output.shape[1] / input.shape[1]])),
            Op::SpaceToDepth => ("SPACE_TO_DEPTH", self.ints([input.shape[1] / output.shape[1]])),
            _ => return Err("NNAPI has no such operation".into()),
        };
        self.add_numeric(name, &[x], &parameters, output)
    }

    fn clip(&mut self, mut x: u32, min: f32, max: f32, is_sole_reader: bool) -> Refusable<u32> {
        let (value, source) = (self.value(x), x);
        if let Some(index) = ACTIVATIONS.iter().position(|it| (it.1, it.2) == (min, max)) {
            let Some(activation) = self.activations.remove(&x).filter(|_| is_sole_reader) else {
                return self.add(ACTIVATIONS[index].0, [x], &value);
            };
            self.model.operands[activation as usize] =
                Operand::constant(codes::INT32, &[], [index as f64 + 1.0]);
            return Ok(x);
        }
        for (name, bound) in
            [("MAXIMUM", min), ("MINIMUM", max)].into_iter().filter(|it| it.1.is_finite())
        {
            let bound = self.number(&value, bound.into())?;
            x = self.add(name, [x, bound], &value)?;
        }
        if x == source { self.reshape(x, &value.shape) } else { Ok(x) }
    }

    fn reduce(
        &mut self,
        x: u32,
        reduction: Reduction,
        axes: &[usize],
        output: &Value,
    ) -> Refusable<u32> {
        let name = match reduction {
            Reduction::Sum => "REDUCE_SUM",
            Reduction::Mean => "MEAN",
            Reduction::Min => "REDUCE_MIN",
            Reduction::Max => "REDUCE_MAX",
            Reduction::ArgMin => "ARGMIN",
            Reduction::ArgMax => "ARGMAX",
        };
        if reduction.is_index() {
            let (mut shape, axis) = (output.shape.clone(), self.ints([axes[0]])[0]);
            if shape.len() > 1 {
                shape.remove(axes[0]);
            }
            let indices = self.add(name, [x, axis], &output.shaped(&shape))?;
            return self.reshape(indices, &output.shape);
        }
        let keeps =
            self.scalar(if reduction == Reduction::Mean { codes::INT32 } else { codes::BOOL }, 1.0);
        let axes = self.list(axes.iter().copied());
        self.add_numeric(name, &[x], &[axes, keeps], output)
    }

    fn weights(&mut self, id: Id, order: &[usize]) -> Refusable<u32> {
        match self.values[id].transposed(order) {
            Some(constant) => self.tensor(&constant),
            None => self.operand(id).and_then(|weights| self.transpose(weights, order)),
        }
    }

    /// Widths come before heights.
    fn on_window(&mut self, node: &Node, x: u32, window: &Window) -> Refusable<u32> {
        let (Window { size, strides, dilations, pads }, output) =
            (window, &self.values[node.output]);
        let sliding =
            self.ints([pads[1][0], pads[1][1], pads[0][0], pads[0][1], strides[1], strides[0]]);
        let (channels, is_dilated) = (self.value(x).shape[3], *dilations != [1, 1]);
        let (name, order, extra) = match node.op {
            Op::Pool(pooling, _) => {
                window.check_pads()?;
                let name = if pooling == Pooling::Max { "MAX_POOL_2D" } else { "AVERAGE_POOL_2D" };
                let size = self.ints([size[1], size[0]]);
                return self.add_fusing(name, &[&[x], &sliding[..], &size].concat(), &[], output);
            }
            Op::Conv { groups: 1, .. } => ("CONV_2D", [3, 0, 1, 2], None),
            Op::Conv { groups, .. } if groups == channels => {
                ("DEPTHWISE_CONV_2D", [2, 0, 1, 3], Some(output.shape[3] / groups))
            }
            Op::Conv { groups, .. } => ("GROUPED_CONV_2D", [3, 0, 1, 2], Some(groups)),
            _ => ("TRANSPOSE_CONV_2D", [3, 0, 1, 2], None),
        };
        let tensors = [x, self.weights(node.inputs[1], &order)?, self.operand(node.inputs[2])?];
        let before = [&tensors[..], &sliding, &self.ints(extra)].concat();
        // Drivers know the short forms of the first two best.
        let has_layout = is_dilated || !["CONV_2D", "DEPTHWISE_CONV_2D"].contains(&name);
        let mut after: Vec<u32> = has_layout.then(|| self.flag(false)).into_iter().collect();
        if is_dilated {
            after.extend(self.ints([dilations[1], dilations[0]]));
        }
        self.add_fusing(name, &before, &after, output)
    }
}

fn unary_name(unary: Unary) -> Refusable<&'static str> {
    Ok(match unary {
        Unary::Abs => "ABS",
        Unary::Exp => "EXP",
        Unary::Floor => "FLOOR",
        Unary::HardSwish => "HARD_SWISH",
        Unary::Log => "LOG",
        Unary::Neg => "NEG",
        Unary::Not => "LOGICAL_NOT",
        Unary::Rsqrt => "RSQRT",
        Unary::Sigmoid => "LOGISTIC",
        Unary::Sin => "SIN",
        Unary::Sqrt => "SQRT",
        Unary::Tanh => "TANH",
        other => return Err(format!("NNAPI has no {other:?}")),
    })
}
