//! Rewrites of a partition's graph that pay on every device, and the values that it can take.

mod activations;
mod domains;
mod fusion;
mod layout;
mod quantization;

pub use domains::{Arithmetic, Domain, computed_indices, domains, is_mask};
pub use fusion::fuse;
pub use layout::cancel_transposes;
pub use quantization::quantize_early;
