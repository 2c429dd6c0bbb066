//! A portable model and the device that it is bound for: the builds, wherever they come from.

use std::sync::Arc;

use super::build::Style;
use crate::backends::{Accelerator, Binary, Executable};
use crate::error::Result;
use crate::plan::Options;
use crate::plan::model::portable::{Portable, Reading};
use crate::plan::store::cache::{self, Cache, CacheState, Made};
use crate::plan::store::recipe::{Build, Export, Interface, Variant, specs};
use crate::process::threads;
use crate::sync::Mutex;
use crate::tensor::{Shapes, TensorSpec};

pub struct Target {
    pub model: Portable,
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
    pub accelerator: Box<dyn Accelerator>,
    pub fallback: bool,
    /// Of the model with its weights.
    pub digest: String,
    pub share_weights: Option<bool>,
    pub cache: Cache,
    /// What the model came in, if that was an export.
    pub export: Option<Export>,
    cpu: Mutex<Option<Arc<dyn Executable>>>,
}

impl Target {
    /// Also tells whether the cache knew the model.
    pub fn open(
        mut model: Portable,
        accelerator: Box<dyn Accelerator>,
        options: &Options,
        export: Option<Export>,
    ) -> Result<(Self, CacheState)> {
        let (digest, mut cpu) = (model.digest(&options.cache)?, None);
        let describe = || {
            let interface = match model.declared_specs()? {
                Some([inputs, outputs]) => Interface::new(&inputs, &outputs),
                None => {
                    let loaded = cpu.insert(model.load()?);
                    Interface::new(loaded.inputs(), loaded.outputs())
                }
            };
            Ok(Made { value: interface, is_lasting: true })
        };
        let (interface, state) = match &export {
            Some(export) => (export.interface.clone(), CacheState::Hit),
            None => options
                .cache
                .get_or_make(&cache::key(("interface", &digest, &model.graph)), describe)?,
        };
        let (inputs, outputs) = (specs(&interface.inputs)?, specs(&interface.outputs)?);
        // Later shapes, a lost device and requests that fall back all need it again.
        model.hold(&options.cache);
        let (fallback, cache) = (options.falls_back(), options.cache.clone());
        let cpu = Mutex::new(cpu);
        Ok((
            Self {
                model,
                inputs,
                outputs,
                accelerator,
                fallback,
                digest,
                share_weights: options.share_weights,
                cache,
                export,
                cpu,
            },
            state,
        ))
    }

    /// Copies the model to the cache meanwhile, as a driver compiles on one core.
    pub fn while_keeping<T>(&self, compile: impl FnOnce() -> T) -> T {
        match self.model.wants_a_copy() {
            true => threads::beside(|| self.model.keep(&self.digest, &self.cache), compile),
            false => compile(),
        }
    }

    pub fn id(&self) -> &'static str {
        self.accelerator.device().id
    }

    pub fn read(&self, shapes: &Shapes) -> Result<Reading> {
        self.model.read(&self.inputs, shapes, self.accelerator.arithmetic().is_half)
    }

    /// The whole model on the CPU.
    pub fn cpu(&self) -> Result<Arc<dyn Executable>> {
        let mut cpu = self.cpu.lock();
        Ok(match &*cpu {
            Some(loaded) => loaded.clone(),
            None => cpu.insert(self.model.load()?).clone(),
        })
    }

    /// Frees that, unless a variant runs on it.
    pub fn release_cpu(&self) {
        if !self.model.needs_its_files() {
            self.cpu.lock().take_if(|loaded| Arc::strong_count(loaded) == 1);
        }
    }

    pub fn rest(&self) {
        self.cpu.try_lock().and_then(|cpu| cpu.clone()).inspect(|cpu| cpu.rest());
    }

    pub fn load_binary(&self, build: &Build) -> Result<Option<Box<dyn Binary>>> {
        (!build.binary.is_empty())
            .then(|| self.accelerator.load(&build.binary, &build.id))
            .transpose()
    }

    pub fn key(&self, group: &[Shapes]) -> String {
        cache::key((
            "build",
            &self.digest,
            &self.model.graph,
            self.accelerator.target(),
            group,
            self.style(group),
        ))
    }

    pub fn style(&self, group: &[Shapes]) -> Style {
        let shares = group.len() > 1
            && self.accelerator.shares_weights()
            && self.share_weights != Some(false);
        if shares { Style::Shared } else { Style::Plain }
    }

    /// The shapes of each build that the export has for this device.
    pub fn exported_groups(&self) -> Vec<Vec<Shapes>> {
        self.exported_builds()
            .map(|build| build.variants.iter().map(Variant::shapes).collect())
            .collect()
    }

    pub fn exported_builds(&self) -> impl Iterator<Item = &Build> {
        self.export
            .iter()
            .filter(|export| export.target == self.accelerator.target())
            .flat_map(|export| &export.builds)
    }

    /// From the export, from the cache, or newly compiled.
    pub fn obtain(&self, group: &[Shapes], trusts_export: bool) -> Result<(Build, CacheState)> {
        let fits =
            |build: &&Build| build.variants.iter().map(Variant::shapes).eq(group.iter().cloned());
        if let Some(build) = self.exported_builds().find(fits).filter(|_| trusts_export) {
            return Ok((build.clone(), CacheState::Hit));
        }
        let (build, state) =
            self.cache.get_or_make(&self.key(group), || self.build(group, self.style(group)))?;
        let replaces = self.export.as_ref().is_some_and(|export| !export.builds.is_empty());
        Ok((build, if replaces && state != CacheState::Hit { CacheState::Rebuilt } else { state }))
    }
}
