//! A portable model and the device that it is bound for: the builds, wherever they come from.

use std::sync::Arc;

use crate::sync::Mutex;

use super::build::Style;
use super::cache::{self, Cache, CacheState, Made};
use super::placement::Placement;
use super::portable::{Portable, Reading};
use super::recipe::{Build, Export, Interface, Shapes, Spec, Variant, Verdict, specs};
use super::recovery::{PAUSES, Revivable, try_out};
use super::stages::Guards;
use super::{CPU, Options, sample};
use crate::backends::{Accelerator, Binary, Executable};
use crate::error::{Error, Result, contain_panic};
use crate::tensor::{Tensor, TensorSpec};

pub struct Target {
    pub model: Portable,
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
    pub accelerator: Box<dyn Accelerator>,
    pub fallback: bool,
    /// Of the model with its weights.
    pub(super) digest: String,
    share_weights: Option<bool>,
    cache: Cache,
    /// What the model came in, if that was an export.
    export: Option<Export>,
    cpu: Mutex<Option<Arc<dyn Executable>>>,
}

/// A variant that can run.
pub struct Ready {
    pub executable: Arc<dyn Executable>,
    pub placement: Placement,
    pub verdict: Option<Verdict>,
}

/// The variants of one build.
pub struct Group {
    pub shapes: Vec<Shapes>,
    /// In the same order.
    pub variants: Revivable<Vec<Ready>>,
    pub cache: CacheState,
    /// Whether it is on the CPU as no build could be made.
    pub has_failed: bool,
    /// Kept unless it can be had again without compiling.
    build: Option<Build>,
}

impl Interface {
    pub fn new(inputs: &[TensorSpec], outputs: &[TensorSpec]) -> Self {
        let stored = |specs: &[TensorSpec]| specs.iter().map(Spec::new).collect();
        Self { inputs: stored(inputs), outputs: stored(outputs) }
    }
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
        model.keep(&digest, &options.cache);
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

    fn key(&self, group: &[Shapes]) -> String {
        cache::key((
            "build",
            &self.digest,
            &self.model.graph,
            self.accelerator.target(),
            group,
            self.style(group),
        ))
    }

    fn style(&self, group: &[Shapes]) -> Style {
        let shares = group.len() > 1
            && self.accelerator.shares_weights()
            && self.share_weights != Some(false);
        if shares { Style::Shared } else { Style::Plain }
    }

    /// The build of a group for a file, which may have shared weights that this host cannot load.
    pub fn deployable(&self, group: &Group) -> Result<Build> {
        if group.shapes.len() > 1
            && self.share_weights == Some(true)
            && !self.accelerator.shares_weights()
        {
            return Ok(self.build(&group.shapes, Style::Shared)?.value);
        }
        self.build_of(group)
    }

    fn build_of(&self, group: &Group) -> Result<Build> {
        let obtain = || Ok(self.obtain(&group.shapes, group.cache != CacheState::Rebuilt)?.0);
        group.build.clone().map_or_else(obtain, Ok)
    }

    /// For a group whose device was lost.
    pub fn reload(&self, group: &Group, sample: Option<&[Tensor]>) -> Result<Vec<Ready>> {
        let build = self.build_of(group)?;
        if !build.variants.iter().any(Variant::uses_device) {
            return Err(Error::device(self.accelerator.device().backend, "it compiles nothing"));
        }
        let variants = self.load(&build, sample)?;
        let on_device = variants.iter().find(|ready| ready.placement.device() != CPU);
        on_device.map_or(Ok(()), |ready| try_out(&*ready.executable)).map(|()| variants)
    }

    /// The shapes of each build that the export has for this device.
    pub fn exported_groups(&self) -> Vec<Vec<Shapes>> {
        self.exported_builds()
            .map(|build| build.variants.iter().map(Variant::shapes).collect())
            .collect()
    }

    fn exported_builds(&self) -> impl Iterator<Item = &Build> {
        self.export
            .iter()
            .filter(|export| export.target == self.accelerator.target())
            .flat_map(|export| &export.builds)
    }

    /// From the export, from the cache, or newly compiled.
    fn obtain(&self, group: &[Shapes], trusts_export: bool) -> Result<(Build, CacheState)> {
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

    /// Whatever keeps a variant from the device puts it on the CPU, unless that is forbidden.
    pub fn prepare(&self, group: &[Shapes], sample: Option<&[Tensor]>) -> Result<Group> {
        let mut state = if self.cache.limit == 0 { CacheState::Off } else { CacheState::Miss };
        let mut attempt = |is_first: bool| {
            let build;
            (build, state) = self.obtain(group, is_first)?;
            let loaded = self.load(&build, sample);
            Ok::<_, Error>((loaded, build, state))
        };
        let mut outcome = contain_panic(|| attempt(true));
        // With a fallback, the group is revived later.
        for &pause in if self.fallback { &PAUSES[..1] } else { &PAUSES[..] } {
            if let Err(error) | Ok((Err(error), ..)) = &outcome
                && error.is_lost()
            {
                std::thread::sleep(pause);
                outcome = contain_panic(|| attempt(true));
            }
        }
        if let Ok((Err(Error::Model(_)), build, CacheState::Hit)) = &outcome {
            // Whole, but the driver or an engine does not take it.
            if self.exported_builds().all(|exported| exported.id != build.id) {
                self.cache.remove(&self.key(group));
            }
            outcome = contain_panic(|| attempt(false))
                .map(|(loaded, build, _)| (loaded, build, CacheState::Rebuilt));
        }
        let (variants, build, cache) =
            outcome.unwrap_or_else(|error| (Err(error), Build::default(), state));
        let build =
            Some(build).filter(|_| variants.is_ok() && !self.cache.contains(&self.key(group)));
        let (variants, has_failed) = match variants {
            Err(error) if !self.fallback => return Err(error),
            Err(error) if self.model.needs_no_engine() && self.cpu().is_err() => return Err(error),
            Err(error) if !error.is_lost() => {
                let on_cpu = |_| self.on_cpu(self.fallen(&error), None);
                (Ok(group.iter().map(on_cpu).collect::<Result<_>>()?), true)
            }
            alive_or_lost => (alive_or_lost, false),
        };
        Ok(Group {
            shapes: group.into(),
            variants: Revivable::new(variants),
            cache,
            has_failed,
            build,
        })
    }

    /// Everything on the CPU, for this cause.
    pub fn fallen(&self, cause: &Error) -> Placement {
        Placement::on_cpu(&self.model.labels, &cause.to_string())
    }

    fn on_cpu(&self, placement: Placement, verdict: Option<Verdict>) -> Result<Ready> {
        Ok(Ready { executable: self.cpu()?, placement, verdict })
    }

    fn load(&self, build: &Build, sample: Option<&[Tensor]>) -> Result<Vec<Ready>> {
        for variant in &build.variants {
            let placement = Placement::of(variant, self.id());
            match placement.fallback_warning(self.id()) {
                Some(_) if !self.fallback => placement.require_device(self.id())?,
                Some(fallen) if self.model.needs_no_engine() => {
                    self.model.check_cpu_can_help(&fallen)?
                }
                _ => {}
            }
        }
        let binary = self.load_binary(build)?;
        let ready = |variant: &Variant| {
            let mut placement = Placement::of(variant, self.id());
            if !variant.uses_device() {
                return self.on_cpu(placement, None);
            }
            let verdict = self.verdict(build, variant, binary.as_deref(), sample)?;
            if verdict.failed {
                let reason =
                    format!("the check of {} against the CPU {}", self.id(), verdict.summary);
                placement = Placement::on_cpu(&self.model.labels, &reason);
                if !self.fallback {
                    placement.require_device(self.id())?;
                }
            }
            placement.check = Some(verdict.summary.clone());
            match verdict.failed {
                true => self.on_cpu(placement, Some(verdict)),
                false => {
                    let executable =
                        Arc::new(self.chain(variant, binary.as_deref(), Guards::All)?);
                    Ok(Ready { executable, placement, verdict: Some(verdict) })
                }
            }
        };
        build.variants.iter().map(ready).collect()
    }

    fn verdict(
        &self,
        build: &Build,
        variant: &Variant,
        binary: Option<&dyn Binary>,
        sample: Option<&[Tensor]>,
    ) -> Result<Verdict> {
        let (shapes, device) = (variant.shapes(), self.accelerator.device());
        let sample = sample.and_then(|sample| sample::refit(sample, &shapes));
        let digests = sample.as_deref().map(sample::digests);
        let built = cache::key((&build.id, &shapes));
        let checked = format!("{built}/{}", cache::key((&device.library, &device.name)));
        let key = format!("{checked}/{}", cache::key(digests));
        // An export does not hold its sample, so its verdict stands for any caller without one: a
        // pass on the same device, and a failure on any.
        let stands = |it: &&Verdict| {
            it.key == key
                || (sample.is_none()
                    && it.key.starts_with(if it.failed { &built } else { &checked }))
        };
        match self.export.iter().flat_map(|export| &export.verdicts).find(stands) {
            Some(verdict) => Ok(verdict.clone()),
            None => {
                Ok(self.cache.get_or_make(&key, || self.check(variant, binary, sample, &key))?.0)
            }
        }
    }
}
