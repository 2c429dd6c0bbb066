//! One thread that ends requests at their deadlines, whatever the devices and loops are doing.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Request, background};
use crate::error::{Error, Result};
use crate::process::PerProcess;

/// The thread looks this often whether any deadline is left, and ends if none is.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Deadlines {
    due: BTreeMap<(Instant, usize), Weak<Request>>,
    /// When the thread next looks; `None` if there is no thread.
    next_look: Option<Instant>,
}

static DEADLINES: PerProcess<(Mutex<Deadlines>, Condvar)> = PerProcess::new();

pub fn watch(request: &Arc<Request>, deadline: Instant) -> Result<()> {
    let (deadlines, earlier) = DEADLINES.get();
    let mut deadlines = deadlines.lock();
    if deadlines.next_look.is_none() {
        background::spawn("npuasync-timer", enforce)?;
    }
    deadlines.due.insert((deadline, Arc::as_ptr(request).addr()), Arc::downgrade(request));
    if deadlines.next_look.is_none_or(|next| deadline < next) {
        deadlines.next_look = Some(deadline);
        earlier.notify_one();
    }
    Ok(())
}

pub fn forget(request: &Request, deadline: Instant) {
    DEADLINES.get().0.lock().due.remove(&(deadline, std::ptr::from_ref(request).addr()));
}

fn enforce() {
    let (deadlines, earlier) = DEADLINES.get();
    let mut deadlines = deadlines.lock();
    while let Some(first) = deadlines.due.first_entry() {
        let (deadline, now) = (first.key().0, Instant::now());
        if deadline <= now {
            let request = first.remove();
            MutexGuard::unlocked(&mut deadlines, || {
                request.upgrade().map(|request| request.abort(Error::Timeout))
            });
        } else {
            let next_look = deadline.min(now + LONGEST_SLEEP);
            deadlines.next_look = Some(next_look);
            earlier.wait_until(&mut deadlines, next_look);
        }
    }
    deadlines.next_look = None;
}
