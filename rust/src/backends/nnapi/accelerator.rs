//! An NNAPI device as the target of one session.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::compiler::Compiler;
use super::executable::Compiled;
use super::handles::{Compilation, Model};
use super::{BACKEND, Driver, sys};
use crate::backends::driver_cache::{self, Use};
use crate::backends::{self, Accelerator, Allocator, Binary, Device, Executable, Performance};
use crate::error::{Error, Result};
use crate::formats::nnapi;
use crate::graph::passes::Arithmetic;

/// Exports hold them. Timeouts are in nanoseconds.
#[derive(Clone, Copy, Message)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Settings {
    #[prost(bool, optional, tag = "1")]
    pub relax_fp16: Option<bool>,
    #[prost(int32, optional, tag = "2")]
    pub priority: Option<i32>,
    #[prost(uint64, optional, tag = "3")]
    pub compile_timeout: Option<u64>,
    #[prost(uint64, optional, tag = "4")]
    pub run_timeout: Option<u64>,
}

pub struct Nnapi {
    pub(super) driver: &'static Driver,
    settings: Settings,
    performance: Performance,
    /// For the driver's own cache.
    cache_folder: Option<PathBuf>,
}

/// The binary of a build.
#[derive(Message)]
pub struct Models {
    #[prost(btree_map = "string, message", tag = "1")]
    pub by_name: BTreeMap<String, nnapi::Model>,
}

impl Nnapi {
    pub fn new(
        driver: &'static Driver,
        settings: Settings,
        performance: Performance,
        cache_folder: Option<PathBuf>,
    ) -> Self {
        Self { driver, settings, performance, cache_folder }
    }

    /// What the caller chose overrides what the model came with.
    pub(super) fn configured(&self, model: nnapi::Model) -> nnapi::Model {
        let preference = match self.performance {
            Performance::LowPower => Some(sys::PREFER_LOW_POWER),
            Performance::Balanced => model.preference,
            Performance::Sustained => Some(sys::PREFER_SUSTAINED_SPEED),
            Performance::Burst => Some(sys::PREFER_FAST_SINGLE_ANSWER),
        };
        nnapi::Model {
            preference,
            is_relaxed: self.settings.relax_fp16.unwrap_or(model.is_relaxed),
            ..model
        }
    }

    /// The driver trusts a token blindly, so it covers all that goes into the compilation.
    fn token(&self, id: &str, name: &str, model: &nnapi::Model) -> [u8; 32] {
        let key =
            format!("{:?}", (id, name, self.target(), model.preference, self.settings.priority));
        let halves = [0, 1].map(|seed| xxh3_128_with_seed(key.as_bytes(), seed).to_le_bytes());
        halves.as_flattened().try_into().expect("two halves")
    }
}

impl Accelerator for Nnapi {
    fn device(&self) -> &'static Device {
        &self.driver.device
    }

    fn allocator(&self) -> &'static dyn Allocator {
        self.driver
    }

    fn target(&self) -> String {
        let Device { id, version, .. } = self.device();
        let floats = self
            .settings
            .relax_fp16
            .map_or("", |relaxes| if relaxes { ", relaxed" } else { ", strict" });
        format!("{id} {version}{floats}")
    }

    /// Most operations move integers only as floats.
    fn arithmetic(&self) -> Arithmetic {
        Arithmetic {
            is_half: self.settings.relax_fp16 == Some(true),
            integer_limit: 1 << f32::MANTISSA_DIGITS,
            fuses_slopes: false,
        }
    }

    fn replays_nnapi(&self) -> bool {
        true
    }

    fn compiler(&self) -> Result<Box<dyn backends::Compiler + '_>> {
        Ok(Box::new(Compiler::new(self)))
    }

    fn load(&self, binary: &Bytes, id: &str) -> Result<Box<dyn Binary>> {
        let models = Models::decode(binary.clone())
            .map_err(|error| Error::Model(format!("the NNAPI build is damaged: {error}")))?;
        let compile = |(name, model): (String, nnapi::Model)| {
            let model = self.configured(model.checked()?);
            let token = self.token(id, &name, &model);
            let path = self
                .cache_folder
                .as_ref()
                .map(|folder| folder.join(format!("{:032x}", xxh3_128(&token))));
            let compile = |cache: Use| {
                let cache = if let Use::Restore(path) | Use::Save(path) = cache {
                    Some((path, token))
                } else {
                    None
                };
                Compilation::new(Model::new(self.driver, model.clone())?, &self.settings, cache)
            };
            // NNAPI itself does without a folder that it cannot write to.
            let (compilation, _) = driver_cache::compile(BACKEND, path, compile, |_| true)?;
            Ok((
                name,
                Arc::new(Compiled::new(compilation, self.settings.run_timeout))
                    as Arc<dyn Executable>,
            ))
        };
        Ok(Box::new(models.by_name.into_iter().map(compile).collect::<Result<HashMap<_, _>>>()?))
    }
}
