//! Memory objects. NNAPI copies whatever is not in one, for every run.

use std::sync::Arc;

use super::handles::Compilation;
use super::{Driver, call, sys};
use crate::backends::Allocator;
use crate::backends::library::Owned;
use crate::error::Result;
use crate::tensor::{Region, Registry};

/// NNAPI's own, where it cannot be asked.
const USUAL_ALIGNMENT: u32 = 64;

/// Where a tensor lies in a memory object, and how many bytes of that follow.
#[derive(Clone, Copy)]
pub struct Place {
    pub memory: sys::Handle,
    pub offset: usize,
    pub room: usize,
}

/// What a device would like of a tensor's offset and length.
#[derive(Clone, Copy)]
pub struct Preference {
    pub alignment: usize,
    pub padding: usize,
}

impl Allocator for Driver {
    fn allocate(&self, len: usize) -> Option<Result<Arc<Region>>> {
        Some(Region::shared(len))
    }
}

/// `None` for a region that has to be copied.
pub fn place(api: &sys::Functions, registry: &Registry<Owned>, region: &Region) -> Option<Place> {
    const READ: i32 = 1;
    const WRITE: i32 = 2;
    let (file, start) = (region.file?, region.page_offset());
    let access = if region.is_writable { READ | WRITE } else { READ };
    // A driver may write to a tensor's padding.
    let end = if file.is_ours { file.size } else { file.offset + region.len };
    // SAFETY: the range lies in the file, whose descriptor NNAPI duplicates.
    let create = || unsafe {
        Owned::create(api.Memory_free, |made| {
            call!(api, Memory_createFromFd(end - start, access, file.fd, start, made))
        })
        .ok()
    };
    let (offset, room) = (file.offset - start, end - file.offset);
    registry.with(region, create, |memory| Place { memory: memory.raw, offset, room })
}

impl Compilation {
    pub fn preference(&self, is_output: bool, index: u32) -> Preference {
        let (api, mut numbers) = (self.model.driver.api, [USUAL_ALIGNMENT, 1]);
        let questions = match is_output {
            false => [
                api.Compilation_getPreferredMemoryAlignmentForInput,
                api.Compilation_getPreferredMemoryPaddingForInput,
            ],
            true => [
                api.Compilation_getPreferredMemoryAlignmentForOutput,
                api.Compilation_getPreferredMemoryPaddingForOutput,
            ],
        };
        for (ask, number) in questions.into_iter().zip(&mut numbers) {
            // SAFETY: the compilation is finished. A failure leaves the number as it is.
            ask.map(|ask| unsafe { ask(self.handle.raw, index, number) });
        }
        let [alignment, padding] = numbers.map(|number| number.max(1) as usize);
        Preference { alignment: alignment.max(size_of::<u32>()), padding }
    }
}
