//! Blocks of the heap, and the large ones that wait a moment for another use.
//!
//! The allocator hands a large block straight back to the system, so each frame of a video would
//! have its pages faulted in and zeroed anew.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::VecDeque;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use crate::process::{PerProcess, threads};
use crate::sync::{Condvar, Mutex, unpoisoned};

const HUGE_PAGE: usize = 2 << 20;
const LARGE: usize = 2 * HUGE_PAGE;
const MOST_SPARE_BYTES: usize = 512 << 20;
const MOST_SPARES: usize = 8;
const SPARE_TIME: Duration = Duration::from_millis(200);

pub struct Block {
    pub start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it is the only owner of its bytes.
unsafe impl Send for Block {}

#[derive(Default)]
struct Spares {
    /// Oldest first, each with when it is to be freed.
    blocks: VecDeque<(Block, Instant)>,
    has_sweeper: bool,
}

static SPARES: PerProcess<(Mutex<Spares>, Condvar)> = PerProcess::new();

impl Block {
    pub fn new(size: usize) -> Option<Self> {
        let layout = Layout::array::<u8>(size.max(1)).ok()?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc(layout) })?;
        #[cfg(target_os = "linux")]
        if size >= LARGE {
            // Faulting in small pages takes several times as long as filling them.
            let skipped = start.align_offset(HUGE_PAGE);
            // SAFETY: the range lies in the block, and this advice changes no content.
            unsafe {
                libc::madvise(
                    start.add(skipped).as_ptr().cast(),
                    size - skipped,
                    libc::MADV_HUGEPAGE,
                )
            };
        }
        Some(Self { start, layout })
    }

    /// A spare of that size or a little more, or else a new one.
    pub fn reuse(size: usize) -> Option<Self> {
        let spare = || {
            let blocks = &mut SPARES.get().0.lock().blocks;
            let fits = |it: &Block| (size..=size.saturating_add(size / 8)).contains(&it.size());
            Some(blocks.remove(blocks.iter().rposition(|(it, _)| fits(it))?)?.0)
        };
        (size >= LARGE).then(spare).flatten().or_else(|| Self::new(size))
    }

    /// Frees it, unless `reuse` soon asks for it.
    pub fn spare(self) {
        if self.size() < LARGE {
            return;
        }
        let mut spares = SPARES.get().0.lock();
        let held: usize = spares.blocks.iter().map(|(block, _)| block.size()).sum();
        if spares.blocks.len() < MOST_SPARES && held + self.size() <= MOST_SPARE_BYTES {
            spares.has_sweeper =
                spares.has_sweeper || threads::spawn("npuasync-sweep", sweep).is_ok();
            if spares.has_sweeper {
                spares.blocks.push_back((self, Instant::now() + SPARE_TIME));
            }
        }
    }

    fn size(&self) -> usize {
        self.layout.size()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it came from `alloc` with this layout.
        unsafe { dealloc(self.start.as_ptr(), self.layout) }
    }
}

fn sweep() {
    let (shared, emptied) = SPARES.get();
    let mut spares = shared.lock();
    while let Some(&(_, due)) = spares.blocks.front() {
        if let Some(left) = due.checked_duration_since(Instant::now()) {
            spares = unpoisoned(emptied.wait_timeout(spares, left)).0;
        } else {
            let expired = spares.blocks.pop_front();
            drop(spares);
            drop(expired);
            spares = shared.lock();
        }
    }
    spares.has_sweeper = false;
}

/// Gives the system back the spares, and what glibc keeps in each of its arenas: compiles come to
/// use all arenas in turn.
pub fn return_free_memory() {
    let (spares, emptied) = SPARES.get();
    let blocks = std::mem::take(&mut spares.lock().blocks);
    emptied.notify_one();
    drop(blocks);
    // SAFETY: it has no preconditions.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
