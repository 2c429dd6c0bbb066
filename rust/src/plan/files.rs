//! Reading and writing whole files.

use std::fs::{File, Metadata};
use std::hash::Hash;
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use crate::error::{Error, Result};
use crate::tensor::Memory;

/// A file that is read again later, and must then be the same.
#[derive(Clone)]
pub struct Stamped {
    pub path: PathBuf,
    pub len: u64,
    modified: Option<SystemTime>,
    /// The inode, and when it last changed. No program can set that time back.
    identity: Option<(u64, Duration)>,
    held: Option<Arc<Mutex<File>>>,
}

impl Stamped {
    pub fn new(path: &Path) -> Result<Self> {
        let metadata = path.metadata().map_err(|error| Error::file(path, &error))?;
        if !metadata.is_file() {
            return Err(Error::Model(format!(
                "{path:?} is a folder, pipe or device, not a model file"
            )));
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
            held: None,
        })
    }

    pub fn open(&self) -> Result<File> {
        File::open(&self.path).map_err(|error| Error::file(&self.path, &error))
    }

    /// From now on it is read as it is, even once it is deleted or another takes its name.
    pub fn hold(&mut self) -> Result<()> {
        let file = self.open()?;
        self.check_unchanged().map(|()| self.held = Some(Arc::new(file.into())))
    }

    /// Whether its path still leads to it.
    pub fn is_in_place(&self) -> bool {
        let essence = |it: &Self| (it.len, it.modified, it.identity.map(|(inode, _)| inode));
        Self::new(&self.path).is_ok_and(|now| essence(&now) == essence(self))
    }

    pub fn check_unchanged(&self) -> Result<()> {
        let is_same = |now: Metadata| (now.len(), now.modified().ok()) == (self.len, self.modified);
        match self
            .held
            .as_ref()
            .map_or_else(|| self.is_in_place(), |file| file.lock().metadata().is_ok_and(is_same))
        {
            true => Ok(()),
            false => Err(Error::Model(format!(
                "{:?} has changed since it was opened; compile it again",
                self.path
            ))),
        }
    }

    pub fn read(&self) -> Result<Bytes> {
        let read = |file: &mut File| {
            // Not mapped: a mapped file that someone truncates kills the process.
            let mut memory = Memory::allocate(self.len as usize)?;
            let read = file.rewind().and_then(|()| file.read_exact(memory.fill(0)));
            read.map(|()| Bytes::from_owner(memory))
                .map_err(|error| Error::file(&self.path, &error))
        };
        let bytes = match &self.held {
            Some(file) => read(&mut file.lock()),
            None => read(&mut self.open()?),
        };
        self.check_unchanged().and(bytes)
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
        let (mut file, mut piece, mut hasher) = (self.open()?, vec![0; 256 << 10], Xxh3::new());
        loop {
            match file.read(&mut piece).map_err(|error| Error::file(&self.path, &error))? {
                0 => return self.check_unchanged().map(|()| hasher.digest128()),
                count => hasher.update(&piece[..count]),
            }
        }
    }
}

pub const TEMPORARY_PREFIX: &str = ".npuasync-";

/// Readers see the old file or the whole new one. `private` keeps it from other users.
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
    path.parent()
        .map_or(Ok(()), |folder| folder.metadata().map(drop))
        .and_then(|()| write())
        .map_err(|error| Error::file(path, &error))
}
