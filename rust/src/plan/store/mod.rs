//! What outlasts a session: the cache and exports, and the form in which they hold builds.

pub mod cache;
pub mod export;
pub mod recipe;
