//! The arithmetic: a model is decoded into npuasync's graph, which ONNX Runtime computes.

use std::sync::{Arc, LazyLock};

use driver_control::numbers;
use npuasync::backends::Executable;
use npuasync::backends::onnxruntime::Onnx;
use npuasync::formats::onnx;
use npuasync::tensor::{Shape, TensorRef, Tensors};
use parking_lot::Mutex;
use simulator::engine::{self, ON_ONE_THREAD};

use crate::devices::Device;
use crate::model::Graph;
use crate::{FAILED, Outcome, UNAVAILABLE_DEVICE, builders, decode};

pub static IS_INSTANT: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("NNRT_SIM_INSTANT").is_some());

pub struct Prepared {
    pub graph: Arc<Graph>,
    device: &'static Device,
    /// With dynamic inputs, each run has its own.
    session: Option<Onnx>,
    /// All executors of a compilation share them, and each run writes them.
    pub output_shapes: Mutex<Vec<Vec<i32>>>,
}

impl Prepared {
    pub fn new(graph: Arc<Graph>, device: &'static Device) -> Outcome<Self> {
        for operation in &graph.operations {
            numbers().add(
                &format!("operations.{}", builders::of(operation.code).ok_or(FAILED)?.name),
                1,
            );
        }
        let shape = |&index: &u32| graph.tensors[index as usize].shape.clone();
        let fixed = |index| shape(index).into_iter().map(|size| size.try_into().ok()).collect();
        let inputs: Option<Vec<Shape>> = graph.inputs.iter().map(fixed).collect();
        let session =
            inputs.map(|shapes| load(&graph, device, &shapes).ok_or(FAILED)).transpose()?;
        Ok(Self {
            output_shapes: Mutex::new(graph.outputs.iter().map(shape).collect()),
            graph,
            device,
            session,
        })
    }

    pub fn run(&self, inputs: &[TensorRef]) -> Outcome<Tensors> {
        let run = |session: &Onnx| {
            session.execute(inputs, ON_ONE_THREAD).inspect_err(|error| complain(error)).ok()
        };
        let shapes = || inputs.iter().map(|input| input.shape.into()).collect::<Vec<_>>();
        self.session
            .as_ref()
            .map_or_else(|| run(&load(&self.graph, self.device, &shapes())?), run)
            .ok_or(UNAVAILABLE_DEVICE)
    }
}

fn complain(error: &dyn std::fmt::Display) {
    eprintln!("nnrt-sim: {error}");
}

fn load(graph: &Graph, device: &Device, shapes: &[Shape]) -> Option<Onnx> {
    let written = decode::whole(graph, device, shapes).and_then(|graph| onnx::write(&graph));
    let written = written.inspect_err(|error| complain(error)).ok()?;
    engine::open("NNRT_SIM_ORT_LIBRARY")
        .and_then(|engine| Onnx::from_bytes(engine, &written, Some(1)))
        .inspect_err(|error| complain(error))
        .ok()
}
