//! A compilation, which each concurrent request runs in a slot of its own.

use std::ptr::{null, null_mut};

use parking_lot::Mutex;

use super::handles::{Compilation, Owned, type_of};
use super::{BACKEND, call, sys};
use crate::backends::{Executable, Load, staging};
use crate::error::{Error, Result};
use crate::formats::nnapi::{Operand, Port};
use crate::tensor::{DType, Memory, Shape, TensorRef, TensorSpec, Tensors, byte_len};

/// For an output whose size is known only after a run.
const FIRST_GUESS: usize = 4096;
const LARGEST_OPERAND: usize = u32::MAX as usize;

pub struct Compiled {
    /// Before the compilation, which must outlive them.
    #[expect(clippy::vec_box, reason = "each run moves one out and back")]
    idle: Mutex<Vec<Box<Slot>>>,
    compilation: Compilation,
    run_timeout: Option<u64>,
    inputs: Vec<TensorSpec>,
    outputs: Vec<TensorSpec>,
    has_open_inputs: bool,
}

/// A reusable execution stays bound to its buffers.
struct Slot {
    execution: Option<Owned>,
    burst: Option<Owned>,
    inputs: Vec<Buffer>,
    outputs: Vec<Buffer>,
}

struct Buffer {
    dtype: DType,
    /// `None` if it is known only in a run.
    shape: Option<Shape>,
    memory: Memory,
}

impl Compiled {
    pub fn new(compilation: Compilation, run_timeout: Option<u64>) -> Self {
        let source = &compilation.model.source;
        let (inputs, outputs) = (source.specs(&source.inputs), source.specs(&source.outputs));
        let has_open_inputs = inputs.iter().any(|spec| spec.fixed_shape().is_none());
        Self { idle: Mutex::default(), compilation, run_timeout, inputs, outputs, has_open_inputs }
    }

    fn api(&self) -> &'static sys::Functions {
        self.compilation.model.driver.api
    }

    fn operand(&self, port: &Port) -> &Operand {
        self.compilation.model.source.operand(port.operand)
    }

    fn new_slot(&self) -> Result<Box<Slot>> {
        let buffer = |port| {
            let operand = self.operand(port);
            let memory = Memory::allocate(operand.byte_len().unwrap_or(FIRST_GUESS))?;
            Ok(Buffer { dtype: operand.dtype(), shape: operand.shape(), memory })
        };
        let (api, source) = (self.api(), &self.compilation.model.source);
        // SAFETY: the compilation outlives its slots. Without a burst, runs are only slower.
        let burst = unsafe {
            Owned::create(api.Burst_free, |made| {
                call!(api, Burst_create(self.compilation.handle.raw, made))
            })
        };
        Ok(Box::new(Slot {
            execution: None,
            burst: burst.ok(),
            inputs: source.inputs.iter().map(buffer).collect::<Result<_>>()?,
            outputs: source.outputs.iter().map(buffer).collect::<Result<_>>()?,
        }))
    }

    fn is_reusable(&self) -> bool {
        self.api().Execution_setReusable.is_some() && !self.has_open_inputs
    }

    fn bind(&self, slot: &mut Slot, inputs: &[TensorRef]) -> Result<Owned> {
        let (api, ports) = (self.api(), &self.compilation.model.source.inputs);
        // SAFETY: the slot frees the execution before it frees or replaces a buffer.
        unsafe {
            let execution = Owned::create(api.Execution_free, |made| {
                call!(api, Execution_create(self.compilation.handle.raw, made))
            })?;
            if self.is_reusable() {
                call!(api, later Execution_setReusable(execution.raw, true))?;
            }
            if let Some(nanoseconds) = self.run_timeout {
                call!(api, later Execution_setTimeout(execution.raw, nanoseconds))?;
            }
            for (index, Buffer { shape, memory, .. }) in slot.inputs.iter_mut().enumerate() {
                let dims: Vec<u32> = inputs[index].shape.iter().map(|&size| size as u32).collect();
                let filled = type_of(self.operand(&ports[index]), &dims);
                let filled = if shape.is_none() { &raw const filled } else { null() };
                let start = if memory.len() == 0 { null_mut() } else { memory.as_mut_ptr() };
                call!(
                    api,
                    Execution_setInput(execution.raw, index as i32, filled, start, memory.len())
                )?;
            }
            for (index, Buffer { memory, .. }) in (0..).zip(&mut slot.outputs) {
                call!(
                    api,
                    Execution_setOutput(
                        execution.raw,
                        index,
                        null(),
                        memory.as_mut_ptr(),
                        memory.len()
                    )
                )?;
            }
            Ok(execution)
        }
    }

    /// Of an output of a run that has ended. A size that it did not get to is 0.
    fn shape_of(&self, execution: &Owned, index: usize) -> Result<Shape> {
        let filled = |outcome: Result<()>| {
            outcome.or_else(|error| is_too_short(&error).then_some(()).ok_or(error))
        };
        let (api, index, mut rank) = (self.api(), index as i32, 0);
        // SAFETY: the list has room for the rank.
        unsafe {
            filled(call!(api, Execution_getOutputOperandRank(execution.raw, index, &mut rank)))?;
            let mut dims = vec![0; rank as usize];
            if rank > 0 {
                filled(call!(
                    api,
                    Execution_getOutputOperandDimensions(execution.raw, index, dims.as_mut_ptr())
                ))?;
            }
            Ok(dims.into_iter().map(|size| size as usize).collect())
        }
    }

    /// After a run whose outputs did not fit. Tells whether any has more room now.
    fn grow(&self, slot: &mut Slot, execution: Owned) -> Result<bool> {
        let shapes = (0..slot.outputs.len()).map(|index| self.shape_of(&execution, index));
        let (shapes, mut has_grown) = (shapes.collect::<Result<Vec<_>>>()?, false);
        drop(execution);
        for (buffer, shape) in
            slot.outputs.iter_mut().zip(shapes).filter(|(buffer, _)| buffer.shape.is_none())
        {
            let is_known = !shape.is_empty() && !shape.contains(&0);
            let needed = if is_known {
                byte_len(buffer.dtype, &shape)?
            } else {
                buffer.memory.len().saturating_mul(4)
            };
            if needed > buffer.memory.len() && needed < LARGEST_OPERAND {
                (buffer.memory, has_grown) = (Memory::allocate(needed)?, true);
            }
        }
        Ok(has_grown)
    }

    fn run(&self, slot: &mut Slot, inputs: &[TensorRef]) -> Result<Tensors> {
        for (buffer, &input) in slot.inputs.iter_mut().zip(inputs) {
            if buffer.shape.is_none() {
                buffer.memory = Memory::allocate(input.bytes.len())?;
            }
            staging::convert(input, buffer.dtype, &mut buffer.memory);
        }
        let execution = loop {
            let execution = slot.execution.take().map_or_else(|| self.bind(slot, inputs), Ok)?;
            // SAFETY: its buffers are the slot's, which nothing else uses now.
            let computed = unsafe {
                match &slot.burst {
                    Some(burst) => {
                        call!(self.api(), Execution_burstCompute(execution.raw, burst.raw))
                    }
                    None => call!(self.api(), Execution_compute(execution.raw)),
                }
            };
            match computed {
                Ok(()) => break execution,
                Err(error) if is_too_short(&error) => {
                    self.grow(slot, execution)?.then_some(()).ok_or(error)?
                }
                Err(error) => return Err(error),
            }
        };
        let mut outputs = Tensors::new();
        for (index, Buffer { dtype, shape, memory }) in slot.outputs.iter().enumerate() {
            let shape = &shape.clone().map_or_else(|| self.shape_of(&execution, index), Ok)?;
            let bytes = memory.as_ref().get(..byte_len(*dtype, shape)?);
            let bytes = bytes.ok_or_else(|| {
                Error::device(BACKEND, "the driver reports more output than it had room for")
            })?;
            outputs.push(staging::converted(
                TensorRef { dtype: *dtype, shape, bytes },
                self.outputs[index].dtype,
            )?);
        }
        slot.execution = self.is_reusable().then_some(execution);
        Ok(outputs)
    }
}

fn is_too_short(error: &Error) -> bool {
    error.code() == Some(sys::OUTPUT_INSUFFICIENT_SIZE)
}

impl Executable for Compiled {
    fn inputs(&self) -> &[TensorSpec] {
        &self.inputs
    }

    fn outputs(&self) -> &[TensorSpec] {
        &self.outputs
    }

    /// A slot whose run failed is freed, as its execution or burst may be spent.
    fn execute(&self, inputs: &[TensorRef], _: Load) -> Result<Tensors> {
        let idle = self.idle.lock().pop();
        let mut slot = idle.map_or_else(|| self.new_slot(), Ok)?;
        self.run(&mut slot, inputs).inspect(|_| self.idle.lock().push(slot))
    }
}
