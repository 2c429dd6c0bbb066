//! Rewrites of a partition's graph that pay on every device.

mod activations;
mod domains;
mod fusion;
mod layout;
mod quantization;

pub use domains::{Arithmetic, Domain, LARGEST_FLOAT, domains, is_mask};
pub use fusion::fuse;
pub use layout::cancel_transposes;
pub use quantization::quantize_early;
