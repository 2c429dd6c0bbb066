//! A model as the calls that make it. Exports hold these, so a tag keeps its meaning for good.

use bytes::Bytes;
use prost::Message;

use super::codes;
use crate::error::{Error, Result};
use crate::tensor::{DType, Shape, TensorSpec};

#[derive(Clone, Message)]
pub struct Model {
    #[prost(message, repeated, tag = "1")]
    pub tensors: Vec<Tensor>,
    #[prost(message, repeated, tag = "2")]
    pub operations: Vec<Operation>,
    #[prost(message, repeated, tag = "3")]
    pub inputs: Vec<Port>,
    #[prost(message, repeated, tag = "4")]
    pub outputs: Vec<Port>,
}

#[derive(Clone, Message)]
pub struct Tensor {
    #[prost(int32, tag = "1")]
    pub data_type: i32,
    #[prost(int32, repeated, tag = "2")]
    pub shape: Vec<i32>,
    /// Which parameter it is, or 0 for an operand.
    #[prost(int32, tag = "3")]
    pub kind: i32,
    /// One in all, or one for each index of the first axis.
    #[prost(double, repeated, tag = "4")]
    pub scales: Vec<f64>,
    #[prost(sint32, repeated, tag = "5")]
    pub zero_points: Vec<i32>,
    #[prost(bytes = "bytes", optional, tag = "6")]
    pub data: Option<Bytes>,
}

#[derive(Clone, Message)]
pub struct Operation {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(uint32, repeated, tag = "2")]
    pub parameters: Vec<u32>,
    #[prost(uint32, repeated, tag = "3")]
    pub inputs: Vec<u32>,
    #[prost(uint32, tag = "4")]
    pub output: u32,
}

#[derive(Clone, Message)]
pub struct Port {
    #[prost(uint32, tag = "1")]
    pub tensor: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    /// The data type that callers have, from and to which the host converts.
    #[prost(int32, tag = "3")]
    pub seen_as: i32,
}

impl Tensor {
    pub fn sizes(&self) -> Shape {
        self.shape.iter().map(|&size| size as usize).collect()
    }
}

impl Model {
    /// What callers see of it, and the type in which the device holds it.
    pub fn describe(&self, port: &Port) -> Result<(TensorSpec, DType)> {
        let described = || {
            let (tensor, dtype) =
                (self.tensors.get(port.tensor as usize)?, codes::dtype(port.seen_as)?);
            let spec = TensorSpec::fixed(port.name.clone(), dtype, &tensor.sizes());
            Some((spec, codes::dtype(tensor.data_type)?))
        };
        described().ok_or_else(|| Error::Model("the NNRt build is damaged".into()))
    }
}
