//! Handles are numbers that are never reused, so that a stale one is noticed.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use driver_control::numbers;
use parking_lot::{Mutex, MutexGuard};

use crate::{BAD_DATA, Outcome, UNEXPECTED_NULL, contract, ensure};

pub type Handle = usize;

pub trait Object: Any + Send + Sync {
    const KIND: &str;
}

type Objects = BTreeMap<Handle, Arc<dyn Any + Send + Sync>>;

/// With the last handle that was given out.
static LIVE: Mutex<(Handle, Objects)> = Mutex::new((0, BTreeMap::new()));

pub unsafe fn create<T: Object>(place: *mut Handle, object: T) -> Outcome {
    ensure(!place.is_null(), UNEXPECTED_NULL)?;
    let (last, objects) = &mut *LIVE.lock();
    *last += 16;
    objects.insert(*last, Arc::new(object));
    numbers().add(&format!("live.{}", T::KIND), 1);
    unsafe { crate::give(place, *last) }
}

pub fn get<T: Object>(handle: Handle) -> Outcome<Arc<T>> {
    ensure(handle != 0, UNEXPECTED_NULL)?;
    let object = LIVE.lock().1.get(&handle).cloned().and_then(|object| object.downcast().ok());
    contract(object.is_some(), "a handle is live and of the right kind").and(object.ok_or(BAD_DATA))
}

/// What was made from an object holds it.
pub fn free<T: Object>(handle: Handle) -> Outcome {
    let object = get::<T>(handle)?;
    LIVE.lock().1.remove(&handle);
    numbers().add(&format!("live.{}", T::KIND), -1);
    contract(
        Arc::strong_count(&object) == 1,
        &format!("a {} is freed after all that uses it", T::KIND),
    )
}

pub fn alone<T>(state: &Mutex<T>) -> Outcome<MutexGuard<'_, T>> {
    let guard = state.try_lock();
    contract(guard.is_some(), "one thread at a time builds an object").and(guard.ok_or(BAD_DATA))
}
