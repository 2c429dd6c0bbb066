//! Memory that is mapped from a file descriptor.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::{Api, BAD_DATA, Handle, Object, Outcome, UNMAPPABLE, ensure, export};

pub struct Memory {
    file: i64,
    start: usize,
    len: usize,
}

impl Object for Memory {
    const KIND: &str = "memory";
}

/// Bytes of the caller's, which may lie in a memory.
#[derive(Clone)]
pub struct Region {
    pub start: usize,
    pub len: usize,
    memory: Option<Arc<Memory>>,
}

impl Region {
    pub unsafe fn at(start: *const u8, len: usize) -> Outcome<Self> {
        unsafe { Api::list(start, len) }.map(|_| Self {
            start: start.expose_provenance(),
            len,
            memory: None,
        })
    }

    pub fn in_memory(memory: Handle, offset: usize, len: usize) -> Outcome<Self> {
        let memory = Api::get::<Memory>(memory)?;
        ensure(len > 0 && offset.checked_add(len).is_some_and(|end| end <= memory.len), BAD_DATA)?;
        Ok(Self { start: memory.start + offset, len, memory: Some(memory) })
    }

    pub fn place(&self) -> i64 {
        self.memory.as_ref().map_or(self.start as i64, |memory| memory.file)
    }

    pub fn bytes(&self) -> &[u8] {
        unsafe { Api::list(std::ptr::with_exposed_provenance(self.start), self.len) }.unwrap()
    }

    pub fn write(&self, bytes: &[u8]) {
        assert!(bytes.len() <= self.len);
        unsafe {
            std::ptr::with_exposed_provenance_mut::<u8>(self.start)
                .copy_from(bytes.as_ptr(), bytes.len())
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.start < other.start + other.len && other.start < self.start + self.len
    }

    pub fn check_aligned(&self, element_size: usize) -> Outcome {
        Api::contract(
            self.start.is_multiple_of(element_size),
            "a tensor is aligned to its elements",
        )
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(self.start), self.len) };
    }
}

export! {
    fn Memory_createFromFd(len: usize, protection: c_int, fd: c_int, offset: usize, memory: *mut Handle) {
        ensure(len > 0 && fd >= 0, BAD_DATA)?;
        let file = File::from(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().or(Err(BAD_DATA))?);
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        Api::contract(offset.is_multiple_of(page), "a memory's offset is page aligned")?;
        Api::contract(file.metadata().is_ok_and(|it| (offset + len) as u64 <= it.len()), "a memory fits its file")?;
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, protection, libc::MAP_SHARED, fd, offset as _) };
        ensure(start != libc::MAP_FAILED, UNMAPPABLE)?;
        unsafe { Api::create(memory, Memory { file: driver_control::file_of(fd), start: start.expose_provenance(), len }) }
    }

    fn Memory_free(memory: Handle) {
        Api::free::<Memory>(memory)
    }
}
