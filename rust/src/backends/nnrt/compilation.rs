//! Building a model for a device, with as many of the options as it takes.

use std::cmp::Reverse;
use std::ffi::CStr;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use super::handles::{Model, Owned, own};
use super::{BACKEND, Nnrt, call, model, sys};
use crate::backends::Performance;
use crate::backends::driver_cache::{self, Folder, Use};
use crate::error::{Error, Result};
use crate::log::{self, Level};

/// A set of options has a bit for each.
const OPTIONS: [&str; 4] = ["priority", "performance", "relax_fp16", "cache"];
const PRIORITY: u8 = 1;
const PERFORMANCE: u8 = 2;
const FP16: u8 = 4;
const CACHE: u8 = 8;
/// NNRt refuses a lower version than a folder has seen, so the path alone tells models apart.
const CACHE_VERSION: u32 = 1;

/// Fields are declared in the order in which they are freed.
pub struct Compilation {
    pub handle: Owned,
    _model: Option<Model>,
    _folder: Option<Folder>,
}

impl Nnrt {
    /// `cache` is a folder for this model alone.
    pub(super) fn build(
        &self,
        source: &model::Model,
        cache: Option<PathBuf>,
    ) -> Result<Compilation> {
        let compile = |cache: Use| match cache {
            Use::Restore(path) => self.negotiate(None, Some(path)),
            Use::Save(path) => self.negotiate(Some(source), Some(path)),
            Use::Uncached => self.negotiate(Some(source), None),
        };
        let cache = cache.filter(|_| self.refused.load(Relaxed) & CACHE == 0);
        // A folder that it cannot write to fails the build with another code.
        let is_final = |error: &Error| error.code() == Some(sys::FAILED);
        let (built, folder) = driver_cache::compile(BACKEND, cache, compile, is_final)?;
        Ok(Compilation { _folder: folder, ..built })
    }

    /// A device forbids a build with an option that it lacks, at once and without naming it. So
    /// each subset is tried, the largest first.
    fn negotiate(
        &self,
        source: Option<&model::Model>,
        cache: Option<&CStr>,
    ) -> Result<Compilation> {
        let model = source.map(|source| Model::new(self.driver.api, source)).transpose()?;
        let chosen = [
            self.settings.priority.is_some(),
            self.mode().is_some(),
            self.settings.relax_fp16,
            cache.is_some(),
        ];
        let wanted = (0..).zip(chosen).map(|(bit, is)| u8::from(is) << bit).sum::<u8>()
            & !self.refused.load(Relaxed);
        let mut subsets: Vec<u8> = (0..=wanted).filter(|subset| subset & !wanted == 0).collect();
        subsets.sort_by_key(|subset| Reverse(subset.count_ones()));
        for options in subsets {
            let handle = match self.attempt(model.as_ref(), cache, options) {
                Err(error) if options != 0 && error.code() == Some(sys::OPERATION_FORBIDDEN) => {
                    continue;
                }
                outcome => outcome?,
            };
            let news = wanted & !options & !self.refused.fetch_or(wanted & !options, Relaxed);
            for (_, name) in (0..).zip(OPTIONS).filter(|(bit, _)| news >> bit & 1 == 1) {
                let text = format!(
                    "{} refuses the option `{name}`, so it is dropped",
                    self.driver.device.id
                );
                log::write(BACKEND, Level::Warning, &text);
            }
            return Ok(Compilation { handle, _model: model, _folder: None });
        }
        unreachable!("the empty set is the last")
    }

    /// A compilation can be built only once, even if that fails.
    fn attempt(&self, model: Option<&Model>, cache: Option<&CStr>, options: u8) -> Result<Owned> {
        let (api, has) = (self.driver.api, |option: u8| options & option != 0);
        // SAFETY: a `Compilation` keeps the model and the path for as long as the handle.
        unsafe {
            let handle = match model {
                Some(model) => {
                    own!(api, Compilation_Construct(model.handle.raw), Compilation_Destroy)
                }
                None => own!(api, Compilation_ConstructForCache(), Compilation_Destroy),
            }?;
            call!(api, Compilation_SetDevice(handle.raw, self.driver.number))?;
            call!(api, Compilation_EnableFloat16(handle.raw, has(FP16)))?;
            if let Some(priority) = self.settings.priority.filter(|_| has(PRIORITY)) {
                call!(api, Compilation_SetPriority(handle.raw, priority))?;
            }
            if let Some(mode) = self.mode().filter(|_| has(PERFORMANCE)) {
                call!(api, Compilation_SetPerformanceMode(handle.raw, mode))?;
            }
            if let Some(path) = cache.filter(|_| has(CACHE)) {
                call!(api, Compilation_SetCache(handle.raw, path.as_ptr(), CACHE_VERSION))?;
            }
            call!(api, Compilation_Build(handle.raw)).map(|()| handle)
        }
    }

    fn mode(&self) -> Option<i32> {
        match self.performance {
            Performance::LowPower => Some(sys::PERFORMANCE_LOW),
            Performance::Balanced => None,
            Performance::Sustained => Some(sys::PERFORMANCE_HIGH),
            Performance::Burst => Some(sys::PERFORMANCE_EXTREME),
        }
    }
}
