//! The compile cache: one sealed file for each key. Nothing that goes wrong here is an error.

use std::fs::{self, File};
use std::hash::Hash;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use prost::Message;
use xxhash_rust::xxh3::Xxh3;

use crate::disk::{Locked, create_private};
use crate::error::Result;
use crate::formats::sealed::{CACHE_ENTRY, seal, unseal};
use crate::log::{self, Level};
use crate::plan::files::{Stamped, TEMPORARY_PREFIX, write_atomically};
use crate::sync::Mutex;

const LARGE_FILE: u64 = 4 << 20;
const SUFFIX: &str = ".npucache";
const DRIVER_FOLDER: &str = "npuasync-drivers";

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Cache {
    /// `None` for the user's cache folder.
    pub folder: Option<PathBuf>,
    /// In bytes. With 0 the cache is off.
    pub limit: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheState {
    Hit,
    Miss,
    Rebuilt,
    Off,
}

#[derive(Message)]
#[prost(skip_debug)]
struct Entry<T: Message + Default> {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, required, tag = "2")]
    value: T,
}

/// Its path, its bytes, and when it was last used.
pub type CacheEntry = (PathBuf, u64, SystemTime);

/// What `make` made, and whether it would be the same next time.
pub struct Made<T> {
    pub value: T,
    pub is_lasting: bool,
}

/// Bytes that stay readable, even once their entry is evicted.
pub enum Kept {
    Entry {
        file: Mutex<File>,
        path: PathBuf,
        key: String,
    },
    /// The entry could not be written.
    Memory(Bytes),
}

impl Kept {
    pub fn read(&self) -> Option<Bytes> {
        match self {
            Self::Entry { file, path, key } => decode(&file.lock(), key).or_else(|| {
                fs::remove_file(path).ok();
                None
            }),
            Self::Memory(bytes) => Some(bytes.clone()),
        }
    }
}

pub fn key(parts: impl Hash) -> String {
    let mut hasher = Xxh3::new();
    parts.hash(&mut hasher);
    format!("{:032x}", hasher.digest128())
}

impl CacheState {
    pub fn name(self) -> &'static str {
        ["hit", "miss", "rebuilt", "off"][self as usize]
    }
}

impl Cache {
    pub fn folder(&self) -> Option<PathBuf> {
        self.folder
            .clone()
            .or_else(|| Some(dirs::cache_dir()?.join("npuasync")))
            .filter(|_| self.limit > 0)
    }

    /// Each version of npuasync has entries of its own.
    fn path(&self, key: &str) -> Option<PathBuf> {
        Some(self.folder()?.join(self::key((env!("CARGO_PKG_VERSION"), key)) + SUFFIX))
    }

    /// For the files that a driver caches itself. They count towards the limit.
    pub fn driver_folder(&self) -> Option<PathBuf> {
        let folder = self.folder()?.join(DRIVER_FOLDER);
        create_private(&folder).ok()?;
        folder.metadata().ok().filter(is_trusted).map(|_| folder)
    }

    /// Of threads and processes that want a missing entry, one makes it and the others wait.
    pub fn get_or_make<T: Message + Default>(
        &self,
        key: &str,
        make: impl FnOnce() -> Result<Made<T>>,
    ) -> Result<(T, CacheState)> {
        let Some(path) = self.path(key) else { return Ok((make()?.value, CacheState::Off)) };
        if let Some(value) = read(&path, key) {
            return Ok((value, CacheState::Hit));
        }
        let _lock = Lock::take(&path);
        if let Some(value) = read(&path, key) {
            return Ok((value, CacheState::Hit));
        }
        let state = if path.exists() { CacheState::Rebuilt } else { CacheState::Miss };
        let Made { value, is_lasting } = make()?;
        let entry = Entry { key: key.into(), value };
        if is_lasting && entry.value.encoded_len() as u64 <= self.limit {
            match write_atomically(&path, &seal(CACHE_ENTRY, &entry), true) {
                Ok(()) => self.evict(&path),
                Err(error) => log::write("cache", Level::Warning, &format!("not written: {error}")),
            }
        }
        Ok((entry.value, state))
    }

    /// Whether to `keep` a model of this size. It must not push out what was compiled from it.
    pub fn suits(&self, len: u64) -> bool {
        (LARGE_FILE..=self.limit / 4).contains(&len) && self.folder().is_some()
    }

    /// Stores what `make` gives, unless that is done. It is not read.
    pub fn keep(&self, key: &str, make: impl FnOnce() -> Result<Bytes>) -> Option<Kept> {
        let path = self.path(key)?;
        // A power cut can leave it empty.
        let is_written = |file: &File| file.metadata().is_ok_and(|metadata| metadata.len() > 0);
        let stored = || {
            let file = open(&path).filter(is_written)?.into();
            Some(Kept::Entry { file, path: path.clone(), key: key.into() })
        };
        stored().or_else(|| {
            let made = self.get_or_make(key, || Ok(Made { value: make()?, is_lasting: true }));
            stored().or(made.ok().map(|(bytes, _)| Kept::Memory(bytes)))
        })
    }

    /// Of a file's content. A large one is read only if its stamp is new.
    pub fn digest(&self, file: &Stamped) -> Result<String> {
        let read = || Ok(Made { value: key(file.digest()?), is_lasting: true });
        match file.len >= LARGE_FILE && file.is_settled() {
            true => Ok(self.get_or_make(&key(("digest", file.stamp())), read)?.0),
            false => Ok(read()?.value),
        }
    }

    pub fn contains(&self, key: &str) -> bool {
        self.path(key).is_some_and(|path| path.exists())
    }

    pub fn remove(&self, key: &str) {
        self.path(key).map(fs::remove_file);
    }

    /// Those used last come first. It lists no file that is not ours.
    pub fn entries(&self) -> Vec<CacheEntry> {
        let Some(folder) = self.folder() else { return Vec::new() };
        let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        let is_entry = |file: &fs::DirEntry| {
            file.file_name()
                .to_str()
                .is_some_and(|name| name.ends_with(SUFFIX) || name.starts_with(TEMPORARY_PREFIX))
        };
        let describe = |file: fs::DirEntry| {
            let metadata = file.metadata().ok()?;
            let inside = list(&file.path()).filter_map(|file| Some(file.metadata().ok()?.len()));
            Some((file.path(), metadata.len() + inside.sum::<u64>(), metadata.modified().ok()?))
        };
        let listing = list(&folder).filter(is_entry).chain(list(&folder.join(DRIVER_FOLDER)));
        let mut entries: Vec<_> = listing.filter_map(describe).collect();
        entries.sort_by_key(|&(.., used)| std::cmp::Reverse(used));
        entries
    }

    pub fn clear(&self) {
        self.entries().iter().for_each(|(path, ..)| _ = remove_unused(path));
    }

    /// Removes what was used longest ago.
    fn evict(&self, newest: &Path) {
        let (mut entries, mut total) = (self.entries(), 0);
        entries.sort_by_key(|(path, ..)| path != newest);
        for (path, len, _) in entries {
            total += len;
            if total > self.limit {
                remove_unused(&path).ok();
            }
        }
    }
}

/// A driver's folder has a shared lock on it while a session needs it.
fn remove_unused(path: &Path) -> std::io::Result<()> {
    if !path.is_dir() {
        return fs::remove_file(path);
    }
    let folder = File::open(path)?;
    folder.try_lock()?;
    fs::remove_dir_all(path)
}

fn read<T: Message + Default>(path: &Path, key: &str) -> Option<T> {
    decode(&open(path)?, key)
}

fn open(path: &Path) -> Option<File> {
    let file = File::open(path).ok()?;
    file.metadata().ok().filter(is_trusted)?;
    file.set_modified(SystemTime::now()).ok();
    Some(file)
}

fn decode<T: Message + Default>(mut file: &File, key: &str) -> Option<T> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).ok()?;
    let entry: Entry<T> = unseal(CACHE_ENTRY, &bytes.into()).ok()?;
    (entry.key == key).then_some(entry.value)
}

/// A binary is code, so one that another user could have written is not run.
#[cfg(unix)]
fn is_trusted(metadata: &fs::Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    [0, crate::process::user_id()].contains(&metadata.uid()) && metadata.mode() & 0o022 == 0
}

#[cfg(not(unix))]
fn is_trusted(_: &fs::Metadata) -> bool {
    true
}

/// The file is removed on release. Whoever waited on it then finds the entry.
struct Lock {
    path: PathBuf,
    _file: Locked,
}

impl Lock {
    fn take(entry: &Path) -> Option<Self> {
        create_private(entry.parent()?).ok()?;
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let path = entry.with_extension("lock");
        let file = options.create(true).append(true).open(&path).ok()?;
        Some(Self { path, _file: Locked::wait_for(file).ok()? })
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}
