//! What planning needs of a device that compiles models.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;

use super::{Allocator, Device, Executable, Performance};
use crate::error::{Error, Result};
use crate::formats::nnapi;
use crate::graph::passes::Arithmetic;
use crate::graph::{Graph, Refusable};

/// A device with one session's settings.
pub trait Accelerator: Send + Sync {
    fn device(&self) -> &'static Device;
    fn allocator(&self) -> &'static dyn Allocator;
    /// Builds fit only the device, driver and settings that this names.
    fn target(&self) -> String;
    fn arithmetic(&self) -> Arithmetic;
    /// Whether it can both compile and load graphs that share their weights.
    fn shares_weights(&self) -> bool {
        false
    }
    /// Whether it takes `Part::Nnapi`.
    fn replays_nnapi(&self) -> bool {
        false
    }
    /// How many steps of a part can have their values exposed at once.
    fn most_taps(&self) -> usize {
        usize::MAX
    }
    /// Tells whether it could: the mode may be compiled in.
    fn set_performance(&self, _: Performance) -> bool {
        false
    }
    fn compiler(&self) -> Result<Box<dyn Compiler + '_>>;
    /// `id` tells the binary from any other.
    fn load(&self, binary: &Bytes, id: &str) -> Result<Box<dyn Binary>>;
}

/// What a device is asked to compute.
pub enum Part {
    Graph(Graph),
    Nnapi(nnapi::Model),
}

pub struct Named {
    pub name: String,
    pub part: Part,
    /// For each step of the model, the name of its node.
    pub steps: Arc<[String]>,
}

pub trait Compiler {
    fn accepts(&self, part: &Part) -> Refusable<()>;
    /// Whether its answers so far would be the same another time.
    fn is_steady(&self) -> bool;
    /// After a compile that failed without a culprit. Tells whether it has a slower and surer way
    /// to answer, which it takes from now on.
    fn ask_harder(&self) -> bool {
        false
    }
    /// With `share_weights`, equal weights are stored once.
    fn compile(&self, parts: &[Named], share_weights: bool) -> std::result::Result<Bytes, Refusal>;
}

/// Why parts were not compiled, and whose fault that is as far as known.
pub struct Refusal {
    pub part: Option<usize>,
    pub step: Option<usize>,
    pub error: Error,
}

/// What a compiler made, loaded.
pub trait Binary {
    fn part(&self, name: &str) -> Option<Result<Arc<dyn Executable>>>;
}

impl Binary for HashMap<String, Arc<dyn Executable>> {
    fn part(&self, name: &str) -> Option<Result<Arc<dyn Executable>>> {
        self.get(name).cloned().map(Ok)
    }
}

impl Refusal {
    /// `step` has no lowering, for this reason.
    pub fn of_step(part: usize, (step, reason): (usize, String)) -> Self {
        Self { part: Some(part), step: Some(step), error: Error::Unsupported(reason) }
    }
}
