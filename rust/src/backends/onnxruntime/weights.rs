//! ONNX Runtime maps a model's external data, so overwriting that file would change a session's
//! answers or kill the process. Once it has loaded, what it still maps is replaced by copies.
//!
//! Handing it the files in memory would copy every weight twice more, and misses those of
//! subgraphs. Windows lets nobody overwrite a mapped file.

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use tempfile::TempDir;

use crate::error::{Error, Result};

#[derive(Default)]
pub struct Weights {
    /// Where ONNX Runtime finds the files by the model's names for them.
    pub(super) folder: Option<PathBuf>,
    /// Without links.
    #[cfg_attr(not(any(target_os = "linux", target_os = "android")), expect(dead_code))]
    files: Vec<PathBuf>,
    _links: Option<TempDir>,
}

impl Weights {
    /// `paths` start with the model's `folder`, and may be read wherever they lead.
    pub fn new(folder: Option<&Path>, paths: &[&Path]) -> Result<Self> {
        let Some(folder) = folder else { return Ok(Self::default()) };
        let found = || {
            let files = paths.iter().map(fs::canonicalize).collect::<io::Result<Vec<_>>>()?;
            let home = folder.canonicalize()?;
            let leads_out = !files.iter().all(|file| file.starts_with(&home));
            let links = leads_out.then(|| link_up(folder, paths, &files)).transpose()?;
            let folder = Some(links.as_ref().map_or(folder, TempDir::path).into());
            Ok(Self { folder, files, _links: links })
        };
        found().map_err(|error| Error::file(folder, &error))
    }

    /// Calls `load`, whose result then depends on the files no longer.
    pub(super) fn detach<T>(&self, load: impl FnOnce() -> Result<T>) -> Result<T> {
        #[cfg(any(target_os = "linux", target_os = "android"))]
        if !self.files.is_empty() {
            return linux::detach(&self.files, load);
        }
        load()
    }
}

/// ONNX Runtime follows links only to below where the model links to, and it takes the model to be
/// `virtual_model.onnx` in the folder that it is given.
fn link_up(folder: &Path, paths: &[&Path], files: &[PathBuf]) -> io::Result<TempDir> {
    let links = tempfile::tempdir()?;
    for (path, file) in paths.iter().zip(files) {
        let link = links.path().join(path.strip_prefix(folder).map_err(io::Error::other)?);
        if !link.exists() {
            link.parent().map(fs::create_dir_all).transpose()?;
            symlink(file, link)?;
        }
    }
    let holds_all = |parent: &Path| files.iter().all(|file| file.starts_with(parent));
    let neighbour = files[0].ancestors().find(|it| it.parent().is_some_and(holds_all));
    symlink(neighbour.unwrap_or(&files[0]), links.path().join("virtual_model.onnx"))?;
    Ok(links)
}

#[cfg(any(target_os = "linux", target_os = "android"))]
mod linux {
    use std::collections::HashSet;
    use std::path::{Path, PathBuf};
    use std::ptr::{null_mut, with_exposed_provenance_mut};

    use rustix::mm::{self, Advice, MapFlags, ProtFlags};

    use crate::error::{Error, Result};
    use crate::process::PerProcess;
    use crate::sync::Mutex;

    pub fn detach<T>(files: &[PathBuf], load: impl FnOnce() -> Result<T>) -> Result<T> {
        // Another load's mappings would pass for this one's, and may go at any moment.
        static TURN: PerProcess<Mutex<()>> = PerProcess::new();
        let _turn = TURN.get().lock();
        let (before, loaded) = (mappings(files)?, load()?);
        for &(start, len) in mappings(files)?.difference(&before) {
            // SAFETY: `loaded` owns the mapping, and no run has begun.
            unsafe { replace_by_copy(start, len) }
                .map_err(|_| Error::OutOfMemory { bytes: len })?;
        }
        Ok(loaded)
    }

    /// The start and length of each private, writable one.
    fn mappings(files: &[PathBuf]) -> Result<HashSet<(usize, usize)>> {
        let list = Path::new("/proc/self/maps");
        let list = std::fs::read(list).map_err(|error| Error::file(list, &error))?;
        let parse = |line: &str| {
            let (range, path) = (line.split_once(" rw-p ")?.0, &line[line.find('/')?..]);
            files.iter().find(|file| file.to_string_lossy() == path)?;
            let [start, end] = <[_; 2]>::from(range.split_once('-')?)
                .map(|address| usize::from_str_radix(address, 16).ok());
            Some((start?, end? - start?))
        };
        Ok(String::from_utf8_lossy(&list).lines().filter_map(parse).collect())
    }

    /// # Safety
    /// The range must be a private mapping that nothing uses meanwhile.
    unsafe fn replace_by_copy(start: usize, len: usize) -> rustix::io::Result<()> {
        let (mapped, access) =
            (with_exposed_provenance_mut(start), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: by the contract above; the copy is a new mapping of the same length.
        unsafe {
            let copy = mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE)?;
            mm::madvise(copy, len, Advice::LinuxHugepage).ok();
            copy.cast::<u8>().copy_from_nonoverlapping(mapped, len);
            // Neither `rustix` nor `libc` has `mremap` for Android.
            const MAY_MOVE_AND_FIXED: usize = 3;
            match libc::syscall(libc::SYS_mremap, copy, len, len, MAY_MOVE_AND_FIXED, mapped) {
                -1 => mm::munmap(copy, len).and(Err(rustix::io::Errno::NOMEM)),
                _ => Ok(()),
            }
        }
    }
}
