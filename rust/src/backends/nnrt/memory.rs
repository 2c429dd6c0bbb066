//! Device tensors: those that the driver allocates, and those over a descriptor.

use std::ptr::NonNull;
use std::sync::Arc;

use super::handles::{Owned, own, set_shape};
use super::sys::Handle;
use super::{BACKEND, Driver, call, codes};
use crate::backends::Allocator;
use crate::error::{Error, Result};
use crate::tensor::{Backing, DType, Region, SLACK};

impl Driver {
    /// # Safety
    /// The tensor must be live.
    pub(super) unsafe fn data_of(&self, tensor: Handle) -> Result<NonNull<u8>> {
        // SAFETY: by the contract above.
        let start = NonNull::new(unsafe { (self.api.Tensor_GetDataBuffer)(tensor) });
        start.ok_or_else(|| Error::device(BACKEND, "nnrt: a tensor has no memory"))
    }

    fn allocate_region(&self, len: usize) -> Result<Arc<Region>> {
        let (api, size, mut fd) = (self.api, len + SLACK, -1);
        // SAFETY: the tensor copies the descriptor, and keeps its memory and file alive.
        unsafe {
            let bytes = own!(api, TensorDesc_Create(), TensorDesc_Destroy)?;
            call!(api, TensorDesc_SetDataType(bytes.raw, codes::data_type(DType::U8)))?;
            set_shape(api, bytes.raw, &[1])?;
            let tensor =
                own!(api, Tensor_CreateWithSize(self.number, bytes.raw, size), Tensor_Destroy)?;
            call!(api, Tensor_GetFd(tensor.raw, &mut fd))?;
            let file = Backing {
                fd,
                offset: 0,
                size,
                maker: Some(BACKEND),
                is_ours: true,
                can_shrink: false,
            };
            Ok(Region::adopt((self.data_of(tensor.raw)?, len), true, Some(file), Box::new(tensor)))
        }
    }

    /// A tensor over a region, unless that has to be copied. NNRt maps a descriptor writable, and
    /// gets any offset but 0 wrong.
    ///
    /// # Safety
    /// The descriptor must be live, and the tensor be destroyed before the region is.
    pub(super) unsafe fn tensor_over(&self, region: &Region, descriptor: Handle) -> Option<Owned> {
        let (api, file) =
            (self.api, region.file.filter(|it| it.offset == 0 && region.is_writable)?);
        // SAFETY: by the contract above.
        unsafe {
            own!(
                api,
                Tensor_CreateWithFd(self.number, descriptor, file.fd, region.len, 0),
                Tensor_Destroy
            )
        }
        .ok()
    }
}

impl Allocator for Driver {
    fn allocate(&self, len: usize) -> Option<Result<Arc<Region>>> {
        Some(self.allocate_region(len))
    }
}
