//! The devices on offer.

use std::ffi::{CString, c_char};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ptr::null;
use std::sync::LazyLock;

use crate::model::Graph;
use crate::{Api, FAILED, INVALID_PARAMETER, Outcome, builders, decode, export, lend};

pub struct Device {
    pub id: usize,
    name: CString,
    kind: i32,
    traits: Vec<String>,
}

static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let parse = |entry: &str| {
        let mut fields = entry.split(':');
        let name = CString::new(fields.next().unwrap()).unwrap();
        Device {
            id: digest(name.as_bytes()) as usize,
            name,
            kind: fields.next().map_or(3, |kind| kind.parse().expect("a device's type")),
            traits: fields.flat_map(|traits| traits.split('+')).map(Into::into).collect(),
        }
    };
    let listed = std::env::var("NNRT_SIM_DEVICES").unwrap_or("sim-npu".into());
    listed.split_terminator(',').map(parse).collect()
});
static IDS: LazyLock<Vec<usize>> = LazyLock::new(|| DEVICES.iter().map(|it| it.id).collect());

pub fn digest(bytes: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(bytes)
}

/// The id 0 gives any device, here the last.
pub fn get(id: usize) -> Outcome<&'static Device> {
    DEVICES.iter().rfind(|device| id == 0 || device.id == id).ok_or(FAILED)
}

impl Device {
    pub fn has_trait(&self, name: &str) -> bool {
        self.traits.iter().any(|other| other == name)
    }

    /// Whether it can compute each operation.
    pub fn takes(&self, graph: &Graph) -> Vec<bool> {
        let takes = |operation: &crate::model::Operation| {
            let mut tensors = operation
                .inputs
                .iter()
                .chain(&operation.outputs)
                .map(|&index| &graph.tensors[index as usize]);
            !self.has_trait(&builders::of(operation.code).unwrap().name)
                && !tensors
                    .any(|tensor| tensor.dtype().is_none_or(|dtype| self.has_trait(dtype.name())))
                && decode::is_known(graph, operation)
        };
        graph.operations.iter().map(takes).collect()
    }

    /// What it says of that.
    pub fn claims(&self, graph: &Graph) -> Vec<bool> {
        match (self.has_trait("silent"), self.has_trait("boastful")) {
            (true, _) => Vec::new(),
            (_, true) => vec![true; graph.operations.len()],
            _ => self.takes(graph),
        }
    }
}

export! {
    fn Device_GetAllDevicesID(ids: *mut *const usize, count: *mut u32) {
        unsafe { Api::give(count, IDS.len() as u32).and_then(|()| lend(ids, if IDS.is_empty() { null() } else { IDS.as_ptr() })) }
    }

    fn Device_GetName(id: usize, name: *mut *const c_char) {
        unsafe { lend(name, null()).and_then(|()| lend(name, get(id)?.name.as_ptr())) }
    }

    fn Device_GetType(id: usize, kind: *mut i32) {
        unsafe { Api::give(kind, get(id).or(Err(INVALID_PARAMETER))?.kind) }
    }
}
