//! Compiling a model for devices.

use std::ffi::{CStr, c_char};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use driver_control::{Life, numbers};
use parking_lot::Mutex;

use crate::devices::{self, DEVICES, Device};
use crate::engine::Compiled;
use crate::execution::Results;
use crate::model::{Finished, Model};
use crate::{
    Api, BAD_DATA, BAD_STATE, Handle, OP_FAILED, Object, Outcome, UNEXPECTED_NULL, ensure, export,
    rules,
};

pub struct Compilation {
    pub model: Arc<Model>,
    pub life: Life,
    /// `None` if NNAPI chooses.
    devices: Option<Vec<&'static Device>>,
    cache_file: Mutex<Option<PathBuf>>,
    finished: OnceLock<Outcome<Compiled>>,
    /// Of its first run, where later ones take no time.
    pub first_results: OnceLock<Results>,
}

impl Object for Compilation {
    const KIND: &str = "compilation";
}

impl Compilation {
    unsafe fn create(
        model: Handle,
        devices: Option<Vec<&'static Device>>,
        place: *mut Handle,
    ) -> Outcome {
        let model = Api::get::<Model>(model)?;
        model.finished()?;
        unsafe {
            Api::create(
                place,
                Self {
                    model,
                    devices,
                    life: Life::now(),
                    cache_file: Mutex::default(),
                    finished: OnceLock::new(),
                    first_results: OnceLock::new(),
                },
            )
        }
    }

    pub fn compiled(&self) -> Outcome<&Compiled> {
        self.finished.get().and_then(|outcome| outcome.as_ref().ok()).ok_or(BAD_STATE)
    }

    pub fn has_one_device(&self) -> bool {
        self.devices.as_ref().is_some_and(|devices| devices.len() == 1)
    }

    fn compile(&self) -> Outcome<Compiled> {
        let finished @ Finished { model, operations, .. } = self.model.finished()?;
        finished.check_constants()?;
        let devices = self.devices.clone().unwrap_or_else(|| DEVICES.iter().collect());
        ensure(!devices::supported(model, operations, &devices).contains(&false), BAD_DATA)?;
        for operation in operations {
            // Android finds most of these only when it computes.
            rules::check_operands(model, operation).or_else(|rule| {
                Api::contract(false, &format!("{} {rule}", operation.name())).or(Err(OP_FAILED))
            })?;
            numbers().add(&format!("operations.{}", operation.name()), 1);
        }
        numbers().set("relaxed", model.is_relaxed.into());
        if let Some(path) = &*Api::alone(&self.cache_file)? {
            let digest = format!(
                "{:x}",
                BuildHasherDefault::<DefaultHasher>::default().hash_one(model.seal())
            );
            match std::fs::read_to_string(path).ok().filter(|known| !known.is_empty()) {
                Some(known) => Api::contract(known == digest, "a cache token stands for one model")
                    .map(|()| numbers().add("cache_hits", 1))
                    .map(drop)?,
                None => drop(std::fs::write(path, digest)),
            }
        }
        Compiled::new(model)
    }
}

fn unfinished(handle: Handle) -> Outcome<Arc<Compilation>> {
    let compilation = Api::get::<Compilation>(handle)?;
    ensure(compilation.finished.get().is_none(), BAD_STATE).map(|()| compilation)
}

/// Android's default, for alignment and padding alike.
unsafe fn prefer(compilation: Handle, bytes: *mut u32) -> Outcome {
    Api::get::<Compilation>(compilation)?.compiled().and_then(|_| unsafe { Api::give(bytes, 64) })
}

pub fn record(name: &str, value: i64, is_valid: bool) -> Outcome {
    ensure(is_valid, BAD_DATA).map(|()| numbers().set(name, value))
}

export! {
    fn Compilation_create(model: Handle, compilation: *mut Handle) {
        unsafe { Compilation::create(model, None, compilation) }
    }

    fn Compilation_createForDevices(model: Handle, chosen: *const Handle, count: u32, compilation: *mut Handle) {
        unsafe { Compilation::create(model, Some(devices::chosen(chosen, count)?), compilation) }
    }

    fn Compilation_free(compilation: Handle) {
        Api::free::<Compilation>(compilation)
    }

    fn Compilation_setPreference(compilation: Handle, preference: i32) {
        unfinished(compilation).and_then(|_| record("preference", preference.into(), (0..=2).contains(&preference)))
    }

    fn Compilation_setPriority(compilation: Handle, priority: i32) {
        unfinished(compilation).and_then(|_| record("priority", priority.into(), [90, 100, 110].contains(&priority)))
    }

    fn Compilation_setTimeout(compilation: Handle, nanoseconds: u64) {
        record("compile_timeout", nanoseconds as i64, unfinished(compilation)?.has_one_device())
    }

    fn Compilation_setCaching(compilation: Handle, folder: *const c_char, token: *const [u8; 32]) {
        ensure(!folder.is_null() && !token.is_null(), UNEXPECTED_NULL)?;
        let (folder, token) = unsafe { (CStr::from_ptr(folder).to_string_lossy(), *token) };
        let name: String = token.map(|byte| format!("{byte:02x}")).concat();
        *Api::alone(&unfinished(compilation)?.cache_file)? = Some(PathBuf::from(&*folder).join(name));
        Ok(())
    }

    fn Compilation_getPreferredMemoryAlignmentForInput(compilation: Handle, _index: u32, bytes: *mut u32) {
        unsafe { prefer(compilation, bytes) }
    }

    fn Compilation_getPreferredMemoryAlignmentForOutput(compilation: Handle, _index: u32, bytes: *mut u32) {
        unsafe { prefer(compilation, bytes) }
    }

    fn Compilation_getPreferredMemoryPaddingForInput(compilation: Handle, _index: u32, bytes: *mut u32) {
        unsafe { prefer(compilation, bytes) }
    }

    fn Compilation_getPreferredMemoryPaddingForOutput(compilation: Handle, _index: u32, bytes: *mut u32) {
        unsafe { prefer(compilation, bytes) }
    }

    fn Compilation_finish(compilation: Handle) {
        let compilation = unfinished(compilation)?;
        compilation.finished.get_or_init(|| compilation.compile()).as_ref().map(drop).map_err(|&code| code)
    }
}
