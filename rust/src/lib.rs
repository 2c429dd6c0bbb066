//! The core of npuasync: vendor libraries, untrusted model bytes and the path of a request.
//!
//! Imports point one way: `python` > `scheduler` > `plan` > `backends` > `formats` > `graph` >
//! `tensor`.

pub mod backends;
mod disk;
pub mod error;
pub mod formats;
pub mod graph;
pub mod log;
pub mod plan;
pub mod process;
#[cfg(feature = "python")]
mod python;
pub mod scheduler;
mod sync;
pub mod tensor;
pub mod trace;
