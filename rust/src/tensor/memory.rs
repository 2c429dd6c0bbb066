//! Host memory that any backend can use as it is.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;

use super::Region;
use super::heap::Block;
use crate::error::{Error, Result};

/// LiteRT refuses addresses that are less aligned.
pub const ALIGNMENT: usize = 64;
/// XNNPACK reads up to this far past the end of a tensor.
pub const SLACK: usize = 64;
/// Small blocks all have this size, so that a thread reuses an input's for an output and the other
/// way round. Otherwise each goes back to the other thread's heap, through cold cache lines.
const SMALLEST_BLOCK: usize = 1024;

thread_local! {
    static COPIED: Cell<u64> = const { Cell::new(0) };
}

/// How many bytes of tensors this thread has ever copied.
pub fn bytes_copied() -> u64 {
    COPIED.get()
}

pub fn note_copy(bytes: usize) {
    COPIED.set(COPIED.get() + bytes as u64);
}

pub struct Memory {
    start: NonNull<u8>,
    len: usize,
    owner: Owner,
}

enum Owner {
    Heap {
        _block: Block,
    },
    /// Taken only on drop.
    Reusable(Option<Block>),
    Foreign {
        _handle: Box<dyn Send + Sync>,
    },
    Region(Arc<Region>),
}

// SAFETY: the bytes are reached only through this value, and written only through `&mut`.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// Aligned memory with slack behind it, for the caller or a driver to fill.
    pub fn allocate(len: usize) -> Result<Self> {
        Self::in_block(len, Block::new, |block| Owner::Heap { _block: block })
    }

    /// The same, where the next request will probably need as much.
    pub fn for_request(len: usize) -> Result<Self> {
        Self::in_block(len, Block::reuse, |block| Owner::Reusable(Some(block)))
    }

    fn in_block(
        len: usize,
        obtain: impl FnOnce(usize) -> Option<Block>,
        own: impl FnOnce(Block) -> Owner,
    ) -> Result<Self> {
        // Aligning by hand keeps small blocks on malloc's per-thread path, which memalign skips.
        let size = len.saturating_add(ALIGNMENT + SLACK).max(SMALLEST_BLOCK);
        let block = obtain(size).ok_or(Error::OutOfMemory { bytes: len })?;
        // SAFETY: the offset is below `ALIGNMENT`, for which the block has room.
        let start = unsafe { block.start.add(block.start.align_offset(ALIGNMENT)) };
        Ok(Self { start, len, owner: own(block) })
    }

    /// # Safety
    /// `handle` must keep `len` writable bytes at `start` alive, and nobody else may use them.
    pub unsafe fn adopt(start: NonNull<u8>, len: usize, handle: Box<dyn Send + Sync>) -> Self {
        Self { start, len, owner: Owner::Foreign { _handle: handle } }
    }

    /// It may be written only under a claim to write.
    pub fn within(region: Arc<Region>) -> Self {
        Self { start: region.start, len: region.len, owner: Owner::Region(region) }
    }

    pub fn region(&self) -> Option<&Region> {
        if let Owner::Region(region) = &self.owner { Some(region) } else { None }
    }

    #[expect(clippy::len_without_is_empty, reason = "no caller treats empty memory apart")]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        assert!(offset <= self.len && bytes.len() <= self.len - offset, "write out of bounds");
        note_copy(bytes.len());
        // SAFETY: the range was checked, and `&mut self` rules out an overlap.
        unsafe {
            self.as_mut_ptr().add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }

    pub fn fill(&mut self, byte: u8) -> &mut [u8] {
        // SAFETY: `len` bytes at `start` are ours.
        unsafe {
            self.as_mut_ptr().write_bytes(byte, self.len);
            std::slice::from_raw_parts_mut(self.as_mut_ptr(), self.len)
        }
    }
}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `len` bytes at `start` live as long as `self`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Owner::Reusable(block) = &mut self.owner {
            block.take().into_iter().for_each(Block::spare);
        }
    }
}
