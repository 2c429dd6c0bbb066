//! What is loaded on a device dies when the device restarts, and is then loaded again.
//!
//! The worker that meets the loss does that itself: the device has nothing else to do meanwhile.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backends::{Executable, Load};
use crate::error::{Error, Fault, Result, contain_panic};
use crate::log::{self, Level};
use crate::sync::Mutex;
use crate::tensor::Tensor;

/// Before each attempt after a loss, as a restart takes a while.
const PAUSES: [Duration; 4] =
    [Duration::ZERO, Duration::from_millis(50), Duration::from_millis(250), Duration::from_secs(1)];
/// While the CPU stands in, the time between attempts doubles within these bounds.
const LEAST_RETRY: Duration = Duration::from_millis(500);
const MOST_RETRY: Duration = Duration::from_secs(60);

pub struct Revivable<T> {
    state: Mutex<State<T>>,
    /// Held for a whole attempt, so that workers share one.
    reviving: Mutex<()>,
}

enum State<T> {
    Alive(Arc<T>),
    /// No attempt has failed yet.
    Lost(Error),
    Down {
        error: Error,
        since: Instant,
        retry_after: Duration,
    },
}

impl<T> Revivable<T> {
    pub fn new(loaded: Result<T>) -> Self {
        let state = match loaded {
            Ok(loaded) => State::Alive(loaded.into()),
            Err(error) => State::Down { error, since: Instant::now(), retry_after: LEAST_RETRY },
        };
        Self { state: state.into(), reviving: Mutex::default() }
    }

    /// It never waits.
    pub fn get(&self) -> Result<Arc<T>> {
        match &*self.state.lock() {
            State::Alive(loaded) => Ok(loaded.clone()),
            State::Lost(error) | State::Down { error, .. } => Err(error.clone()),
        }
    }

    /// Once an attempt has failed, when the next is due.
    pub fn retry_at(&self) -> Option<Instant> {
        let State::Down { since, retry_after, .. } = *self.state.lock() else { return None };
        Some(since + retry_after)
    }

    /// A run that meets a loss is repeated once. If it meets another, it is likely the cause.
    pub fn run<R>(
        &self,
        load: Load,
        run: impl Fn(&T) -> Result<R>,
        reload: impl Fn() -> Result<T>,
    ) -> Result<R> {
        let attempt = || {
            let loaded = self.get().or_else(|_| self.revive(load.submitted, &reload))?;
            run(&loaded).inspect_err(|error| self.note(&loaded, error, load))
        };
        match attempt() {
            Err(error) if error.is_lost() && self.retry_at().is_none() => attempt(),
            outcome => outcome,
        }
    }

    fn note(&self, loaded: &Arc<T>, error: &Error, load: Load) {
        if error.is_lost() {
            load.variables.inspect(|variables| variables.rewind());
            let mut state = self.state.lock();
            if matches!(&*state, State::Alive(current) if Arc::ptr_eq(current, loaded)) {
                *state = State::Lost(error.clone());
            }
        }
    }

    /// A request that was `submitted` before an attempt failed shares that outcome.
    pub fn revive(
        &self,
        submitted: Option<Instant>,
        reload: impl Fn() -> Result<T>,
    ) -> Result<Arc<T>> {
        let _turn = self.reviving.lock();
        let (loss, pauses, retry_after) = match &*self.state.lock() {
            State::Alive(loaded) => return Ok(loaded.clone()),
            State::Lost(error) => (error.clone(), &PAUSES[..], LEAST_RETRY),
            State::Down { error, since, .. } if submitted.is_some_and(|time| time < *since) => {
                return Err(error.clone());
            }
            State::Down { error, retry_after, .. } => {
                (error.clone(), &PAUSES[..1], MOST_RETRY.min(2 * *retry_after))
            }
        };
        let Error::Device(loss) = loss else { unreachable!("only a device is lost") };
        let mut outcome = Err(Error::Cancelled);
        for &pause in pauses {
            std::thread::sleep(pause);
            outcome = contain_panic(&reload).map(Arc::new);
            if outcome.is_ok() {
                log::write(loss.backend, Level::Warning, "the device was lost, and is back");
                break;
            }
        }
        let outcome = outcome.map_err(|cause| {
            let message = format!("the device was lost, and has not come back ({cause})");
            Error::from(Fault { message, ..*loss })
        });
        *self.state.lock() = match outcome.clone() {
            Ok(loaded) => State::Alive(loaded),
            Err(error) => State::Down { error, since: Instant::now(), retry_after },
        };
        outcome
    }
}

/// For a first load, during which the device may be restarting. Unless `is_patient`, it gets one
/// more attempt at once.
pub fn despite_restarts<T>(is_patient: bool, mut load: impl FnMut() -> Result<T>) -> Result<T> {
    let mut outcome = contain_panic(&mut load);
    for &pause in if is_patient { &PAUSES[..] } else { &PAUSES[..1] } {
        if outcome.as_ref().is_err_and(Error::is_lost) {
            std::thread::sleep(pause);
            outcome = contain_panic(&mut load);
        }
    }
    outcome
}

/// A device that loads a model may still fail every run. Zeros are valid even as indices.
pub fn try_out(executable: &dyn Executable) -> Result<()> {
    let zeros =
        executable.inputs().iter().map(|spec| Tensor::zeros(spec.dtype, &spec.fixed_shape()?).ok());
    let Some(zeros) = zeros.collect::<Option<Vec<_>>>() else { return Ok(()) };
    match executable.run_alone(&zeros) {
        Err(error) if error.is_lost() => Err(error),
        _ => Ok(()),
    }
}
