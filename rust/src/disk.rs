//! What our cache and the drivers' both need of the file system.

use std::fs::{DirBuilder, File};
use std::io;
use std::path::Path;

pub fn create_private(folder: &Path) -> io::Result<()> {
    let mut folders = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folders, 0o700);
    folders.recursive(true).create(folder)
}

/// A file with an exclusive lock.
pub struct Locked(pub File);

impl Locked {
    pub fn wait_for(file: File) -> io::Result<Self> {
        file.lock().map(|()| Self(file))
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // Closing would not do: a child that was forked meanwhile shares the lock.
        self.0.unlock().ok();
    }
}
