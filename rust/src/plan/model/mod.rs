//! A model as it came, and what its engine does for us.

pub mod content;
pub mod portable;
