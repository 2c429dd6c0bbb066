//! Checked handles and pointers. A handle is a number that is never reused, so that a stale one is
//! noticed.

pub mod engine;

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;

use driver_control::numbers;
use parking_lot::{Mutex, MutexGuard};

pub type Handle = usize;
/// The error is a result code.
pub type Outcome<T = ()> = Result<T, c_int>;

pub trait Object: Any + Send + Sync {
    const KIND: &str;
}

type Objects = BTreeMap<Handle, Arc<dyn Any + Send + Sync>>;

/// With the last handle that was given out.
static LIVE: Mutex<(Handle, Objects)> = Mutex::new((0, BTreeMap::new()));

pub fn ensure(holds: bool, code: c_int) -> Outcome {
    holds.then_some(()).ok_or(code)
}

pub fn register<T: Object>(object: T) -> Handle {
    let (last, objects) = &mut *LIVE.lock();
    *last += 16;
    objects.insert(*last, Arc::new(object));
    numbers().add(&format!("live.{}", T::KIND), 1);
    *last
}

/// With a vendor's codes for a null pointer, and for any other bad argument.
pub struct Checks<const NULL: c_int, const INVALID: c_int>;

impl<const NULL: c_int, const INVALID: c_int> Checks<NULL, INVALID> {
    /// For a rule that the real library does not check.
    pub fn contract(holds: bool, rule: &str) -> Outcome {
        if !holds {
            eprintln!("simulator: broken rule: {rule}");
            numbers().add("violations", 1);
        }
        ensure(holds, INVALID)
    }

    pub fn get<T: Object>(handle: Handle) -> Outcome<Arc<T>> {
        ensure(handle != 0, NULL)?;
        let object = LIVE.lock().1.get(&handle).cloned().and_then(|object| object.downcast().ok());
        Self::contract(object.is_some(), "a handle is live and of the right kind")
            .and(object.ok_or(INVALID))
    }

    /// What was made from an object holds it.
    pub fn free<T: Object>(handle: Handle) -> Outcome {
        let object = Self::get::<T>(handle)?;
        LIVE.lock().1.remove(&handle);
        numbers().add(&format!("live.{}", T::KIND), -1);
        Self::contract(
            Arc::strong_count(&object) == 1,
            &format!("a {} is freed after all that uses it", T::KIND),
        )
    }

    pub fn alone<T>(state: &Mutex<T>) -> Outcome<MutexGuard<'_, T>> {
        let guard = state.try_lock();
        Self::contract(guard.is_some(), "one thread at a time uses an object")
            .and(guard.ok_or(INVALID))
    }

    /// The address must be null exactly if the count is 0.
    ///
    /// # Safety
    /// Otherwise it must point to that many values.
    pub unsafe fn list<'a, T>(start: *const T, count: usize) -> Outcome<&'a [T]> {
        match (start.is_null(), count) {
            (true, 0) => Ok(&[]),
            (true, _) => Err(NULL),
            (false, 0) => Err(INVALID),
            // SAFETY: by the contract above.
            (false, _) => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
        }
    }

    /// # Safety
    /// The place must be null or writable.
    pub unsafe fn give<T>(place: *mut T, value: T) -> Outcome {
        // SAFETY: by the contract above.
        ensure(!place.is_null(), NULL).map(|()| unsafe { place.write(value) })
    }

    /// # Safety
    /// As for `give`.
    pub unsafe fn create<T: Object>(place: *mut Handle, object: T) -> Outcome {
        // SAFETY: by the contract above.
        ensure(!place.is_null(), NULL).and_then(|()| unsafe { Self::give(place, register(object)) })
    }
}
