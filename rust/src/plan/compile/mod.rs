//! From a model and its shapes to a build for a device.

pub mod build;
pub mod partition;
pub mod target;
