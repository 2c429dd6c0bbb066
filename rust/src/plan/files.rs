//! Reading and writing whole files.

use std::fs::File;
use std::hash::Hash;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use xxhash_rust::xxh3::Xxh3;

use crate::error::{Error, Result};
use crate::tensor::Memory;

const MAX_BYTES: u64 = 64 << 30;

/// A file that is read again later, and must then be the same.
#[derive(Clone)]
pub struct Stamped {
    pub path: PathBuf,
    pub len: u64,
    modified: Option<SystemTime>,
    /// The inode, and when it last changed. No program can set that time back.
    identity: Option<(u64, Duration)>,
}

impl Stamped {
    pub fn new(path: &Path) -> Result<Self> {
        let metadata = path.metadata().map_err(|error| Error::file(path, &error))?;
        if !metadata.is_file() {
            let what = if metadata.is_dir() { "a folder" } else { "a pipe or device" };
            return Err(Error::Model(format!("{path:?} is {what}, not a model file")));
        }
        #[cfg(unix)]
        let identity = {
            use std::os::unix::fs::MetadataExt;
            Some((
                metadata.ino(),
                Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32),
            ))
        };
        #[cfg(not(unix))]
        let identity = None;
        Ok(Self {
            path: path.into(),
            len: metadata.len(),
            modified: metadata.modified().ok(),
            identity,
        })
    }

    pub fn open(&self) -> Result<File> {
        File::open(&self.path).map_err(|error| Error::file(&self.path, &error))
    }

    /// Whether its path still leads to it.
    pub fn is_in_place(&self) -> bool {
        let essence = |it: &Self| (it.len, it.modified, it.identity.map(|(inode, _)| inode));
        Self::new(&self.path).is_ok_and(|now| essence(&now) == essence(self))
    }

    pub fn check_unchanged(&self) -> Result<()> {
        match self.is_in_place() {
            true => Ok(()),
            false => Err(Error::Model(format!(
                "{:?} has changed since it was opened; compile it again",
                self.path
            ))),
        }
    }

    pub fn read(&self) -> Result<Bytes> {
        if self.len > MAX_BYTES {
            let (path, limit) = (&self.path, MAX_BYTES >> 30);
            return Err(Error::Model(format!("{path:?} is over the limit of {limit} GiB")));
        }
        // Not mapped: a mapped file that someone truncates kills the process.
        let mut memory = Memory::allocate(self.len as usize)?;
        let read = self.open()?.read_exact(memory.fill(0));
        self.check_unchanged()?;
        read.map(|()| Bytes::from_owner(memory)).map_err(|error| Error::file(&self.path, &error))
    }

    pub fn stamp(&self) -> impl Hash {
        (&self.path, self.len, self.modified, self.identity)
    }

    /// Whether any later write would change the stamp. File systems keep time in ticks.
    pub fn is_settled(&self) -> bool {
        self.identity.is_some_and(|(_, changed)| {
            let tick = Duration::from_millis(if changed.subsec_nanos() == 0 { 2000 } else { 50 });
            SystemTime::UNIX_EPOCH + changed + tick < SystemTime::now()
        })
    }

    pub fn digest(&self) -> Result<u128> {
        let (mut file, mut hasher) =
            (BufReader::with_capacity(256 << 10, self.open()?), Xxh3::new());
        std::io::copy(&mut file, &mut hasher).map_err(|error| Error::file(&self.path, &error))?;
        self.check_unchanged().map(|()| hasher.digest128())
    }
}

pub const TEMPORARY_PREFIX: &str = ".npuasync-";

/// Readers see the old file or the whole new one. A `private` one is kept from other users, and is
/// not worth waiting for the disk.
pub fn write_atomically(path: &Path, bytes: &[u8], private: bool) -> Result<()> {
    let write = || {
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(if private {
            0o600
        } else {
            0o666
        }));
        let mut file =
            builder.prefix(TEMPORARY_PREFIX).tempfile_in(path.parent().unwrap_or(path))?;
        file.as_file_mut().write_all(bytes)?;
        if !private {
            // An export has no copy to rebuild from.
            file.as_file().sync_all()?;
        }
        file.persist(path).map(drop).map_err(std::io::Error::from)
    };
    // For a missing folder, the temporary file's error would lack the system's code.
    path.parent()
        .map_or(Ok(()), |folder| folder.metadata().map(drop))
        .and_then(|()| write())
        .map_err(|error| Error::file(path, &error))
}
