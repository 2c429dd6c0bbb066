//! ONNX models, read far enough to find precompiled parts and to cut the graph around them.

mod proto;
mod skim;
mod split;

use bytes::Bytes;
use prost::Message;
pub use skim::is_plain;
pub use split::{ContextNode, ContextSource, CpuNodes, Stage};

use crate::error::{Error, Result};
use crate::tensor::{DType, Dim, TensorSpec};

/// How deep `If` and `Loop` bodies may nest.
const MAX_NESTING: usize = 64;

/// `TensorProto.DataType`, which ONNX Runtime's C API shares.
const ELEMENT_TYPES: [(i32, DType); 14] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (14, DType::C64),
    (15, DType::C128),
];

pub fn dtype_of(element_type: i32) -> Option<DType> {
    ELEMENT_TYPES.iter().find(|row| row.0 == element_type).map(|row| row.1)
}

pub fn element_type_of(dtype: DType) -> i32 {
    ELEMENT_TYPES.iter().find(|row| row.1 == dtype).expect("ONNX has every dtype").0
}

pub struct Model {
    pub bytes: Bytes,
    /// The model's own fields; its graph is moved to `graph`.
    header: proto::Model,
    graph: proto::Graph,
    nodes: Vec<proto::Node>,
}

impl Model {
    pub fn parse(bytes: Bytes) -> Result<Self> {
        let mut header: proto::Model = decode(&bytes)?;
        let graph = header.graph.take().ok_or_else(|| damaged("it has no graph"))?;
        let nodes = graph.node.iter().map(decode).collect::<Result<_>>()?;
        Ok(Self { bytes, header, graph, nodes })
    }

    pub fn has_external_data(&self) -> Result<bool> {
        let mut tensors = Vec::new();
        visit(&self.graph, 0, &mut |graph, nodes| {
            let attributes = nodes.iter().flat_map(|node| &node.attribute);
            tensors.extend(attributes.filter_map(|attribute| attribute.tensor.clone()));
            tensors.extend(initializers(graph)?);
            Ok(())
        })?;
        Ok(tensors.iter().any(|tensor| tensor.data_location == 1))
    }

    /// The names of the inputs that a caller gives: weights may be listed as inputs too.
    pub fn input_names(&self) -> Result<Vec<&str>> {
        let weights: std::collections::HashSet<String> =
            initializers(&self.graph)?.into_iter().map(|tensor| tensor.name).collect();
        let names = self.graph.input.iter().map(|input| input.name.as_str());
        Ok(names.filter(|name| !weights.contains(*name)).collect())
    }

    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.graph.output.iter().map(|output| output.name.as_str())
    }

    /// What the file says of a numeric value, if anything.
    pub fn declared(&self, name: &str) -> Option<TensorSpec> {
        let graph = &self.graph;
        let mut values = graph.input.iter().chain(&graph.output).chain(&graph.value_info);
        let tensor =
            values.find(|value| value.name == name)?.value_type.as_ref()?.tensor.as_ref()?;
        let dim = |dim: &proto::Dimension| {
            Dim::new(dim.value.unwrap_or(-1), dim.param.as_deref().unwrap_or_default())
        };
        Some(TensorSpec {
            name: name.into(),
            dtype: dtype_of(tensor.elem_type)?,
            shape: tensor.shape.as_ref().map(|shape| shape.dim.iter().map(dim).collect()),
            quantization: None,
        })
    }
}

/// A model that copies the float32 tensor `x` to `y`.
pub fn identity_model() -> Vec<u8> {
    let value = |name: &str| {
        declare(&TensorSpec {
            name: name.into(),
            dtype: DType::F32,
            shape: None,
            quantization: None,
        })
    };
    let node = proto::Node {
        input: vec!["x".into()],
        output: vec!["y".into()],
        op_type: "Identity".into(),
        ..Default::default()
    };
    let graph = proto::Graph {
        node: vec![node.encode_to_vec().into()],
        input: vec![value("x")],
        output: vec![value("y")],
        ..Default::default()
    };
    let opset_import = vec![proto::Opset { domain: String::new(), version: 13 }];
    proto::Model { ir_version: 7, graph: Some(graph), opset_import, functions: Vec::new() }
        .encode_to_vec()
}

fn declare(spec: &TensorSpec) -> proto::ValueInfo {
    let dim = |dim: &Dim| proto::Dimension {
        value: dim.size().map(|size| size as i64),
        param: if let Dim::Named(name) = dim { Some(name.clone()) } else { None },
    };
    let shape =
        spec.shape.as_ref().map(|dims| proto::Shape { dim: dims.iter().map(dim).collect() });
    let tensor = Some(proto::TensorType { elem_type: element_type_of(spec.dtype), shape });
    proto::ValueInfo { name: spec.name.clone(), value_type: Some(proto::Type { tensor }) }
}

/// Calls `each` on `graph` and on every body nested in it.
fn visit(
    graph: &proto::Graph,
    depth: usize,
    each: &mut impl FnMut(&proto::Graph, &[proto::Node]) -> Result<()>,
) -> Result<()> {
    if depth > MAX_NESTING {
        return Err(Error::Model(format!("the ONNX model nests over {MAX_NESTING} graphs deep")));
    }
    let nodes: Vec<proto::Node> = graph.node.iter().map(decode).collect::<Result<_>>()?;
    each(graph, &nodes)?;
    nodes.iter().flat_map(bodies).try_for_each(|body| visit(body, depth + 1, each))
}

fn bodies(node: &proto::Node) -> impl Iterator<Item = &proto::Graph> {
    node.attribute.iter().filter_map(|attribute| attribute.graph.as_ref())
}

fn initializers(graph: &proto::Graph) -> Result<Vec<proto::Tensor>> {
    graph.initializer.iter().map(decode).collect()
}

fn decode<T: Message + Default>(bytes: &Bytes) -> Result<T> {
    T::decode(bytes.clone()).map_err(|error| damaged(&error.to_string()))
}

fn damaged(cause: &str) -> Error {
    Error::Model(format!("the ONNX model is truncated or damaged ({cause})"))
}
