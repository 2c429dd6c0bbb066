//! An NNAPI model on ONNX Runtime, through the graph. Each set of input shapes has a session.

use std::sync::Arc;

use super::{Engine, Onnx};
use crate::backends::{Executable, Load};
use crate::error::{Error, Result};
use crate::formats::{nnapi, onnx};
use crate::sync::Mutex;
use crate::tensor::{Shape, TensorRef, TensorSpec, Tensors};

/// Each holds a copy of the weights.
const MOST_KEPT: usize = 8;

pub struct Translated {
    engine: &'static Engine,
    threads: Option<usize>,
    inputs: Vec<TensorSpec>,
    outputs: Vec<TensorSpec>,
    /// Kept only if it has flexible sizes.
    model: Option<nnapi::Model>,
    /// The one that was used last comes last.
    sessions: Mutex<Vec<(Vec<Shape>, Arc<Onnx>)>>,
}

impl Translated {
    pub fn load(
        engine: &'static Engine,
        model: nnapi::Model,
        threads: Option<usize>,
    ) -> Result<Self> {
        let (inputs, outputs) = (model.specs(&model.inputs), model.specs(&model.outputs));
        let fixed: Option<Vec<Shape>> = inputs.iter().map(TensorSpec::fixed_shape).collect();
        let mut loaded =
            Self { engine, threads, inputs, outputs, model: None, sessions: Mutex::default() };
        if let unknown @ [_, ..] = &model.unknown_operations()[..] {
            let names = unknown.join(", ");
            return Err(Error::Unsupported(format!(
                "the model has operations that run only on NNAPI: {names}"
            )));
        }
        match fixed {
            Some(shapes) => loaded.add(&model, shapes).map(drop).map_err(|error| match error {
                Error::Input(text) => Error::Unsupported(text),
                other => other,
            })?,
            None => loaded.model = Some(model),
        }
        Ok(loaded)
    }

    fn add(&self, model: &nnapi::Model, shapes: Vec<Shape>) -> Result<Arc<Onnx>> {
        let program = model.program(&shapes)?;
        let written = program.graph().and_then(|graph| onnx::write(&graph));
        let written = written.map_err(|why| {
            Error::Input(format!("the CPU cannot run the NNAPI model at these shapes:{why}"))
        })?;
        let session = Arc::new(Onnx::from_bytes(self.engine, &written, self.threads)?);
        let mut sessions = self.sessions.lock();
        sessions.push((shapes, session.clone()));
        let _evicted = (sessions.len() > MOST_KEPT).then(|| sessions.remove(0));
        Ok(session)
    }

    fn find(&self, inputs: &[TensorRef]) -> Option<Arc<Onnx>> {
        let mut sessions = self.sessions.lock();
        let fits = |shapes: &[Shape]| {
            shapes.iter().zip(inputs).all(|(shape, input)| **shape == *input.shape)
        };
        let position = sessions.iter().rposition(|(shapes, _)| fits(shapes))?;
        sessions[position..].rotate_left(1);
        Some(sessions.last()?.1.clone())
    }
}

impl Executable for Translated {
    fn inputs(&self) -> &[TensorSpec] {
        &self.inputs
    }

    fn outputs(&self) -> &[TensorSpec] {
        &self.outputs
    }

    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let session = match (self.find(inputs), &self.model) {
            (Some(session), _) => session,
            (None, Some(model)) => {
                self.add(model, inputs.iter().map(|input| input.shape.into()).collect())?
            }
            (None, None) => {
                return Err(Error::Input("the inputs do not have the model's shapes".into()));
            }
        };
        session.execute(inputs, load)
    }

    fn rest(&self) {
        self.sessions.lock().last().inspect(|(_, session)| session.rest());
    }
}
