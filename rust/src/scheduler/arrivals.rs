//! How the requests of a batching lane arrive, which tells whether a batch is about to grow.

use std::time::{Duration, Instant};

/// Requests that are made in a row, as by `gather`, come closer together than this.
const GAP: Duration = Duration::from_micros(8);

#[derive(Default)]
pub struct Arrivals {
    latest: Option<Instant>,
    /// Whether the callers do other work between two requests, as a server does.
    pub are_spaced: bool,
    /// Whether the last run was shared. A lone caller must not wait for company.
    pub were_batched: bool,
}

impl Arrivals {
    pub fn record(&mut self, time: Instant) {
        self.are_spaced = self.latest.replace(time).is_none_or(|previous| time > previous + GAP);
    }

    /// By when another would come, if requests are being made in a row right now.
    pub fn next_due(&self) -> Option<Instant> {
        let due = self.latest.filter(|_| self.were_batched)? + GAP;
        (due > Instant::now()).then_some(due)
    }
}
