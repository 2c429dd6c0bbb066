//! The devices on offer, and what each supports.

use std::ffi::{CString, c_char};
use std::sync::LazyLock;

use npuasync::formats::nnapi::{Model, Operation};

use crate::{Api, BAD_DATA, Handle, Outcome, UNEXPECTED_NULL, engine, ensure, export, rules};

const RUNTIME_LEVEL: i64 = 1_000_008;

pub struct Device {
    name: CString,
    kind: i32,
    level: i64,
    gaps: Vec<String>,
}

pub static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let parse = |entry: &str| {
        let mut fields = entry.split(':');
        Device {
            name: CString::new(fields.next().unwrap()).unwrap(),
            kind: fields.next().map_or(4, |kind| kind.parse().expect("a device's type")),
            level: fields
                .next()
                .map_or(RUNTIME_LEVEL, |level| level.parse().expect("a feature level")),
            gaps: fields.flat_map(|gaps| gaps.split('+')).map(Into::into).collect(),
        }
    };
    std::env::var("NNAPI_SIM_DEVICES").unwrap_or("sim-npu".into()).split(',').map(parse).collect()
});

fn get(handle: Handle) -> Outcome<&'static Device> {
    ensure(handle != 0, UNEXPECTED_NULL)?;
    DEVICES.iter().find(|&device| std::ptr::from_ref(device).addr() == handle).ok_or(BAD_DATA)
}

pub unsafe fn chosen(handles: *const Handle, count: u32) -> Outcome<Vec<&'static Device>> {
    ensure(!handles.is_null(), UNEXPECTED_NULL)?;
    let handles = unsafe { Api::list(handles, count as usize) }?;
    ensure((1..handles.len()).all(|index| !handles[..index].contains(&handles[index])), BAD_DATA)?;
    handles.iter().map(|&handle| get(handle)).collect()
}

/// For each of `operations`, which are the model's in any order.
pub fn supported(model: &Model, operations: &[Operation], devices: &[&Device]) -> Vec<bool> {
    let refused = engine::refused_results(model);
    let is_supported = |operation: &Operation| {
        let takes = |device: &&Device| {
            device.level >= rules::first_level(model, operation)
                && !device.gaps.iter().any(|gap| gap == operation.name())
        };
        !refused.contains(&operation.outputs[0]) && devices.iter().any(takes)
    };
    operations.iter().map(is_supported).collect()
}

#[unsafe(export_name = "ANeuralNetworks_getRuntimeFeatureLevel")]
extern "C" fn runtime_level() -> i64 {
    RUNTIME_LEVEL
}

export! {
    fn _getDeviceCount(count: *mut u32) {
        unsafe { Api::give(count, DEVICES.len() as u32) }
    }

    fn _getDevice(index: u32, device: *mut Handle) {
        unsafe { Api::give(device, std::ptr::from_ref(DEVICES.get(index as usize).ok_or(BAD_DATA)?).addr()) }
    }

    fn Device_getName(device: Handle, name: *mut *const c_char) {
        unsafe { Api::give(name, get(device)?.name.as_ptr()) }
    }

    fn Device_getVersion(device: Handle, version: *mut *const c_char) {
        get(device).and_then(|_| unsafe { Api::give(version, c"simulator".as_ptr()) })
    }

    fn Device_getType(device: Handle, kind: *mut i32) {
        unsafe { Api::give(kind, get(device)?.kind) }
    }

    fn Device_getFeatureLevel(device: Handle, level: *mut i64) {
        unsafe { Api::give(level, get(device)?.level) }
    }

    fn Device_wait(device: Handle) {
        get(device).map(drop)
    }
}
