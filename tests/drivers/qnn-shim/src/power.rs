//! Votes for the HTP's clocks.

use std::sync::OnceLock;

use driver_control::numbers;

use crate::backend::HEADER_WORDS;
use crate::{Pointer, Provider, Status, count_handle, intercept, member};

pub fn watch(provider: &mut Provider) {
    intercept!(provider[HEADER_WORDS + 39] = deviceGetInfrastructure(out: *mut *const [usize; 5]) |forward| {
        static WATCHED: OnceLock<usize> = OnceLock::new();
        let status = forward();
        *out = *WATCHED.get_or_init(|| watched(**out)) as *const _;
        status
    });
}

/// The address of a table like `real`.
fn watched(real: [usize; 5]) -> usize {
    let table = Provider(real.to_vec().leak());
    intercept!(table[1] = createPowerConfigId(device: u32, core: u32, out: Pointer)
        |forward| count_handle("vote", 1, forward()));
    intercept!(table[2] = destroyPowerConfigId(id: u32) |forward| count_handle("vote", -1, forward()));
    intercept!(table[3] = setPowerConfig(id: u32, configs: *const Pointer) |forward| {
        numbers().set("corner", (*member::<u32>(*configs, 60)).into());
        forward()
    });
    table.0.as_ptr().expose_provenance()
}
