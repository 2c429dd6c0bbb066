//! A model and its options become something that runs on a device.

mod batching;
mod build;
mod cache;
mod chain;
mod check;
mod content;
mod devices;
mod difference;
mod export;
mod files;
mod guard;
mod open;
mod options;
mod partition;
mod placement;
mod portable;
mod precompiled;
mod recipe;
mod recovery;
pub mod sample;
mod stages;
mod target;
mod validate;
mod variants;
mod verify;
mod zero_rows;

use std::sync::Arc;

pub use batching::{Batcher, Extent, Fit, Kind, Merged, Tally};
pub use cache::{Cache, CacheEntry};
pub use content::files_beside;
pub use devices::{Absence, CPU, Libraries, discover};
pub use open::{Source, graphs};
pub use options::Options;
pub use placement::{Placement, Status, Warning};
pub use recipe::Shapes;
pub use validate::{Signature, deliver};
pub use verify::Report;

use crate::backends::{Allocator, Executable, Load, Performance};
use crate::error::{Error, Result};
use crate::graph::Label;
use crate::tensor::{Tensor, TensorRef, TensorSpec, Tensors};
use batching::Axes;
use portable::{Format, Portable};
use precompiled::Precompiled;
use variants::{Variants, shapes_of};

pub struct Plan {
    executable: Arc<dyn Executable>,
    pub status: Arc<Status>,
    options: Options,
    origin: Origin,
    /// What an export knows of its batch axes and lengths.
    exported_axes: Option<Axes>,
    /// `None` on the CPU.
    pub allocator: Option<&'static dyn Allocator>,
    /// Set by `start`, under `batching` or `pad`.
    pub batcher: Option<Arc<Batcher>>,
}

enum Origin {
    Cpu(Box<Portable>),
    /// The same as the executable, like the next.
    Device(Arc<Variants>),
    Precompiled(Arc<Precompiled>),
    #[cfg(test)]
    Test,
}

/// Shapes that have no variant yet.
pub struct Lack {
    pub shapes: Shapes,
    /// Otherwise the plan answers on the CPU meanwhile.
    pub must_wait: bool,
}

impl Plan {
    fn new(
        executable: Arc<dyn Executable>,
        status: Arc<Status>,
        options: Options,
        origin: Origin,
    ) -> Self {
        let allocator = match &origin {
            Origin::Device(variants) => Some(variants.target.accelerator.allocator()),
            _ => None,
        };
        Self { executable, status, options, origin, allocator, exported_axes: None, batcher: None }
    }

    #[cfg(test)]
    pub fn for_test(device: &'static str, executable: impl Executable + 'static) -> Self {
        let status = Status::new(device, Placement::default(), cache::CacheState::Off);
        Self::new(Arc::new(executable), status, Options::default(), Origin::Test)
    }

    /// Compiles what is known ahead, and warms it up on the sample.
    pub fn start(&mut self, sample: Option<Vec<Tensor>>) -> Result<()> {
        let views: Option<Vec<TensorRef>> =
            sample.as_ref().map(|all| all.iter().map(Tensor::view).collect());
        if let Origin::Device(variants) = &self.origin {
            let copy = views.as_ref().map(|all| all.iter().map(|it| it.to_tensor()).collect());
            variants.start(copy.transpose()?)?;
        }
        self.batcher = self.find_batcher(sample.as_deref())?.map(Arc::new);
        if let Origin::Device(variants) = &self.origin {
            variants.release_cpu();
            let is_listed = |views: &Vec<TensorRef>| variants.declared.contains(&shapes_of(views));
            if !variants.declared.is_empty() && !views.as_ref().is_some_and(is_listed) {
                return Ok(());
            }
        }
        let warmed = views.map_or(Ok(()), |views| {
            self.execute(&views, Load::ALONE).map(drop).inspect(|()| self.rest())
        });
        warmed.map_err(|error| match error {
            Error::Input(text) => Error::Input(format!("in `sample`: {text}")),
            other => other,
        })
    }

    /// In place of `start`. Without `given`, the first of `shapes` or usual sizes apply.
    pub fn verify(&self, given: Option<Vec<Tensor>>) -> Result<Report> {
        let Origin::Device(variants) = &self.origin else {
            let why = if let Origin::Cpu(_) = self.origin {
                "no device besides the CPU was chosen"
            } else {
                "the model is precompiled"
            };
            return Err(Error::Unsupported(format!("there is nothing to compare: {why}")));
        };
        let inputs = self.inputs();
        let shapes = match (&given, variants.declared.first()) {
            (Some(given), _) => shapes_of(&given.iter().map(Tensor::view).collect::<Vec<_>>()),
            (None, Some(shapes)) => shapes.clone(),
            (None, None) => sample::guess(inputs, &vec![None; inputs.len()]),
        };
        variants.target.verify(&shapes, given.as_deref())
    }

    /// The device whose workers run it.
    pub fn device(&self) -> &'static str {
        match &self.origin {
            Origin::Device(variants) if !variants.is_all_cpu() => variants.target.id(),
            _ => self.status.device(),
        }
    }

    pub fn inputs(&self) -> &[TensorSpec] {
        self.executable.inputs()
    }

    pub fn outputs(&self) -> &[TensorSpec] {
        self.executable.outputs()
    }

    pub fn signature(&self) -> Signature {
        Signature::new(self.inputs(), self.outputs())
    }

    fn portable(&self) -> Option<&Portable> {
        match &self.origin {
            Origin::Cpu(model) => Some(model),
            Origin::Device(variants) => Some(&variants.target.model),
            _ => None,
        }
    }

    /// Of the model with its weights, unless it is precompiled or nothing is cached.
    fn digest(&self) -> Result<Option<String>> {
        let cache = &self.options.cache;
        Ok(match &self.origin {
            Origin::Device(variants) => Some(variants.target.digest.clone()),
            Origin::Cpu(model) if cache.limit > 0 => Some(model.digest(cache)?),
            _ => None,
        })
    }

    /// What gives the right answers at any shapes: the CPU, if the model runs there.
    fn reference(&self) -> Result<Arc<dyn Executable>> {
        match &self.origin {
            Origin::Device(variants) if variants.target.model.has_engine() => variants.target.cpu(),
            _ => Ok(self.executable.clone()),
        }
    }

    /// Whether it rounds its values to integers on the way.
    fn is_quantized(&self) -> bool {
        let rounds = |label: &Label| {
            let op = label.op.to_lowercase();
            op.starts_with("qlinear") || op.replace("dequantize", "").contains("quantize")
        };
        self.inputs().iter().any(|spec| spec.quantization.is_some())
            || self.portable().is_some_and(|model| model.labels.iter().any(rounds))
    }

    /// Whether a stream may have variables to carry. A study of its rows would have met them.
    pub fn may_have_variables(&self) -> bool {
        let is_followed = |batcher: &Arc<Batcher>| {
            self.options.batching.is_some() && batcher.axes.fixed_rows() != Some(1)
        };
        self.portable().is_some_and(|model| model.format == Format::Tflite)
            && !self.batcher.as_ref().is_some_and(is_followed)
    }

    /// What `prepare` should compile for these inputs, on another thread than a worker.
    pub fn lacks(&self, inputs: &[TensorRef]) -> Option<Lack> {
        let Origin::Device(variants) = &self.origin else { return None };
        variants.lacks(inputs)
    }

    pub fn prepare(&self, shapes: &Shapes) -> Result<()> {
        let Origin::Device(variants) = &self.origin else { return Ok(()) };
        variants.prepare(std::slice::from_ref(shapes))
    }

    /// The inputs must have passed the signature's checks.
    pub fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let outputs = self.executable.execute(inputs, load);
        let Err(error) = outputs else { return outputs };
        let rows = match &self.origin {
            Origin::Device(_) if inputs.iter().all(|input| !input.bytes.is_empty()) => {
                return Err(error);
            }
            Origin::Device(variants) => variants.target.cpu()?,
            _ => self.executable.clone(),
        };
        zero_rows::answer(&*rows, inputs, load).ok_or(error)
    }

    pub fn set_performance(&self, performance: Performance) -> Result<()> {
        let voter = match &self.origin {
            Origin::Device(variants) => variants.target.accelerator.voter(),
            Origin::Precompiled(model) => Some(&model.voter),
            _ => return Ok(()),
        };
        let fixed = || {
            let why = "compiles the performance mode in; compile a session for each mode";
            Error::Unsupported(format!("{} {why}", self.device()))
        };
        voter.ok_or_else(fixed).map(|voter| voter.vote(Some(performance)))
    }

    pub fn rest(&self) {
        self.executable.rest();
    }
}
