//! In place of `mapping`, on systems that have no memory behind descriptors.

use std::sync::Arc;

use super::Region;
use crate::error::{Error, Result};

impl Region {
    pub fn shared(len: usize) -> Result<Arc<Self>> {
        Self::private(len)
    }

    pub fn from_fd(_fd: i32, _offset: usize, _len: usize) -> Result<Arc<Self>> {
        Err(Error::Unsupported(
            "buffers from descriptors need Linux, Android or OpenHarmony".into(),
        ))
    }

    pub fn check_size(&self) -> Result<()> {
        Ok(())
    }

    pub fn page_offset(&self) -> usize {
        0
    }
}
