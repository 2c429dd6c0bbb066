//! What a TFLite model keeps from one step of a stream to the next.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use crate::sync::Mutex;

/// By the index of the tensor, which is the same in every part and variant of a model.
type Values = BTreeMap<usize, Bytes>;

/// State that cannot be read out.
#[derive(Default)]
pub struct Hidden {
    /// How many have changed it.
    pub steps: u64,
    pub holder: Option<Box<dyn Any + Send>>,
}

/// The state of one step. The step before it is left as it was, so a failure changes nothing.
#[derive(Default)]
pub struct Variables {
    before: Values,
    after: Mutex<Values>,
    /// Counts from 1. Step 0 is the reset state.
    pub step: u64,
    pub hidden: Arc<Mutex<Hidden>>,
}

impl Variables {
    /// For the step after this one.
    pub fn next(&self) -> Self {
        let mut before = self.before.clone();
        before.extend(self.after.lock().clone());
        Self { before, after: Mutex::default(), step: self.step + 1, hidden: self.hidden.clone() }
    }

    /// `None` for one that is in its reset state.
    pub fn read(&self, tensor: usize) -> Option<Bytes> {
        self.after.lock().get(&tensor).or(self.before.get(&tensor)).cloned()
    }

    pub fn write(&self, tensor: usize, value: &[u8]) {
        self.after.lock().insert(tensor, Bytes::copy_from_slice(value));
    }

    /// Before the step is run again.
    pub fn rewind(&self) {
        self.after.lock().clear();
    }
}
