//! One thread that ends requests at their deadlines, whatever the devices and loops are doing. It
//! also ends their wait for a fuller batch.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Request;
use crate::error::{Error, Result};
use crate::process::{PerProcess, threads};
use crate::sync::{Condvar, Mutex, unpoisoned};

/// The thread looks this often whether any alarm is left, and ends if none is.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Alarm {
    Deadline,
    Ripe,
}

#[derive(Default)]
struct Timer {
    due: BTreeMap<(Instant, usize, Alarm), Weak<Request>>,
    /// When the thread next looks; `None` if there is no thread.
    next_look: Option<Instant>,
}

static TIMER: PerProcess<(Mutex<Timer>, Condvar)> = PerProcess::new();

pub fn set(request: &Arc<Request>, (time, alarm): (Instant, Alarm)) -> Result<()> {
    let (timer, earlier) = TIMER.get();
    let mut timer = timer.lock();
    if timer.next_look.is_none() {
        threads::spawn("npuasync-timer", ring)?;
    }
    timer.due.insert((time, Arc::as_ptr(request).addr(), alarm), Arc::downgrade(request));
    if timer.next_look.is_none_or(|next| time < next) {
        timer.next_look = Some(time);
        earlier.notify_one();
    }
    Ok(())
}

pub fn forget(request: &Request, (time, alarm): (Instant, Alarm)) {
    TIMER.get().0.lock().due.remove(&(time, std::ptr::from_ref(request).addr(), alarm));
}

fn ring() {
    let (shared, earlier) = TIMER.get();
    let mut timer = shared.lock();
    while let Some(first) = timer.due.first_entry() {
        let (&(time, _, alarm), now) = (first.key(), Instant::now());
        if time <= now {
            let request = first.remove();
            drop(timer);
            match (request.upgrade(), alarm) {
                (Some(request), Alarm::Deadline) => _ = request.abort(Error::Timeout),
                (Some(request), Alarm::Ripe) => request.queue.ripen(&request),
                (None, _) => {}
            }
            timer = shared.lock();
        } else {
            let next_look = time.min(now + LONGEST_SLEEP);
            timer.next_look = Some(next_look);
            timer = unpoisoned(earlier.wait_timeout(timer, next_look - now)).0;
        }
    }
    timer.next_look = None;
}
