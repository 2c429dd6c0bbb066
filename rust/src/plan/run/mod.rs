//! From builds to what answers requests, also when the device cannot.

pub mod chain;
pub mod group;
pub mod guard;
pub mod recovery;
pub mod stages;
pub mod variants;
pub mod zero_rows;
