//! Executions, with the bursts and events that run them.

use std::sync::{Arc, OnceLock};

use npuasync::formats::nnapi::{self, Operand};
use npuasync::tensor::{Shape, TensorRef};
use parking_lot::Mutex;

use crate::compilation::{Compilation, record};
use crate::engine::IS_INSTANT;
use crate::memory::Region;
use crate::model::{OperandType, read_type};
use crate::{
    Api, BAD_DATA, BAD_STATE, Handle, OUTPUT_INSUFFICIENT_SIZE, Object, Outcome, ensure, export,
};

struct Execution {
    compilation: Arc<Compilation>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// For each input and then each output.
    bindings: Vec<Option<(Operand, Region)>>,
    is_reusable: bool,
    is_padded: bool,
    is_computing: bool,
    results: Option<Results>,
}

/// The shape of each output, and whether it fitted.
pub type Results = Outcome<Vec<(Shape, bool)>>;

struct Burst {
    compilation: Arc<Compilation>,
    busy: Mutex<()>,
}

struct Event {
    _execution: Arc<Execution>,
    outcome: Arc<OnceLock<Outcome>>,
}

impl Object for Execution {
    const KIND: &str = "execution";
}

impl Object for Burst {
    const KIND: &str = "burst";
}

impl Object for Event {
    const KIND: &str = "event";
}

fn prepare(handle: Handle, change: impl FnOnce(&Execution, &mut State) -> Outcome) -> Outcome {
    let execution = Api::get::<Execution>(handle)?;
    let mut state = Api::alone(&execution.state)?;
    ensure(!state.is_computing && state.results.is_none(), BAD_STATE)?;
    change(&execution, &mut state)
}

unsafe fn bind(
    handle: Handle,
    is_input: bool,
    index: u32,
    given: *const OperandType,
    region: Region,
) -> Outcome {
    prepare(handle, |execution, state| {
        driver_control::numbers().set("bound_bytes", region.len as i64);
        let model = execution.model()?;
        let (ports, first) =
            if is_input { (&model.inputs, 0) } else { (&model.outputs, model.inputs.len()) };
        let declared = model.operand(ports.get(index as usize).ok_or(BAD_DATA)?.operand);
        let operand = if given.is_null() { declared.clone() } else { unsafe { read_type(given) }? };
        let storage = |it: &Operand| (it.code, it.scale, it.zero_point);
        Api::contract(
            storage(&operand) == storage(declared),
            "a binding has the model's type, scale and zero point",
        )?;
        let keeps = |(&ours, &theirs): (&u32, &u32)| theirs == 0 || ours == theirs;
        ensure(
            declared.dims.is_empty()
                || (operand.dims.len() == declared.dims.len()
                    && operand.dims.iter().zip(&declared.dims).all(keeps)),
            BAD_DATA,
        )?;
        let fits = |len| len == region.len || (state.is_padded && len < region.len);
        ensure(operand.byte_len().map_or(!is_input, fits), BAD_DATA)?;
        let mut region = region;
        region.len = operand.byte_len().unwrap_or(region.len);
        region.check_aligned(operand.dtype().size())?;
        let binding = &mut state.bindings[first + index as usize];
        ensure(binding.is_none(), BAD_STATE).map(|()| *binding = Some((operand, region)))
    })
}

impl Execution {
    fn model(&self) -> Outcome<&nnapi::Model> {
        Ok(&self.compilation.model.finished()?.model)
    }

    fn start(&self) -> Outcome {
        let mut state = self.state.lock();
        ensure(!state.is_computing && (state.results.is_none() || state.is_reusable), BAD_STATE)?;
        if state.bindings.iter().any(Option::is_none) {
            state.results = Some(Err(BAD_DATA));
            return Err(BAD_DATA);
        }
        state.is_computing = true;
        Ok(())
    }

    fn finish(&self) -> Outcome {
        let mut state = self.state.lock();
        if !(*IS_INSTANT && state.results.is_some()) {
            let bindings: Vec<_> = state.bindings.iter().flatten().cloned().collect();
            let compute = || match *IS_INSTANT {
                true => {
                    self.compilation.first_results.get_or_init(|| self.compute(&bindings)).clone()
                }
                false => self.compute(&bindings),
            };
            state.results = Some(parking_lot::MutexGuard::unlocked(&mut state, compute));
        }
        state.is_computing = false;
        let results = state.results.as_ref().unwrap().as_ref().map_err(|&code| code)?;
        ensure(results.iter().all(|(_, fits)| *fits), OUTPUT_INSUFFICIENT_SIZE)
    }

    fn compute(&self, bindings: &[(Operand, Region)]) -> Results {
        ensure(self.compilation.life.goes_on(), crate::DEAD_OBJECT)?;
        self.compilation.model.finished()?.check_constants()?;
        let (inputs, outputs) = bindings.split_at(self.model()?.inputs.len());
        for (side, bound) in [("input", inputs), ("output", outputs)] {
            for (index, (_, region)) in bound.iter().enumerate() {
                driver_control::numbers().set(&format!("{side}.{index}"), region.place());
            }
        }
        let is_apart = |(_, output): &(Operand, Region)| {
            bindings.iter().filter(|(_, other)| other.overlaps(output)).count() <= 1
        };
        Api::contract(outputs.iter().all(is_apart), "an output overlaps nothing")?;
        let copies: Vec<_> = inputs
            .iter()
            .map(|(operand, region)| {
                (operand.dtype(), operand.shape().unwrap(), region.bytes().to_vec())
            })
            .collect();
        let views: Vec<_> = copies
            .iter()
            .map(|(dtype, shape, bytes)| TensorRef { dtype: *dtype, shape, bytes })
            .collect();
        let made = self.compilation.compiled()?.run(&views)?;
        Api::contract(
            inputs.iter().zip(&views).all(|((_, region), view)| region.bytes() == view.bytes),
            "inputs stay unchanged during a run",
        )?;
        let deliver = |(made, (_, region)): (TensorRef, &(Operand, Region))| {
            (
                made.shape.into(),
                (made.bytes.len() <= region.len).then(|| region.write(made.bytes)).is_some(),
            )
        };
        Ok(made.iter().map(|tensor| tensor.view()).zip(outputs).map(deliver).collect())
    }
}

/// Has `tell` see the shape of an output, even if that did not fit.
fn read_shape(handle: Handle, index: u32, tell: impl FnOnce(&Shape) -> Outcome) -> Outcome {
    let execution = Api::get::<Execution>(handle)?;
    let state = execution.state.lock();
    let Some(Ok(results)) = state.results.as_ref().filter(|_| !state.is_computing) else {
        return Err(BAD_STATE);
    };
    let (shape, fits) = results.get(index as usize).ok_or(BAD_DATA)?;
    tell(shape).and(ensure(*fits, OUTPUT_INSUFFICIENT_SIZE))
}

export! {
    fn Execution_create(compilation: Handle, execution: *mut Handle) {
        let compilation = Api::get::<Compilation>(compilation)?;
        let model = compilation.compiled().and(compilation.model.finished()).map(|finished| &finished.model)?;
        let state = State { bindings: vec![None; model.inputs.len() + model.outputs.len()], ..State::default() };
        unsafe { Api::create(execution, Execution { compilation, state: state.into() }) }
    }

    fn Execution_free(execution: Handle) {
        Api::free::<Execution>(execution)
    }

    fn Execution_setInput(execution: Handle, index: u32, given: *const OperandType, start: *const u8, len: usize) {
        unsafe { bind(execution, true, index, given, Region::at(start, len)?) }
    }

    fn Execution_setOutput(execution: Handle, index: u32, given: *const OperandType, start: *mut u8, len: usize) {
        unsafe { bind(execution, false, index, given, Region::at(start, len)?) }
    }

    fn Execution_setInputFromMemory(execution: Handle, index: u32, given: *const OperandType, memory: Handle, offset: usize, len: usize) {
        unsafe { bind(execution, true, index, given, Region::in_memory(memory, offset, len)?) }
    }

    fn Execution_setOutputFromMemory(execution: Handle, index: u32, given: *const OperandType, memory: Handle, offset: usize, len: usize) {
        unsafe { bind(execution, false, index, given, Region::in_memory(memory, offset, len)?) }
    }

    fn Execution_setReusable(execution: Handle, is_reusable: bool) {
        prepare(execution, |_, state| {
            state.is_reusable = is_reusable;
            Ok(())
        })
    }

    fn Execution_enableInputAndOutputPadding(execution: Handle, is_padded: bool) {
        prepare(execution, |_, state| {
            ensure(state.bindings.iter().all(Option::is_none), BAD_STATE).map(|()| state.is_padded = is_padded)
        })
    }

    fn Execution_setTimeout(execution: Handle, nanoseconds: u64) {
        prepare(execution, |execution, _| record("run_timeout", nanoseconds as i64, execution.compilation.has_one_device()))
    }

    fn Execution_compute(execution: Handle) {
        let execution = Api::get::<Execution>(execution)?;
        execution.start().and_then(|()| execution.finish())
    }

    fn Execution_burstCompute(execution: Handle, burst: Handle) {
        let (execution, burst) = (Api::get::<Execution>(execution)?, Api::get::<Burst>(burst)?);
        ensure(Arc::ptr_eq(&execution.compilation, &burst.compilation), BAD_DATA)?;
        let _turn = burst.busy.try_lock().ok_or(BAD_STATE)?;
        execution.start().and_then(|()| execution.finish())
    }

    fn Execution_startCompute(execution: Handle, event: *mut Handle) {
        let (execution, outcome) = (Api::get::<Execution>(execution)?, Arc::new(OnceLock::new()));
        execution.start()?;
        let (running, settled) = (execution.clone(), outcome.clone());
        std::thread::spawn(move || {
            let outcome = running.finish();
            drop(running);
            settled.set(outcome)
        });
        unsafe { Api::create(event, Event { _execution: execution, outcome }) }
    }

    fn Execution_getOutputOperandRank(execution: Handle, index: u32, rank: *mut u32) {
        read_shape(execution, index, |shape| unsafe { Api::give(rank, shape.len() as u32) })
    }

    fn Execution_getOutputOperandDimensions(execution: Handle, index: u32, dims: *mut u32) {
        read_shape(execution, index, |shape| {
            ensure(!shape.is_empty(), BAD_DATA)?;
            shape.iter().enumerate().try_for_each(|(axis, &size)| unsafe { Api::give(dims.wrapping_add(axis), size as u32) })
        })
    }

    fn Burst_create(compilation: Handle, burst: *mut Handle) {
        let compilation = Api::get::<Compilation>(compilation)?;
        compilation.compiled()?;
        unsafe { Api::create(burst, Burst { compilation, busy: Mutex::default() }) }
    }

    fn Burst_free(burst: Handle) {
        Api::free::<Burst>(burst)
    }

    fn Event_wait(event: Handle) {
        *Api::get::<Event>(event)?.outcome.wait()
    }

    fn Event_free(event: Handle) {
        Api::get::<Event>(event)?.outcome.wait().ok();
        Api::free::<Event>(event)
    }
}
