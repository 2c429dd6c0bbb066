//! ONNX models: read into the graph, and cut into parts for the CPU.

mod bulk;
mod constants;
mod pin;
mod proto;
mod read;
mod skim;
mod split;
mod write;

use std::collections::HashSet;

use bytes::Bytes;
use prost::Message;
pub use skim::{MAX_BYTES, Outline};
pub use split::{ContextNode, ContextSource, CpuNodes, Stage};
pub use write::{identity_model, write};

use crate::error::{Error, Result};
use crate::graph::Label;
use crate::tensor::{DType, Dim, TensorSpec};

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
    /// The model's own fields; its graph is moved to `graph`.
    header: proto::Model,
    graph: proto::Graph,
    nodes: Vec<proto::Node>,
}

impl Model {
    /// It must have an `Outline`, or be made from a model that has.
    pub fn parse(bytes: Bytes) -> Result<Self> {
        let mut header: proto::Model = decode(&bytes)?;
        let graph = header.graph.take().ok_or_else(|| damaged("it has no graph"))?;
        let nodes = graph.node.iter().map(decode).collect::<Result<_>>()?;
        Ok(Self { header, graph, nodes })
    }

    /// The names of the inputs that a caller gives: weights may be listed as inputs too.
    pub fn input_names(&self) -> Result<Vec<&str>> {
        let weights: HashSet<String> = weight_names(&self.graph)?.into_iter().collect();
        let names = self.graph.input.iter().map(|input| input.name.as_str());
        Ok(names.filter(|name| !weights.contains(*name)).collect())
    }

    /// A model with this graph, and otherwise like this one.
    fn with_graph(&self, graph: proto::Graph) -> Vec<u8> {
        // Before version 4, weights had to be listed as inputs as well.
        let ir_version = self.header.ir_version.max(4);
        proto::Model { ir_version, graph: Some(graph), ..self.header.clone() }.encode_to_vec()
    }

    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.graph.output.iter().map(|output| output.name.as_str())
    }

    /// What the file says of a numeric value, if anything.
    pub fn declared(&self, name: &str) -> Option<TensorSpec> {
        let graph = &self.graph;
        let mut values = graph.input.iter().chain(&graph.output).chain(&graph.value_info);
        spec_of(values.find(|value| value.name == name)?)
    }
}

fn spec_of(value: &proto::ValueInfo) -> Option<TensorSpec> {
    let tensor = value.value_type.as_ref()?.tensor.as_ref()?;
    let dim = |dim: &proto::Dimension| {
        Dim::new(dim.value.unwrap_or(-1), dim.param.as_deref().unwrap_or_default())
    };
    Some(TensorSpec {
        name: value.name.clone(),
        dtype: dtype_of(tensor.elem_type)?,
        shape: tensor.shape.as_ref().map(|shape| shape.dim.iter().map(dim).collect()),
        quantization: None,
    })
}

/// A node without a name goes by its first output's.
fn label(node: &proto::Node) -> Label {
    let name = match &node.output[..] {
        [first, ..] if node.name.is_empty() => first.clone(),
        _ => String::from_utf8_lossy(&node.name).into_owned(),
    };
    Label { name, op: node.op_type.clone() }
}

/// A value whose type ONNX Runtime infers.
fn untyped(name: &str) -> proto::ValueInfo {
    proto::ValueInfo { name: name.into(), value_type: None }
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

fn bodies(node: &proto::Node) -> impl Iterator<Item = &proto::Graph> {
    node.attribute.iter().filter_map(|attribute| attribute.graph.as_deref())
}

/// Of the dense weights, then of the sparse ones.
fn weight_names(graph: &proto::Graph) -> Result<Vec<String>> {
    let dense = initializers(graph)?.into_iter().map(|tensor| Ok(tensor.name));
    let name = |encoded| decode(encoded).map(|sparse: proto::SparseTensor| sparse.values.name);
    dense.chain(graph.sparse_initializer.iter().map(name)).collect()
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
