//! Each operator of a lowered graph as one of NNRt's operations.

use super::codes;
use super::writer::{Parameters, Writer, reals};
use crate::backends::lowering::checks;
use crate::graph::{
    Binary, Node, Op, Padding, Pooling, Reduction, Refusable, Sampling, Unary, Value, Window,
};
use crate::tensor::DType;

const NO_OPERATION: &str = "NNRt has no such operation";

/// NNRt leaves types to the device, so these are the ones for which MindSpore Lite has kernels.
fn check_types(op: &Op, inputs: &[&Value], output: &Value) -> Refusable<()> {
    let takes_quantized = match op {
        Op::Conv { .. } | Op::FullyConnected | Op::Concat { .. } => true,
        // The kernels go wrong on the other forms of these three, and on large averages.
        Op::Binary(Binary::Add | Binary::Sub | Binary::Mul) => {
            inputs[0].shape.last() == inputs[1].shape.last()
        }
        Op::Clip { .. } => matches!(rectifier(op), Some(("RELU", _))),
        Op::Pad(padding, _) => *padding == Padding::Constant(0.0),
        _ => op.moves(),
    };
    checks::quantized(op, inputs, output, takes_quantized)?;
    if (checks::needs_reals(op) || matches!(op, Op::Pad(..))) && inputs[0].is_plain_integer() {
        Err(format!("{NO_OPERATION} on integers"))
    } else if matches!(op, Op::Convert | Op::Slice(_) | Op::Pad(..))
        && inputs.iter().chain([&output]).any(|value| value.dtype == DType::Bool)
    {
        Err(format!("{NO_OPERATION} on truth values"))
    } else {
        Ok(())
    }
}

/// Its operation, and its number as a fused activation.
fn rectifier(op: &Op) -> Option<(&'static str, f64)> {
    match op {
        Op::Clip { min: 0.0, max: f32::INFINITY } => Some(("RELU", 1.0)),
        Op::Clip { min: 0.0, max: 6.0 } => Some(("RELU6", 2.0)),
        _ => None,
    }
}

fn one(name: &'static str, number: impl Into<f64>) -> (&'static str, Vec<f64>) {
    (name, vec![number.into()])
}

impl Writer<'_> {
    pub fn operation(&mut self, node: &Node, is_sole_reader: bool) -> Refusable<u32> {
        let values: Vec<&Value> = node.inputs.iter().map(|&id| &self.values[id]).collect();
        let (input, output) = (values[0], &self.values[node.output]);
        check_types(&node.op, &values, output)?;
        let x = self.operand(node.inputs[0])?;
        if let Some((name, activation)) = rectifier(&node.op) {
            let is_fused =
                is_sole_reader && input.is_stored_like(output) && self.fuse(x, activation);
            return if is_fused { Ok(x) } else { self.add(name, vec![x], vec![], output) };
        }
        let mut inputs = vec![x];
        for (slot, &id) in node.inputs.iter().enumerate().skip(1) {
            inputs.extend(match (&node.op, slot) {
                (Op::Conv { .. }, 1) => {
                    let weights = values[1]
                        .transposed(&[3, 0, 1, 2])
                        .ok_or("its weights are not a constant")?;
                    Some(self.tensor(&weights)?)
                }
                (Op::Binary(Binary::Prelu), _) if values[1].scalar().is_some() => None,
                (Op::Binary(Binary::Prelu), _) => {
                    let channels = &input.shape[input.shape.len() - 1..];
                    let is_fit = values[1].data.is_some()
                        && values[1].shape.ends_with(channels)
                        && values[1].count() == channels[0];
                    let slopes =
                        is_fit.then_some(Value { shape: channels.into(), ..values[1].clone() });
                    Some(self.tensor(&slopes.ok_or(NO_OPERATION)?)?)
                }
                _ => Some(self.operand(id)?),
            });
        }
        let last = (input.shape.len() - 1) as f64;
        let (name, parameters) = match node.op {
            Op::Unary(unary) => (unary_name(unary)?, vec![]),
            Op::Binary(Binary::Prelu) if inputs.len() == 1 => {
                ("LEAKY_RELU", vec![("NEGATIVE_SLOPE", values[1].reals().unwrap_or_default())])
            }
            Op::Binary(binary) => (binary.usual_name(), vec![]),
            Op::Clip { min, max } if min < max => ("CLIP", vec![one("MIN", min), one("MAX", max)]),
            Op::Select => ("WHERE", vec![]),
            Op::Convert if input.is_quantized() || output.is_quantized() => {
                let code = |value: &Value| match value.dtype {
                    DType::F32 => Ok(codes::DRIVER_FLOAT32),
                    _ if value.is_quantized() && input.is_quantized() != output.is_quantized() => {
                        Ok(codes::DRIVER_INT8)
                    }
                    _ => Err(NO_OPERATION),
                };
                ("QUANT_DTYPE_CAST", vec![one("SRC_T", code(input)?), one("DST_T", code(output)?)])
            }
            Op::Convert => {
                inputs.push(self.list([codes::data_type(output.dtype) as usize])?);
                ("CAST", vec![])
            }
            Op::Conv { ref window, groups }
                if groups > 1 && [input.shape[3], output.shape[3]] == [groups; 2] =>
            {
                ("DEPTHWISE_CONV2D_NATIVE", sliding(window))
            }
            Op::Conv { ref window, groups } => {
                ("CONV2D", [sliding(window), vec![one("GROUP", groups as f64)]].concat())
            }
            Op::TransposeConv(_) => {
                return Err(
                    "NNRt's header and MindSpore Lite disagree on the order of its weights".into(),
                );
            }
            Op::Pool(pooling, ref window) => {
                window.check_pads()?;
                let lists = [
                    ("KERNEL_SIZE", &window.size[..]),
                    ("STRIDE", &window.strides),
                    ("PAD", window.pads.as_flattened()),
                ];
                let name = if pooling == Pooling::Max { "MAX_POOL" } else { "AVG_POOL" };
                (name, lists.map(|(name, list)| (name, reals(list.to_vec()))).into())
            }
            Op::FullyConnected => ("FULL_CONNECTION", vec![one("HAS_BIAS", inputs.len() == 3)]),
            Op::MatMul => ("MATMUL", vec![]),
            Op::Softmax => ("SOFTMAX", vec![one("AXIS", last)]),
            Op::LogSoftmax => ("LOG_SOFTMAX", vec![one("AXIS", last)]),
            Op::LayerNorm { epsilon } => (
                "LAYER_NORM",
                vec![
                    one("BEGIN_NORM_AXIS", last),
                    one("BEGIN_PARAM_AXIS", last),
                    one("EPSILON", epsilon),
                ],
            ),
            Op::Reduce(Reduction::ArgMax, ref axes) => {
                ("ARG_MAX", vec![one("AXIS", axes[0] as f64), one("KEEPDIMS", true)])
            }
            Op::Reduce(Reduction::Max, _) if input.dtype.is_float() => {
                return Err("MindSpore Lite's REDUCE_MAX gives no negative floats".into());
            }
            Op::Reduce(reduction, ref axes) => {
                inputs.push(self.list(axes.clone())?);
                (reduction_name(reduction)?, vec![one("KEEP_DIMS", true)])
            }
            Op::Resize { linear: true, sampling } => {
                let modes = [Sampling::Asymmetric, Sampling::AlignCorners, Sampling::HalfPixel];
                let mode = reals(modes.iter().position(|&mode| mode == sampling));
                let (height, width) = (output.shape[1] as f64, output.shape[2] as f64);
                (
                    "RESIZE_BILINEAR",
                    vec![
                        one("NEW_HEIGHT", height),
                        one("NEW_WIDTH", width),
                        ("COORDINATE_TRANSFORM_MODE", mode),
                    ],
                )
            }
            ref op => self.movement(op, &mut inputs, input, output)?,
        };
        self.add(name, inputs, parameters, output)
    }

    fn movement(
        &mut self,
        op: &Op,
        inputs: &mut Vec<u32>,
        input: &Value,
        output: &Value,
    ) -> Refusable<(&'static str, Parameters)> {
        let (name, lists, parameters): (_, Vec<Vec<usize>>, _) = match *op {
            Op::Reshape => ("RESHAPE", vec![output.shape.to_vec()], vec![]),
            Op::Transpose(ref order) => ("TRANSPOSE", vec![order.clone()], vec![]),
            Op::Concat { axis } => ("CONCAT", vec![], vec![one("AXIS", axis as f64)]),
            Op::Gather { axis } => ("GATHER", vec![vec![axis]], vec![]),
            Op::Tile => {
                let multiples = output.shape.iter().zip(&input.shape).map(|(to, from)| to / from);
                ("TILE", vec![multiples.collect()], vec![("DIMS", reals(0..input.shape.len()))])
            }
            Op::Slice(ref spans) => {
                let ends = spans.iter().zip(&output.shape).map(|(span, &count)| span.end(count));
                let (starts, strides) = spans.iter().map(|span| (span.start, span.stride)).unzip();
                ("STRIDED_SLICE", vec![starts, ends.collect(), strides], vec![])
            }
            Op::Pad(Padding::Constant(filler), ref amounts) => {
                let numbers = reals(amounts.as_flattened().to_vec());
                inputs.push(self.tensor(&Value::constant(
                    DType::I32,
                    &[amounts.len(), 2],
                    numbers,
                ))?);
                ("PAD", vec![], vec![one("CONSTANT_VALUE", filler), one("PADDING_MODE", 0)])
            }
            _ => return Err(NO_OPERATION.into()),
        };
        for list in lists {
            inputs.push(self.list(list)?);
        }
        Ok((name, parameters))
    }
}

/// What is left out reaches the device as an empty list, not as a default.
fn sliding(window: &Window) -> Parameters {
    let lists = [
        ("STRIDES", &window.strides[..]),
        ("DILATION", &window.dilations),
        ("PAD", window.pads.as_flattened()),
    ];
    lists.map(|(name, list)| (name, reals(list.to_vec()))).into()
}

fn reduction_name(reduction: Reduction) -> Refusable<&'static str> {
    Ok(match reduction {
        Reduction::Sum => "REDUCE_SUM",
        Reduction::Mean => "REDUCE_MEAN",
        Reduction::Min => "REDUCE_MIN",
        Reduction::Max => "REDUCE_MAX",
        Reduction::ArgMin | Reduction::ArgMax => return Err(NO_OPERATION.into()),
    })
}

/// `ROUND` is left out, as MindSpore Lite rounds some halves away from zero.
fn unary_name(unary: Unary) -> Refusable<&'static str> {
    Ok(match unary {
        Unary::Abs => "ABS",
        Unary::Ceil => "CEIL",
        Unary::Cos => "COS",
        Unary::Erf => "ERF",
        Unary::Exp => "EXP",
        Unary::Floor => "FLOOR",
        Unary::Gelu => "GELU",
        Unary::HardSwish => "HSWISH",
        Unary::Log => "LOG",
        Unary::Neg => "NEG",
        Unary::Not => "LOGICAL_NOT",
        Unary::Rsqrt => "RSQRT",
        Unary::Sigmoid => "SIGMOID",
        Unary::Sin => "SIN",
        Unary::Sqrt => "SQRT",
        Unary::Tanh => "TANH",
        other => return Err(format!("NNRt has no {other:?}")),
    })
}
