//! What a compile produces, in the form in which it is cached and exported.
//!
//! Exports outlive releases: a tag keeps its meaning for good, and new fields get new tags.

use bytes::Bytes;
use prost::Message;

use crate::backends::{nnapi, nnrt};
use crate::error::{Error, Result};
use crate::formats::onnx::{dtype_of, element_type_of};
use crate::graph::Label;
use crate::graph::passes::Domain;
use crate::plan::batching::{Axes, Batching, Fill};
use crate::tensor::{Dim, Quantization, Shape, Shapes, TensorSpec};

/// Of the reasons that exports hold, the one that is known by its text, which so must not change.
pub const ISLAND: &str = "too little work around it is on the device to pay for the transfers";

/// The variants that were compiled together.
#[derive(Clone, Message)]
pub struct Build {
    /// What the device's compiler made of every device stage. Empty if there is none.
    #[prost(bytes = "bytes", tag = "1")]
    pub binary: Bytes,
    #[prost(message, repeated, tag = "2")]
    pub variants: Vec<Variant>,
    /// Tells it from any other build.
    #[prost(string, tag = "3")]
    pub id: String,
}

/// A model at one set of input shapes. Values go by name.
#[derive(Clone, Message)]
pub struct Variant {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<Spec>,
    #[prost(string, repeated, tag = "2")]
    pub outputs: Vec<String>,
    /// In run order. If none is on the device, the model runs as it came.
    #[prost(message, repeated, tag = "3")]
    pub stages: Vec<Stage>,
    /// The outputs that do not depend on the inputs.
    #[prost(message, repeated, tag = "4")]
    pub constants: Vec<Constant>,
    /// Whether it computes on quantized values, whose noise is greater than float16's.
    #[prost(bool, tag = "5")]
    pub is_quantized: bool,
}

#[derive(Clone, Message)]
pub struct Stage {
    /// Its graph in the binary, if it is on the device.
    #[prost(string, optional, tag = "1")]
    pub graph: Option<String>,
    /// Otherwise a model in the format of the whole.
    #[prost(bytes = "bytes", tag = "2")]
    pub model: Bytes,
    #[prost(message, repeated, tag = "3")]
    pub reads: Vec<Spec>,
    #[prost(message, repeated, tag = "4")]
    pub makes: Vec<Spec>,
    #[prost(message, repeated, tag = "5")]
    pub nodes: Vec<Placed>,
    /// Whether the device computes its floats so, rather than in float16.
    #[prost(bool, tag = "6")]
    pub is_float32: bool,
}

#[derive(Clone, Message)]
pub struct Placed {
    #[prost(message, required, tag = "1")]
    pub label: Label,
    /// Why it is on the CPU.
    #[prost(string, optional, tag = "2")]
    pub reason: Option<String>,
}

#[derive(Clone, Message)]
pub struct Constant {
    #[prost(message, required, tag = "1")]
    pub spec: Spec,
    #[prost(bytes = "bytes", tag = "2")]
    pub data: Bytes,
}

#[derive(Clone, Message)]
pub struct Spec {
    #[prost(string, tag = "1")]
    pub name: String,
    /// As ONNX numbers them.
    #[prost(int32, tag = "2")]
    pub element_type: i32,
    #[prost(bool, tag = "3")]
    pub has_shape: bool,
    /// Negative for a free dimension.
    #[prost(sint64, repeated, tag = "4")]
    pub sizes: Vec<i64>,
    #[prost(string, repeated, tag = "5")]
    pub size_names: Vec<String>,
    #[prost(float, repeated, tag = "6")]
    pub scales: Vec<f32>,
    #[prost(sint64, repeated, tag = "7")]
    pub zero_points: Vec<i64>,
    #[prost(uint32, optional, tag = "8")]
    pub quantized_axis: Option<u32>,
    /// Of a value that a device stage reads or makes.
    #[prost(message, required, tag = "9")]
    pub domain: Domain,
}

/// The outcome of checking a variant against the CPU.
#[derive(Clone, Message)]
pub struct Verdict {
    /// Covers the build, the variant, the sample and the driver.
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bool, tag = "2")]
    pub failed: bool,
    #[prost(string, tag = "3")]
    pub summary: String,
}

/// What the CPU engine says of a model, so that a warm start need not load it.
#[derive(Clone, Message)]
pub struct Interface {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<Spec>,
    #[prost(message, repeated, tag = "2")]
    pub outputs: Vec<Spec>,
}

#[derive(Clone, Message)]
pub struct Export {
    /// ONNX, TFLite or NNAPI, with all its weights.
    #[prost(bytes = "bytes", tag = "1")]
    pub model: Bytes,
    #[prost(message, required, tag = "2")]
    pub interface: Interface,
    #[prost(string, optional, tag = "3")]
    pub graph: Option<String>,
    #[prost(message, repeated, tag = "4")]
    pub shapes: Vec<NamedShapes>,
    #[prost(bool, tag = "5")]
    pub fallback: bool,
    #[prost(string, tag = "6")]
    pub performance: String,
    #[prost(uint32, optional, tag = "7")]
    pub soc_model: Option<u32>,
    /// The device, SDK and chip that the builds are for.
    #[prost(string, tag = "8")]
    pub target: String,
    #[prost(message, repeated, tag = "9")]
    pub builds: Vec<Build>,
    #[prost(message, repeated, tag = "10")]
    pub verdicts: Vec<Verdict>,
    #[prost(message, optional, tag = "11")]
    pub nnapi: Option<nnapi::Settings>,
    #[prost(message, optional, tag = "12")]
    pub nnrt: Option<nnrt::Settings>,
    #[prost(message, optional, tag = "13")]
    pub batching: Option<Batching>,
    #[prost(message, repeated, tag = "14")]
    pub pad: Vec<Fill>,
    #[prost(message, optional, tag = "15")]
    pub axes: Option<Axes>,
}

/// One entry of the `shapes` option.
#[derive(Clone, Message)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject), pyo3(transparent))]
pub struct NamedShapes {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<NamedShape>,
}

#[derive(Clone, Message)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject), pyo3(from_item_all))]
pub struct NamedShape {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint64, repeated, tag = "2")]
    pub sizes: Vec<u64>,
}

impl Interface {
    pub fn new(inputs: &[TensorSpec], outputs: &[TensorSpec]) -> Self {
        let stored = |specs: &[TensorSpec]| specs.iter().map(Spec::new).collect();
        Self { inputs: stored(inputs), outputs: stored(outputs) }
    }
}

impl Variant {
    pub fn shapes(&self) -> Shapes {
        self.inputs.iter().map(Spec::shape).collect()
    }

    /// Whether the device computes its floats in float32.
    pub fn is_float32(&self) -> bool {
        self.stages.iter().all(|stage| stage.graph.is_none() || stage.is_float32)
    }

    pub fn uses_device(&self) -> bool {
        self.stages.iter().any(|stage| stage.graph.is_some())
    }
}

impl Spec {
    pub fn new(spec: &TensorSpec) -> Self {
        let dims = || spec.shape.iter().flatten();
        let name =
            |dim: &Dim| if let Dim::Named(name) = dim { name.clone() } else { String::new() };
        let quantization = spec.quantization.clone();
        Self {
            name: spec.name.clone(),
            element_type: element_type_of(spec.dtype),
            has_shape: spec.shape.is_some(),
            sizes: dims().map(|dim| dim.size().map_or(-1, |size| size as i64)).collect(),
            size_names: dims().map(name).collect(),
            quantized_axis: quantization.as_ref().and_then(|it| it.axis).map(|axis| axis as u32),
            scales: quantization.iter().flat_map(|it| it.scales.clone()).collect(),
            zero_points: quantization.into_iter().flat_map(|it| it.zero_points).collect(),
            ..Self::default()
        }
    }

    pub fn shape(&self) -> Shape {
        self.sizes.iter().map(|&size| size as usize).collect()
    }

    pub fn spec(&self) -> Result<TensorSpec> {
        let unknown = || Error::Model(format!("the stored type of {:?} is unknown", self.name));
        let dims =
            self.sizes.iter().zip(&self.size_names).map(|(&size, name)| Dim::new(size, name));
        Ok(TensorSpec {
            name: self.name.clone(),
            dtype: dtype_of(self.element_type).ok_or_else(unknown)?,
            shape: self.has_shape.then(|| dims.collect()),
            quantization: (!self.scales.is_empty()).then(|| Quantization {
                scales: self.scales.clone(),
                zero_points: self.zero_points.clone(),
                axis: self.quantized_axis.map(|axis| axis as usize),
            }),
        })
    }
}

pub fn specs(stored: &[Spec]) -> Result<Vec<TensorSpec>> {
    stored.iter().map(Spec::spec).collect()
}
