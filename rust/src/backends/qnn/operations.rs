//! The name and parameters in QNN of each node that `lower` leaves.

use std::ffi::CStr;

use crate::graph::{Binary, Node, Op, Padding, Pooling, Reduction, Sampling, Unary, Value, Window};
use crate::tensor::{DType, LARGEST_HALF};

/// A parameter of rank 0 is passed as a scalar.
pub type Parameters = Vec<(&'static CStr, Value)>;

fn scalar(dtype: DType, number: impl Into<f64>) -> Value {
    Value::constant(dtype, &[], [number.into()])
}

fn count(number: usize) -> Value {
    scalar(DType::U32, number as f64)
}

fn flag(flag: bool) -> Value {
    scalar(DType::Bool, flag)
}

fn list(numbers: &[usize]) -> Value {
    Value::constant(DType::U32, &[numbers.len()], numbers.iter().map(|&number| number as f64))
}

fn pairs(pairs: &[[usize; 2]]) -> Value {
    Value { shape: [pairs.len(), 2][..].into(), ..list(pairs.as_flattened()) }
}

fn sliding(window: &Window) -> Parameters {
    vec![(c"stride", list(&window.strides)), (c"pad_amount", pairs(&window.pads))]
}

pub fn describe(values: &[Value], node: &Node) -> (&'static CStr, Parameters) {
    let (input, output) = (&values[node.inputs[0]], &values[node.output]);
    let (rank, real) = (input.shape.len(), |number: f32| scalar(DType::F32, number));
    let by_rank = |image, volume| if rank == 4 { image } else { volume };
    let last_axis = || (c"axes", list(&[rank - 1]));
    match &node.op {
        Op::Unary(Unary::Elu(alpha)) => (c"Elu", vec![(c"alpha", real(*alpha))]),
        Op::Unary(unary) => (unary_name(*unary), vec![]),
        Op::Binary(binary) => (binary_name(*binary), vec![]),
        Op::Clip { min: 0.0, max: f32::INFINITY } => (c"Relu", vec![]),
        &Op::Clip { min, max } => {
            let (least, most) = input.real_range().unwrap_or((-LARGEST_HALF, LARGEST_HALF));
            let max = max.min(most as f32).max(min);
            (
                c"ReluMinMax",
                vec![
                    (c"min_value", real(min.max(least as f32).min(max))),
                    (c"max_value", real(max)),
                ],
            )
        }
        Op::Select => (c"ElementWiseSelect", vec![]),
        Op::Convert => match (input.is_quantized(), output.is_quantized()) {
            (true, true) => (c"Convert", vec![]),
            (true, false) => (c"Dequantize", vec![]),
            (false, true) => (c"Quantize", vec![]),
            (false, false) => (c"Cast", vec![]),
        },
        Op::Conv { window, groups } => {
            let mut parameters = sliding(window);
            parameters.push((c"dilation", list(&window.dilations)));
            if rank == 4 && *groups > 1 && [input.shape[3], output.shape[3]] == [*groups; 2] {
                return (c"DepthWiseConv2d", parameters);
            }
            parameters.push((c"group", count(*groups)));
            (by_rank(c"Conv2d", c"Conv3d"), parameters)
        }
        Op::TransposeConv(window) => {
            (by_rank(c"TransposeConv2d", c"TransposeConv3d"), sliding(window))
        }
        Op::Pool(pooling, window) => {
            let mut parameters = sliding(window);
            parameters.push((c"filter_size", list(&window.size)));
            if *pooling == Pooling::Max {
                return (by_rank(c"PoolMax2d", c"PoolMax3d"), parameters);
            }
            parameters.push((c"count_pad_for_edges", flag(false)));
            (by_rank(c"PoolAvg2d", c"PoolAvg3d"), parameters)
        }
        Op::FullyConnected => (c"FullyConnected", vec![]),
        Op::MatMul => (c"MatMul", vec![]),
        Op::Softmax => (c"Softmax", vec![(c"axis", count(rank - 1))]),
        Op::LogSoftmax => (c"LogSoftmax", vec![(c"axis", count(rank - 1))]),
        Op::LayerNorm { epsilon } => {
            (c"LayerNorm", vec![(c"epsilon", real(*epsilon)), last_axis()])
        }
        Op::RmsNorm { epsilon } => (c"RmsNorm", vec![(c"epsilon", real(*epsilon)), last_axis()]),
        Op::InstanceNorm { epsilon } => (c"InstanceNorm", vec![(c"epsilon", real(*epsilon))]),
        Op::Reduce(reduction, axes) => {
            let axes = if reduction.is_index() {
                (c"axis", count(axes[0]))
            } else {
                (c"axes", list(axes))
            };
            (reduction_name(*reduction), vec![axes, (c"keep_dims", flag(true))])
        }
        &Op::CumSum { axis, exclusive, reverse } => (
            c"CumulativeSum",
            vec![
                (c"axis", count(axis)),
                (c"exclusive", flag(exclusive)),
                (c"reverse", flag(reverse)),
            ],
        ),
        Op::Resize { linear, sampling } => (
            if *linear { c"ResizeBilinear" } else { c"ResizeNearestNeighbor" },
            vec![
                (c"align_corners", flag(*sampling == Sampling::AlignCorners)),
                (c"half_pixel_centers", flag(*sampling == Sampling::HalfPixel)),
            ],
        ),
        Op::Reshape => (c"Reshape", vec![]),
        Op::Transpose(order) => (c"Transpose", vec![(c"perm", list(order))]),
        Op::Concat { axis } => (c"Concat", vec![(c"axis", count(*axis))]),
        Op::Slice(spans) => {
            let ranges = spans.iter().zip(&output.shape).flat_map(|(span, count)| {
                [span.start, span.start + (count - 1) * span.stride + 1, span.stride]
                    .map(|it| it as f64)
            });
            (c"StridedSlice", vec![(c"ranges", Value::constant(DType::I32, &[rank, 3], ranges))])
        }
        Op::Pad(padding, amounts) => {
            let (scheme, filler) = match *padding {
                Padding::Constant(filler) => (0, real(filler).converted(input)),
                Padding::Symmetric => (1, None),
                Padding::Reflect => (2, None),
                Padding::Edge | Padding::Wrap => unreachable!("it is lowered to gathers"),
            };
            let mut parameters = vec![(c"scheme", count(scheme)), (c"pad_amount", pairs(amounts))];
            let widened = |filler: Value| match filler.tensor() {
                Some(stored) if !input.dtype.is_float() => {
                    scalar(DType::I32, stored.integers()[0] as f64)
                }
                _ => scalar(DType::F32, filler.scalar().unwrap_or_default()),
            };
            parameters.extend(filler.map(|filler| (c"pad_constant_value", widened(filler))));
            (c"Pad", parameters)
        }
        Op::Tile => {
            let multiples: Vec<usize> =
                output.shape.iter().zip(&input.shape).map(|(to, from)| to / from).collect();
            (c"Tile", vec![(c"multiples", list(&multiples))])
        }
        Op::Gather { axis } => (c"Gather", vec![(c"axis", scalar(DType::I32, *axis as f64))]),
        Op::GatherElements { axis } => (c"GatherElements", vec![(c"axis", count(*axis))]),
        Op::DepthToSpace => {
            (c"DepthToSpace", vec![(c"block_size", list(&[output.shape[1] / input.shape[1]; 2]))])
        }
        Op::SpaceToDepth => {
            (c"SpaceToDepth", vec![(c"block_size", list(&[input.shape[1] / output.shape[1]; 2]))])
        }
    }
}

fn unary_name(unary: Unary) -> &'static CStr {
    match unary {
        Unary::Abs => c"ElementWiseAbs",
        Unary::Atan => c"ElementWiseAtan",
        Unary::Ceil => c"ElementWiseCeil",
        Unary::Cos => c"ElementWiseCos",
        Unary::Exp => c"ElementWiseExp",
        Unary::Floor => c"ElementWiseFloor",
        Unary::Gelu => c"Gelu",
        Unary::HardSwish => c"HardSwish",
        Unary::Log => c"ElementWiseLog",
        Unary::Neg => c"ElementWiseNeg",
        Unary::Not => c"ElementWiseNot",
        Unary::Round => c"ElementWiseRound",
        Unary::Rsqrt => c"ElementWiseRsqrt",
        Unary::Sigmoid => c"Sigmoid",
        Unary::Sign => c"ElementWiseSign",
        Unary::Sin => c"ElementWiseSin",
        Unary::Sqrt => c"ElementWiseSquareRoot",
        Unary::Tanh => c"Tanh",
        Unary::Elu(_) | Unary::Erf => unreachable!("it has a form of its own"),
    }
}

fn binary_name(binary: Binary) -> &'static CStr {
    match binary {
        Binary::Add => c"ElementWiseAdd",
        Binary::Sub => c"ElementWiseSubtract",
        Binary::Mul => c"ElementWiseMultiply",
        Binary::Div => c"ElementWiseDivide",
        Binary::Pow => c"ElementWisePower",
        Binary::Min => c"ElementWiseMinimum",
        Binary::Max => c"ElementWiseMaximum",
        Binary::Prelu => c"Prelu",
        Binary::And => c"ElementWiseAnd",
        Binary::Or => c"ElementWiseOr",
        Binary::Equal => c"ElementWiseEqual",
        Binary::NotEqual => c"ElementWiseNotEqual",
        Binary::Less => c"ElementWiseLess",
        Binary::LessEqual => c"ElementWiseLessEqual",
        Binary::Greater => c"ElementWiseGreater",
        Binary::GreaterEqual => c"ElementWiseGreaterEqual",
    }
}

fn reduction_name(reduction: Reduction) -> &'static CStr {
    match reduction {
        Reduction::Sum => c"ReduceSum",
        Reduction::Mean => c"ReduceMean",
        Reduction::Min => c"ReduceMin",
        Reduction::Max => c"ReduceMax",
        Reduction::ArgMin => c"Argmin",
        Reduction::ArgMax => c"Argmax",
    }
}
