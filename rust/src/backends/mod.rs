//! The vendor libraries, each opened at run time and each behind the one `Executable` trait.

mod accelerator;
mod driver_cache;
mod library;
pub mod litert;
mod lowering;
#[cfg(test)]
mod measured;
pub mod nnapi;
pub mod nnrt;
pub mod onnxruntime;
pub mod qnn;
mod staging;
mod stdio;
mod variables;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use accelerator::{Accelerator, Binary, Compiler, Named, Part, Refusal};
pub use library::{Location, has_inherited_a_driver};
pub use variables::Variables;

use crate::error::{Error, Result};
use crate::tensor::{Buffer, DType, Region, Tensor, TensorRef, TensorSpec, Tensors};

/// A compiled model. Callers have checked the inputs against its specs: drivers do not.
pub trait Executable: Send + Sync {
    fn inputs(&self) -> &[TensorSpec];
    fn outputs(&self) -> &[TensorSpec];
    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors>;
    /// For a run that is no request.
    fn run_alone(&self, inputs: &[Tensor]) -> Result<Tensors> {
        self.execute(&inputs.iter().map(Tensor::view).collect::<Vec<_>>(), Load::ALONE)
    }
    /// Requests have stopped coming, so whatever spins in wait for the next may stop.
    fn rest(&self) {}
}

/// A device's own kind of memory.
pub trait Allocator: Sync {
    /// Zeros. `None` if any memory of the host's does as well.
    fn allocate(&self, len: usize) -> Option<Result<Arc<Region>>>;
}

/// All of a run but its inputs. A CPU engine chooses its threads by it.
#[derive(Clone, Copy)]
pub struct Load<'a> {
    /// Other runs want the cores too, and one thread each serves them best.
    pub crowded: bool,
    /// How long the model's recent runs took.
    pub expected: Duration,
    /// The inputs are those of several requests.
    pub is_merged: bool,
    /// For a step of a stream. Any other run starts from reset state.
    pub variables: Option<&'a Variables>,
    /// Where each output should go, if the executable can write it there. It may be empty.
    pub out: &'a [Option<Buffer>],
    /// When its request was made.
    pub submitted: Option<Instant>,
}

impl Load<'_> {
    /// For a run that is no request.
    pub const ALONE: Self = Self {
        crowded: false,
        expected: Duration::ZERO,
        is_merged: false,
        variables: None,
        out: &[],
        submitted: None,
    };

    /// The buffer for an output, if it has this type and size.
    pub fn buffer_for(&self, output: usize, dtype: DType, len: usize) -> Option<&Buffer> {
        self.out
            .get(output)?
            .as_ref()
            .filter(|it| it.dtype == dtype && it.byte_len() == len && len > 0)
    }
}

/// How much power a device may spend on speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Performance {
    LowPower,
    #[default]
    Balanced,
    Sustained,
    Burst,
}

impl Performance {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "low_power" => Self::LowPower,
            "balanced" => Self::Balanced,
            "sustained" => Self::Sustained,
            "burst" => Self::Burst,
            _ => return None,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Device {
    pub id: &'static str,
    pub backend: &'static str,
    pub name: String,
    pub is_hardware: bool,
    pub library: String,
    pub version: String,
}

/// Sorts the likeliest to be an NPU first. `kinds` are a backend's numbers for an accelerator, a
/// GPU and a CPU.
fn rank_of_kind(kind: i32, [accelerator, gpu, cpu]: [i32; 3]) -> [bool; 3] {
    [kind != accelerator, kind != gpu, kind == cpu]
}

/// Of a backend's devices, the one with this id, or else the first.
fn choose<'a, T>(all: &'a [T], device: fn(&T) -> &Device, id: Option<&str>) -> Result<&'a T> {
    all.iter().find(|it| id.is_none_or(|id| device(it).id == id)).ok_or_else(|| {
        let (backend, ids) =
            (device(&all[0]).backend, all.iter().map(|it| device(it).id).collect::<Vec<_>>());
        Error::device(
            backend,
            format!("there is no device {:?}; {backend} has {ids:?}", id.unwrap_or_default()),
        )
    })
}
