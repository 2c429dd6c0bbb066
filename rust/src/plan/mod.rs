//! A model and its options become something that runs on a device.

#![forbid(unsafe_code)]

mod batching;
mod check;
mod compile;
mod devices;
mod files;
mod model;
mod open;
mod options;
mod placement;
mod precompiled;
mod run;
mod store;
mod validate;

use std::sync::Arc;

use batching::Axes;
pub use batching::{Batcher, Extent, Fit, Kind, Merged, Tally};
pub use check::sample;
pub use check::verify::Report;
pub use devices::{Absence, CPU, Libraries, discover};
pub use model::content::files_beside;
use model::portable::{Format, Portable};
pub use open::{Source, graphs};
pub use options::Options;
pub use placement::{Placement, Status, Warning};
use precompiled::Precompiled;
use run::variants::Variants;
use run::zero_rows;
pub use store::cache::{Cache, CacheEntry};
pub use validate::{Signature, deliver};

use crate::backends::{Allocator, Executable, Load, Performance};
use crate::error::{Error, Result};
use crate::tensor::{Shapes, Tensor, TensorRef, TensorSpec, Tensors, shapes_of};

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
    /// This and the next hold the same object as `Plan::executable`.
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
        let status = Status::new(device, Placement::default(), store::cache::CacheState::Off);
        Self::new(Arc::new(executable), status, Options::default(), Origin::Test)
    }

    /// Compiles what is known ahead, and warms it up on the sample.
    pub fn start(&mut self, sample: Option<Vec<Tensor>>) -> Result<()> {
        let sample: Option<Arc<[Tensor]>> = sample.map(Into::into);
        if let Origin::Device(variants) = &self.origin {
            variants.target.while_keeping(|| variants.start(sample.clone()))?;
        }
        self.batcher = self.find_batcher(sample.as_deref())?.map(Arc::new);
        if let Origin::Device(variants) = &self.origin {
            variants.release_cpu();
            let is_listed =
                |it: &[Tensor]| variants.listed.contains(&shapes_of(it.iter().map(Tensor::view)));
            if !variants.listed.is_empty() && !sample.as_deref().is_some_and(is_listed) {
                return Ok(());
            }
        }
        let warmed = sample.map_or(Ok(()), |sample| {
            let views: Vec<TensorRef> = sample.iter().map(Tensor::view).collect();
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
        let shapes = match (&given, variants.listed.first()) {
            (Some(given), _) => shapes_of(given.iter().map(Tensor::view)),
            (None, Some(shapes)) => shapes.clone(),
            (None, None) => sample::guess(inputs, &vec![None; inputs.len()]),
        };
        variants.target.verify(&shapes, given)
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
            _ if !zero_rows::has_none(self.inputs(), inputs) => return Err(error),
            Origin::Device(variants) => variants.target.cpu()?,
            _ => self.executable.clone(),
        };
        zero_rows::answer(&*rows, inputs, load).ok_or(error)
    }

    pub fn set_performance(&self, performance: Performance) -> Result<()> {
        match &self.origin {
            Origin::Device(it) if !it.target.accelerator.set_performance(performance) => {
                let why = "compiles the performance mode in; compile a session for each mode";
                return Err(Error::Unsupported(format!("{} {why}", self.device())));
            }
            Origin::Precompiled(model) => model.voter.vote(Some(performance)),
            _ => {}
        }
        Ok(())
    }

    pub fn rest(&self) {
        self.executable.rest();
    }
}
