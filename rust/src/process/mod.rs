//! State that belongs to one process: a forked child has none of its parent's threads.

pub mod fork;
pub mod threads;

use std::num::NonZero;
use std::sync::OnceLock;

pub use fork::generation;

/// The cores that this process may use, within its affinity mask and CPU quota.
pub fn cores() -> usize {
    static CORES: PerProcess<OnceLock<usize>> = PerProcess::new();
    *CORES.get().get_or_init(|| std::thread::available_parallelism().map_or(1, NonZero::get))
}

#[cfg(unix)]
pub fn user_id() -> u32 {
    // SAFETY: it has no preconditions.
    unsafe { libc::geteuid() }
}

/// A static that starts afresh in a forked child, where the parent's may be locked for ever.
pub struct PerProcess<T> {
    value: OnceLock<T>,
    in_child: OnceLock<Box<Self>>,
}

impl<T: Default> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "only ever a static")]
    pub const fn new() -> Self {
        Self { value: OnceLock::new(), in_child: OnceLock::new() }
    }

    pub fn get(&self) -> &T {
        let own = (0..generation())
            .fold(self, |parent, _| parent.in_child.get_or_init(|| Box::new(Self::new())));
        own.value.get_or_init(T::default)
    }
}
