//! A loaded context binary, which the sessions of all its graphs share.

use std::collections::BTreeMap;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Weak};

use xxhash_rust::xxh3::xxh3_128;

use super::binary::{BinaryInfo, System};
use super::emulator::{Claim, EmulatedChip, turn};
use super::memory::Registration;
use super::names::is_trouble;
use super::sys::Handle;
use super::{Driver, Libraries, Unit, call};
use crate::error::{Error, Result};
use crate::formats::qnn::find_build_id;
use crate::sync::Mutex;
use crate::tensor::Registry;

pub struct Context {
    pub driver: &'static Driver,
    pub(super) handle: Handle,
    pub(super) info: BinaryInfo,
    /// `Driver::restarts` when it was loaded.
    pub(super) restarts: u64,
    pub(super) registrations: Registry<Registration>,
    /// Released after the handle, as fields drop after `drop`.
    _emulation: (Option<EmulatedChip>, Option<Arc<Claim>>),
}

// SAFETY: QNN's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Locked while its binary loads, so that racing compiles load it once.
type Entry = Arc<Mutex<Weak<Context>>>;

impl Context {
    /// Loads `binary` on the unit that it was compiled for, which must be `wanted` if given.
    pub fn load(libraries: &Libraries, binary: &[u8], wanted: Option<Unit>) -> Result<Arc<Self>> {
        Self::load_known(libraries, binary, binary, wanted)
    }

    /// `identity` tells the binary from any other.
    pub fn load_known(
        libraries: &Libraries,
        binary: &[u8],
        identity: &[u8],
        wanted: Option<Unit>,
    ) -> Result<Arc<Self>> {
        static LOADED: Mutex<BTreeMap<(usize, u128), Entry>> = Mutex::new(BTreeMap::new());

        let described = System::open(&libraries.system).map(|system| system.describe(binary));
        let compiled_for =
            |info: &BinaryInfo| Unit::ALL.into_iter().find(|unit| *unit as u32 == info.backend_id);
        let unit = described.iter().flatten().find_map(compiled_for);
        // Opened first: where QNN is absent, the backend's error is the telling one.
        let driver = Driver::open(libraries, wanted.or(unit).unwrap_or(Unit::Htp))?;
        let info = described?.map_err(|error| {
            if is_trouble(&error) {
                return error;
            }
            let origin = format!("SDK {}", find_build_id(binary).unwrap_or("unknown"));
            unreadable(driver, &origin, &error)
        })?;
        if unit.is_none() || wanted.is_some_and(|wanted| Some(wanted) != unit) {
            let target = unit.map_or("another QNN backend", Unit::device_id);
            let id = driver.device.id;
            return Err(Error::Unsupported(format!(
                "the context binary is for {target}, not {id}"
            )));
        }

        let key = (std::ptr::from_ref(driver).addr(), xxh3_128(identity));
        let entry = {
            let mut loaded = LOADED.lock();
            loaded
                .retain(|_, entry| Arc::strong_count(entry) > 1 || entry.lock().strong_count() > 0);
            loaded.entry(key).or_default().clone()
        };
        let mut entry = entry.lock();
        if let Some(context) = entry.upgrade().filter(|it| it.restarts == driver.restarts()) {
            return Ok(context);
        }
        let context = Arc::new(Self::create(driver, binary, info)?);
        *entry = Arc::downgrade(&context);
        Ok(context)
    }

    fn create(driver: &'static Driver, binary: &[u8], info: BinaryInfo) -> Result<Self> {
        let architecture =
            Some(info.chip.architecture).filter(|&known| driver.is_emulator && known != 0);
        let claim = architecture.map(|known| Claim::take(known == 68)).transpose()?;
        // A binary for a V81 does not load on the usual chip.
        let other = Some(info.chip.soc_model)
            .filter(|&it| it != 0 && driver.chip(Some(it)) != driver.chip(None));
        let chip = other.and_then(|other| EmulatedChip::create(driver, other, &turn()).ok());
        let restarts = driver.restarts();
        let (mut handle, start, len) = (null_mut(), binary.as_ptr(), binary.len() as u64);
        // SAFETY: the driver's handles are live; it keeps no pointer into the binary.
        let created = unsafe {
            call!(
                driver.api,
                contextCreateFromBinary(
                    driver.backend,
                    chip.as_ref().map_or(driver.device_handle, |chip| chip.handle),
                    null(),
                    start,
                    len,
                    &mut handle,
                    null_mut()
                )
            )
        };
        match created {
            Ok(()) => Ok(Self {
                driver,
                handle,
                info,
                restarts,
                registrations: Registry::default(),
                _emulation: (chip, claim),
            }),
            Err(error) if is_trouble(&error) => {
                driver.note_restart(&error, restarts);
                Err(error)
            }
            Err(error) => {
                let named = info.chip.soc_model == 0 && !info.soc_version.is_empty();
                let chip =
                    if named { format!("{:?}", info.soc_version) } else { info.chip.to_string() };
                Err(unreadable(driver, &format!("SDK {} for {chip}", info.build_id), &error))
            }
        }
    }

    pub fn graph_names(&self) -> Vec<String> {
        self.info.graphs.iter().map(|graph| graph.name.to_string_lossy().into_owned()).collect()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.registrations.clear();
        // SAFETY: every graph holds its context, so none is running. A failure is in the log.
        unsafe { call!(self.driver.api, contextFree(self.handle, null_mut())) }.ok();
    }
}

fn unreadable(driver: &Driver, origin: &str, cause: &Error) -> Error {
    let crate::backends::Device { version, name, .. } = &driver.device;
    Error::Model(format!(
        "cannot load the QNN context binary: it is damaged, or needs another SDK or chip. \
         It was made by {origin}; this is SDK {version} on the {name}. {cause}"
    ))
}
