//! The arithmetic: a model is decoded into npuasync's graph, which ONNX Runtime computes.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use npuasync::backends::onnxruntime::{Engine, Translated};
use npuasync::backends::{Executable, Load, Location};
use npuasync::formats::nnapi::{Model, Operand, Operation, codes};
use npuasync::tensor::{TensorRef, Tensors};

use crate::{OP_FAILED, Outcome};

pub static IS_INSTANT: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("NNAPI_SIM_INSTANT").is_some());

static ENGINE: LazyLock<npuasync::error::Result<&Engine>> = LazyLock::new(|| {
    // ONNX Runtime uploads telemetry unless this is set before it starts.
    if std::env::var_os("ORT_DISABLE_TELEMETRY").is_none_or(|value| value != "1") {
        unsafe { std::env::set_var("ORT_DISABLE_TELEMETRY", "1") };
    }
    let path = std::env::var_os("NNAPI_SIM_ORT_LIBRARY").map(PathBuf::from).or_else(find_in_python);
    Engine::open(&Location {
        path,
        search: "Set NNAPI_SIM_ORT_LIBRARY to ONNX Runtime's library.".into(),
    })
});

/// Among the packages from which this process has mapped any file.
fn find_in_python() -> Option<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let root = |line: &str| {
        Some(format!("{}-packages", line[line.find('/')?..].rsplit_once("-packages/")?.0))
    };
    let mut files = maps
        .lines()
        .filter_map(root)
        .flat_map(|root| std::fs::read_dir(root + "/onnxruntime/capi"))
        .flatten()
        .flatten();
    files
        .find(|file| file.file_name().to_string_lossy().starts_with("libonnxruntime.so"))
        .map(|file| file.path())
}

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
    Translated::load(ENGINE.as_ref().map_err(failed)?, with_androids_numbers(model), Some(1))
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
        let load = Load { crowded: true, expected: Duration::ZERO };
        let mut model = match self {
            Self::Sized(translated) => return translated.execute(inputs, load).map_err(failed),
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
        translate(model)?.execute(&varying, load).map_err(failed)
    }
}
