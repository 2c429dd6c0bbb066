//! A session's handle on its device's queue.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use super::queue::{CLOSED, LaneId, Queue};
use super::{Inputs, Operands, Promise, Request, Stats, background, timer};
use crate::backends::{Allocator, Variables};
use crate::error::{Error, Result};
use crate::plan::{Batcher, CPU, Fit, Plan, Signature, Status};
use crate::process::{cores, generation};
use crate::tensor::{Region, return_free_memory};

#[derive(Clone, Copy)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Limits {
    pub max_queue: usize,
    /// Concurrent runs, where the caller chose them.
    pub workers: Option<usize>,
    pub threads: Option<usize>,
}

/// What a request does at a full queue.
#[derive(Clone, Copy, PartialEq)]
pub enum Overflow {
    Wait,
    Reject,
}

/// All of a request but its inputs.
pub struct Terms {
    pub deadline: Option<Instant>,
    pub priority: i64,
    pub overflow: Overflow,
    /// For a step of a stream.
    pub variables: Option<Arc<Variables>>,
}

pub struct Lane {
    /// As the model declares it.
    pub signature: Signature,
    /// What requests are held to.
    pub accepted: Signature,
    pub batcher: Option<Arc<Batcher>>,
    pub may_have_variables: bool,
    pub workers: usize,
    pub status: Arc<Status>,
    pub stats: Arc<Stats>,
    /// Settled once the lane is closed and every handle of its model is freed.
    pub freed: Arc<Promise<()>>,
    model: Weak<Loaded>,
    allocator: Option<&'static dyn Allocator>,
    queue: &'static Queue,
    id: LaneId,
    turns: AtomicU64,
    generation: usize,
}

/// Shared by a lane and its running requests. The last of them has the plan freed, on a thread
/// of its own, as that can take long.
pub(super) struct Loaded {
    plan: Option<Plan>,
    freed: Arc<Promise<()>>,
}

impl Loaded {
    pub fn plan(&self) -> &Plan {
        self.plan.as_ref().expect("taken only on drop")
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let plan = self.plan.take();
        background::run(&self.freed, move || {
            drop(plan);
            return_free_memory();
            Ok(())
        });
    }
}

impl Lane {
    pub fn open(plan: Plan, limits: Limits) -> Self {
        let (device, signature, status) = (plan.device(), plan.signature(), plan.status.clone());
        // An accelerator runs one graph at a time; more workers would only queue in its driver.
        let capacity = if device == CPU { cores() } else { 1 };
        let workers = limits.workers.unwrap_or((capacity / limits.threads.unwrap_or(1)).max(1));
        let freed = Arc::<Promise<()>>::default();
        let queue = Queue::of(device, capacity);
        let (batcher, may_have_variables) = (plan.batcher.clone(), plan.may_have_variables());
        let allocator = plan.allocator;
        let loaded = Arc::new(Loaded { plan: Some(plan), freed: freed.clone() });
        let (model, id) = (Arc::downgrade(&loaded), queue.open(loaded, workers, limits));
        Self {
            accepted: batcher.as_ref().map_or_else(|| signature.clone(), |it| it.signature()),
            signature,
            batcher,
            may_have_variables,
            workers,
            status,
            stats: Arc::default(),
            freed,
            model,
            queue,
            id,
            allocator,
            turns: 1.into(),
            generation: generation(),
        }
    }

    /// Does slow work on the plan, on a thread of its own. Closing waits for it.
    pub fn with_plan(
        &self,
        work: impl FnOnce(&Plan) -> Result<()> + Send + 'static,
    ) -> Result<Arc<Promise<()>>> {
        self.check_own()?;
        let model = self.model.upgrade().ok_or(CLOSED)?;
        Ok(background::start(move || work(model.plan())))
    }

    /// Memory that the device and other processes can use in place.
    pub fn allocate(&self, len: usize) -> Result<Arc<Region>> {
        self.check_own()?;
        let _open = self.model.upgrade().ok_or(CLOSED)?;
        self.allocator.and_then(|it| it.allocate(len)).unwrap_or_else(|| Region::shared(len))
    }

    pub fn check_own(&self) -> Result<()> {
        match self.is_inherited() {
            true => Err(Error::Closed(
                "the session was inherited through fork; compile it in this process",
            )),
            false => Ok(()),
        }
    }

    /// After `check_own`, queues inputs that have passed the signature's checks. It never blocks:
    /// past `max_queue`, a request that may wait keeps its turn behind the others.
    pub fn submit(&self, operands: Operands, terms: Terms) -> Result<Arc<Request>> {
        let fit = self.fit(&operands.inputs, terms.variables.is_some())?;
        let request = Arc::new(Request {
            promise: Promise::default(),
            elements: operands
                .inputs
                .iter()
                .map(|input| input.shape().iter().product::<usize>())
                .sum(),
            operands: operands.into(),
            queue: self.queue,
            lane: self.id,
            turn: self.turns.fetch_add(1, Relaxed),
            priority: terms.priority,
            submitted: Instant::now(),
            deadline: terms.deadline,
            admission: OnceLock::new(),
            joined: fit.as_ref().filter(|fit| fit.extent.rows > fit.limit).map(|_| Box::default()),
            fit,
            variables: terms.variables,
            stats: self.stats.clone(),
        });
        self.queue.admit(&request, terms.overflow)?;
        if let Err(error) = request.alarms().try_for_each(|alarm| timer::set(&request, alarm)) {
            request.abort(error);
        }
        Ok(request)
    }

    /// Splitting or padding a step would upset the variables.
    fn fit(&self, inputs: &Inputs, has_variables: bool) -> Result<Option<Fit>> {
        let shape_of = |index: usize| inputs[index].shape();
        match &self.batcher {
            Some(batcher) if has_variables => batcher.check_unbatched(shape_of).map(|()| None),
            Some(batcher) => batcher.fit(shape_of, |index| inputs[index].content()),
            None => Ok(None),
        }
    }

    /// How many requests wait, and how many run.
    pub fn depth(&self) -> (usize, usize) {
        self.queue.depth(self.id)
    }

    /// Refuses further requests, and frees the model once the accepted ones have ended.
    pub fn close(&self) {
        if self.is_inherited() {
            // The handles are the parent's to free.
            self.freed.settle(Ok(()));
        } else {
            self.queue.close(self.id);
        }
    }

    /// Ends the requests that have not started.
    pub fn abort_queued(&self) {
        if !self.is_inherited() {
            self.queue.end_queued(
                self.id,
                &Error::Closed("the session was closed before the request ran"),
            );
        }
    }

    fn is_inherited(&self) -> bool {
        self.generation != generation()
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.close();
    }
}
