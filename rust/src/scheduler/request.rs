//! One request: its inputs, and the handle by which its caller waits for it or gives it up.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::queue::{Place, Queue};
use super::{Promise, deadlines};
use crate::error::{Error, Result};
use crate::tensor::{DType, Strided, Tensor, TensorRef, Tensors};

pub type Inputs = SmallVec<[Input; 1]>;

pub enum Input {
    Copied(Tensor),
    /// The caller's own array, and the dtype that the model takes. Any packing is the worker's.
    Borrowed(Strided, DType),
}

impl Input {
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Copied(tensor) => tensor.view().shape,
            Self::Borrowed(array, _) => array.shape(),
        }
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
        })
    }
}

pub struct Request {
    pub promise: Promise<Tensors>,
    /// Taken by whoever takes the request from the queue.
    pub(super) inputs: Mutex<Inputs>,
    /// In all the inputs.
    pub(super) elements: usize,
    pub(super) queue: &'static Queue,
    pub(super) deadline: Option<Instant>,
    /// Where it was queued, and how long its model's runs took then.
    pub(super) admission: OnceLock<(Place, Duration)>,
}

impl Request {
    /// Ends the request with `error` unless it has ended. A queued one never reaches the driver;
    /// a running one keeps its inputs until the driver returns.
    pub fn abort(&self, error: Error) -> bool {
        if self.promise.signal().is_settled() {
            return false;
        }
        if self.admission.get().is_some_and(|&(place, _)| self.queue.withdraw(place)) {
            self.take_inputs();
        }
        self.promise.settle(Err(error))
    }

    pub(super) fn take_inputs(&self) -> Inputs {
        std::mem::take(&mut self.inputs.lock())
    }

    pub fn expected_run_time(&self) -> Option<Duration> {
        self.admission.get().map(|admission| admission.1)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(deadline) = self.deadline {
            deadlines::forget(self, deadline);
        }
    }
}
