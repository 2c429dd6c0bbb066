//! A TFLite model and the interpreters that run it, one for each concurrent run.
//!
//! An interpreter's thread count is fixed, and each holds its own packed weights. So there are
//! never more than have run at once: single-threaded ones under load, and one that takes every
//! core while slow requests come alone.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::handles::Model;
use super::instance::{Instance, unfit};
use super::{Engine, sys};
use crate::backends::variables::Hidden;
use crate::backends::{Executable, Load, Variables};
use crate::error::{Error, Result};
use crate::formats::tflite::{self, Endpoint, Interface};
use crate::process::{PerProcess, cores};
use crate::sync::Mutex;
use crate::tensor::{TensorRef, TensorSpec, Tensors};

/// Shorter runs lose more to handing work between threads than they gain.
const SHORTEST_PARALLEL_RUN: Duration = Duration::from_micros(250);
/// Going wide saves at least half of a run, and costs two compiles if load then returns.
const COMPILES_TO_EARN: u32 = 4;
/// Each wide interpreter has a pool of threads, so only the models that went wide last stay so.
const MOST_WIDE: usize = 4;

pub struct Tflite {
    idle: Arc<Mutex<Idle>>,
    model: Arc<Model>,
    interface: Arc<Interface>,
    inputs: Vec<TensorSpec>,
    outputs: Vec<TensorSpec>,
    threads: Option<usize>,
    compile_time: Duration,
    /// State that cannot be reset is shed with the interpreter. So are sizes that the data chose:
    /// LiteRT would keep them for the next run, and crash.
    is_single_use: bool,
    has_varying_sizes: bool,
}

#[derive(Default)]
struct Idle {
    instances: Vec<Instance>,
    /// Time spent in slow, lone runs since the last crowded one.
    alone_for: Duration,
    is_wide: bool,
}

fn note_wide(idle: &Arc<Mutex<Idle>>) {
    static WIDE: PerProcess<Mutex<Vec<Weak<Mutex<Idle>>>>> = PerProcess::new();
    let mut wide = WIDE.get().lock();
    wide.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(idle));
    wide.push(Arc::downgrade(idle));
    let oldest = (wide.len() > MOST_WIDE).then(|| wide.remove(0));
    drop(wide);
    if let Some(oldest) = oldest.as_ref().and_then(Weak::upgrade) {
        let _evicted = std::mem::take(&mut *oldest.lock());
    }
}

impl Tflite {
    pub fn load(
        engine: &'static Engine,
        bytes: Bytes,
        graph: Option<&str>,
        threads: Option<usize>,
    ) -> Result<Self> {
        let refused = |error| match error {
            Error::OutOfMemory { .. } => error,
            _ => Error::Model(format!("LiteRT cannot load the model: {error}")),
        };
        let parsed = tflite::Model::parse(&bytes, graph)?;
        let mut edges = parsed.interface.inputs.iter().chain(&parsed.interface.outputs);
        if let Some(edge) = edges.find(|edge| edge.initial_shape.len() > sys::MAX_RANK) {
            let (name, limit) = (&edge.spec.name, sys::MAX_RANK);
            return Err(Error::Unsupported(format!(
                "{name:?} has over {limit} axes, LiteRT's limit"
            )));
        }
        let model = Arc::new(Model::create(engine, &bytes, &parsed.rewrite()?).map_err(refused)?);
        let specs =
            |edges: &[Endpoint]| edges.iter().map(|edge| edge.spec.clone()).collect::<Vec<_>>();
        let has_varying_sizes = parsed.has_varying_sizes()?;
        let is_single_use = parsed.interface.has_hidden_state || has_varying_sizes;
        let interface = Arc::new(parsed.interface);
        let (inputs, mut outputs) = (specs(&interface.inputs), specs(&interface.outputs));
        // Freed before the weights are packed, which is when memory peaks.
        drop(bytes);

        let started = Instant::now();
        let mut first = Instance::new(&model, &interface, threads.unwrap_or(1)).map_err(refused)?;
        let resizable = inputs.iter().any(|input| input.fixed_shape().is_none());
        // Unknown operators and bad parameters show only now, and so do some outputs' shapes.
        let instances = match first.prepare() {
            Ok(shapes) => {
                let fixed =
                    outputs.iter_mut().zip(shapes).filter(|(spec, _)| spec.fixed_shape().is_some());
                fixed.for_each(|(spec, shape)| spec.set_shape(&shape));
                vec![first]
            }
            Err(error) if error.to_string().contains("unresolved custom op") => {
                return Err(Error::Unsupported(refused(error).to_string()));
            }
            // The sizes that stand in for free dimensions need not work.
            Err(_) if resizable => Vec::new(),
            Err(error) => return Err(refused(error)),
        };
        Ok(Self {
            idle: Arc::new(Idle { instances, ..Idle::default() }.into()),
            compile_time: started.elapsed(),
            is_single_use,
            has_varying_sizes,
            model,
            interface,
            inputs,
            outputs,
            threads,
        })
    }

    fn threads_for(&self, idle: &Idle) -> usize {
        self.threads.unwrap_or_else(|| if idle.is_wide { cores() } else { 1 })
    }

    fn take_instance(&self, inputs: &[TensorRef], load: Load) -> Result<Instance> {
        let mut idle = self.idle.lock();
        if load.crowded {
            idle.alone_for = Duration::ZERO;
        } else if load.expected >= SHORTEST_PARALLEL_RUN {
            idle.alone_for += load.expected;
        }
        let has_earned = idle.alone_for > self.compile_time * COMPILES_TO_EARN;
        let wide = has_earned && !self.is_single_use && self.threads.is_none();
        let goes_wide = !std::mem::replace(&mut idle.is_wide, wide) && wide;
        let threads = self.threads_for(&idle);
        let evicted: Vec<Instance> =
            idle.instances.extract_if(.., |other| other.threads != threads).collect();
        let same_shapes = idle.instances.iter().rposition(|other| other.has_shapes_of(inputs));
        let instance = match same_shapes {
            Some(position) => Some(idle.instances.remove(position)),
            // Resizing unbinds the variables in a way that LiteRT does not recover from.
            None => idle.instances.pop().filter(|_| self.interface.variables.is_empty()),
        };
        drop(idle);
        drop(evicted);
        if goes_wide {
            note_wide(&self.idle);
        }
        instance.map_or_else(|| Instance::new(&self.model, &self.interface, threads), Ok)
    }

    /// Hidden state stays in an interpreter that the stream keeps. It cannot go back a step.
    fn step_hidden(&self, inputs: &[TensorRef], load: Load, state: &Variables) -> Result<Tensors> {
        if self.has_varying_sizes {
            return Err(Error::Unsupported(
                "LiteRT cannot carry resource variables in a model whose sizes depend on its data"
                    .into(),
            ));
        }
        let Hidden { steps, holder: kept } = &mut *state.hidden.lock();
        if *steps + 1 != state.step {
            return Err(Error::Closed(
                "the stream is closed: a step that failed or was cancelled has changed the model's resource variables",
            ));
        }
        let kept_instance = kept.take().and_then(|kept| kept.downcast().ok());
        let mut instance =
            kept_instance.map_or_else(|| self.take_instance(inputs, load).map(Box::new), Ok)?;
        *steps += 1;
        instance.run(inputs, load).inspect(|_| *kept = Some(instance))
    }
}

impl Executable for Tflite {
    fn inputs(&self) -> &[TensorSpec] {
        &self.inputs
    }

    fn outputs(&self) -> &[TensorSpec] {
        &self.outputs
    }

    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        // LiteRT takes a resize to zero, and XNNPACK then writes outside its buffers.
        let emptied = |(input, spec): (&TensorRef, &TensorSpec)| {
            input.bytes.is_empty() && spec.fixed_shape().is_none()
        };
        if inputs.iter().zip(&self.inputs).any(emptied) {
            return Err(unfit(inputs, &"LiteRT cannot resize an input to nothing"));
        }
        if let Some(state) = load.variables.filter(|_| self.interface.has_hidden_state) {
            return self.step_hidden(inputs, load, state);
        }
        let mut instance = self.take_instance(inputs, load)?;
        let outputs = instance.run(inputs, load)?;
        let mut idle = self.idle.lock();
        if !self.is_single_use && instance.threads == self.threads_for(&idle) {
            idle.instances.push(instance);
        }
        Ok(outputs)
    }
}
