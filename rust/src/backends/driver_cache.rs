//! The folder in which the driver caches one compilation.
//!
//! NNRt loads whatever a folder holds, whichever model it is given. It writes in place without a
//! lock, has a 16-bit checksum, and can crash on a damaged index. NNAPI leaves all that to each
//! driver. So a folder has a lock, and a checksum of ours.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use xxhash_rust::xxh3::Xxh3;

use crate::disk::{Locked, create_private};
use crate::error::{Error, Result};
use crate::log::{self, Level};

const SEAL: &str = "npuasync-seal";

pub struct Folder {
    path: PathBuf,
    /// NNRt keeps this address.
    c_path: CString,
    /// A shared lock, which keeps it from being evicted: an idle executor reloads from it.
    _in_use: File,
}

/// The right to build in a folder, which one thread or process has at a time.
struct Turn<'f> {
    folder: &'f Path,
    seal: Locked,
    /// Whether it holds what a successful build left. Otherwise it is empty.
    is_whole: bool,
}

/// How a driver is to compile.
#[derive(Clone, Copy)]
pub enum Use<'p> {
    Restore(&'p CStr),
    Save(&'p CStr),
    Uncached,
}

/// `path` is for this compilation alone. Trouble with it costs only time, so an error is tried
/// again without it, unless it `is_final`.
pub fn compile<T>(
    backend: &'static str,
    path: Option<PathBuf>,
    compile: impl Fn(Use) -> Result<T>,
    is_final: impl Fn(&Error) -> bool,
) -> Result<(T, Option<Folder>)> {
    let uncached = || compile(Use::Uncached).map(|compiled| (compiled, None));
    let Some(path) = path else { return uncached() };
    let cached = || {
        let folder = Folder::open(path)?;
        io::Result::Ok(folder.compile(&compile)?.map(|compiled| (compiled, Some(folder))))
    };
    let trouble = match cached() {
        Ok(Err(error)) if !is_final(&error) && !error.is_lost() => error.to_string(),
        Ok(outcome) => return outcome,
        Err(error) => error.to_string(),
    };
    let complaint = format!("the driver's cache is not used: {trouble}");
    uncached().inspect(|_| log::write(backend, Level::Warning, &complaint))
}

impl Folder {
    fn compile<T>(&self, compile: impl Fn(Use) -> Result<T>) -> io::Result<Result<T>> {
        let mut turn = self.take_turn()?;
        if turn.is_whole {
            match compile(Use::Restore(&self.c_path)) {
                Err(error) if !error.is_lost() => turn.clear()?,
                outcome => return Ok(outcome),
            }
        }
        // Without a seal it is only compiled again.
        Ok(compile(Use::Save(&self.c_path)).inspect(|_| _ = turn.seal()))
    }

    fn open(path: PathBuf) -> io::Result<Self> {
        create_private(&path)?;
        let in_use = File::open(&path)?;
        in_use.lock_shared()?;
        in_use.set_modified(SystemTime::now())?;
        Ok(Self {
            c_path: CString::new(path.as_os_str().as_encoded_bytes())?,
            path,
            _in_use: in_use,
        })
    }

    fn take_turn(&self) -> io::Result<Turn<'_>> {
        let seal = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.path.join(SEAL))?;
        let seal = Locked::wait_for(seal)?;
        let (mut turn, mut sealed) =
            (Turn { folder: &self.path, seal, is_whole: false }, Vec::new());
        turn.seal.0.read_to_end(&mut sealed)?;
        turn.is_whole = turn.digest().is_ok_and(|digest| sealed == digest);
        if !turn.is_whole {
            turn.clear()?;
        }
        Ok(turn)
    }
}

impl Turn<'_> {
    fn files(&self) -> io::Result<Vec<PathBuf>> {
        let mut files: Vec<PathBuf> =
            fs::read_dir(self.folder)?.map(|file| Ok(file?.path())).collect::<io::Result<_>>()?;
        files.retain(|file| !file.ends_with(SEAL));
        files.sort();
        Ok(files)
    }

    fn digest(&self) -> io::Result<[u8; 16]> {
        let mut hasher = Xxh3::new();
        for path in self.files()? {
            hasher.update(path.file_name().unwrap_or_default().as_encoded_bytes());
            io::copy(&mut io::BufReader::with_capacity(256 << 10, File::open(path)?), &mut hasher)?;
        }
        Ok(hasher.digest128().to_le_bytes())
    }

    fn clear(&mut self) -> io::Result<()> {
        self.is_whole = false;
        self.seal.0.set_len(0)?;
        self.files()?.into_iter().try_for_each(fs::remove_file)
    }

    fn seal(&mut self) -> io::Result<()> {
        let digest = self.digest()?;
        self.seal.0.rewind().and_then(|()| self.seal.0.write_all(&digest))
    }
}
