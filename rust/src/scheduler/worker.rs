//! A device's worker threads: started on demand, woken only when it pays, gone with its last lane.
//!
//! A worker is running a task, searching for one (spinning, or just woken), or idle. While tasks
//! keep starting, an idle worker only dozes, and a short backlog is left to those that are awake.
//! If none has started after a `DOZE`, that was misjudged, and the dozing worker steps in.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::Request;
use super::lane::Loaded;
use super::queue::{Queue, State, Task};
use super::run::Runner;
use super::spin::{BRIEF, Backoff};
use crate::error::Result;
use crate::process::{cores, threads};
use crate::sync::MutexGuard;

const DOZE: Duration = Duration::from_millis(1);
/// With less work than this for each running worker, another would arrive too late to help.
pub const WORTH_A_WORKER: Duration = Duration::from_micros(70);
/// Python makes requests no faster than this, so one worker keeps up with briefer ones.
const CALLERS_PACE: Duration = Duration::from_micros(5);

#[derive(Default)]
pub struct Crew {
    limit: usize,
    pub threads: usize,
    pub running: usize,
    /// The expected run times of the running tasks, summed.
    pub running_time: Duration,
    /// Counts the tasks ever started, so that a dozing worker can see progress.
    started: u64,
    searching: usize,
    /// The last is woken first, as its caches are the warmest.
    idle: Vec<Thread>,
    dozing: usize,
}

impl Crew {
    /// Whether an idle worker looks for work within a `DOZE`, unasked.
    pub fn will_look(&self) -> bool {
        self.searching + self.dozing > 0
    }

    pub fn resize(&mut self, limit: usize) {
        self.limit = limit;
        if self.threads > limit {
            self.searching += self.idle.len();
            self.idle.drain(..).for_each(|thread| thread.unpark());
        }
    }
}

impl Queue {
    /// Wakes or starts a worker if one is needed. Fails only if the device has none.
    pub(super) fn summon(&'static self, mut state: MutexGuard<State>) -> Result<()> {
        if !self.has_work.load(Relaxed)
            || state.crew.searching > 0
            || (state.crew.dozing > 0 && !needs_help(&state))
        {
            return Ok(());
        }
        let crew = &mut state.crew;
        if let Some(thread) = crew.idle.pop() {
            crew.searching += 1;
            drop(state);
            thread.unpark();
        } else if crew.threads < crew.limit {
            match threads::spawn("npuasync-worker", || self.work()) {
                Ok(()) => (crew.threads, crew.searching) = (crew.threads + 1, 1),
                Err(error) if crew.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn work(&'static self) {
        let mut backoff = Backoff::default();
        let mut next = self.search(Weak::new());
        while let Some(Task { pieces, model, lane, load, .. }) = next {
            let (mut runner, count) = (Runner::new(model.plan(), load), pieces.len());
            let run = runner.run(pieces);
            let Runner { ended, lacking, .. } = runner;
            lacking.into_iter().for_each(|(shapes, pieces)| self.compile_for(lane, shapes, pieces));

            // Before the caller hears, so that its next request finds this worker searching.
            let mut state = self.state.lock();
            self.release(&mut state);
            self.finish(&mut state, lane, count, run);
            let crew = &mut state.crew;
            (crew.running, crew.searching) = (crew.running - 1, crew.searching + 1);
            crew.running_time -= load.expected;
            // After a batch on all cores, the engine's threads spin and its callers need the rest.
            let leaves_a_core =
                crew.running + crew.searching < cores() && (load.crowded || count == 1);
            let taken =
                Some(state).filter(|it| !it.is_filling()).and_then(|it| self.start_task(it).ok());

            Request::end_all(ended);
            let last_model = (taken.is_none()).then(|| Arc::downgrade(&model));
            drop(model);
            next = taken.or_else(|| {
                if leaves_a_core {
                    backoff.spin_until(|| self.has_work.load(Relaxed));
                }
                let task = self.search(last_model?)?;
                // Waking may have displaced the event loop just before it would have slept. It
                // would then wait out this batch, while another core idles.
                if task.follows_burst && task.load.expected > BRIEF {
                    thread::yield_now();
                }
                Some(task)
            });
        }
    }

    /// Turns a searching worker into a running one, or gives the lock back.
    fn start_task(
        &'static self,
        mut state: MutexGuard<'static, State>,
    ) -> std::result::Result<Task, MutexGuard<'static, State>> {
        let Some(task) = self.take(&mut state) else { return Err(state) };
        let crew = &mut state.crew;
        (crew.running, crew.searching) = (crew.running + 1, crew.searching - 1);
        crew.running_time += task.load.expected;
        crew.started += 1;
        self.summon(state).expect("the device has this worker");
        Ok(task)
    }

    fn let_batch_grow(
        &'static self,
        mut state: MutexGuard<'static, State>,
    ) -> MutexGuard<'static, State> {
        while let Some(due) = state.next_arrival() {
            drop(state);
            while Instant::now() < due {
                std::hint::spin_loop();
            }
            state = self.state.lock();
        }
        state
    }

    /// Waits for a task. `None` dismisses the worker.
    fn search(&'static self, mut last_model: Weak<Loaded>) -> Option<Task> {
        let mut state = self.state.lock();
        let mut last_seen = None;
        loop {
            let progressed = last_seen.replace(state.crew.started) != Some(state.crew.started);
            if !progressed {
                self.release(&mut state);
            }
            if !progressed || needs_help(&state) {
                state = match self.start_task(self.let_batch_grow(state)) {
                    Ok(task) => return Some(task),
                    Err(state) => state,
                };
            }
            let doze = progressed;
            let crew = &mut state.crew;
            crew.searching -= 1;
            if crew.threads > crew.limit {
                crew.threads -= 1;
                return None;
            }
            let me = thread::current();
            crew.idle.push(me.clone());
            crew.dozing += usize::from(doze);
            let device_is_idle = crew.running == 0;
            drop(state);
            if doze {
                thread::park_timeout(DOZE);
            } else {
                let last = std::mem::take(&mut last_model).upgrade();
                last.filter(|_| device_is_idle).inspect(|model| model.plan().rest());
                thread::park();
            }
            state = self.state.lock();
            let crew = &mut state.crew;
            crew.dozing -= usize::from(doze);
            // Whoever summons a worker takes it off the list and counts it as searching.
            if let Some(position) = crew.idle.iter().position(|thread| thread.id() == me.id()) {
                crew.idle.remove(position);
                crew.searching += 1;
            }
        }
    }
}

/// Whether the running workers have more to do than they should be left with.
fn needs_help(state: &State) -> bool {
    let (count, each) = state.backlog().unwrap_or_default();
    let waiting =
        each.saturating_sub(CALLERS_PACE).saturating_mul(count.try_into().unwrap_or(u32::MAX));
    let work = state.crew.running_time.saturating_add(waiting);
    work >= WORTH_A_WORKER * state.crew.running as u32 && !state.is_filling()
}
