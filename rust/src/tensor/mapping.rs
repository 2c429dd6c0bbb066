//! Regions that are mapped from a file descriptor.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use rustix::fs::{self, MemfdFlags, OFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;

use super::memory::SLACK;
use super::{Backing, Region};
use crate::error::{Error, Result};

struct Mapping {
    start: *mut c_void,
    len: usize,
    _file: OwnedFd,
}

// SAFETY: it is only ever unmapped.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's own.
        unsafe { mm::munmap(self.start, self.len) }.ok();
    }
}

fn failed(error: rustix::io::Errno) -> Error {
    Error::file("shared memory".as_ref(), &error.into())
}

impl Region {
    /// Zeros in a new file, which other processes and drivers can map.
    pub fn shared(len: usize) -> Result<Arc<Self>> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("npuasync", flags).map_err(failed)?;
        fs::ftruncate(&file, (len + SLACK).next_multiple_of(page_size()) as u64).map_err(failed)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK).map_err(failed)?;
        Self::map(file, 0, len, true).map_err(|_| Error::OutOfMemory { bytes: len })
    }

    /// It keeps a duplicate of `fd`.
    pub fn from_fd(fd: i32, offset: usize, len: usize) -> Result<Arc<Self>> {
        // SAFETY: it is only duplicated, which fails if it is not open.
        let given = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) });
        let file = given.and_then(|given| given.try_clone_to_owned().ok());
        Self::map(
            file.ok_or_else(|| Error::Input(format!("descriptor {fd} is not open")))?,
            offset,
            len,
            false,
        )
    }

    fn map(file: OwnedFd, offset: usize, len: usize, is_ours: bool) -> Result<Arc<Self>> {
        let unfit = |error| Error::Input(format!("the descriptor cannot be mapped: {error}"));
        let size = fs::fstat(&file).map_err(unfit)?.st_size as usize;
        if offset.saturating_add(len) > size {
            return Err(Error::Input(format!(
                "the buffer needs {len} bytes from offset {offset}, but the descriptor has {size}"
            )));
        }
        let seals = fs::fcntl_get_seals(&file).unwrap_or(SealFlags::empty());
        let is_writable = fs::fcntl_getfl(&file).map_err(unfit)?.contains(OFlags::RDWR)
            && !seals.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE);
        let (fd, can_shrink) = (file.as_raw_fd(), !seals.contains(SealFlags::SHRINK));
        let (skipped, access) = (offset % page_size(), ProtFlags::READ);
        let mapped = (skipped + len).max(1).next_multiple_of(page_size());
        // SAFETY: the file replaces the start of a new mapping, whose last page is the slack.
        unsafe {
            let len_with_slack = mapped + page_size();
            let start = mm::mmap_anonymous(null_mut(), len_with_slack, access, MapFlags::PRIVATE)
                .map_err(unfit)?;
            let mapping = Mapping { start, len: len_with_slack, _file: file };
            let access = if is_writable { access | ProtFlags::WRITE } else { access };
            let (flags, from) = (MapFlags::SHARED | MapFlags::FIXED, (offset - skipped) as u64);
            mm::mmap(start, mapped, access, flags, &mapping._file, from).map_err(unfit)?;
            let start = NonNull::new_unchecked(start.cast::<u8>().add(skipped));
            let backing = Backing { fd, offset, size, maker: None, is_ours, can_shrink };
            Ok(Self::adopt((start, len), is_writable, Some(backing), Box::new(mapping)))
        }
    }

    /// Touching what is no longer in the file would kill the process.
    pub fn check_size(&self) -> Result<()> {
        let Some(Backing { fd, offset, can_shrink: true, .. }) = self.file else { return Ok(()) };
        // SAFETY: the region keeps it open.
        let size =
            fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) }).map_err(failed)?.st_size as usize;
        match offset + self.len <= size {
            true => Ok(()),
            false => Err(Error::Input(format!("the buffer's file has been cut to {size} bytes"))),
        }
    }

    /// Where in its file a driver's mapping of it begins, as that must be at a page.
    pub fn page_offset(&self) -> usize {
        self.file.map_or(0, |file| file.offset - file.offset % page_size())
    }
}
