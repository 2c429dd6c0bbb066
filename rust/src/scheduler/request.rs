//! One request: its inputs, and the handle by which its caller waits for it or gives it up.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::promise::Listeners;
use super::queue::{LaneId, Queue};
use super::timer::{self, Alarm};
use super::{Claim, Promise, Stats};
use crate::backends::Variables;
use crate::error::{Error, Result};
use crate::plan::{Extent, Fit};
use crate::sync::Mutex;
use crate::tensor::{DType, Strided, Tensor, TensorRef, Tensors};

pub type Inputs = SmallVec<Input, 1>;

pub enum Input {
    Copied(Tensor),
    /// The caller's own array, and the dtype that the model takes. Any packing is the worker's.
    Borrowed(Strided, DType),
    /// A buffer of the model's dtype.
    Claimed(Claim),
}

/// The memory of a request's caller, and copies of it.
#[derive(Default)]
pub struct Operands {
    pub inputs: Inputs,
    /// For each output, the buffer that it goes to. Empty if there is none.
    pub out: Vec<Option<Claim>>,
}

impl Input {
    /// Up to here a copy is cheaper than borrowing the array.
    pub const SMALL_BYTES: usize = 8 << 10;

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Copied(tensor) => tensor.view().shape,
            Self::Borrowed(array, _) => array.shape(),
            Self::Claimed(claim) => &claim.buffer().shape,
        }
    }

    /// Unless it is too large to compare with others.
    pub(super) fn content(&self) -> Option<&[u8]> {
        let Self::Copied(tensor) = self else { return None };
        Some(tensor.view().bytes).filter(|bytes| bytes.len() <= Self::SMALL_BYTES)
    }

    pub(super) fn pack(&mut self) -> Result<TensorRef<'_>> {
        if let Self::Borrowed(array, dtype) = self {
            // After cancelling, a caller may change the array under a running engine, which must
            // not find an index changed that it has already checked.
            let may_hold_indices = matches!(dtype, DType::I32 | DType::I64 | DType::Bool);
            if may_hold_indices || array.as_packed(*dtype).is_none() {
                *self = Self::Copied(array.pack(*dtype)?);
            }
        }
        Ok(match self {
            Self::Copied(tensor) => tensor.view(),
            Self::Borrowed(array, dtype) => array.as_packed(*dtype).expect("checked above"),
            Self::Claimed(claim) => claim.buffer().view(),
        })
    }
}

pub struct Request {
    pub promise: Promise<Tensors>,
    /// Dropped once no run needs them.
    pub(super) operands: Mutex<Operands>,
    /// In all the inputs.
    pub elements: usize,
    pub(super) queue: &'static Queue,
    pub(super) lane: LaneId,
    pub(super) turn: u64,
    pub(super) priority: i64,
    pub(super) submitted: Instant,
    pub(super) deadline: Option<Instant>,
    pub(super) admission: OnceLock<Admission>,
    /// `None` for one that runs alone and as it is.
    pub(super) fit: Option<Fit>,
    /// If it is split: its outputs, and how many of their rows are written.
    pub(super) joined: Option<Box<Mutex<(Tensors, usize)>>>,
    pub(super) variables: Option<Arc<Variables>>,
    pub stats: Arc<Stats>,
}

pub struct Admission {
    /// How long its model's runs took then.
    pub expected: Duration,
    /// Until when it may wait for a fuller batch.
    pub ripe_at: Option<Instant>,
}

impl Request {
    /// Ends the request with `error` unless it has ended. A queued one never reaches the driver;
    /// a running one keeps its inputs until the driver returns.
    pub fn abort(&self, error: Error) -> bool {
        if self.promise.signal().is_settled() {
            return false;
        }
        let was_queued = self.queue.withdraw(self);
        let release =
            || was_queued.then(|| self.operands.try_lock().map(|mut it| std::mem::take(&mut *it)));
        release();
        let (first, listeners) = self.post(Err(error));
        // A worker that was copying some of its rows may have missed that it has ended.
        if self.is_split() {
            release();
        }
        listeners.iter().for_each(|listener| listener.wake());
        first
    }

    /// For whoever has taken them, or pieces of them, from the queue.
    pub(super) fn end_all(ended: impl IntoIterator<Item = (Arc<Self>, Result<Tensors>)>) {
        let mut listeners = Listeners::new();
        for (request, outcome) in ended {
            if request.is_split() && outcome.is_err() {
                request.queue.withdraw(&request);
            }
            request.take_operands();
            listeners.extend(request.post(outcome).1);
        }
        listeners.iter().for_each(|listener| listener.wake());
    }

    fn post(&self, outcome: Result<Tensors>) -> (bool, Listeners) {
        self.promise.post(outcome, |outcome| self.stats.count(outcome))
    }

    /// Has `write` add so many rows to the outputs. Returns the outcome once there is one.
    pub(super) fn collect(
        &self,
        rows: usize,
        write: impl FnOnce(&mut Tensors) -> Result<()>,
    ) -> Option<Result<Tensors>> {
        let (mut joined, mut own) = (self.joined.as_ref().map(|it| it.lock()), Default::default());
        let (outputs, written) = joined.as_deref_mut().unwrap_or(&mut own);
        if self.promise.signal().is_settled() {
            return Some(Err(Error::Cancelled));
        } else if let Err(error) = write(outputs) {
            return Some(Err(error));
        }
        *written += rows;
        (*written == self.rows()).then(|| Ok(std::mem::take(outputs)))
    }

    pub(super) fn take_operands(&self) -> Operands {
        std::mem::take(&mut self.operands.lock())
    }

    pub(super) fn is_over(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now) || self.promise.signal().is_settled()
    }

    pub(super) fn is_split(&self) -> bool {
        self.joined.is_some()
    }

    pub(super) fn rows(&self) -> usize {
        self.fit.as_ref().map_or(1, |fit| fit.extent.rows)
    }

    pub(super) fn extent(&self) -> &Extent {
        &self.fit.as_ref().expect("it is batched").extent
    }

    pub(super) fn alarms(&self) -> impl Iterator<Item = (Instant, Alarm)> + use<> {
        let ripe_at = self.admission.get().and_then(|admission| admission.ripe_at);
        let alarms = [(self.deadline, Alarm::Deadline), (ripe_at, Alarm::Ripe)];
        alarms.into_iter().filter_map(|(time, alarm)| Some((time?, alarm)))
    }

    /// For work of its caller's thread.
    pub fn note_copy(&self, what: &str, times: (Instant, Instant)) {
        self.stats.trace([self.turn]).inspect(|it| it.record("copy", what.into(), times, None));
    }

    /// Unless it may wait for others first.
    pub fn expected_run_time(&self) -> Option<Duration> {
        self.admission.get().filter(|it| it.ripe_at.is_none()).map(|admission| admission.expected)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.alarms().for_each(|alarm| timer::forget(self, alarm));
    }
}
