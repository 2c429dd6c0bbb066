//! A graph as an ONNX model, for nodes that have no engine of their own.
//!
//! Quantized operands are dequantized and results quantized, which ONNX Runtime fuses again.
//! float16 is computed in float32.

use std::collections::HashMap;

use prost::Message;

use super::{declare, element_type_of, proto};
use crate::graph::{
    Binary, Graph, Id, Node, Op, Padding, Pooling, Port, Reduction, Refusable, Sampling, Unary,
    Value, Window,
};
use crate::tensor::{DType, Quantization, TensorSpec};

/// From 21 on, ONNX Runtime breaks int8 models as it moves their transposes.
const OPSET: i64 = 19;

enum Attribute {
    Float(f32),
    Int(i64),
    Text(&'static str),
    Ints(Vec<usize>),
}

type Attributes = Vec<(&'static str, Attribute)>;

struct Writer<'g> {
    values: &'g [Value],
    graph: proto::Graph,
    /// The names of values as they are stored.
    stored: HashMap<Id, String>,
}

/// For the operators that NNAPI's and NNRt's operations become. The variants of `Unary`, `Binary`
/// and `Reduction` are named as in ONNX.
pub fn write(graph: &Graph) -> Refusable<Vec<u8>> {
    let mut writer =
        Writer { values: &graph.values, graph: proto::Graph::default(), stored: HashMap::new() };
    let declared = |port: &Port| {
        let value = &graph.values[port.id];
        declare(&TensorSpec::fixed(port.name.clone(), value.dtype, &value.shape))
    };
    writer.stored.extend(graph.inputs.iter().map(|port| (port.id, port.name.clone())));
    for node in &graph.nodes {
        let (input, output) = (&graph.values[node.inputs[0]], &graph.values[node.output]);
        let stored = if node.op == Op::Reshape && input.is_stored_like(output) {
            let inputs = [writer.stored(node.inputs[0]), writer.list(output.shape.clone())];
            writer.add("Reshape", inputs, vec![])
        } else {
            let real = writer.compute(node)?;
            writer.requantize("QuantizeLinear", real, output)
        };
        writer.stored.insert(node.output, stored);
    }
    for port in &graph.outputs {
        let mut stored = writer.stored(port.id);
        if graph.values[port.id].dtype == DType::F16 {
            stored = writer.cast(stored, DType::F16);
        }
        writer.add_named("Identity", vec![stored], vec![], port.name.clone());
    }
    let (input, output) =
        (graph.inputs.iter().map(declared).collect(), graph.outputs.iter().map(declared).collect());
    let graph = Some(proto::Graph { input, output, ..writer.graph });
    let opset_import = vec![proto::Opset { domain: String::new(), version: OPSET }];
    Ok(proto::Model { ir_version: 10, graph, opset_import, functions: Vec::new() }.encode_to_vec())
}

/// A model that copies one float32 from `x` to `y`.
pub fn identity_model() -> Vec<u8> {
    let [inputs, outputs] = ["x", "y"].map(|name| vec![Port { name: name.into(), id: 0 }]);
    let values = vec![Value::plain(DType::F32, &[1])];
    write(&Graph { values, nodes: Vec::new(), inputs, outputs }).expect("it has no operator")
}

impl Writer<'_> {
    fn add_named(
        &mut self,
        op: &str,
        input: Vec<String>,
        attributes: Attributes,
        name: String,
    ) -> String {
        let encode = |(name, attribute): (&str, Attribute)| {
            let blank = proto::Attribute { name: name.into(), ..Default::default() };
            match attribute {
                Attribute::Float(float) => proto::Attribute { kind: 1, float, ..blank },
                Attribute::Int(int) => proto::Attribute { kind: 2, int, ..blank },
                Attribute::Text(text) => proto::Attribute { kind: 3, text: text.into(), ..blank },
                Attribute::Ints(all) => proto::Attribute {
                    kind: 7,
                    ints: all.iter().map(|&it| it as i64).collect(),
                    ..blank
                },
            }
        };
        let (attribute, output) =
            (attributes.into_iter().map(encode).collect(), vec![name.clone()]);
        let node =
            proto::Node { input, output, op_type: op.into(), attribute, ..Default::default() };
        self.graph.node.push(node.encode_to_vec().into());
        name
    }

    fn add(&mut self, op: &str, inputs: impl Into<Vec<String>>, attributes: Attributes) -> String {
        self.add_named(op, inputs.into(), attributes, format!("#node{}", self.graph.node.len()))
    }

    fn constant(&mut self, value: &Value) -> String {
        let name = format!("#weight{}", self.graph.initializer.len());
        let tensor = proto::Elements {
            dims: value.shape.iter().map(|&size| size as i64).collect(),
            data_type: element_type_of(value.dtype),
            name: name.clone(),
            raw_data: value.data.clone().expect("it is a constant"),
            ..Default::default()
        };
        self.graph.initializer.push(tensor.encode_to_vec().into());
        name
    }

    fn list(&mut self, numbers: impl IntoIterator<Item = usize>) -> String {
        let numbers: Vec<f64> = numbers.into_iter().map(|number| number as f64).collect();
        self.constant(&Value::constant(DType::I64, &[numbers.len()], numbers))
    }

    fn float(&mut self, number: f32) -> String {
        self.constant(&Value::constant(DType::F32, &[], [number.into()]))
    }

    fn cast(&mut self, x: String, dtype: DType) -> String {
        self.add("Cast", [x], vec![("to", Attribute::Int(element_type_of(dtype).into()))])
    }

    fn stored(&mut self, id: Id) -> String {
        let known = self.stored.get(&id).cloned();
        known.unwrap_or_else(|| self.constant(&self.values[id]))
    }

    /// `op` quantizes or dequantizes.
    fn requantize(&mut self, op: &str, x: String, value: &Value) -> String {
        let Some(stored) = &value.quantization else { return x };
        let shape = &[stored.scales.len()][..usize::from(stored.axis.is_some())];
        let scales = self.constant(&Value::constant(
            DType::F32,
            shape,
            stored.scales.iter().map(|&it| it.into()),
        ));
        let zeros = self.constant(&Value::constant(
            value.dtype,
            shape,
            stored.zero_points.iter().map(|&it| it as f64),
        ));
        self.add(
            op,
            [x, scales, zeros],
            vec![("axis", Attribute::Int(stored.axis.unwrap_or(0) as i64))],
        )
    }

    fn real(&mut self, id: Id) -> String {
        let (stored, value) = (self.stored(id), &self.values[id]);
        match value.dtype {
            DType::F16 => self.cast(stored, DType::F32),
            _ => self.requantize("DequantizeLinear", stored, value),
        }
    }

    /// Dequantizes in arithmetic, as ONNX Runtime would quantize a bias behind it into an invalid node.
    fn scaled(&mut self, id: Id) -> String {
        let Some(Quantization { scales, zero_points, axis: None }) = &self.values[id].quantization
        else {
            return self.real(id);
        };
        let (stored, zero, scale) =
            (self.stored(id), self.float(zero_points[0] as f32), self.float(scales[0]));
        let steps = self.cast(stored, DType::F32);
        let steps = self.add("Sub", [steps, zero], vec![]);
        self.add("Mul", [steps, scale], vec![])
    }

    fn transpose(&mut self, x: String, order: &[usize]) -> String {
        self.add("Transpose", [x], vec![("perm", Attribute::Ints(order.into()))])
    }

    /// The first input and the result have their channels last.
    fn on_image(&mut self, op: &str, mut inputs: Vec<String>, attributes: Attributes) -> String {
        inputs[0] = self.transpose(inputs[0].clone(), &[0, 3, 1, 2]);
        let result = self.add(op, inputs, attributes);
        self.transpose(result, &[0, 2, 3, 1])
    }

    /// Constants are transposed before they are dequantized, or nothing would be fused.
    fn weights(&mut self, id: Id, order: &[usize]) -> String {
        match self.values[id].transposed(order).filter(Value::is_quantized) {
            Some(weights) => {
                let stored = self.constant(&weights);
                self.requantize("DequantizeLinear", stored, &weights)
            }
            None => {
                let real = self.real(id);
                self.transpose(real, order)
            }
        }
    }

    fn compute(&mut self, node: &Node) -> Refusable<String> {
        let (input, output) = (&self.values[node.inputs[0]], &self.values[node.output]);
        let operand = |(slot, &id): (usize, &Id)| match (&node.op, slot) {
            (Op::Conv { .. }, 1) => self.weights(id, &[3, 2, 0, 1]),
            (Op::TransposeConv(_), 1) => self.weights(id, &[2, 3, 0, 1]),
            (Op::FullyConnected, 1) => self.weights(id, &[1, 0]),
            (Op::MatMul, 1) => self.scaled(id),
            _ => self.real(id),
        };
        let mut inputs: Vec<String> = node.inputs.iter().enumerate().map(operand).collect();
        let (x, int) = (inputs[0].clone(), |number: usize| Attribute::Int(number as i64));
        let block = |large: &Value, small: &Value| {
            vec![("blocksize", int(large.shape[1] / small.shape[1]))]
        };
        let (op, attributes) = match &node.op {
            Op::Unary(Unary::Elu(alpha)) => ("Elu", vec![("alpha", Attribute::Float(*alpha))]),
            Op::Unary(Unary::Rsqrt) => {
                inputs = vec![self.add("Sqrt", [x], vec![])];
                ("Reciprocal", vec![])
            }
            Op::Unary(unary) => return Ok(self.add(&format!("{unary:?}"), inputs, vec![])),
            Op::Binary(Binary::NotEqual) => {
                inputs = vec![self.add("Equal", inputs, vec![])];
                ("Not", vec![])
            }
            // `PRelu` does not broadcast its first operand.
            Op::Binary(Binary::Prelu) if input.shape != output.shape => {
                let shape = self.list(output.shape.clone());
                inputs[0] = self.add("Expand", [x, shape], vec![]);
                ("PRelu", vec![])
            }
            Op::Binary(Binary::Prelu) => ("PRelu", vec![]),
            Op::Binary(Binary::LessEqual) => ("LessOrEqual", vec![]),
            Op::Binary(Binary::GreaterEqual) => ("GreaterOrEqual", vec![]),
            Op::Binary(binary) => return Ok(self.add(&format!("{binary:?}"), inputs, vec![])),
            Op::Clip { min: 0.0, max: f32::INFINITY } => ("Relu", vec![]),
            &Op::Clip { min, max } => {
                inputs.extend([self.float(min), self.float(max)]);
                ("Clip", vec![])
            }
            Op::Select => ("Where", vec![]),
            Op::Convert if output.real_dtype().is_float() => return Ok(self.cast(x, DType::F32)),
            Op::Convert => return Ok(self.cast(x, output.dtype)),
            Op::Conv { window, groups } => {
                let mut attributes = sliding(window);
                attributes.extend([
                    ("dilations", Attribute::Ints(window.dilations.clone())),
                    ("group", int(*groups)),
                ]);
                return Ok(self.on_image("Conv", inputs, attributes));
            }
            Op::TransposeConv(window) => {
                return Ok(self.on_image("ConvTranspose", inputs, sliding(window)));
            }
            Op::Pool(pooling, window) => {
                let op = if *pooling == Pooling::Max { "MaxPool" } else { "AveragePool" };
                return Ok(self.on_image(op, inputs, sliding(window)));
            }
            Op::FullyConnected if inputs.len() == 3 => ("Gemm", vec![]),
            Op::FullyConnected | Op::MatMul => ("MatMul", vec![]),
            Op::Softmax => ("Softmax", vec![]),
            Op::LogSoftmax => ("LogSoftmax", vec![]),
            Op::Reduce(reduction @ (Reduction::ArgMin | Reduction::ArgMax), axes) => {
                let indices =
                    self.add(&format!("{reduction:?}"), inputs, vec![("axis", int(axes[0]))]);
                return Ok(self.cast(indices, output.dtype));
            }
            Op::Reduce(reduction, axes) => {
                inputs.push(self.list(axes.clone()));
                return Ok(self.add(&format!("Reduce{reduction:?}"), inputs, vec![]));
            }
            &Op::Resize { linear, sampling } => {
                let sizes = self.list([0, 3, 1, 2].map(|axis| output.shape[axis]));
                let (positions, rounding) = match sampling {
                    Sampling::Asymmetric => ("asymmetric", "floor"),
                    Sampling::HalfPixel => ("half_pixel", "round_prefer_ceil"),
                    Sampling::AlignCorners => ("align_corners", "round_prefer_ceil"),
                };
                let attributes = vec![
                    ("mode", Attribute::Text(if linear { "linear" } else { "nearest" })),
                    ("coordinate_transformation_mode", Attribute::Text(positions)),
                    ("nearest_mode", Attribute::Text(rounding)),
                ];
                return Ok(self.on_image(
                    "Resize",
                    vec![x, String::new(), String::new(), sizes],
                    attributes,
                ));
            }
            Op::Reshape => {
                inputs.push(self.list(output.shape.clone()));
                ("Reshape", vec![])
            }
            Op::Transpose(order) => return Ok(self.transpose(x, order)),
            Op::Concat { axis } => ("Concat", vec![("axis", int(*axis))]),
            Op::Slice(spans) => {
                let ends = spans
                    .iter()
                    .zip(&output.shape)
                    .map(|(span, count)| span.start + count * span.stride);
                let (starts, strides) =
                    (spans.iter().map(|it| it.start), spans.iter().map(|it| it.stride));
                inputs.extend([
                    self.list(starts),
                    self.list(ends),
                    self.list(0..spans.len()),
                    self.list(strides),
                ]);
                ("Slice", vec![])
            }
            Op::Pad(Padding::Constant(filler), amounts) => {
                inputs.push(self.list(ends_last(amounts)));
                inputs.extend((*filler != 0.0).then(|| self.float(*filler)));
                ("Pad", vec![])
            }
            Op::Tile => {
                inputs.push(
                    self.list(output.shape.iter().zip(&input.shape).map(|(to, from)| to / from)),
                );
                ("Tile", vec![])
            }
            Op::Gather { axis } => ("Gather", vec![("axis", int(*axis))]),
            Op::DepthToSpace => {
                return Ok(self.on_image("DepthToSpace", inputs, block(output, input)));
            }
            Op::SpaceToDepth => {
                return Ok(self.on_image("SpaceToDepth", inputs, block(input, output)));
            }
            other => return Err(format!("{other:?} cannot be written as ONNX")),
        };
        Ok(self.add(op, inputs, attributes))
    }
}

fn ends_last(pairs: &[[usize; 2]]) -> Vec<usize> {
    [0, 1].into_iter().flat_map(|end| pairs.iter().map(move |pair| pair[end])).collect()
}

fn sliding(window: &Window) -> Attributes {
    vec![
        ("kernel_shape", Attribute::Ints(window.size.clone())),
        ("strides", Attribute::Ints(window.strides.clone())),
        ("pads", Attribute::Ints(ends_last(&window.pads))),
    ]
}
