//! Finds out what a device takes, and writes the models of a build.

use std::cell::Cell;

use bytes::Bytes;
use prost::Message;

use super::accelerator::Models;
use super::handles::Model;
use super::{Nnapi, lower, sys};
use crate::backends::{self, Named, Part, Refusal};
use crate::error::Error;
use crate::formats::nnapi;
use crate::graph::Refusable;
use crate::tensor::show_shape;

pub struct Compiler<'d> {
    pub device: &'d Nnapi,
    /// Whether a question has failed for a cause that may pass.
    had_trouble: Cell<bool>,
}

impl<'d> Compiler<'d> {
    pub fn new(device: &'d Nnapi) -> Self {
        Self { device, had_trouble: false.into() }
    }

    /// Whether the device takes each operation.
    pub fn supports(&self, model: nnapi::Model) -> Refusable<()> {
        let described: Vec<String> = model.operations.iter().map(|it| it.name().into()).collect();
        let invalid = |error: Error| {
            self.had_trouble.set(self.had_trouble.get() || error.code() != Some(sys::BAD_DATA));
            format!("NNAPI refuses {} ({error})", described.join(", "))
        };
        let model =
            Model::new(self.device.driver, self.device.configured(model)).map_err(invalid)?;
        let Some(operation) = model.first_unsupported().map_err(invalid)? else { return Ok(()) };
        let first = model.source.operand(operation.inputs[0]);
        Err(format!(
            "the device does not support {} of {} {}",
            operation.name(),
            first.dtype(),
            show_shape(&first.dims)
        ))
    }
}

impl backends::Compiler for Compiler<'_> {
    fn is_steady(&self) -> bool {
        !self.had_trouble.get()
    }

    fn accepts(&self, part: &Part) -> Refusable<()> {
        match part {
            Part::Graph(graph) => lower::lower(graph, self).map(drop).map_err(|(_, reason)| reason),
            Part::Nnapi(model) => self.supports(model.clone()),
        }
    }

    fn compile(&self, parts: &[Named], _: bool) -> std::result::Result<Bytes, Refusal> {
        let mut models = Models::default();
        for (index, Named { name, part, .. }) in parts.iter().enumerate() {
            let model = match part {
                Part::Graph(graph) => {
                    lower::lower(graph, self).map_err(|it| Refusal::of_step(index, it))?
                }
                Part::Nnapi(model) => model.clone(),
            };
            models.by_name.insert(name.clone(), model);
        }
        Ok(models.encode_to_vec().into())
    }
}
