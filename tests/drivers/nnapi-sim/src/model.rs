//! Building a model.

use std::sync::OnceLock;

use npuasync::formats::nnapi::{self, Operand, Operation, Port, codes};
use parking_lot::Mutex;

use crate::memory::Region;
use crate::{
    Api, BAD_DATA, BAD_STATE, Handle, Object, Outcome, UNEXPECTED_NULL, devices, ensure, export,
    rules,
};

const LONGEST_COPIED_VALUE: usize = 128;

#[repr(C)]
pub struct OperandType(i32, u32, *const u32, f32, i32);

#[repr(C)]
struct ChannelScales(u32, u32, *const f32);

#[derive(Default)]
pub struct Model {
    draft: Mutex<Draft>,
    /// `None` if it was rejected.
    finished: OnceLock<Option<Finished>>,
}

#[derive(Default)]
struct Draft {
    model: nnapi::Model,
    /// The constants that stay in the caller's hands.
    borrowed: Vec<(u32, Region)>,
}

pub struct Finished {
    pub model: nnapi::Model,
    /// In the order in which they were added.
    pub operations: Vec<Operation>,
    borrowed: Vec<(u32, Region)>,
}

impl Object for Model {
    const KIND: &str = "model";
}

impl Model {
    pub fn finished(&self) -> Outcome<&Finished> {
        self.finished.get().and_then(Option::as_ref).ok_or(BAD_STATE)
    }
}

impl Finished {
    /// Reads them again, so that one that was freed early shows.
    pub fn check_constants(&self) -> Outcome {
        let is_kept = |(operand, region): &(u32, Region)| {
            self.model.operand(*operand).data.as_deref() == Some(region.bytes())
        };
        Api::contract(
            self.borrowed.iter().all(is_kept),
            "a long constant stays alive and unchanged",
        )
    }
}

pub unsafe fn read_type(given: *const OperandType) -> Outcome<Operand> {
    let &OperandType(code, rank, dims, scale, zero_point) =
        unsafe { given.as_ref() }.ok_or(UNEXPECTED_NULL)?;
    let dims = unsafe { Api::list(dims, rank as usize) }.or(Err(BAD_DATA))?.into();
    let operand = Operand { code, dims, scale, zero_point, ..Operand::default() };
    operand.check_type().or(Err(BAD_DATA)).map(|()| operand)
}

fn edit(handle: Handle, change: impl FnOnce(&mut Draft) -> Outcome) -> Outcome {
    let model = Api::get::<Model>(handle)?;
    ensure(model.finished.get().is_none(), BAD_STATE)?;
    change(&mut *Api::alone(&model.draft)?)
}

impl Draft {
    fn operand(&mut self, index: u32) -> Outcome<&mut Operand> {
        self.model.operands.get_mut(index as usize).ok_or(BAD_DATA)
    }

    fn set_value(&mut self, index: u32, region: Region, is_copied: bool) -> Outcome {
        let operand = self.operand(index)?;
        ensure(region.len == 0 || operand.byte_len() == Some(region.len), BAD_DATA)?;
        operand.data = Some(region.bytes().to_vec().into());
        if !is_copied {
            region.check_aligned(operand.dtype().size())?;
            self.borrowed.push((index, region));
        }
        Ok(())
    }

    unsafe fn indices(&self, start: *const u32, count: u32) -> Outcome<Vec<u32>> {
        ensure(!start.is_null(), UNEXPECTED_NULL)?;
        let indices = unsafe { std::slice::from_raw_parts(start, count as usize) };
        ensure(indices.iter().all(|&index| (index as usize) < self.model.operands.len()), BAD_DATA)
            .map(|()| indices.into())
    }

    fn finish(self) -> Option<Finished> {
        let Self { model, borrowed } = self;
        let mut is_written: Vec<bool> =
            model.operands.iter().map(|operand| operand.data.is_some()).collect();
        let made = model.operations.iter().flat_map(|operation| &operation.outputs);
        made.chain(model.inputs.iter().map(|port| &port.operand))
            .for_each(|&index| is_written[index as usize] = true);
        let operations = model.operations.clone();
        let model = model
            .checked()
            .ok()
            .filter(|model| !is_written.contains(&false) && !model.inputs.is_empty())?;
        Some(Finished { model, operations, borrowed })
    }
}

export! {
    fn Model_create(model: *mut Handle) {
        unsafe { Api::create(model, Model::default()) }
    }

    fn Model_free(model: Handle) {
        Api::free::<Model>(model)
    }

    fn Model_addOperand(model: Handle, given: *const OperandType) {
        edit(model, |draft| unsafe { read_type(given) }.map(|operand| draft.model.operands.push(operand)))
    }

    fn Model_setOperandValue(model: Handle, index: u32, start: *const u8, len: usize) {
        edit(model, |draft| draft.set_value(index, unsafe { Region::at(start, len) }?, len <= LONGEST_COPIED_VALUE))
    }

    fn Model_setOperandValueFromMemory(model: Handle, index: u32, memory: Handle, offset: usize, len: usize) {
        edit(model, |draft| draft.set_value(index, Region::in_memory(memory, offset, len)?, false))
    }

    fn Model_setOperandSymmPerChannelQuantParams(model: Handle, index: u32, given: *const ChannelScales) {
        edit(model, |draft| {
            let &ChannelScales(axis, count, scales) = unsafe { given.as_ref() }.ok_or(UNEXPECTED_NULL)?;
            let (operand, scales) = (draft.operand(index)?, unsafe { Api::list(scales, count as usize) }?);
            ensure(operand.code == codes::TENSOR_QUANT8_SYMM_PER_CHANNEL, BAD_DATA)?;
            ensure(operand.dims.get(axis as usize) == Some(&count) && scales.iter().all(|&scale| scale > 0.0), BAD_DATA)?;
            (operand.channel_axis, operand.channel_scales) = (axis, scales.into());
            Ok(())
        })
    }

    fn Model_addOperation(model: Handle, code: i32, reads: u32, inputs: *const u32, makes: u32, outputs: *const u32) {
        edit(model, |draft| {
            let (inputs, outputs) = unsafe { (draft.indices(inputs, reads)?, draft.indices(outputs, makes)?) };
            let operation = Operation { code, inputs, outputs };
            ensure(codes::operation_name(code).is_some() && rules::fits_signature(&draft.model, &operation), BAD_DATA)?;
            draft.model.operations.push(operation);
            Ok(())
        })
    }

    fn Model_identifyInputsAndOutputs(model: Handle, reads: u32, inputs: *const u32, makes: u32, outputs: *const u32) {
        edit(model, |draft| {
            let (inputs, outputs) = unsafe { (draft.indices(inputs, reads)?, draft.indices(outputs, makes)?) };
            let all = [&inputs[..], &outputs].concat();
            let is_free = |at: usize| !all[..at].contains(&all[at]) && draft.model.operand(all[at]).data.is_none();
            ensure((0..all.len()).all(is_free), BAD_DATA)?;
            let ports = |side: Vec<u32>| side.into_iter().map(|operand| Port::new(operand, format!("port_{operand}"))).collect();
            (draft.model.inputs, draft.model.outputs) = (ports(inputs), ports(outputs));
            Ok(())
        })
    }

    fn Model_relaxComputationFloat32toFloat16(model: Handle, relaxes: bool) {
        edit(model, |draft| {
            draft.model.is_relaxed = relaxes;
            Ok(())
        })
    }

    fn Model_finish(handle: Handle) {
        let model = Api::get::<Model>(handle)?;
        edit(handle, |draft| model.finished.get_or_init(|| std::mem::take(draft).finish()).as_ref().map(drop).ok_or(BAD_DATA))
    }

    fn Model_getSupportedOperationsForDevices(model: Handle, chosen: *const Handle, count: u32, flags: *mut bool) {
        let (model, chosen) = (Api::get::<Model>(model)?, unsafe { devices::chosen(chosen, count) }?);
        let Finished { model, operations, .. } = model.finished()?;
        let mut supported = devices::supported(model, operations, &chosen).into_iter().enumerate();
        supported.try_for_each(|(index, is)| unsafe { Api::give(flags.wrapping_add(index), is) })
    }
}
