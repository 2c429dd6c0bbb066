//! One interpreter with its input buffers, and a run on it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::handles::{Buffer, CompiledModel, Model};
use super::sys::Layout;
use crate::backends::{Load, Variables};
use crate::error::{Error, Result};
use crate::formats::tflite::Interface;
use crate::tensor::{
    DType, Region, Shape, Tensor, TensorRef, TensorSpec, Tensors, byte_len, show_shape,
};

pub struct Instance {
    compiled: CompiledModel,
    model: Arc<Model>,
    interface: Arc<Interface>,
    pub threads: usize,
    shapes: Vec<Shape>,
    /// The inputs, then the variables; empty until the first run at these shapes. Plain inputs
    /// are copied here, as XNNPACK needs alignment and reads past their end.
    buffers: Vec<Buffer>,
    /// The layout that each output had last.
    outputs: Vec<Layout>,
}

fn layout(shape: &[usize]) -> Result<Layout> {
    let beyond = || Error::Input(format!("LiteRT cannot hold shape {}", show_shape(shape)));
    Layout::new(shape).ok_or_else(beyond)
}

impl Instance {
    pub fn new(model: &Arc<Model>, interface: &Arc<Interface>, threads: usize) -> Result<Self> {
        Ok(Self {
            compiled: CompiledModel::create(model, threads)?,
            model: model.clone(),
            interface: interface.clone(),
            threads,
            shapes: interface.inputs.iter().map(|input| input.initial_shape.clone()).collect(),
            buffers: Vec::new(),
            outputs: Vec::new(),
        })
    }

    /// Prepares the operators for the present input shapes, and returns the outputs' shapes.
    pub fn prepare(&mut self) -> Result<Vec<Shape>> {
        self.outputs = self.compiled.output_layouts(self.interface.outputs.len(), true)?;
        Ok(self.outputs.iter().map(Layout::shape).collect())
    }

    pub fn has_shapes_of(&self, inputs: &[TensorRef]) -> bool {
        self.shapes.iter().zip(inputs).all(|(shape, input)| **shape == *input.shape)
    }

    /// After a failure the interpreter's state is unknown, and the instance must be dropped.
    pub fn run(&mut self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let mut capacities: Shape = std::iter::repeat_n(0, self.interface.outputs.len()).collect();
        loop {
            let in_place = self.write_inputs(inputs, load.variables)?;
            self.grow(&mut capacities)?;
            let mut buffers = Vec::with_capacity(capacities.len());
            for (index, ((dtype, layout), &len)) in self.output_types().zip(&capacities).enumerate()
            {
                let region = load.buffer_for(index, dtype, len).map(|it| it.region.clone());
                let placed =
                    region.and_then(|region| self.compiled.buffer_in(dtype, layout, region));
                buffers.push(placed.map_or_else(|| self.compiled.buffer(dtype, layout, len), Ok)?);
            }
            let mut given: SmallVec<&Buffer, 8> = self.buffers.iter().collect();
            in_place.iter().for_each(|(index, buffer)| given[*index] = buffer);
            let outcome = self.compiled.run(&given, &mut buffers);
            drop(given);
            // The size of an output may depend on the data. It is known once its operator has
            // run, also if the buffer then proved too small; that run is repeated.
            match self.compiled.output_layouts(capacities.len(), false) {
                Ok(layouts) => self.outputs = layouts,
                Err(error) => return outcome.and(Err(error)),
            }
            if !self.grow(&mut capacities)? {
                outcome?;
                if let Some(state) = load.variables {
                    let held = self.interface.variables.iter().zip(&self.buffers[inputs.len()..]);
                    held.for_each(|(variable, it)| {
                        state.write(variable.tensor, it.memory.as_ref())
                    });
                }
                let results = self.output_types().zip(buffers);
                return results
                    .map(|((dtype, layout), buffer)| {
                        Tensor::new(dtype, &layout.shape(), buffer.memory)
                    })
                    .collect();
            }
            if self.interface.has_hidden_state {
                *self = Self::new(&self.model, &self.interface, self.threads)?;
            }
        }
    }

    fn output_types(&self) -> impl Iterator<Item = (DType, Layout)> {
        self.interface
            .outputs
            .iter()
            .map(|output| output.spec.dtype)
            .zip(self.outputs.iter().copied())
    }

    /// Raises each capacity to what its output last needed, and tells whether any was less.
    fn grow(&self, capacities: &mut [usize]) -> Result<bool> {
        let mut grown = false;
        for ((dtype, layout), capacity) in self.output_types().zip(capacities) {
            let needed = byte_len(dtype, &layout.shape())?;
            grown |= needed > *capacity;
            *capacity = needed.max(*capacity);
        }
        Ok(grown)
    }

    /// Also sets the variables, to a stream's or to their reset state. Returns the inputs that are
    /// used where they lie.
    fn write_inputs(
        &mut self,
        inputs: &[TensorRef],
        carried: Option<&Variables>,
    ) -> Result<Vec<(usize, Buffer)>> {
        if self.buffers.is_empty() || !self.has_shapes_of(inputs) {
            self.resize(inputs).map_err(|error| unfit(inputs, &error))?;
        }
        let (given, state) = self.buffers.split_at_mut(inputs.len());
        let mut in_place = Vec::new();
        for (index, (buffer, input)) in given.iter_mut().zip(inputs).enumerate() {
            let place =
                |region| self.compiled.buffer_in(input.dtype, Layout::new(input.shape)?, region);
            match Region::holding(input.bytes).and_then(place) {
                Some(placed) => in_place.push((index, placed)),
                None => buffer.memory.write(0, input.bytes),
            }
        }
        for (buffer, variable) in state.iter_mut().zip(&self.interface.variables) {
            match carried.and_then(|carried| carried.read(variable.tensor)) {
                Some(value) => buffer.memory.write(0, &value),
                None => _ = buffer.memory.fill(reset_byte(&variable.spec)),
            }
        }
        Ok(in_place)
    }

    fn resize(&mut self, inputs: &[TensorRef]) -> Result<()> {
        for (index, input) in inputs.iter().enumerate() {
            if *self.shapes[index] != *input.shape {
                self.compiled.resize(index, &layout(input.shape)?)?;
                self.shapes[index] = Shape::from(input.shape);
            }
        }
        self.prepare()?;
        let given = inputs.iter().map(|input| (input.dtype, input.shape));
        let variables = self.interface.variables.iter();
        let state = variables.map(|variable| (variable.spec.dtype, &*variable.initial_shape));
        self.buffers = (given.chain(state))
            .map(|(dtype, shape)| {
                self.compiled.buffer(dtype, layout(shape)?, byte_len(dtype, shape)?)
            })
            .collect::<Result<_>>()?;
        Ok(())
    }
}

pub fn unfit(inputs: &[TensorRef], cause: &dyn std::fmt::Display) -> Error {
    let shapes: Vec<String> = inputs.iter().map(|input| show_shape(input.shape)).collect();
    Error::Input(format!("the model cannot run on shapes {}: {cause}", shapes.join(", ")))
}

/// As the interpreter resets a variable: int8 to its zero point, the rest to zero bytes.
fn reset_byte(variable: &TensorSpec) -> u8 {
    match &variable.quantization {
        Some(quantization) if variable.dtype == DType::I8 => quantization.zero_points[0] as u8,
        _ => 0,
    }
}
