//! Opens a vendor library, once, and keeps it until the process ends.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::ffi::{CStr, c_char, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::error::{Error, Result};
use crate::process::{fork, generation};
use crate::sync::Mutex;

/// The outcome of the search for a library.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Location {
    /// A full path, or a bare name for the system's loader. `None` if the search found nothing.
    pub path: Option<PathBuf>,
    /// What was looked for and where, and what to do about it.
    pub search: String,
}

pub struct Library {
    /// Never unloaded: vendor libraries leave threads and exit handlers behind.
    handle: &'static libloading::Library,
    backend: &'static str,
    pub path: String,
}

impl Library {
    /// # Safety
    /// `T` must be the type of the function `name`.
    pub unsafe fn function<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        let symbol = unsafe { self.handle.get::<T>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| self.unusable(&format!("has no function {name}")))
    }

    pub fn unusable(&self, why: &str) -> Error {
        Error::device(self.backend, format!("{} {why}", self.path))
    }
}

/// Declares a library's `Functions`, whose names start with a prefix. A `later` one may be absent.
macro_rules! functions {
    ($prefix:literal; $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* $(@later $($late:ident($($late_argument:ty),*);)*)?) => {
        #[allow(non_snake_case, reason = "the names of the C functions")]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $($(pub $late: Option<unsafe extern "C" fn($($late_argument),*) -> Status>,)*)?
        }

        impl Functions {
            /// # Safety
            /// The library must be the one that has these functions.
            pub unsafe fn find(library: &crate::backends::library::Library) -> crate::error::Result<Self> {
                // SAFETY: by the contract above.
                Ok(unsafe {
                    Self {
                        $($name: library.function(concat!($prefix, stringify!($name)))?,)*
                        $($($late: library.function(concat!($prefix, stringify!($late))).ok(),)*)?
                    }
                })
            }
        }

        /// Each name with its arguments, and whether it may be absent.
        #[cfg(test)]
        #[allow(dead_code, reason = "not every library has a header to test against")]
        pub const DECLARED: &[(&str, &[&str], bool)] = &[
            $((concat!($prefix, stringify!($name)), &[$(stringify!($argument)),*], false),)*
            $($((concat!($prefix, stringify!($late)), &[$(stringify!($late_argument)),*], true),)*)?
        ];
    };
}
pub(super) use functions;

type Free = unsafe extern "C" fn(*mut c_void);

/// A handle that is freed on drop.
pub struct Owned {
    pub raw: *mut c_void,
    free: Free,
}

// SAFETY: handles belong to no thread. One that may not be shared is used through `&mut` or a lock.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    /// # Safety
    /// `free` must be the function that frees what `create` writes.
    pub unsafe fn create(
        free: Free,
        create: impl FnOnce(*mut *mut c_void) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = null_mut();
        create(&mut raw).map(|()| Self { raw, free })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: by the contract of `create`.
        unsafe { (self.free)(self.raw) }
    }
}

/// The started libraries of one kind, by path. A failed start is tried again.
pub struct Started<T: 'static> {
    by_path: Mutex<BTreeMap<PathBuf, &'static T>>,
    /// For a driver: the generation of the process that first opened one.
    opened_in: Option<OnceLock<usize>>,
}

/// The generation of the process that first opened any driver.
static ANY_DRIVER_IN: OnceLock<usize> = OnceLock::new();

fn is_inherited(opened_in: &OnceLock<usize>) -> bool {
    opened_in.get().is_some_and(|&first| first != generation())
}

/// Whether a driver was opened before a fork. Its destructors would then crash or hang.
pub fn has_inherited_a_driver() -> bool {
    is_inherited(&ANY_DRIVER_IN)
}

impl<T> Started<T> {
    pub const fn engines() -> Self {
        Self { by_path: Mutex::new(BTreeMap::new()), opened_in: None }
    }

    /// They have threads and connections, which a forked child lacks.
    pub const fn drivers() -> Self {
        Self { by_path: Mutex::new(BTreeMap::new()), opened_in: Some(OnceLock::new()) }
    }

    pub fn get_or_start(
        &self,
        backend: &'static str,
        location: &Location,
        start: impl FnOnce(Library) -> Result<T>,
    ) -> Result<&'static T> {
        let path =
            location.path.as_ref().ok_or_else(|| Error::device(backend, &location.search))?;
        if fork::is_torn() || self.opened_in.as_ref().is_some_and(is_inherited) {
            return Err(Error::device(
                backend,
                format!(
                    "{backend} was started before this process was forked, and would hang in it; \
                 use the `spawn` start method"
                ),
            ));
        }
        let _no_fork = fork::Section::enter();
        let mut started = self.by_path.lock();
        if let Some(&known) = started.get(path) {
            return Ok(known);
        }
        // Qualcomm's emulator prints a banner as it loads.
        let handle = super::stdio::capture(backend, || open(path)).map_err(|error| {
            let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            Error::device(backend, format!("{} The loader says: {cause}", location.search))
        })?;
        for first in self.opened_in.iter().flat_map(|own| [own, &ANY_DRIVER_IN]) {
            first.get_or_init(generation);
        }
        let handle = Box::leak(Box::new(handle));
        let value = start(Library { handle, backend, path: path.display().to_string() })?;
        Ok(*started.entry(path.clone()).or_insert(Box::leak(Box::new(value))))
    }
}

#[cfg(unix)]
fn open(path: &PathBuf) -> std::result::Result<libloading::Library, libloading::Error> {
    use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
    // SAFETY: running the library's initializers is what its user asked for.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map(Into::into)
}

#[cfg(windows)]
fn open(path: &PathBuf) -> std::result::Result<libloading::Library, libloading::Error> {
    use libloading::os::windows as os;
    // These flags leave out the working directory, and find dependencies beside the library.
    let beside = if path.is_absolute() { os::LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR } else { 0 };
    let flags = os::LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside;
    // SAFETY: running the library's initializers is what its user asked for.
    unsafe { os::Library::load_with_flags(path, flags) }.map(Into::into)
}

/// # Safety
/// `text` must be null or a live C string.
pub unsafe fn c_text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: by the contract above.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// # Safety
/// Unless null, `start` must point to `count` values that outlive the slice.
pub unsafe fn c_slice<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: by the contract above.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

/// NNAPI and NNRt refuse an address for no elements.
pub fn start_of<T>(items: &[T]) -> *const T {
    if items.is_empty() { std::ptr::null() } else { items.as_ptr() }
}
