//! Rewrites of a partition's graph that pay on every device.

mod activations;
mod fusion;
mod layout;
mod ranges;

pub use fusion::fuse;
pub use layout::cancel_transposes;
pub use ranges::index_limits;
