//! Building a model.

use std::sync::Arc;

use bytes::Bytes;
use npuasync::tensor::{DType, TensorRef};
use parking_lot::Mutex;
use prost::Message;

use crate::descriptor::{self, Quantization};
use crate::{
    Api, Handle, INVALID_PARAMETER, MOST_OPERANDS, OPERATION_FORBIDDEN, Object, Outcome, builders,
    destroy, devices, ensure, export, filled, lend, register, valid,
};

/// It is also what the cache holds.
#[derive(Clone, Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub tensors: Vec<Operand>,
    #[prost(message, repeated, tag = "2")]
    pub operations: Vec<Operation>,
    #[prost(uint32, repeated, tag = "3")]
    pub inputs: Vec<u32>,
    #[prost(uint32, repeated, tag = "4")]
    pub outputs: Vec<u32>,
}

#[derive(Clone, Message)]
pub struct Operand {
    #[prost(int32, tag = "1")]
    pub data_type: i32,
    #[prost(int32, repeated, tag = "2")]
    pub shape: Vec<i32>,
    #[prost(int32, tag = "3")]
    pub kind: i32,
    #[prost(double, repeated, tag = "4")]
    pub scales: Vec<f64>,
    #[prost(int32, repeated, tag = "5")]
    pub zero_points: Vec<i32>,
    #[prost(bytes = "bytes", optional, tag = "6")]
    pub data: Option<Bytes>,
}

#[derive(Clone, Message)]
pub struct Operation {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(uint32, repeated, tag = "2")]
    pub parameters: Vec<u32>,
    #[prost(uint32, repeated, tag = "3")]
    pub inputs: Vec<u32>,
    #[prost(uint32, repeated, tag = "4")]
    pub outputs: Vec<u32>,
}

#[derive(Default)]
pub struct Model(pub Mutex<Draft>);

#[derive(Default)]
pub struct Draft {
    graph: Graph,
    /// With nothing inside if finishing failed.
    pub finished: Option<Option<Arc<Graph>>>,
    availability: Vec<bool>,
}

#[repr(C)]
struct Indices(*const u32, u32);

impl Object for Model {
    const KIND: &str = "model";
}

impl Operand {
    pub fn dtype(&self) -> Option<DType> {
        descriptor::dtype_of(self.data_type)
    }

    /// 0 for a dynamic shape.
    pub fn count(&self) -> usize {
        self.shape.iter().map(|&size| size.max(0) as usize).product()
    }

    pub fn numbers(&self) -> Option<Vec<f64>> {
        Some(TensorRef { dtype: self.dtype()?, shape: &[], bytes: self.data.as_ref()? }.reals(None))
    }
}

impl Graph {
    fn operand(&mut self, index: u32) -> Outcome<&mut Operand> {
        self.tensors.get_mut(index as usize).ok_or(INVALID_PARAMETER)
    }

    unsafe fn indices(&self, given: *const Indices) -> Outcome<Vec<u32>> {
        let &Indices(start, count) = unsafe { given.as_ref() }.ok_or(INVALID_PARAMETER)?;
        let indices = unsafe { Api::list(start, count as usize) }?;
        valid(indices.iter().all(|&index| (index as usize) < self.tensors.len()))
            .map(|()| indices.into())
    }

    /// Of an operation or of the model.
    unsafe fn ends(
        &self,
        inputs: *const Indices,
        outputs: *const Indices,
    ) -> Outcome<(Vec<u32>, Vec<u32>)> {
        let (inputs, outputs) = unsafe { (self.indices(inputs)?, self.indices(outputs)?) };
        for side in [&inputs, &outputs] {
            valid(
                (1..=MOST_OPERANDS).contains(&side.len())
                    && side.iter().all(|&index| self.tensors[index as usize].kind == 0),
            )?;
        }
        valid(inputs.iter().all(|index| !outputs.contains(index))).map(|()| (inputs, outputs))
    }
}

fn edit(handle: Handle, change: impl FnOnce(&mut Graph) -> Outcome) -> Outcome {
    let model = Api::get::<Model>(handle)?;
    let mut draft = Api::alone(&model.0)?;
    ensure(draft.finished.is_none(), OPERATION_FORBIDDEN).and_then(|()| change(&mut draft.graph))
}

export! {
    fn Model_Construct() -> Handle {
        Ok(register(Model::default()))
    }

    fn Model_Destroy(place: *mut Handle) {
        unsafe { destroy::<Model>(place) }
    }

    fn Model_AddTensorToModel(model: Handle, descriptor: Handle) {
        // The name and format are dropped, and a finished model is no obstacle.
        let descriptor::Description { data_type, shape, .. } = descriptor::copy(descriptor)?;
        let mut len = descriptor::dtype_of(data_type).map_or(0, DType::size) as u64;
        for &size in &shape {
            len *= u64::from(size.unsigned_abs());
            valid((size == -1 || size > 0) && len <= u32::MAX.into())?;
        }
        Api::alone(&Api::get::<Model>(model)?.0)?.graph.tensors.push(Operand { data_type, shape, ..Operand::default() });
        Ok(())
    }

    fn Model_SetTensorType(model: Handle, index: u32, kind: i32) {
        valid((0..=162).contains(&kind))?;
        edit(model, |graph| graph.operand(index).map(|operand| operand.kind = kind))
    }

    fn Model_SetTensorData(model: Handle, index: u32, start: *const u8, len: usize) {
        let data = unsafe { filled(start, len) }?;
        edit(model, |graph| {
            let operand = graph.operand(index)?;
            valid(operand.data.is_none()).and(ensure(operand.count() > 0, OPERATION_FORBIDDEN))?;
            valid(len == operand.count() * operand.dtype().map_or(0, DType::size)).map(|()| operand.data = Some(data.into()))
        })
    }

    fn Model_SetTensorQuantParams(model: Handle, index: u32, quantization: Handle) {
        let (scales, zero_points, widths) = Api::get::<Quantization>(quantization)?.0.lock().clone();
        edit(model, |graph| {
            let operand = graph.operand(index)?;
            valid(scales.len() == zero_points.len() && widths == vec![8; scales.len()])?;
            (operand.scales, operand.zero_points) = (scales, zero_points);
            Ok(())
        })
    }

    fn Model_AddOperation(model: Handle, code: i32, parameters: *const Indices, inputs: *const Indices, outputs: *const Indices) {
        edit(model, |graph| {
            let ((inputs, outputs), parameters) = unsafe { (graph.ends(inputs, outputs)?, graph.indices(parameters)?) };
            let operation = Operation { code, parameters, inputs, outputs };
            builders::check_added(graph, &operation).map(|()| graph.operations.push(operation))
        })
    }

    fn Model_SpecifyInputsAndOutputs(model: Handle, inputs: *const Indices, outputs: *const Indices) {
        edit(model, |graph| {
            ensure(graph.inputs.is_empty(), OPERATION_FORBIDDEN)?;
            unsafe { graph.ends(inputs, outputs) }.map(|ends| (graph.inputs, graph.outputs) = ends)
        })
    }

    fn Model_Finish(handle: Handle) {
        edit(handle, |graph| ensure(!graph.operations.is_empty() && !graph.inputs.is_empty(), OPERATION_FORBIDDEN))?;
        let model = Api::get::<Model>(handle)?;
        let mut draft = Api::alone(&model.0)?;
        let outcome = builders::check_finished(&draft.graph);
        draft.finished = Some(outcome.is_ok().then(|| draft.graph.clone().into()));
        outcome
    }

    fn Model_GetAvailableOperations(model: Handle, device: usize, flags: *mut *const bool, count: *mut u32) {
        let model = unsafe { lend(flags, std::ptr::null()) }.and_then(|()| Api::get::<Model>(model))?;
        let mut draft = Api::alone(&model.0)?;
        let graph = draft.finished.clone().flatten().ok_or(OPERATION_FORBIDDEN)?;
        draft.availability = devices::get(device)?.claims(&graph);
        unsafe { lend(flags, draft.availability.as_ptr()).and_then(|()| Api::give(count, draft.availability.len() as u32)) }
    }
}
