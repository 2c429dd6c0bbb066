//! How the requests of a batching lane arrive, which tells whether a batch is about to grow.

use std::time::{Duration, Instant};

/// Requests that are made in a row, as by `gather`, come closer together than a gap in this range.
const GAPS: (Duration, Duration) = (Duration::from_micros(8), Duration::from_micros(30));
/// A server spends about as long on a request, on a slow machine.
const CHEAP: Duration = Duration::from_micros(100);
/// So many spaced arrivals show a habit, rather than a caller that was interrupted.
const HABIT: u8 = 4;

pub struct Arrivals {
    latest: Option<Instant>,
    /// The least time that a request has taken of a run that it shared.
    cost: Duration,
    spaced: u8,
    /// Whether the last run was shared. A lone caller must not wait for company.
    pub were_batched: bool,
}

impl Default for Arrivals {
    fn default() -> Self {
        Self { latest: None, cost: Duration::MAX, spaced: 0, were_batched: false }
    }
}

impl Arrivals {
    /// Callers that resume in a burst hold their lane, so their pace is of no account.
    pub fn record(&mut self, time: Instant, is_in_burst: bool) {
        let is_spaced =
            self.latest.replace(time).is_none_or(|previous| time > previous + self.gap());
        self.spaced = match is_spaced && !is_in_burst {
            true => (self.spaced + 1).min(2 * HABIT),
            false => self.spaced.saturating_sub(2),
        };
    }

    pub fn note_run(&mut self, time: Duration, requests: usize) {
        if requests > 1 {
            self.cost = self.cost.min(time / requests as u32);
        }
    }

    pub fn are_cheap(&self) -> bool {
        self.cost < CHEAP
    }

    /// Where the engine is slow, so are the callers.
    fn gap(&self) -> Duration {
        (self.cost / 2).clamp(GAPS.0, GAPS.1)
    }

    /// Whether the callers do other work between two requests, as a server does.
    pub fn are_spaced(&self) -> bool {
        self.spaced >= HABIT
    }

    /// By when another would come, if requests are being made in a row right now.
    pub fn next_due(&self) -> Option<Instant> {
        let due = self.latest.filter(|_| self.were_batched && !self.are_spaced())? + self.gap();
        (due > Instant::now()).then_some(due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn are_spaced(request_micros: u64, gaps: &[u64]) -> bool {
        let (mut arrivals, mut time) = (Arrivals::default(), Instant::now());
        arrivals.note_run(Duration::from_micros(32 * request_micros), 32);
        for &gap in gaps.iter().cycle().take(8 * gaps.len()) {
            time += Duration::from_micros(gap);
            arrivals.record(time, false);
        }
        arrivals.are_spaced()
    }

    #[test]
    fn a_server_is_told_from_callers_in_a_row_on_fast_and_slow_machines() {
        assert!(are_spaced(16, &[10]) && are_spaced(48, &[30]));
        assert!(!are_spaced(8, &[300, 3, 3, 3]) && !are_spaced(24, &[900, 9, 9, 9]));
        assert!(!are_spaced(8, &[300, 4, 4, 50]), "an interruption is no habit");
    }
}
