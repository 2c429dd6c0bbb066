//! Takes the shared pool's threads out of play while workers fill the cores, and at rest.
//!
//! A lone run is fastest when spread over all cores, and concurrent runs when each keeps to one.
//! ONNX Runtime fixes a session's threads when it loads, and a second session would double the
//! weights. But a run does by itself whatever a busy pool thread does not pick up, so it is
//! enough to keep pool threads busy: each waits in the callback of a trivial `RunAsync`.
//! That also ends their spinning, which would otherwise outlast each run by tens of milliseconds.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::time::Duration;

use ort_sys::{OrtStatusPtr, OrtValue};

use super::handles::{Owned, Session, call};
use super::{Engine, Source, Weights};
use crate::backends::Load;
use crate::error::Result;
use crate::formats::onnx::identity_model;
use crate::process::cores;
use crate::sync::{Condvar, Mutex, MutexGuard, unpoisoned};
use crate::tensor::{DType, TensorRef};

/// Shorter runs are too small for the engine to spread over threads.
const SHORTEST_PARALLEL_RUN: Duration = Duration::from_micros(15);

#[derive(Default)]
pub struct Gate {
    counts: Mutex<Counts>,
    opened: Condvar,
    decoy: OnceLock<Result<Session>>,
}

#[derive(Default)]
struct Counts {
    crowded_runs: usize,
    held_threads: usize,
    /// Held threads leave while there are more than this.
    wanted: usize,
}

/// Counts a crowded run until dropped.
pub struct Share(&'static Gate);

/// What one `RunAsync` refers to until its callback has run.
struct Hold {
    engine: &'static Engine,
    names: [*const c_char; 2],
    input: Owned<OrtValue>,
    raw_input: *const OrtValue,
    output: *mut OrtValue,
}

thread_local! {
    /// A pool whose queue is full runs the callback on the calling thread, which must not wait.
    static IS_CALLER: Cell<bool> = const { Cell::new(false) };
}

impl Engine {
    pub(super) fn share_cores(&'static self, load: Load) -> Option<Share> {
        if load.expected < SHORTEST_PARALLEL_RUN {
            return None;
        }
        let gate = &self.gate;
        let mut counts = gate.counts.lock();
        counts.crowded_runs += usize::from(load.crowded);
        // The margin keeps threads from coming and going with each run that starts or ends.
        let wanted = counts.wanted.clamp(counts.crowded_runs, 2 * counts.crowded_runs);
        self.hold(counts, wanted);
        load.crowded.then(|| Share(gate))
    }

    pub(super) fn rest(&'static self) {
        self.hold(self.gate.counts.lock(), usize::MAX);
    }

    fn hold(&'static self, mut counts: MutexGuard<Counts>, wanted: usize) {
        let gate = &self.gate;
        counts.wanted = wanted.min(cores() - 1);
        if counts.held_threads > counts.wanted {
            gate.opened.notify_all();
        }
        let missing = counts.wanted.saturating_sub(counts.held_threads);
        counts.held_threads += missing;
        drop(counts);
        for _ in 0..missing {
            // Failing to hold a thread costs only speed.
            if self.hold_a_thread().is_err() {
                gate.counts.lock().held_threads -= 1;
            }
        }
    }

    fn hold_a_thread(&'static self) -> Result<()> {
        static NOTHING: [u32; 1] = [0];
        let create = || {
            Session::create(self, Source::Bytes(&identity_model()), &Weights::default(), None, None)
        };
        let decoy = self.gate.decoy.get_or_init(create).as_ref().map_err(Clone::clone)?;
        IS_CALLER.set(true);
        // SAFETY: the input is static, and `wait_at_gate` frees the `Hold` once it is unused.
        unsafe {
            let bytes = std::slice::from_raw_parts(NOTHING.as_ptr().cast(), 4);
            let input = decoy.wrap(&TensorRef { dtype: DType::F32, shape: &[1], bytes })?;
            let (names, raw_input) = ([c"x".as_ptr(), c"y".as_ptr()], input.raw().cast_const());
            let hold = Box::into_raw(Box::new(Hold {
                engine: self,
                names,
                input,
                raw_input,
                output: null_mut(),
            }));
            call!(
                self.api,
                RunAsync(
                    decoy.handle.raw(),
                    null(),
                    &raw const (*hold).names[0],
                    &raw const (*hold).raw_input,
                    1,
                    &raw const (*hold).names[1],
                    1,
                    &raw mut (*hold).output,
                    Some(wait_at_gate),
                    hold.cast()
                )
            )
            .inspect_err(|_| drop(Box::from_raw(hold)))
        }
    }
}

unsafe extern "C" fn wait_at_gate(
    hold: *mut c_void,
    _: *mut *mut OrtValue,
    _: usize,
    status: OrtStatusPtr,
) {
    // SAFETY: this is the `Hold` of `hold_a_thread`, whose run has ended.
    let Hold { engine, input, output, .. } = *unsafe { Box::from_raw(hold.cast::<Hold>()) };
    // SAFETY: the output is ours; releasing a null one does nothing.
    drop((input, unsafe { Owned::new(output, engine.api.0.ReleaseValue) }));
    engine.api.check("RunAsync", status).ok();
    let gate = &engine.gate;
    let is_held = |counts: &mut Counts| !IS_CALLER.get() && counts.held_threads <= counts.wanted;
    unpoisoned(gate.opened.wait_while(gate.counts.lock(), is_held)).held_threads -= 1;
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.counts.lock().crowded_runs -= 1;
    }
}
