//! One interpreter with its input buffers, and a run on it.

use std::sync::Arc;

use super::handles::{Buffer, CompiledModel, Model};
use super::sys::Layout;
use crate::error::{Error, Result};
use crate::formats::tflite::Endpoint;
use crate::tensor::{DType, Shape, Tensor, TensorRef, TensorSpec, byte_len, show_shape};

pub struct Instance {
    compiled: CompiledModel,
    pub threads: usize,
    shapes: Vec<Shape>,
    /// The inputs, then the variables; empty until the first run at these shapes. Inputs are
    /// copied here because XNNPACK needs alignment and reads past their end.
    buffers: Vec<Buffer>,
    /// The layout that each output had last.
    outputs: Vec<Layout>,
}

fn layout(shape: &[usize]) -> Result<Layout> {
    let beyond = || Error::Input(format!("LiteRT cannot hold shape {}", show_shape(shape)));
    Layout::new(shape).ok_or_else(beyond)
}

fn bytes_needed(spec: &TensorSpec, layout: &Layout) -> Result<usize> {
    byte_len(spec.dtype, &layout.shape())
}

impl Instance {
    pub fn new(model: &Arc<Model>, inputs: &[Endpoint], threads: usize) -> Result<Self> {
        Ok(Self {
            compiled: CompiledModel::create(model, threads)?,
            threads,
            shapes: inputs.iter().map(|input| input.initial_shape.clone()).collect(),
            buffers: Vec::new(),
            outputs: Vec::new(),
        })
    }

    /// Prepares the operators for the present input shapes, and returns the outputs' shapes.
    pub fn prepare(&mut self, output_count: usize) -> Result<impl Iterator<Item = Shape>> {
        self.outputs = self.compiled.output_layouts(output_count, true)?;
        Ok(self.outputs.iter().map(Layout::shape))
    }

    pub fn has_shapes_of(&self, inputs: &[TensorRef]) -> bool {
        self.shapes.iter().zip(inputs).all(|(shape, input)| **shape == *input.shape)
    }

    /// After a failure the interpreter's state is unknown, and the instance must be dropped.
    pub fn run(
        &mut self,
        inputs: &[TensorRef],
        variables: &[Endpoint],
        outputs: &[TensorSpec],
    ) -> Result<Vec<Tensor>> {
        if self.buffers.is_empty() || !self.has_shapes_of(inputs) {
            self.resize(inputs, variables, outputs.len())?;
        }
        for (buffer, input) in self.buffers.iter_mut().zip(inputs) {
            buffer.memory.write(0, input.bytes);
        }
        loop {
            for (buffer, variable) in self.buffers[inputs.len()..].iter_mut().zip(variables) {
                buffer.memory.fill(reset_byte(&variable.spec));
            }
            let mut buffers = Vec::with_capacity(outputs.len());
            for (spec, layout) in outputs.iter().zip(&self.outputs) {
                buffers.push(self.compiled.buffer(
                    spec.dtype,
                    *layout,
                    bytes_needed(spec, layout)?,
                )?);
            }
            let outcome = self.compiled.run(&self.buffers, &mut buffers);
            // The size of an output may depend on the data. It is known once its operator has
            // run, also if the buffer then proved too small; that run is repeated.
            match self.compiled.output_layouts(outputs.len(), false) {
                Ok(layouts) => self.outputs = layouts,
                Err(error) => return outcome.and(Err(error)),
            }
            let mut fitted = true;
            for ((spec, layout), buffer) in outputs.iter().zip(&self.outputs).zip(&buffers) {
                fitted &= bytes_needed(spec, layout)? <= buffer.memory.len();
            }
            if fitted {
                outcome?;
                let results = outputs.iter().zip(&self.outputs).zip(buffers);
                return results
                    .map(|((spec, layout), buffer)| {
                        Tensor::new(spec.dtype, &layout.shape(), buffer.memory)
                    })
                    .collect();
            }
        }
    }

    fn resize(
        &mut self,
        inputs: &[TensorRef],
        variables: &[Endpoint],
        output_count: usize,
    ) -> Result<()> {
        let unfit = |error| {
            let shapes: Vec<String> = inputs.iter().map(|input| show_shape(input.shape)).collect();
            Error::Input(format!("the model cannot run on shapes {}: {error}", shapes.join(", ")))
        };
        for (index, input) in inputs.iter().enumerate() {
            if *self.shapes[index] != *input.shape {
                // LiteRT takes a size of zero, and XNNPACK then writes outside its buffers.
                if input.shape.contains(&0) {
                    return Err(unfit(Error::Input("LiteRT cannot resize to nothing".into())));
                }
                self.compiled.resize(index, &layout(input.shape)?).map_err(unfit)?;
                self.shapes[index] = Shape::from_slice(input.shape);
            }
        }
        self.outputs = self.compiled.output_layouts(output_count, true).map_err(unfit)?;
        let given = inputs.iter().map(|input| (input.dtype, input.shape));
        let state =
            variables.iter().map(|variable| (variable.spec.dtype, &*variable.initial_shape));
        self.buffers = (given.chain(state))
            .map(|(dtype, shape)| {
                self.compiled.buffer(dtype, layout(shape)?, byte_len(dtype, shape)?)
            })
            .collect::<Result<_>>()?;
        Ok(())
    }
}

/// As the interpreter resets a variable: int8 to its zero point, the rest to zero bytes.
fn reset_byte(variable: &TensorSpec) -> u8 {
    match &variable.quantization {
        Some(quantization) if variable.dtype == DType::I8 => quantization.zero_points[0] as u8,
        _ => 0,
    }
}
