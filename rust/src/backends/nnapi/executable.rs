//! A compilation, which each concurrent request runs in a slot of its own.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::handles::{Compilation, type_of};
use super::memory::{self, Place};
use super::slot::{Buffer, Slot};
use super::{BACKEND, call, sys};
use crate::backends::library::Owned;
use crate::backends::{Executable, Load, staging};
use crate::error::{Error, Result};
use crate::formats::nnapi::{Operand, Port};
use crate::sync::Mutex;
use crate::tensor::{Memory, Region, Registry, Shape, TensorRef, TensorSpec, Tensors, byte_len};

const LARGEST_OPERAND: usize = u32::MAX as usize;

pub struct Compiled {
    /// Before the compilation, which must outlive them.
    #[expect(clippy::vec_box, reason = "each run moves one out and back")]
    idle: Mutex<Vec<Box<Slot>>>,
    memories: Registry<Owned>,
    compilation: Compilation,
    run_timeout: Option<u64>,
    inputs: Vec<TensorSpec>,
    outputs: Vec<TensorSpec>,
    has_open_inputs: bool,
}

/// A caller's region that a run uses in place, by its position among the inputs and outputs.
type InPlace = (usize, Arc<Region>, Place);

impl Compiled {
    pub fn new(compilation: Compilation, run_timeout: Option<u64>) -> Self {
        let source = &compilation.model.source;
        let (inputs, outputs) = (source.specs(&source.inputs), source.specs(&source.outputs));
        let has_open_inputs = inputs.iter().any(|spec| spec.fixed_shape().is_none());
        Self {
            idle: Mutex::default(),
            memories: Registry::default(),
            compilation,
            run_timeout,
            inputs,
            outputs,
            has_open_inputs,
        }
    }

    fn api(&self) -> &'static sys::Functions {
        self.compilation.model.driver.api
    }

    fn operand(&self, port: &Port) -> &Operand {
        self.compilation.model.source.operand(port.operand)
    }

    fn is_reusable(&self) -> bool {
        self.api().Execution_setReusable.is_some() && !self.has_open_inputs
    }

    fn bind(&self, slot: &mut Slot, inputs: &[TensorRef], in_place: &[InPlace]) -> Result<Owned> {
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
            call!(api, later Execution_enableInputAndOutputPadding(execution.raw, true))?;
            for (position, buffer) in slot.inputs.iter_mut().chain(&mut slot.outputs).enumerate() {
                let (raw, len) = (execution.raw, buffer.memory.len());
                let (is_input, index) = (
                    position < ports.len(),
                    position.checked_sub(ports.len()).unwrap_or(position) as i32,
                );
                let theirs = in_place.iter().find(|it| it.0 == position).map(|it| it.2);
                if let Some(Place { memory, offset, room }) = theirs.or(buffer.place) {
                    let len = len.next_multiple_of(buffer.padding).min(room);
                    match is_input {
                        true => call!(
                            api,
                            Execution_setInputFromMemory(raw, index, null(), memory, offset, len)
                        ),
                        false => call!(
                            api,
                            Execution_setOutputFromMemory(raw, index, null(), memory, offset, len)
                        ),
                    }?;
                } else if is_input {
                    let dims: Vec<u32> =
                        inputs[position].shape.iter().map(|&size| size as u32).collect();
                    let filled = type_of(self.operand(&ports[position]), &dims);
                    let filled = if buffer.shape.is_none() { &raw const filled } else { null() };
                    let start = if len == 0 { null_mut() } else { buffer.memory.as_mut_ptr() };
                    call!(api, Execution_setInput(raw, index, filled, start, len))?;
                } else {
                    call!(
                        api,
                        Execution_setOutput(raw, index, null(), buffer.memory.as_mut_ptr(), len)
                    )?;
                }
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
        // The slot may have kept another execution that is bound to its buffers.
        drop((execution, slot.execution.take()));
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

    /// Those of the callers' regions that hold a tensor as the device does.
    fn in_place(&self, slot: &Slot, inputs: &[TensorRef], load: Load) -> Vec<InPlace> {
        let read = |(buffer, input): (&Buffer, &TensorRef)| {
            Region::holding(input.bytes)
                .filter(|_| input.dtype == buffer.dtype && buffer.shape.is_some())
        };
        let written = |(index, buffer): (usize, &Buffer)| {
            let found = load.buffer_for(index, buffer.dtype, buffer.memory.len());
            found.filter(|_| buffer.shape.is_some()).map(|found| found.region.clone())
        };
        let regions = slot
            .inputs
            .iter()
            .zip(inputs)
            .map(read)
            .chain(slot.outputs.iter().enumerate().map(written));
        let place = |(position, region): (usize, Option<Arc<Region>>)| {
            let place = memory::place(self.api(), &self.memories, region.as_ref()?)?;
            Some((position, region?, place))
        };
        regions.enumerate().filter_map(place).collect()
    }

    fn run(&self, slot: &mut Slot, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let in_place = self.in_place(slot, inputs, load);
        let is_in_place = |position| in_place.iter().any(|it| it.0 == position);
        for (position, (buffer, &input)) in slot.inputs.iter_mut().zip(inputs).enumerate() {
            if buffer.shape.is_none() {
                buffer.memory = Memory::allocate(input.bytes.len())?;
            }
            if !is_in_place(position) {
                staging::convert(input, buffer.dtype, &mut buffer.memory);
            }
        }
        let execution = loop {
            let reused = slot.execution.take_if(|_| in_place.is_empty());
            let execution = reused.map_or_else(|| self.bind(slot, inputs, &in_place), Ok)?;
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
        for (index, Buffer { dtype, shape, memory, .. }) in slot.outputs.iter().enumerate() {
            let shape = &shape.clone().map_or_else(|| self.shape_of(&execution, index), Ok)?;
            if let (true, Some(Some(buffer))) =
                (is_in_place(inputs.len() + index), load.out.get(index))
            {
                outputs.push(buffer.tensor(shape)?);
                continue;
            }
            let bytes = memory.as_ref().get(..byte_len(*dtype, shape)?);
            let bytes = bytes.ok_or_else(|| {
                Error::device(BACKEND, "the driver reports more output than it had room for")
            })?;
            outputs.push(staging::output(
                TensorRef { dtype: *dtype, shape, bytes },
                self.outputs[index].dtype,
                index,
                load,
            )?);
        }
        // A caller's memory object must not outlive its region in an execution.
        if self.is_reusable() && in_place.is_empty() {
            slot.execution = Some(execution);
        }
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
    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let idle = self.idle.lock().pop();
        let mut slot = idle.map_or_else(|| Slot::new(&self.compilation, &self.memories), Ok)?;
        self.run(&mut slot, inputs, load).inspect(|_| self.idle.lock().push(slot))
    }
}
