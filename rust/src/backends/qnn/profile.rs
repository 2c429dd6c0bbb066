//! The driver's own account of a run, node by node.

use std::ptr::{null, null_mut};
use std::time::Instant;

use super::sys::{self, Handle};
use super::{Driver, call};
use crate::backends::library::{c_slice, c_text};
use crate::error::Result;
use crate::{log, trace};

const DETAILED: u32 = 2;
const NODE: u32 = 404;
const CYCLES: u32 = 3;
/// Nodes lie under the total of the accelerator's cycles.
const MOST_LEVELS: usize = 3;

struct Profile(&'static Driver, Handle);

/// `execute` gets a profile's handle while spans are being recorded, and otherwise null.
pub fn traced(driver: &'static Driver, execute: impl FnOnce(Handle) -> Result<()>) -> Result<()> {
    let open = |context| Some((context, log::asking(|| Profile::create(driver)).ok()?));
    let Some((context, profile)) = trace::current().and_then(open) else {
        return execute(null_mut());
    };
    let started = Instant::now();
    execute(profile.1)?;
    let (time, mut nodes) = (started.elapsed(), Vec::new());
    profile.collect(None, MOST_LEVELS, &mut nodes).ok();
    // The driver gives no start times, so each node gets its share of the run, in order.
    let total = nodes.iter().map(|node| node.1).sum::<u64>().max(1) as f64;
    let (at, mut before) = (|done: u64| started + time.mul_f64(done as f64 / total), 0);
    for (name, value, is_cycles) in nodes {
        context.record("node", name, (at(before), at(before + value)), is_cycles.then_some(value));
        before += value;
    }
    Ok(())
}

impl Profile {
    fn create(driver: &'static Driver) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the backend is live.
        unsafe { call!(driver.api, profileCreate(driver.backend, DETAILED, &mut handle)) }?;
        Ok(Self(driver, handle))
    }

    fn collect(
        &self,
        parent: Option<u64>,
        levels: usize,
        nodes: &mut Vec<(String, u64, bool)>,
    ) -> Result<()> {
        let (api, mut events, mut count) = (self.0.api, null(), 0);
        // SAFETY: the events and their names belong to the profile, and are copied at once.
        unsafe {
            match parent {
                Some(event) => call!(api, profileGetSubEvents(event, &mut events, &mut count)),
                None => call!(api, profileGetEvents(self.1, &mut events, &mut count)),
            }?;
            for event in c_slice(events, count as usize).to_owned() {
                let mut data = sys::ProfileEvent { kind: 0, unit: 0, value: 0, name: null() };
                call!(api, profileGetEventData(event, &mut data))?;
                if data.kind == NODE {
                    let name = c_text(data.name).replace(" (cycles)", "");
                    nodes.push((name, data.value, data.unit == CYCLES));
                } else if levels > 1 {
                    self.collect(Some(event), levels - 1, nodes)?;
                }
            }
        }
        Ok(())
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        // SAFETY: its run has ended. A failure is in the log.
        unsafe { call!(self.0.api, profileFree(self.1)) }.ok();
    }
}
