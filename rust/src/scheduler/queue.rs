//! A device's waiting requests, lane by lane, and the choice of the next one to run.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::Request;
use super::lane::{Loaded, Overflow};
use super::pace::{Pace, Run};
use super::worker::Crew;
use crate::backends::Load;
use crate::error::{Error, Result};
use crate::plan::Shapes;
use crate::process::PerProcess;

pub type LaneId = u64;

#[derive(Clone, Copy)]
pub struct Place {
    lane: LaneId,
    pub(super) turn: u64,
}

/// A request that a worker has taken.
pub struct Task {
    pub request: Arc<Request>,
    pub model: Arc<Loaded>,
    pub lane: LaneId,
    pub load: Load,
}

pub struct Queue {
    pub(super) state: Mutex<State>,
    /// Whether `ready` has a lane, for workers that spin without the lock.
    pub(super) has_work: AtomicBool,
    /// Workers that the device keeps busy, unless a lane asks for more.
    capacity: usize,
}

#[derive(Default)]
pub struct State {
    lanes: BTreeMap<LaneId, LaneState>,
    /// The lanes that have a request and room to run it. They take turns.
    ready: VecDeque<LaneId>,
    next_number: u64,
    stopped: bool,
    pub crew: Crew,
}

pub(super) struct LaneState {
    pub model: Arc<Loaded>,
    /// By their turn, like the next.
    pub requests: BTreeMap<u64, Arc<Request>>,
    /// Those that wait for their shapes to be compiled.
    pub parked: BTreeMap<u64, (Arc<Request>, Shapes)>,
    pub is_compiling: bool,
    running: usize,
    workers: usize,
    max_queue: usize,
    closing: bool,
    pace: Pace,
}

static QUEUES: PerProcess<Mutex<BTreeMap<&'static str, &'static Queue>>> = PerProcess::new();

/// Stops every queue for good and dismisses its workers. Tells whether any is still there.
pub fn stop_all() -> bool {
    let stop = |queue: &&Queue| {
        let mut state = queue.state.lock();
        state.stopped = true;
        queue.resize_crew(&mut state);
        state.crew.threads
    };
    QUEUES.get().lock().values().map(stop).sum::<usize>() > 0
}

impl LaneState {
    fn waiting(&self) -> usize {
        self.requests.len() + self.parked.len()
    }

    fn is_ready(&self) -> bool {
        !self.requests.is_empty() && self.running < self.workers
    }
}

impl Queue {
    pub fn of(device: &'static str, capacity: usize) -> &'static Self {
        let create = || {
            &*Box::leak(Box::new(Self {
                state: Mutex::default(),
                has_work: false.into(),
                capacity,
            }))
        };
        QUEUES.get().lock().entry(device).or_insert_with(create)
    }

    pub(super) fn open(&self, model: Arc<Loaded>, workers: usize, max_queue: usize) -> LaneId {
        let mut state = self.state.lock();
        let id = state.number();
        let lane = LaneState {
            model,
            requests: BTreeMap::new(),
            parked: BTreeMap::new(),
            is_compiling: false,
            running: 0,
            workers,
            max_queue,
            closing: false,
            pace: Pace::default(),
        };
        state.lanes.insert(id, lane);
        self.resize_crew(&mut state);
        id
    }

    pub fn admit(
        &'static self,
        id: LaneId,
        request: &Arc<Request>,
        overflow: Overflow,
    ) -> Result<()> {
        let mut state = self.state.lock();
        let lane = state.lanes.get(&id).filter(|lane| !lane.closing);
        let lane = lane.ok_or(Error::Closed("the session is closed"))?;
        if overflow == Overflow::Reject && lane.waiting() >= lane.max_queue {
            return Err(Error::Overloaded { limit: lane.max_queue });
        }
        let expected = lane.pace.expect(request.elements);
        let place = Place { lane: id, turn: state.number() };
        request.admission.get_or_init(|| (place, expected));
        self.update(&mut state, id, |lane| lane.requests.insert(place.turn, request.clone()));
        self.summon(state).inspect_err(|_| _ = self.withdraw(place))
    }

    /// Tells whether the request was still queued.
    pub fn withdraw(&self, place: Place) -> bool {
        let remove = |lane: &mut LaneState| {
            lane.requests.remove(&place.turn).or_else(|| Some(lane.parked.remove(&place.turn)?.0))
        };
        self.update(&mut self.state.lock(), place.lane, remove).flatten().is_some()
    }

    pub fn withdraw_all(&self, id: LaneId) -> impl Iterator<Item = Arc<Request>> {
        let take = |lane: &mut LaneState| {
            (std::mem::take(&mut lane.requests), std::mem::take(&mut lane.parked))
        };
        let (requests, parked) = self.update(&mut self.state.lock(), id, take).unwrap_or_default();
        requests.into_values().chain(parked.into_values().map(|(request, _)| request))
    }

    pub fn close(&self, id: LaneId) {
        self.update(&mut self.state.lock(), id, |lane| lane.closing = true);
    }

    pub(super) fn take(&self, state: &mut State) -> Option<Task> {
        let id = *state.ready.front().filter(|_| !state.stopped)?;
        let (expected, request, model) = self.update(state, id, |lane| {
            lane.running += 1;
            let (_, request) = lane.requests.pop_first().expect("a ready lane has a request");
            (lane.pace.expect(request.elements), request, lane.model.clone())
        })?;
        if state.ready.front() == Some(&id) {
            state.ready.rotate_left(1);
        }
        let crowded = state.crew.running > 0 || !state.ready.is_empty();
        Some(Task { request, model, lane: id, load: Load { crowded, expected } })
    }

    /// `run` is `None` for a task that was not run, or failed.
    pub(super) fn finish(&self, state: &mut State, id: LaneId, run: Option<Run>) {
        self.update(state, id, |lane| {
            lane.running -= 1;
            run.into_iter().for_each(|run| lane.pace.record(run));
        });
    }

    /// Every change to a lane goes through here, which keeps `ready` true and retires the lane.
    pub(super) fn update<T>(
        &self,
        state: &mut State,
        id: LaneId,
        change: impl FnOnce(&mut LaneState) -> T,
    ) -> Option<T> {
        let lane = state.lanes.get_mut(&id)?;
        let was_ready = lane.is_ready();
        let result = change(lane);
        if lane.is_ready() != was_ready {
            if was_ready {
                let position = state.ready.iter().position(|&other| other == id);
                state.ready.remove(position.expect("a ready lane is listed"));
            } else {
                state.ready.push_back(id);
            }
            self.has_work.store(!state.ready.is_empty(), Relaxed);
        }
        if lane.closing && lane.waiting() == 0 && lane.running == 0 {
            state.lanes.remove(&id);
            self.resize_crew(state);
        }
        Some(result)
    }

    fn resize_crew(&self, state: &mut State) {
        let wanted = state.lanes.values().map(|lane| lane.workers.max(self.capacity));
        state.crew.resize(wanted.max().filter(|_| !state.stopped).unwrap_or(0));
    }
}

impl State {
    /// How many requests wait in the next lane, and how long each should take.
    pub(super) fn backlog(&self) -> Option<(usize, Duration)> {
        let lane = &self.lanes[self.ready.front()?];
        let (_, newest) = lane.requests.last_key_value()?;
        Some((lane.requests.len(), lane.pace.expect(newest.elements)))
    }

    fn number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }
}
