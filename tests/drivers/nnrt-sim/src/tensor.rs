//! Tensors in memory that is shared with a device.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use crate::descriptor::{self, Descriptor};
use crate::{Api, Handle, Object, Outcome, destroy, devices, export, register, valid};

const LARGEST: usize = 1 << 30;

pub struct Tensor {
    pub descriptor: Handle,
    start: usize,
    pub len: usize,
    pub fd: c_int,
    offset: usize,
    _own: Option<OwnedFd>,
}

impl Object for Tensor {
    const KIND: &str = "tensor";
}

impl Tensor {
    pub fn is_the_drivers(&self) -> bool {
        let name = std::fs::read_link(format!("/proc/self/fd/{}", self.fd));
        name.is_ok_and(|name| name.to_string_lossy().contains("nnrt-sim"))
    }

    pub fn start(&self) -> *mut u8 {
        with_exposed_provenance_mut(self.start)
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        Api::free::<Descriptor>(self.descriptor).ok();
        unsafe { libc::munmap(self.start().cast(), self.len) };
    }
}

/// The check takes `len` to include the offset, but the mapping does not.
fn map(
    device: usize,
    descriptor: Handle,
    len: usize,
    fd: c_int,
    offset: usize,
    own: Option<OwnedFd>,
) -> Outcome<Handle> {
    let description = devices::get(device).and_then(|_| descriptor::copy(descriptor))?;
    valid(len >= offset + description.byte_len()?)?;
    let start = unsafe {
        libc::mmap(
            null_mut(),
            len,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED,
            fd,
            offset as _,
        )
    };
    valid(start != libc::MAP_FAILED)?;
    let descriptor = register(Descriptor { description: description.into(), is_borrowed: true });
    Ok(register(Tensor {
        descriptor,
        start: start.expose_provenance(),
        len,
        fd,
        offset,
        _own: own,
    }))
}

fn allocate(device: usize, descriptor: Handle, len: usize) -> Outcome<Handle> {
    let fd = valid(len <= LARGEST)
        .map(|()| unsafe { libc::memfd_create(c"nnrt-sim".as_ptr(), libc::MFD_CLOEXEC) })?;
    let own = valid(fd >= 0).map(|()| unsafe { OwnedFd::from_raw_fd(fd) })?;
    valid(unsafe { libc::ftruncate(own.as_raw_fd(), len as _) } == 0)?;
    map(device, descriptor, len, fd, 0, Some(own))
}

export! {
    fn Tensor_Create(device: usize, descriptor: Handle) -> Handle {
        allocate(device, descriptor, descriptor::copy(descriptor)?.byte_len()?)
    }

    fn Tensor_CreateWithSize(device: usize, descriptor: Handle, len: usize) -> Handle {
        allocate(device, descriptor, len)
    }

    fn Tensor_CreateWithFd(device: usize, descriptor: Handle, fd: c_int, len: usize, offset: usize) -> Handle {
        map(device, descriptor, len, fd, offset, None)
    }

    fn Tensor_Destroy(place: *mut Handle) {
        unsafe { destroy::<Tensor>(place) }
    }

    fn Tensor_GetTensorDesc(tensor: Handle) -> Handle {
        Ok(Api::get::<Tensor>(tensor)?.descriptor)
    }

    fn Tensor_GetDataBuffer(tensor: Handle) -> usize {
        Ok(Api::get::<Tensor>(tensor)?.start)
    }

    fn Tensor_GetFd(tensor: Handle, fd: *mut c_int) {
        unsafe { Api::give(fd, Api::get::<Tensor>(tensor)?.fd) }
    }

    fn Tensor_GetSize(tensor: Handle, len: *mut usize) {
        unsafe { Api::give(len, Api::get::<Tensor>(tensor)?.len) }
    }

    fn Tensor_GetOffset(tensor: Handle, offset: *mut usize) {
        unsafe { Api::give(offset, Api::get::<Tensor>(tensor)?.offset) }
    }
}
