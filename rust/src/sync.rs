//! Locks that a panic does not poison.
//!
//! They are the standard library's. `parking_lot` keeps all waiting threads in one table, which a
//! forked child inherits with entries of threads that it does not have.

pub use std::sync::atomic::AtomicBool;
pub use std::sync::{Condvar, MutexGuard};
use std::sync::{LockResult, PoisonError, TryLockError};

#[derive(Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

pub fn unpoisoned<T>(result: LockResult<T>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        unpoisoned(self.0.lock())
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Err(TryLockError::WouldBlock) => None,
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Ok(guard) => Some(guard),
        }
    }

    pub fn get_mut(&mut self) -> &mut T {
        unpoisoned(self.0.get_mut())
    }
}

impl<T> From<T> for Mutex<T> {
    fn from(value: T) -> Self {
        Self::new(value)
    }
}
