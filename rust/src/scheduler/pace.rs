//! How long a model's next run will take, judged by its last ones.

use std::time::Duration;

/// Stands in for the runs that a new model has not had yet.
const UNKNOWN: Run = Run { time: Duration::from_millis(1), elements: usize::MAX };

const WAKING: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub struct Run {
    pub time: Duration,
    /// In all its inputs.
    pub elements: usize,
}

/// The latest runs, newest first.
pub struct Pace([Run; 3]);

impl Default for Pace {
    fn default() -> Self {
        Self([UNKNOWN; 3])
    }
}

impl Pace {
    pub fn record(&mut self, run: Run) {
        self.0 = [run, self.0[0], self.0[1]];
    }

    /// The median, since a run whose worker lost its core says nothing of the next. A larger
    /// request is taken to be as much slower.
    pub fn expect(&self, elements: usize) -> Duration {
        let [a, b, c] = self.0.map(|run| match elements / run.elements.max(1) {
            0 | 1 => run.time,
            times => run.time * u32::try_from(times).unwrap_or(u32::MAX),
        });
        a.clamp(b.min(c), b.max(c))
    }

    /// How long before its deadline a run should start, as runs vary and threads wake late.
    pub fn lead(&self, elements: usize) -> Duration {
        self.expect(elements).mul_f32(1.5) + WAKING
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_run_is_ignored_and_a_large_request_is_not() {
        let mut pace = Pace::default();
        for micros in [4, 900, 5] {
            pace.record(Run { time: Duration::from_micros(micros), elements: 64 });
        }
        let expected = [1, 64, 6400].map(|elements| pace.expect(elements).as_micros());
        assert_eq!(expected, [5, 5, 500]);
    }
}
