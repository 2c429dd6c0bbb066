//! A build becomes variants that run: on the device if they pass its check, else on the CPU.

use std::sync::{Arc, Once};

use super::recovery::{Revivable, despite_restarts, try_out};
use super::stages::Guards;
use crate::backends::Executable;
use crate::error::{Error, Result, contain_panic};
use crate::plan::CPU;
use crate::plan::compile::build::Style;
use crate::plan::compile::target::Target;
use crate::plan::placement::Placement;
use crate::plan::store::cache::CacheState;
use crate::plan::store::recipe::{Build, Variant, Verdict};
use crate::tensor::{Shapes, Tensor};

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
    /// For telling of that.
    pub told: Once,
    /// Kept unless it can be had again without compiling.
    build: Option<Build>,
}

impl Target {
    /// Whatever keeps a variant from the device puts it on the CPU, unless that is forbidden.
    pub fn prepare(&self, group: &[Shapes], sample: Option<&[Tensor]>) -> Result<Group> {
        let mut cache = if self.cache.limit == 0 { CacheState::Off } else { CacheState::Miss };
        let mut build = Build::default();
        // With a fallback, the group is revived later.
        let mut variants = despite_restarts(!self.fallback, || {
            (build, cache) = self.obtain(group, true)?;
            self.load(&build, sample)
        });
        if let (Err(Error::Model(_)), CacheState::Hit) = (&variants, cache) {
            // Whole, but the driver or an engine does not take it.
            if self.exported_builds().all(|exported| exported.id != build.id) {
                self.cache.remove(&self.key(group));
            }
            cache = CacheState::Rebuilt;
            variants = contain_panic(|| {
                build = self.obtain(group, false)?.0;
                self.load(&build, sample)
            });
        }
        let build = (variants.is_ok() && !self.cache.contains(&self.key(group))).then_some(build);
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
            told: Once::new(),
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
}
