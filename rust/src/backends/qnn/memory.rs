//! FastRPC's shared memory, and its registration with a context of the HTP.

use std::ffi::c_int;
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::binary::TensorInfo;
use super::sys::{self, Handle};
use super::{BACKEND, Context, Driver, call};
use crate::backends::library::Started;
use crate::backends::{Allocator, Location};
use crate::error::{Error, Result};
use crate::log::{self, Level};
use crate::tensor::{Backing, Region, Registry, SLACK};

/// `libcdsprpc`, which comes with the system.
pub struct FastRpc {
    api: sys::rpc::Functions,
    /// Others' descriptors, which it must be told of before a context is.
    imports: Registry<Import>,
}

/// How one backend shares memory with the DSP.
pub struct Sharing {
    rpc: &'static FastRpc,
    /// Until the backend says otherwise: it claims to register even where it does not.
    is_offered: AtomicBool,
}

struct Block(&'static FastRpc, usize);
struct Import(&'static FastRpc, usize, c_int);

pub struct Registration(&'static Driver, Handle);

// SAFETY: QNN's handles may be used from any thread.
unsafe impl Send for Registration {}

impl Sharing {
    pub fn open(location: &Location) -> Option<Self> {
        static STARTED: Started<FastRpc> = Started::drivers();
        let started = STARTED.get_or_start(BACKEND, location, |library| {
            // SAFETY: this is the library that has these functions.
            let api = unsafe { sys::rpc::Functions::find(&library) }?;
            Ok(FastRpc { api, imports: Registry::default() })
        });
        Some(Self { rpc: started.ok()?, is_offered: true.into() })
    }
}

impl Driver {
    fn fast_rpc(&self) -> Option<&'static FastRpc> {
        self.sharing.as_ref().filter(|it| it.is_offered.load(Relaxed)).map(|it| it.rpc)
    }
}

impl Allocator for Driver {
    fn allocate(&self, len: usize) -> Option<Result<Arc<Region>>> {
        let (rpc, size) = (self.fast_rpc()?, len + SLACK);
        let count = c_int::try_from(size).ok()?;
        // SAFETY: the block has room for the slack, and keeps its descriptor open.
        Some(unsafe {
            let made = (rpc.api.rpcmem_alloc)(sys::rpc::SYSTEM_HEAP, sys::rpc::CACHED, count);
            NonNull::new(made).ok_or(Error::OutOfMemory { bytes: len }).map(|start| {
                start.write_bytes(0, size);
                let (fd, block) =
                    ((rpc.api.rpcmem_to_fd)(made), Block(rpc, made.expose_provenance()));
                let file = Backing {
                    fd,
                    offset: 0,
                    size,
                    maker: Some(BACKEND),
                    is_ours: true,
                    can_shrink: false,
                };
                Region::adopt((start, len), true, (fd >= 0).then_some(file), Box::new(block))
            })
        })
    }
}

impl FastRpc {
    fn import(&'static self, region: &Region, file: Backing) -> Option<()> {
        let import = || {
            let skipped = file.offset - region.page_offset();
            let (start, size) = (
                region.start.as_ptr().wrapping_sub(skipped),
                (skipped + region.len).try_into().ok()?,
            );
            // SAFETY: the region is mapped there, and is forgotten before it is unmapped.
            unsafe { (self.api.remote_register_buf)(start, size, file.fd) };
            Some(Import(self, start.expose_provenance(), size))
        };
        self.imports.with(region, import, |_| ())
    }
}

impl Context {
    /// `None` for a region that has to go as a plain client buffer.
    pub(super) fn memory_handle(&self, region: &Region, tensor: &TensorInfo) -> Option<Handle> {
        let (rpc, file) = (self.driver.fast_rpc()?, region.file.filter(|_| region.is_writable)?);
        if file.maker != Some(BACKEND) {
            rpc.import(region, file)?;
        }
        let register = || {
            let (size, offset) = (file.size as u64, file.offset as u64);
            let shared = sys::HtpMemory { kind: sys::SHARED_BUFFER, size, fd: file.fd, offset };
            let sys::Tensor { rank, dimensions, data_type, .. } = tensor.bind(null_mut());
            let descriptor = sys::MemoryDescriptor {
                rank,
                dimensions,
                shape_config: null(),
                data_type,
                memory_type: sys::CUSTOM_MEMORY,
                custom: [&raw const shared, null()],
            };
            let mut handle = null_mut();
            // SAFETY: the descriptor outlives the call, and the context its registrations.
            let registered = log::asking(|| unsafe {
                call!(self.driver.api, memRegister(self.handle, &descriptor, 1, &mut handle))
            });
            match (registered, &self.driver.sharing) {
                (Ok(()), _) => return Some(Registration(self.driver, handle)),
                (Err(error), Some(sharing)) if error.code() == Some(sys::NOT_SUPPORTED) => {
                    sharing.is_offered.store(false, Relaxed);
                }
                (Err(error), _) => log::write(
                    BACKEND,
                    Level::Warning,
                    &format!("a buffer is used unregistered: {error}"),
                ),
            }
            None
        };
        self.registrations.with(region, register, |registration| registration.1)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: a run holds its regions and its context, so none uses it. A failure is in the log.
        unsafe { call!(self.0.api, memDeRegister(&self.1, 1)) }.ok();
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        // SAFETY: a negative descriptor undoes the import.
        unsafe {
            (self.0.api.remote_register_buf)(
                std::ptr::with_exposed_provenance_mut(self.1),
                self.2,
                -1,
            )
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: this is the address that was allocated.
        unsafe { (self.0.api.rpcmem_free)(std::ptr::with_exposed_provenance_mut(self.1)) }
    }
}
