//! An NNRt device as the target of one session.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use bytes::Bytes;
use prost::Message;
use xxhash_rust::xxh3::xxh3_128;

use super::compilation::Compilation;
use super::compiler::Compiler;
use super::executable::Compiled;
use super::model::Model;
use super::{Driver, sys};
use crate::backends::{self, Accelerator, Allocator, Binary, Device, Executable, Performance};
use crate::error::{Error, Result};
use crate::graph::passes::Arithmetic;
use crate::sync::Mutex;

/// Exports hold them.
#[derive(Clone, Copy, Message)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Settings {
    #[prost(bool, tag = "1")]
    pub relax_fp16: bool,
    #[prost(int32, optional, tag = "2")]
    pub priority: Option<i32>,
}

pub struct Nnrt {
    pub(super) driver: &'static Driver,
    pub(super) settings: Settings,
    pub(super) performance: Performance,
    /// For the driver's own cache.
    cache_folder: Option<PathBuf>,
    /// The options that the device has refused.
    pub(super) refused: AtomicU8,
    /// What the last compile built, by its key, for the load that follows.
    pub(super) built: Mutex<HashMap<String, Compilation>>,
}

/// The binary of a build.
#[derive(Message)]
pub(super) struct Models {
    #[prost(btree_map = "string, bytes", tag = "1")]
    pub encoded: BTreeMap<String, Bytes>,
}

impl Nnrt {
    pub fn new(
        driver: &'static Driver,
        settings: Settings,
        performance: Performance,
        cache_folder: Option<PathBuf>,
    ) -> Self {
        Self {
            driver,
            settings,
            performance,
            cache_folder,
            refused: 0.into(),
            built: Mutex::default(),
        }
    }

    /// Covers all that goes into the compilation of an encoded model.
    pub(super) fn key(&self, encoded: &[u8]) -> String {
        let parts = (
            xxh3_128(encoded),
            self.target(),
            &self.driver.system_build,
            self.performance,
            self.settings.priority,
        );
        format!("{:032x}", xxh3_128(format!("{parts:?}").as_bytes()))
    }

    pub(super) fn build_cached(&self, model: &Model, key: &str) -> Result<Compilation> {
        self.build(model, self.cache_folder.as_ref().map(|folder| folder.join(key)))
    }
}

impl Accelerator for Nnrt {
    fn device(&self) -> &'static Device {
        &self.driver.device
    }

    fn allocator(&self) -> &'static dyn Allocator {
        self.driver
    }

    fn target(&self) -> String {
        format!("{}{}", self.device().id, if self.settings.relax_fp16 { ", relaxed" } else { "" })
    }

    fn arithmetic(&self) -> Arithmetic {
        Arithmetic {
            is_half: self.settings.relax_fp16,
            integer_limit: 1 << 31,
            fuses_slopes: false,
        }
    }

    /// The rest is left for a part's own outputs.
    fn most_taps(&self) -> usize {
        sys::MOST_OPERANDS / 2
    }

    fn compiler(&self) -> Result<Box<dyn backends::Compiler + '_>> {
        Ok(Box::new(Compiler::new(self)))
    }

    fn load(&self, binary: &Bytes, _: &str) -> Result<Box<dyn Binary>> {
        let damaged = |error| Error::Model(format!("the NNRt build is damaged: {error}"));
        let mut built = std::mem::take(&mut *self.built.lock());
        let load = |(name, encoded): (String, Bytes)| {
            let (key, model) = (self.key(&encoded), Model::decode(encoded).map_err(damaged)?);
            let compilation =
                built.remove(&key).map_or_else(|| self.build_cached(&model, &key), Ok)?;
            Ok((
                name,
                Arc::new(Compiled::new(self.driver, compilation, &model)?) as Arc<dyn Executable>,
            ))
        };
        let models = Models::decode(binary.clone()).map_err(damaged)?;
        Ok(Box::new(models.encoded.into_iter().map(load).collect::<Result<HashMap<_, _>>>()?))
    }
}
