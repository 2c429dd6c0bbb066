//! The arithmetic: a model is decoded into npuasync's graph, which ONNX Runtime computes.

use std::collections::HashSet;
use std::sync::LazyLock;

use npuasync::backends::Executable;
use npuasync::backends::onnxruntime::Translated;
use npuasync::formats::nnapi::{Model, Operand, Operation, codes};
use npuasync::tensor::{TensorRef, Tensors};
use simulator::engine::{self, ON_ONE_THREAD};

use crate::{OP_FAILED, Outcome};

pub static IS_INSTANT: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("NNAPI_SIM_INSTANT").is_some());

fn failed(error: impl std::fmt::Display) -> i32 {
    eprintln!("nnapi-sim: {error}");
    OP_FAILED
}

fn is_sized(model: &Model) -> bool {
    model.operands.iter().all(|operand| operand.is_omitted() || operand.shape().is_some())
}

/// The first result of each operation that cannot be computed.
pub fn refused_results(model: &Model) -> HashSet<u32> {
    let unknown = model.unknown_operations();
    let mut refused: HashSet<u32> = model
        .operations
        .iter()
        .filter(|it| unknown.contains(&it.name()))
        .map(|it| it.outputs[0])
        .collect();
    if is_sized(model) {
        let shapes: Vec<_> =
            model.inputs.iter().filter_map(|port| model.operand(port.operand).shape()).collect();
        let steps = model.program(&shapes).into_iter().flat_map(|program| program.steps);
        refused
            .extend(steps.filter(|step| step.refusal().is_some()).map(|step| step.makes[0] as u32));
    }
    refused
}

pub enum Compiled {
    Sized(Translated),
    /// Its sizes may follow from the values of its integer inputs.
    Open(Model),
}

/// Android rounds halves away from zero as it quantizes, and its sums and greatest numbers are
/// never infinitely low. An operation on their inputs has the same effect.
fn with_androids_numbers(mut model: Model) -> Model {
    for mut operation in std::mem::take(&mut model.operations) {
        let (name, number) = match operation.name() {
            "QUANTIZE" => ("MUL", 1.0 + f32::EPSILON),
            "ADD" | "REDUCE_MAX" => ("MAXIMUM", f32::MIN),
            _ => ("", 0.0),
        };
        for slot in &mut operation.inputs {
            let input = model.operand(*slot).clone();
            if let Some(code) =
                codes::operation_code(name).filter(|_| input.code == codes::TENSOR_FLOAT32)
            {
                let inputs =
                    vec![*slot, model.add(Operand::constant(input.code, &[1], [number.into()]))];
                *slot = model.add(Operand { data: None, ..input });
                model.operations.push(Operation { code, inputs, outputs: vec![*slot] });
            }
        }
        model.operations.push(operation);
    }
    model
}

fn translate(model: Model) -> Outcome<Translated> {
    Translated::load(
        engine::open("NNAPI_SIM_ORT_LIBRARY").map_err(failed)?,
        with_androids_numbers(model),
        Some(1),
    )
    .map_err(failed)
}

impl Compiled {
    pub fn new(model: &Model) -> Outcome<Self> {
        if is_sized(model) {
            translate(model.clone()).map(Self::Sized)
        } else {
            Ok(Self::Open(model.clone()))
        }
    }

    pub fn run(&self, inputs: &[TensorRef]) -> Outcome<Tensors> {
        let mut model = match self {
            Self::Sized(translated) => {
                return translated.execute(inputs, ON_ONE_THREAD).map_err(failed);
            }
            Self::Open(model) => model.clone(),
        };
        let mut varying = Vec::new();
        for (port, &input) in std::mem::take(&mut model.inputs).into_iter().zip(inputs) {
            let operand = &mut model.operands[port.operand as usize];
            operand.set_shape(input.shape);
            if operand.code == codes::TENSOR_INT32 {
                operand.data = Some(input.bytes.to_vec().into());
            } else {
                model.inputs.push(port);
                varying.push(input);
            }
        }
        translate(model)?.execute(&varying, ON_ONE_THREAD).map_err(failed)
    }
}
