//! When to wait awake. Waking a thread takes tens of microseconds, more than a small model runs.

use std::time::{Duration, Instant};

use crate::process::cores;

/// The longest wait that is spent awake.
pub const BRIEF: Duration = Duration::from_micros(150);
const MOST_CHANCES_SKIPPED: u32 = 64;

/// Keeps spinning to where it pays: each wasted spin doubles the chances that are then let pass.
#[derive(Default)]
pub struct Backoff {
    penalty: u32,
    chances_to_skip: u32,
}

impl Backoff {
    pub fn allows(&mut self) -> bool {
        let allowed = self.chances_to_skip == 0;
        self.chances_to_skip = self.chances_to_skip.saturating_sub(1);
        allowed && cores() > 1
    }

    pub fn record(&mut self, paid: bool) {
        self.chances_to_skip = if paid { 0 } else { self.penalty };
        self.penalty = if paid { 0 } else { (2 * self.penalty + 1).min(MOST_CHANCES_SKIPPED) };
    }

    pub fn spin_until(&mut self, done: impl Fn() -> bool) -> bool {
        if !self.allows() {
            return false;
        }
        let end = Instant::now() + BRIEF;
        while !done() && Instant::now() < end {
            std::hint::spin_loop();
        }
        let paid = done();
        self.record(paid);
        paid
    }
}
