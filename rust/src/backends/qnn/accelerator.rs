//! A QNN unit as the target of one session.

use std::sync::Arc;

use bytes::Bytes;

use super::compiler::Compiler;
use super::{Compiled, Context, Driver, Libraries, Unit, Voter};
use crate::backends::{self, Accelerator, Allocator, Binary, Device, Executable, Performance};
use crate::error::Result;
use crate::graph::passes::Arithmetic;

pub(super) const ARITHMETIC: Arithmetic =
    Arithmetic { is_half: true, integer_limit: 1 << 31, fuses_slopes: true };

pub struct Qnn {
    driver: &'static Driver,
    libraries: Libraries,
    unit: Unit,
    soc_model: Option<u32>,
    voter: Voter,
}

impl Qnn {
    pub fn open(
        libraries: &Libraries,
        unit: Unit,
        soc_model: Option<u32>,
        performance: Performance,
    ) -> Result<Self> {
        let driver = Driver::open(libraries, unit)?;
        driver.check_chip(soc_model)?;
        Ok(Self {
            driver,
            libraries: libraries.clone(),
            unit,
            soc_model,
            voter: Voter::new(driver, performance),
        })
    }
}

impl Accelerator for Qnn {
    fn device(&self) -> &'static Device {
        &self.driver.device
    }

    fn allocator(&self) -> &'static dyn Allocator {
        self.driver
    }

    fn target(&self) -> String {
        let Device { id, version, .. } = self.device();
        format!("{id} {version} SoC {}", self.driver.chip(self.soc_model))
    }

    fn arithmetic(&self) -> Arithmetic {
        ARITHMETIC
    }

    fn shares_weights(&self) -> bool {
        self.driver.shares_weights
    }

    fn set_performance(&self, performance: Performance) -> bool {
        self.voter.vote(Some(performance));
        true
    }

    fn compiler(&self) -> Result<Box<dyn backends::Compiler + '_>> {
        Ok(Box::new(Compiler::open(self.driver, self.soc_model)?))
    }

    fn load(&self, binary: &Bytes, id: &str) -> Result<Box<dyn Binary>> {
        self.voter.vote(None);
        Ok(Box::new(Context::load_known(&self.libraries, binary, id.as_bytes(), Some(self.unit))?))
    }
}

impl Binary for Arc<Context> {
    fn part(&self, name: &str) -> Option<Result<Arc<dyn Executable>>> {
        let index = self.graph_names().iter().position(|other| other == name)?;
        Some(Compiled::retrieve(self, index).map(|graph| Arc::new(graph) as _))
    }
}
