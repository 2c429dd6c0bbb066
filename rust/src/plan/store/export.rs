//! Writes a plan as a file to deploy.

use std::path::Path;

use super::recipe::{Export, Interface};
use crate::backends::qnn;
use crate::error::{Error, Result};
use crate::formats::sealed::{EXPORT, seal};
use crate::plan::files::write_atomically;
use crate::plan::{Origin, Plan};

impl Plan {
    pub fn export(&self, path: &Path) -> Result<()> {
        let options = &self.options;
        let mut export = Export {
            interface: Interface::new(self.inputs(), self.outputs()),
            graph: options.graph.clone(),
            shapes: options.shapes.clone(),
            fallback: options.falls_back(),
            performance: options.performance.clone().unwrap_or_default(),
            soc_model: options.soc_model,
            nnapi: options.nnapi,
            nnrt: options.nnrt,
            batching: options.batching.clone(),
            pad: options.pad.clone(),
            axes: self.batcher.as_ref().map(|batcher| batcher.axes.clone()),
            ..Export::default()
        };
        let precompiled = || {
            let why = "the model came precompiled, so it has no portable form to export; deploy its own file";
            Error::Unsupported(why.into())
        };
        export.model = self.portable().ok_or_else(precompiled)?.bytes()?;
        if let Origin::Device(variants) = &self.origin {
            export.target = variants.target.accelerator.target();
            (export.builds, export.verdicts) = variants.builds()?;
        }
        write_atomically(path, &seal(EXPORT, &export), false)
    }

    /// The context binary alone, which any QNN runtime loads.
    pub fn export_context(&self, path: &Path) -> Result<()> {
        let refuse = |why: &str| {
            Error::Unsupported(format!("there is no plain context binary for the model: {why}"))
        };
        let variants = match &self.origin {
            Origin::Device(variants)
                if variants.target.accelerator.device().backend == qnn::BACKEND =>
            {
                variants
            }
            _ => return Err(refuse("it is not compiled for a QNN device")),
        };
        let (builds, verdicts) = variants.builds()?;
        let [build] = &builds[..] else {
            return Err(refuse("it is not on the device, or its shapes are not fixed"));
        };
        for variant in &build.variants {
            let is_whole = matches!(&variant.stages[..], [stage] if stage.graph.is_some()
                && variant.outputs.iter().all(|name| stage.makes.iter().any(|made| made.name == *name)));
            if !is_whole || verdicts.iter().any(|verdict| verdict.failed) {
                return Err(refuse("the device does not compute all of it"));
            }
        }
        write_atomically(path, &build.binary, false)
    }
}
