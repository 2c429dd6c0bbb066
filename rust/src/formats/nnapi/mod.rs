//! Models in NNAPI's own terms: what PyTorch serializes, and what the NNAPI backend replays.

mod blob;
mod check;
pub mod codes;
mod movement;
mod operations;
mod read;
mod windows;

pub use blob::{Parts, is_blob};
use bytes::Bytes;
use prost::Message;

use super::onnx::element_type_of;
use super::sealed::{NNAPI, seal, unseal};
use crate::error::Result;
use crate::graph::{Label, Value};
use crate::tensor::{DType, Dim, Quantization, Shape, TensorSpec, encode};

/// Exports hold it, so a tag keeps its meaning for good. Operations are in run order.
#[derive(Clone, PartialEq, Message)]
pub struct Model {
    #[prost(message, repeated, tag = "1")]
    pub operands: Vec<Operand>,
    #[prost(message, repeated, tag = "2")]
    pub operations: Vec<Operation>,
    #[prost(message, repeated, tag = "3")]
    pub inputs: Vec<Port>,
    #[prost(message, repeated, tag = "4")]
    pub outputs: Vec<Port>,
    /// Whether float32 may be computed in float16.
    #[prost(bool, tag = "5")]
    pub is_relaxed: bool,
    #[prost(int32, optional, tag = "6")]
    pub preference: Option<i32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Operand {
    #[prost(int32, tag = "1")]
    pub code: i32,
    /// 0 for a size that is not known; none for a tensor whose rank is not.
    #[prost(uint32, repeated, tag = "2")]
    pub dims: Vec<u32>,
    #[prost(float, tag = "3")]
    pub scale: f32,
    #[prost(int32, tag = "4")]
    pub zero_point: i32,
    /// Empty for an operand that is left out.
    #[prost(bytes = "bytes", optional, tag = "5")]
    pub data: Option<Bytes>,
    #[prost(uint32, tag = "6")]
    pub channel_axis: u32,
    #[prost(float, repeated, tag = "7")]
    pub channel_scales: Vec<f32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Operation {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(uint32, repeated, tag = "2")]
    pub inputs: Vec<u32>,
    #[prost(uint32, repeated, tag = "3")]
    pub outputs: Vec<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Port {
    #[prost(uint32, tag = "1")]
    pub operand: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    /// The caller's type as ONNX numbers it, where NNAPI holds the values in another.
    #[prost(int32, optional, tag = "3")]
    pub element_type: Option<i32>,
}

impl Operand {
    pub fn constant(code: i32, dims: &[u32], numbers: impl IntoIterator<Item = f64>) -> Self {
        let plain = Self { code, dims: dims.into(), ..Self::default() };
        Self { data: Some(encode(plain.dtype(), numbers).into()), ..plain }
    }

    pub fn dtype(&self) -> DType {
        codes::dtype_of(self.code).expect("the model was checked")
    }

    pub fn is_omitted(&self) -> bool {
        self.data.as_ref().is_some_and(Bytes::is_empty)
    }

    /// `None` unless every size is known.
    pub fn shape(&self) -> Option<Shape> {
        let is_known =
            !self.dims.contains(&0) && self.dims.is_empty() == codes::is_scalar(self.code);
        is_known.then(|| self.dims.iter().map(|&size| size as usize).collect())
    }

    pub fn set_shape(&mut self, shape: &[usize]) {
        self.dims = shape.iter().map(|&size| size as u32).collect();
    }

    pub fn quantization(&self) -> Option<Quantization> {
        match &self.channel_scales[..] {
            [] => {
                (self.scale > 0.0).then(|| Quantization::whole(self.scale, self.zero_point.into()))
            }
            scales => Some(Quantization {
                scales: scales.into(),
                zero_points: vec![0; scales.len()],
                axis: Some(self.channel_axis as usize),
            }),
        }
    }

    pub fn value(&self) -> Value {
        let plain = Value::plain(self.dtype(), &self.shape().unwrap_or_default());
        Value { quantization: self.quantization(), data: self.data.clone(), ..plain }
    }
}

impl Operation {
    pub fn name(&self) -> &'static str {
        codes::operation_name(self.code).expect("the model was checked")
    }
}

impl Port {
    pub fn new(operand: u32, name: String) -> Self {
        Self { operand, name, element_type: None }
    }

    pub fn seen_as(self, dtype: DType) -> Self {
        Self { element_type: Some(element_type_of(dtype)), ..self }
    }
}

impl Model {
    pub fn unseal(bytes: &Bytes) -> Result<Self> {
        unseal::<Self>(NNAPI, bytes)?.checked()
    }

    pub fn seal(&self) -> Vec<u8> {
        seal(NNAPI, self)
    }

    pub fn operand(&self, index: u32) -> &Operand {
        &self.operands[index as usize]
    }

    pub fn add(&mut self, operand: Operand) -> u32 {
        self.operands.push(operand);
        self.operands.len() as u32 - 1
    }

    pub fn specs(&self, ports: &[Port]) -> Vec<TensorSpec> {
        let spec = |port: &Port| {
            let operand = self.operand(port.operand);
            let dim = |&size: &u32| if size == 0 { Dim::Free } else { Dim::Fixed(size as usize) };
            let has_rank = operand.dims.is_empty() == codes::is_scalar(operand.code);
            TensorSpec {
                name: port.name.clone(),
                dtype: port.element_type.and_then(super::onnx::dtype_of).unwrap_or(operand.dtype()),
                shape: has_rank.then(|| operand.dims.iter().map(dim).collect()),
                quantization: operand.quantization(),
            }
        };
        ports.iter().map(spec).collect()
    }

    pub fn labels(&self) -> Vec<Label> {
        self.operations.iter().map(label).collect()
    }

    /// Has callers see an input or output of four axes with its channels first.
    fn with_channels_first(&mut self, is_input: bool, position: usize) {
        let ports = if is_input { &self.inputs } else { &self.outputs };
        let Some(inner) = ports.get(position).map(|port| port.operand) else { return };
        let &[batch, rows, columns, channels] = &self.operand(inner).dims[..] else { return };
        let dims = vec![batch, channels, rows, columns];
        let outer = self.add(Operand { dims, ..self.operand(inner).clone() });
        let order = if is_input { [0.0, 2.0, 3.0, 1.0] } else { [0.0, 3.0, 1.0, 2.0] };
        let order = self.add(Operand::constant(codes::TENSOR_INT32, &[4], order));
        let code = codes::operation_code("TRANSPOSE").expect("it is an operation");
        let transpose = |from, to| Operation { code, inputs: vec![from, order], outputs: vec![to] };
        if is_input {
            self.operations.insert(0, transpose(outer, inner));
            self.inputs[position].operand = outer;
        } else {
            self.operations.push(transpose(inner, outer));
            self.outputs[position].operand = outer;
        }
    }
}

/// An operation goes by its first output.
fn label(operation: &Operation) -> Label {
    Label { name: format!("operand_{}", operation.outputs[0]), op: operation.name().into() }
}
