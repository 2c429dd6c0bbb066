//! The options of a compile.

use super::Signature;
use super::batching::{Batching, Fill};
use super::check::sample;
use super::store::cache::Cache;
use super::store::recipe::{Export, NamedShapes};
use super::validate::input_named;
use crate::backends::{Performance, nnapi, nnrt};
use crate::error::{Error, Result};
use crate::tensor::{Shape, Shapes, byte_len};

/// What is `None` or empty comes from an export, or has its default.
#[derive(Clone, Default)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Options {
    pub device: String,
    pub graph: Option<String>,
    pub threads: Option<usize>,
    pub fallback: Option<bool>,
    pub shapes: Vec<NamedShapes>,
    pub cache: Cache,
    pub performance: Option<String>,
    pub soc_model: Option<u32>,
    pub share_weights: Option<bool>,
    pub nnapi: Option<nnapi::Settings>,
    pub nnrt: Option<nnrt::Settings>,
    pub batching: Option<Batching>,
    pub pad: Vec<Fill>,
}

impl Options {
    pub fn falls_back(&self) -> bool {
        self.fallback.unwrap_or(true)
    }

    pub fn performance(&self) -> Performance {
        self.performance.as_deref().and_then(Performance::parse).unwrap_or_default()
    }

    pub fn complete_from(&mut self, export: &Export) {
        self.graph = self.graph.take().or(export.graph.clone());
        self.fallback.get_or_insert(export.fallback);
        self.performance.get_or_insert(export.performance.clone());
        self.soc_model = self.soc_model.or(export.soc_model);
        self.nnapi = self.nnapi.or(export.nnapi);
        self.nnrt = self.nnrt.or(export.nnrt);
        self.batching = self.batching.take().or(export.batching.clone());
        if self.pad.is_empty() {
            self.pad.clone_from(&export.pad);
        }
        if self.shapes.is_empty() {
            self.shapes.clone_from(&export.shapes);
        }
    }

    /// The variants that `shapes` lists, each with a shape for every input.
    pub fn listed_shapes(&self, signature: &Signature) -> Result<Vec<Shapes>> {
        let mut variants = Vec::new();
        for entry in &self.shapes {
            let shapes = resolve(entry, signature)
                .map_err(|error| Error::Input(format!("in `shapes`: {error}")))?;
            if !variants.contains(&shapes) {
                variants.push(shapes);
            }
        }
        Ok(variants)
    }
}

fn resolve(entry: &NamedShapes, signature: &Signature) -> Result<Shapes> {
    let inputs = &signature.inputs;
    let mut given: Vec<Option<Shape>> = vec![None; inputs.len()];
    for named in &entry.inputs {
        given[input_named(inputs, &named.name)?] =
            Some(named.sizes.iter().map(|&size| size as usize).collect());
    }
    let mut shapes = Shapes::new();
    for (index, shape) in sample::complete(inputs, &given, false).into_iter().enumerate() {
        let name = &inputs[index].name;
        let shape = shape.ok_or_else(|| {
            Error::Input(format!("input {name:?} has free dimensions, and needs a shape too"))
        })?;
        signature.check_shape(index, &shape)?;
        byte_len(inputs[index].dtype, &shape)?;
        shapes.push(shape);
    }
    signature.check_agreement(|index| &shapes[index]).map(|()| shapes.clone())
}
