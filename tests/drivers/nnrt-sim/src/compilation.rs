//! Building for a device. Setters only take notes, and every error comes from the build.

use std::ffi::{CStr, CString, c_char};
use std::path::Path;
use std::sync::Arc;

use driver_control::numbers;
use parking_lot::Mutex;

use crate::cache::Cache;
use crate::engine::Prepared;
use crate::model::{Graph, Model};
use crate::{
    Api, FAILED, Handle, INVALID_PARAMETER, OPERATION_FORBIDDEN, Object, Outcome, UNSUPPORTED,
    destroy, devices, ensure, export, filled, register, valid,
};

#[derive(Default)]
pub struct Compilation(pub Mutex<Settings>);

#[derive(Clone, Default)]
pub struct Settings {
    model: Option<Handle>,
    is_offline: bool,
    device: usize,
    /// The caller's address, what it held, and the version.
    cache: Option<(usize, CString, u32)>,
    model_name: String,
    fp16: bool,
    performance: i32,
    priority: i32,
    is_spent: bool,
    pub prepared: Option<Arc<Prepared>>,
}

impl Object for Compilation {
    const KIND: &str = "compilation";
}

impl Settings {
    pub fn cache(&self) -> Outcome<Option<Cache<'_>>> {
        let Some((address, path, version)) = &self.cache else { return Ok(None) };
        let now = unsafe { CStr::from_ptr(std::ptr::with_exposed_provenance(*address)) };
        Api::contract(now == &**path, "a cache's path stays alive")?;
        let (folder, device) =
            (Path::new(path.to_str().or(Err(INVALID_PARAMETER))?), devices::get(self.device)?.id);
        Ok((!path.is_empty()).then_some(Cache {
            folder,
            prefix: &self.model_name,
            version: *version,
            device,
        }))
    }

    fn build(&mut self) -> Outcome {
        valid(!(self.is_spent || (self.is_offline && self.model.is_some())))?;
        let device = devices::get(self.device)
            .and_then(|device| ensure(!self.is_offline, FAILED).map(|()| device))?;
        self.is_spent = true;
        let cache = self.cache()?;
        let options = [
            ("cache", i32::from(cache.is_some()), 1),
            ("fp16", self.fp16.into(), 1),
            ("performance", self.performance, 4),
            ("priority", self.priority, 3),
        ];
        for (name, value, most) in options {
            ensure(value == 0 || !device.has_trait(name), OPERATION_FORBIDDEN)
                .and(valid((0..=most).contains(&value)))?;
        }
        let given = self.model.map(finished).transpose()?;
        let prepared = match cache.as_ref().map_or(Ok(None), Cache::restore)? {
            Some(restored) => Prepared::new(restored.into(), device)
                .inspect(|_| _ = numbers().add("cache_hits", 1))?,
            None => {
                let graph = given.ok_or(INVALID_PARAMETER)?;
                ensure(!device.takes(&graph).contains(&false), FAILED)?;
                let prepared = Prepared::new(graph.clone(), device)?;
                cache.map_or(Ok(()), |cache| cache.save(&graph)).map(|()| prepared)?
            }
        };
        options.iter().for_each(|&(name, value, _)| numbers().set(name, value.into()));
        self.prepared = Some(prepared.into());
        Ok(())
    }
}

fn finished(model: Handle) -> Outcome<Arc<Graph>> {
    let finished =
        Api::alone(&Api::get::<Model>(model)?.0)?.finished.clone().ok_or(INVALID_PARAMETER)?;
    Api::contract(finished.is_some(), "a model that failed to finish is not built")
        .and(finished.ok_or(FAILED))
}

fn create(settings: Settings) -> Outcome<Handle> {
    Ok(register(Compilation(settings.into())))
}

fn set(handle: Handle, change: impl FnOnce(&mut Settings)) -> Outcome {
    Api::alone(&Api::get::<Compilation>(handle)?.0).map(|mut settings| change(&mut settings))
}

export! {
    fn Compilation_Construct(model: Handle) -> Handle {
        valid(model != 0).and_then(|()| create(Settings { model: Some(model), ..Settings::default() }))
    }

    fn Compilation_ConstructForCache() -> Handle {
        create(Settings::default())
    }

    fn Compilation_ConstructWithOfflineModelFile(path: *const c_char) -> Handle {
        valid(!path.is_null()).and_then(|()| create(Settings { is_offline: true, ..Settings::default() }))
    }

    fn Compilation_ConstructWithOfflineModelBuffer(start: *const u8, len: usize) -> Handle {
        valid(!start.is_null() && len > 0).and_then(|()| create(Settings { is_offline: true, ..Settings::default() }))
    }

    fn Compilation_ImportCacheFromBuffer(compilation: Handle, start: *const u8, len: usize) {
        valid(!start.is_null() && len > 0).and_then(|()| set(compilation, |it| it.is_offline = true))
    }

    fn Compilation_ExportCacheToBuffer(compilation: Handle, start: *mut u8, len: usize, written: *mut usize) {
        valid(!start.is_null() && len > 0 && !written.is_null() && Api::get::<Compilation>(compilation)?.0.lock().is_spent).and(Err(UNSUPPORTED))
    }

    fn Compilation_AddExtensionConfig(compilation: Handle, name: *const c_char, start: *const u8, len: usize) {
        let (value, name) = unsafe { (filled(start, len)?, CStr::from_ptr(name.as_ref().ok_or(INVALID_PARAMETER)?)) };
        Api::contract(name != c"ModelName" || !value.contains(&0), "a model's name has no NUL")?;
        set(compilation, |it| {
            if name == c"ModelName" {
                it.model_name = String::from_utf8_lossy(&value).into();
            }
        })
    }

    fn Compilation_SetDevice(compilation: Handle, device: usize) {
        let is_built = Api::get::<Compilation>(compilation)?.0.lock().is_spent;
        Api::contract(!is_built, "the device is set before the build").and_then(|()| set(compilation, |it| it.device = device))
    }

    fn Compilation_SetCache(compilation: Handle, path: *const c_char, version: u32) {
        valid(!path.is_null())?;
        set(compilation, |it| it.cache = Some((path.expose_provenance(), unsafe { CStr::from_ptr(path) }.into(), version)))
    }

    fn Compilation_SetPerformanceMode(compilation: Handle, mode: i32) {
        set(compilation, |it| it.performance = mode)
    }

    fn Compilation_SetPriority(compilation: Handle, priority: i32) {
        set(compilation, |it| it.priority = priority)
    }

    fn Compilation_EnableFloat16(compilation: Handle, is_enabled: bool) {
        set(compilation, |it| it.fp16 = is_enabled)
    }

    fn Compilation_Build(compilation: Handle) {
        Api::alone(&Api::get::<Compilation>(compilation)?.0)?.build()
    }

    fn Compilation_Destroy(place: *mut Handle) {
        unsafe { destroy::<Compilation>(place) }
    }
}
