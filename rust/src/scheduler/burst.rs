//! Callers that get their answers together tend to come back together.
//!
//! While a thread resumes them, their lane is held, so that the first to return does not run as a
//! batch of one. A hold ends with the burst, or when a worker has finished a run or dozed in vain.

use std::cell::RefCell;

use super::queue::{LaneId, Queue, State};

thread_local! {
    /// During a burst, the queues in which it holds a lane.
    static HELD: RefCell<Option<Vec<&'static Queue>>> = const { RefCell::new(None) };
}

pub fn in_burst<T>(resume: impl FnOnce() -> T) -> T {
    let outer = HELD.replace(Some(Vec::new()));
    let result = resume();
    for queue in HELD.replace(outer).into_iter().flatten() {
        let mut state = queue.state.lock();
        queue.release(&mut state);
        // A lane is held only while the device has a worker.
        queue.summon(state).ok();
    }
    result
}

pub fn is_in_burst() -> bool {
    HELD.with_borrow(Option::is_some)
}

impl Queue {
    /// Tells whether the lane is to be held from now on.
    pub(super) fn hold(&'static self, state: &mut State, id: LaneId) -> bool {
        let note = |queues: &mut Option<Vec<_>>| queues.as_mut().map(|queues| queues.push(self));
        let holds = state.crew.will_look()
            && !state.held.contains(&id)
            && HELD.with_borrow_mut(note).is_some();
        state.held.extend(holds.then_some(id));
        state.had_burst |= holds;
        holds
    }

    pub(super) fn release(&self, state: &mut State) {
        while let Some(id) = state.held.pop() {
            self.update(state, id, |lane| lane.is_held = false);
        }
    }
}
