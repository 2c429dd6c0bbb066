//! A device's waiting requests, lane by lane, and the choice of the next one to run.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::Request;
use super::arrivals::Arrivals;
use super::burst::is_in_burst;
use super::lane::{Limits, Loaded, Overflow};
use super::line::{Line, Piece, Pieces};
use super::pace::{Pace, Run};
use super::request::Admission;
use super::worker::Crew;
use crate::backends::Load;
use crate::error::{Error, Result};
use crate::process::{PerProcess, cores};
use crate::sync::Mutex;
use crate::tensor::Shapes;

/// So many batches or short runs may be alone before the load counts as gone.
const LULL: u8 = 8;
const SHORT: Duration = Duration::from_micros(500);
/// A lane's batches were once cheap, but larger requests have come if its runs take this long.
const LONG: Duration = Duration::from_millis(3);

pub const CLOSED: Error = Error::Closed("the session is closed");

pub type LaneId = u64;
/// Of a ready lane: the priority of its first request, and its turn among equals.
type Standing = (Reverse<i64>, u64);

/// A batch that a worker has taken.
pub struct Task {
    pub pieces: Pieces,
    pub model: Arc<Loaded>,
    pub lane: LaneId,
    pub load: Load<'static>,
    pub follows_burst: bool,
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
    /// The lanes that have a batch and room to run it.
    ready: BTreeSet<(Standing, LaneId)>,
    pub held: Vec<LaneId>,
    /// Whether one was held since the last task was taken.
    pub had_burst: bool,
    /// How many in a row had the device to themselves.
    lone_tasks: u8,
    next_number: u64,
    stopped: bool,
    pub crew: Crew,
}

pub(super) struct LaneState {
    pub model: Arc<Loaded>,
    pub line: Line,
    /// Those that wait for their shapes to be compiled, by their turn and first row.
    pub parked: BTreeMap<(u64, usize), (Piece, Shapes)>,
    pub is_compiling: bool,
    pub is_held: bool,
    /// Batches, and the requests in them.
    running: (usize, usize),
    /// The rows of a full batch.
    capacity: usize,
    max_wait: Duration,
    standing: Option<Standing>,
    workers: usize,
    limits: Limits,
    closing: bool,
    pace: Pace,
    arrivals: Arrivals,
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
        self.line.len() + self.parked.len()
    }

    /// Where batches are cheap, their sizes say little of their times, and all count as short.
    fn is_short(&self, expected: Duration) -> bool {
        expected < SHORT || (self.arrivals.are_cheap() && self.pace.expect(0) < LONG)
    }

    /// The priority of its next batch, if that can run now.
    fn urgency(&self) -> Option<Reverse<i64>> {
        let is_due = (self.line.ripe > 0 && !self.is_held)
            || self.line.rows >= self.capacity
            || self.closing;
        self.line.urgency().filter(|_| is_due && self.running.0 < self.workers)
    }

    fn admission(&self, request: &Request) -> Admission {
        let may_wait = !self.max_wait.is_zero()
            && request.fit.as_ref().is_some_and(|fit| fit.extent.rows < fit.limit);
        let ripe_at = may_wait.then(|| {
            let (waited, lead) =
                (request.submitted + self.max_wait, 2 * self.pace.lead(request.elements));
            let last_chance =
                |deadline: Instant| deadline.checked_sub(lead).unwrap_or(request.submitted);
            request.deadline.map_or(waited, |deadline| last_chance(deadline).min(waited))
        });
        Admission { expected: self.pace.expect(request.elements), ripe_at }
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

    pub(super) fn open(&self, model: Arc<Loaded>, workers: usize, limits: Limits) -> LaneId {
        let mut state = self.state.lock();
        let id = state.number();
        let lane = LaneState {
            capacity: model.plan().batcher.as_ref().map_or(1, |batcher| batcher.capacity()),
            max_wait: model.plan().batcher.as_ref().map_or(Duration::ZERO, |it| it.max_wait),
            model,
            line: Line::default(),
            parked: BTreeMap::new(),
            is_compiling: false,
            is_held: false,
            running: (0, 0),
            standing: None,
            workers,
            limits,
            closing: false,
            pace: Pace::default(),
            arrivals: Arrivals::default(),
        };
        state.lanes.insert(id, lane);
        self.fit_workers(&mut state, id);
        id
    }

    /// With two workers, one request of a split model has the CPU while another has the device.
    pub(super) fn fit_workers(&self, state: &mut State, id: LaneId) {
        self.update(state, id, |lane| {
            if lane.limits.workers.is_none() && lane.model.plan().status.is_split() {
                lane.workers = lane.workers.max(cores().min(2));
            }
        });
        self.resize_crew(state);
    }

    pub fn admit(&'static self, request: &Arc<Request>, overflow: Overflow) -> Result<()> {
        let mut state = self.state.lock();
        let can_share = request.fit.as_ref().is_some_and(|fit| fit.limit > 1);
        let holds = can_share && self.hold(&mut state, request.lane);
        let admit = |lane: &mut LaneState| {
            lane.is_held |= holds;
            if can_share {
                lane.arrivals.record(request.submitted, is_in_burst());
            }
            if lane.closing {
                return Err(CLOSED);
            } else if overflow == Overflow::Reject && lane.waiting() >= lane.limits.max_queue {
                return Err(Error::Overloaded { limit: lane.limits.max_queue });
            }
            let is_ripe =
                request.admission.get_or_init(|| lane.admission(request)).ripe_at.is_none();
            lane.line.insert(Piece::whole(request.clone(), is_ripe));
            Ok(())
        };
        self.update(&mut state, request.lane, admit).unwrap_or(Err(CLOSED))?;
        self.summon(state).inspect_err(|_| _ = self.withdraw(request))
    }

    /// Ends its wait for a fuller batch.
    pub fn ripen(&'static self, request: &Request) {
        let mut state = self.state.lock();
        self.update(&mut state, request.lane, |lane| {
            for mut piece in lane.line.withdraw(request) {
                piece.is_ripe = true;
                lane.line.insert(piece);
            }
        });
        if let Err(no_worker) = self.summon(state) {
            request.abort(no_worker);
        }
    }

    /// Tells whether any of the request was still queued.
    pub fn withdraw(&self, request: &Request) -> bool {
        let remove = |lane: &mut LaneState| {
            let pieces = (request.turn, 0)..=(request.turn, usize::MAX);
            lane.parked.extract_if(pieces, |_, _| true).count() + lane.line.withdraw(request).len()
        };
        self.update(&mut self.state.lock(), request.lane, remove).is_some_and(|count| count > 0)
    }

    pub fn end_queued(&self, id: LaneId, error: &Error) {
        let take = |lane: &mut LaneState| {
            (std::mem::take(&mut lane.line), std::mem::take(&mut lane.parked))
        };
        let (line, parked) = self.update(&mut self.state.lock(), id, take).unwrap_or_default();
        let pieces = line.into_pieces().chain(parked.into_values().map(|(piece, _)| piece));
        Request::end_all(pieces.map(|piece| (piece.request, Err(error.clone()))));
    }

    /// What waits for a fuller batch goes now.
    pub fn close(&'static self, id: LaneId) {
        let mut state = self.state.lock();
        self.update(&mut state, id, |lane| lane.closing = true);
        if let Err(no_worker) = self.summon(state) {
            self.end_queued(id, &no_worker);
        }
    }

    pub fn depth(&self, id: LaneId) -> (usize, usize) {
        self.state.lock().lanes.get(&id).map_or((0, 0), |lane| (lane.waiting(), lane.running.1))
    }

    pub(super) fn take(&self, state: &mut State) -> Option<Task> {
        let (_, id) = (!state.stopped).then(|| state.ready.pop_first()).flatten()?;
        let (expected, pieces, model) = self.update(state, id, |lane| {
            let pieces = lane.line.take(lane.model.plan().batcher.as_deref(), &lane.pace);
            lane.arrivals.were_batched = pieces.len() > 1;
            // It goes behind the other lanes of its priority.
            (lane.standing, lane.running) =
                (None, (lane.running.0 + 1, lane.running.1 + pieces.len()));
            (lane.pace.expect(pieces.iter().map(Piece::elements).sum()), pieces, lane.model.clone())
        })?;
        let crowded = state.note_crowding(id, pieces.len() > 1, expected);
        let load =
            Load { crowded, expected, submitted: Some(pieces[0].request.submitted), ..Load::ALONE };
        Some(Task {
            pieces,
            model,
            lane: id,
            load,
            follows_burst: std::mem::take(&mut state.had_burst),
        })
    }

    /// `run` is `None` for a task that was not run, or failed.
    pub(super) fn finish(&self, state: &mut State, id: LaneId, pieces: usize, run: Option<Run>) {
        self.update(state, id, |lane| {
            lane.running = (lane.running.0 - 1, lane.running.1 - pieces);
            if let Some(run) = run {
                lane.pace.record(run);
                lane.arrivals.note_run(run.time, pieces);
            }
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
        let result = change(lane);
        let (before, urgency) = (lane.standing, lane.urgency());
        if before.map(|(urgency, _)| urgency) != urgency {
            state.next_number += 1;
            let turn = before.map_or(state.next_number, |(_, turn)| turn);
            lane.standing = urgency.map(|urgency| (urgency, turn));
            before.map(|standing| state.ready.remove(&(standing, id)));
            state.ready.extend(lane.standing.map(|standing| (standing, id)));
        }
        if self.has_work.load(Relaxed) == state.ready.is_empty() {
            self.has_work.store(!state.ready.is_empty(), Relaxed);
        }
        if lane.closing && lane.waiting() == 0 && lane.running.0 == 0 {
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
    /// How many batches wait in the next lane, and how long each should take.
    pub(super) fn backlog(&self) -> Option<(usize, Duration)> {
        let lane = self.next_lane()?;
        let newest = lane.line.last()?.elements();
        Some((lane.line.rows.div_ceil(lane.capacity), lane.pace.expect(newest)))
    }

    /// Whether the next lane's rows had better wait for its short batch to end. Small batches
    /// cost far more for each row, on a core that busy callers need.
    pub(super) fn is_filling(&self) -> bool {
        self.next_lane().is_some_and(|lane| {
            let is_behind_a_run = lane.running.0 > 0 && lane.is_short(self.crew.running_time);
            is_behind_a_run && lane.arrivals.are_spaced() && lane.line.rows < lane.capacity
        })
    }

    /// By when the next batch would grow, if it is growing right now. A burst has had its time.
    pub(super) fn next_arrival(&self) -> Option<Instant> {
        let can_grow = |lane: &&LaneState| lane.line.rows < lane.capacity && !self.had_burst;
        self.next_lane().filter(can_grow)?.arrivals.next_due()
    }

    fn next_lane(&self) -> Option<&LaneState> {
        self.ready.first().map(|(_, id)| &self.lanes[id])
    }

    /// Tells whether the task that was just taken should keep to one core.
    fn note_crowding(&mut self, id: LaneId, is_batch: bool, expected: Duration) -> bool {
        let lane = &self.lanes[&id];
        let is_short = lane.is_short(expected);
        let has_company = self.crew.running > 0 || !self.ready.is_empty();
        let has_busy_callers = is_batch && is_short && lane.arrivals.are_spaced();
        self.lone_tasks =
            if has_company || has_busy_callers { 0 } else { self.lone_tasks.saturating_add(1) };
        // Between batches or short runs, their callers need the core that seems free.
        if is_batch || is_short { self.lone_tasks <= LULL } else { has_company }
    }

    fn number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }
}
