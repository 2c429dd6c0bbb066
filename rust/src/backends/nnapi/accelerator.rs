//! An NNAPI device as the target of one session.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use prost::Message;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::executable::Compiled;
use super::handles::{Compilation, Model};
use super::{BACKEND, Driver, lower, sys};
use crate::backends::driver_cache::{self, Use};
use crate::backends::{
    Accelerator, Allocator, Binary, Compiler, Device, Executable, Named, Part, Performance, Refusal,
};
use crate::error::{Error, Result};
use crate::formats::nnapi;
use crate::graph::Refusable;
use crate::graph::passes::Arithmetic;
use crate::tensor::show_shape;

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
    /// Whether a question has failed for a cause that may pass.
    had_trouble: AtomicBool,
}

/// The binary of a build.
#[derive(Message)]
struct Models {
    #[prost(btree_map = "string, message", tag = "1")]
    by_name: BTreeMap<String, nnapi::Model>,
}

impl Nnapi {
    pub fn new(
        driver: &'static Driver,
        settings: Settings,
        performance: Performance,
        cache_folder: Option<PathBuf>,
    ) -> Self {
        Self { driver, settings, performance, cache_folder, had_trouble: false.into() }
    }

    /// Whether the device takes each operation.
    pub(super) fn supports(&self, model: nnapi::Model) -> Refusable<()> {
        let described: Vec<String> = model.operations.iter().map(|it| it.name().into()).collect();
        let invalid = |error: Error| {
            self.had_trouble.fetch_or(error.code() != Some(sys::BAD_DATA), Relaxed);
            format!("NNAPI refuses {} ({error})", described.join(", "))
        };
        let model = Model::new(self.driver, self.configured(model)).map_err(invalid)?;
        let Some(operation) = model.first_unsupported().map_err(invalid)? else { return Ok(()) };
        let first = model.source.operand(operation.inputs[0]);
        Err(format!(
            "the device does not support {} of {} {}",
            operation.name(),
            first.dtype(),
            show_shape(&first.dims)
        ))
    }

    /// What the caller chose overrides what the model came with.
    fn configured(&self, model: nnapi::Model) -> nnapi::Model {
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

    fn compiler(&self) -> Result<Box<dyn Compiler + '_>> {
        Ok(Box::new(self))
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

impl Compiler for &Nnapi {
    fn is_steady(&self) -> bool {
        !self.had_trouble.load(Relaxed)
    }

    fn accepts(&self, part: &Part) -> Refusable<()> {
        match part {
            Part::Graph(graph) => lower::lower(graph, self).map(drop).map_err(|(_, reason)| reason),
            Part::Nnapi(model) => self.supports(model.clone()),
        }
    }

    fn compile(&self, parts: &[Named], _: bool) -> std::result::Result<Bytes, Refusal> {
        let mut models = Models::default();
        for (index, Named { name, part, .. }) in parts.iter().enumerate() {
            let model = match part {
                Part::Graph(graph) => {
                    lower::lower(graph, self).map_err(|it| Refusal::of_step(index, it))?
                }
                Part::Nnapi(model) => model.clone(),
            };
            models.by_name.insert(name.clone(), model);
        }
        Ok(models.encode_to_vec().into())
    }
}
