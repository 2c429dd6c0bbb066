//! Votes for the HTP's clocks. The highest one that is cast counts.

use std::collections::BTreeMap;
use std::ptr::null;
use std::sync::{Arc, Weak};

use super::{Driver, Unit, call, sys};
use crate::backends::Performance;
use crate::error::Result;
use crate::sync::Mutex;

const PERFORMANCE_MODE: u32 = 0x10;

/// One session's wish.
pub struct Voter {
    driver: &'static Driver,
    choice: Mutex<(Performance, Option<Arc<Vote>>)>,
}

/// Withdrawn on drop. Sessions of one mode share one, as a driver has few ids to give.
struct Vote {
    functions: &'static sys::Infrastructure,
    id: u32,
    /// `Driver::restarts` when it was cast.
    restarts: u64,
}

impl Voter {
    pub fn new(driver: &'static Driver, performance: Performance) -> Self {
        Self { driver, choice: (performance, Vote::cast(driver, performance)).into() }
    }

    /// With `None` it keeps its mode, and only replaces a vote that a restart has wiped out.
    pub fn vote(&self, performance: Option<Performance>) {
        let mut choice = self.choice.lock();
        let performance = performance.unwrap_or(choice.0);
        *choice = (performance, Vote::cast(self.driver, performance));
    }
}

impl Vote {
    /// `None` where the device takes no vote. That costs only speed or power, and is in the log.
    fn cast(driver: &'static Driver, performance: Performance) -> Option<Arc<Self>> {
        static CAST: Mutex<BTreeMap<(usize, Performance), Weak<Vote>>> =
            Mutex::new(BTreeMap::new());
        if driver.device.id != Unit::Htp.device_id() {
            return None;
        }
        let mut cast = CAST.lock();
        let shared = cast.entry((std::ptr::from_ref(driver).addr(), performance)).or_default();
        let standing = shared.upgrade().filter(|vote| vote.restarts == driver.restarts());
        let vote = standing.or_else(|| Self::create(driver, performance).ok()?.map(Arc::new))?;
        *shared = Arc::downgrade(&vote);
        Some(vote)
    }

    fn create(driver: &Driver, performance: Performance) -> Result<Option<Self>> {
        // Whether the clocks may scale, how many microseconds waking may take, and the voltage.
        let (scales, latency, corner) = match performance {
            Performance::LowPower => (true, 1000, sys::CORNER_SVS),
            Performance::Balanced => (true, 1000, sys::CORNER_NOMINAL_PLUS),
            Performance::Sustained => (false, 100, sys::CORNER_TURBO),
            Performance::Burst => (false, 40, sys::CORNER_MAX),
        };
        let (mut functions, mut id) = (null(), 0);
        // SAFETY: the functions live as long as the backend, and the config outlives its call.
        unsafe {
            call!(driver.api, deviceGetInfrastructure(&mut functions))?;
            let Some(functions) = functions.as_ref().filter(|it| it.kind == 0) else {
                return Ok(None);
            };
            call!(functions, createPowerConfigId(0, 0, &mut id))?;
            let vote = Self { functions, id, restarts: driver.restarts() };
            let config = sys::PowerConfig {
                option: 1,
                id,
                scaling: [1, scales.into()],
                mode: PERFORMANCE_MODE,
                sleep_latency: [1, latency],
                sleep_disabled: [0, 0],
                bus: [1, corner, corner, corner],
                core: [1, corner, corner, corner],
            };
            call!(functions, setPowerConfig(id, [&raw const config, null()].as_ptr()))?;
            Ok(Some(vote))
        }
    }
}

impl Drop for Vote {
    fn drop(&mut self) {
        // SAFETY: the id is ours. A failure is in the log.
        unsafe { call!(self.functions, destroyPowerConfigId(self.id)) }.ok();
    }
}
