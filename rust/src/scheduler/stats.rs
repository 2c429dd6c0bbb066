//! What a session has done so far.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hdrhistogram::Histogram;

use crate::error::{Error, Result};
use crate::sync::Mutex;
use crate::tensor::bytes_copied;
use crate::trace::{Context, Recorder};

/// Callers and workers each write their own cache line.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
pub struct Stats {
    records: Apart<Mutex<Records>>,
    copied_by_callers: Apart<AtomicU64>,
    /// Whether there is a recorder, so that asking takes no lock.
    is_profiled: AtomicBool,
    recorder: Mutex<Option<Arc<Recorder>>>,
}

#[derive(Clone, Default)]
pub struct Records {
    pub completed: u64,
    pub failed: u64,
    pub cancelled: u64,
    pub timed_out: u64,
    pub rejected: u64,
    pub invalid: u64,
    /// For each number of rows, the runs that had it.
    pub batch_sizes: BTreeMap<usize, u64>,
    pub queue_time: Times,
    pub execute_time: Times,
    pub bytes_copied: u64,
}

/// To within 1%.
#[derive(Clone)]
pub struct Times {
    nanoseconds: Histogram<u64>,
    pub total: Duration,
}

impl Default for Times {
    fn default() -> Self {
        Self { nanoseconds: Histogram::new(2).expect("a valid precision"), total: Duration::ZERO }
    }
}

impl Times {
    fn record(&mut self, time: Duration) {
        self.nanoseconds.record(time.as_nanos() as u64).expect("the histogram grows");
        self.total += time;
    }

    pub fn count(&self) -> u64 {
        self.nanoseconds.len()
    }

    pub fn quantile(&self, share: f64) -> Duration {
        match self.count() {
            0 => Duration::ZERO,
            _ => Duration::from_nanos(self.nanoseconds.value_at_quantile(share)),
        }
    }
}

impl Stats {
    pub(super) fn count<T>(&self, outcome: &Result<T>) {
        let records = &mut *self.records.0.lock();
        *match outcome {
            Ok(_) => &mut records.completed,
            Err(Error::Cancelled) => &mut records.cancelled,
            Err(Error::Timeout) => &mut records.timed_out,
            Err(_) => &mut records.failed,
        } += 1;
    }

    /// For a request that was never queued.
    pub fn count_refusal(&self, is_invalid: bool) {
        let records = &mut *self.records.0.lock();
        *if is_invalid { &mut records.invalid } else { &mut records.rejected } += 1;
    }

    pub(super) fn record_run(
        &self,
        rows: usize,
        waits: impl Iterator<Item = Duration>,
        time: Duration,
        bytes_copied: u64,
    ) {
        let mut records = self.records.0.lock();
        *records.batch_sizes.entry(rows).or_default() += 1;
        waits.for_each(|wait| records.queue_time.record(wait));
        records.execute_time.record(time);
        records.bytes_copied += bytes_copied;
    }

    /// For what a caller's thread does.
    pub fn counting_copies<T>(&self, work: impl FnOnce() -> T) -> T {
        let (before, result) = (bytes_copied(), work());
        self.copied_by_callers.0.fetch_add(bytes_copied() - before, Relaxed);
        result
    }

    /// Tells whether it has begun: there is one profile at a time.
    pub fn begin_profile(&self) -> bool {
        self.recorder.lock().get_or_insert_with(Recorder::start);
        !self.is_profiled.swap(true, Relaxed)
    }

    pub fn end_profile(&self) -> Option<Arc<Recorder>> {
        self.is_profiled.store(false, Relaxed);
        self.recorder.lock().take()
    }

    pub fn is_profiled(&self) -> bool {
        self.is_profiled.load(Relaxed)
    }

    /// During a profile, for work on these requests.
    pub fn trace(&self, requests: impl IntoIterator<Item = u64>) -> Option<Context> {
        let recorder = self.is_profiled().then(|| self.recorder.lock().clone())??;
        Some(Context(recorder, requests.into_iter().collect()))
    }

    pub fn snapshot(&self) -> Records {
        let mut records = self.records.0.lock().clone();
        records.bytes_copied += self.copied_by_callers.0.load(Relaxed);
        records
    }
}
