//! The path of a request: queues, batches, deadlines and workers. It knows no vendor and no Python.
//!
//! Each device has one queue and one set of workers. A session is a lane in that queue.

mod arrivals;
pub mod background;
mod burst;
mod claims;
mod lane;
mod line;
mod mailbox;
mod pace;
mod parking;
mod promise;
mod queue;
mod request;
mod run;
mod spin;
mod stats;
mod timer;
mod worker;

use std::time::{Duration, Instant};

pub use burst::in_burst;
pub use claims::{Claim, Guarded};
pub use lane::{Lane, Limits, Overflow, Terms};
pub use mailbox::Mailbox;
pub use promise::{Listener, Promise, Signal};
pub use request::{Input, Inputs, Operands, Request};
pub use spin::{BRIEF, Backoff};
pub use stats::{Stats, Times};
pub use worker::WORTH_A_WORKER;

/// For the end of the process: starts no more requests, and gives those in a driver, and any
/// compile, `patience` to return. Tells whether they all did.
pub fn wind_down(patience: Duration) -> bool {
    let give_up = Instant::now() + patience;
    while queue::stop_all() || crate::process::threads::is_busy() {
        if Instant::now() > give_up {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}

#[cfg(test)]
mod tests;
