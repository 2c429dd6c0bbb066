//! Building graphs.

use std::ffi::{CStr, c_char};
use std::sync::Mutex;

use driver_control::numbers;

use crate::backend::{HEADER_WORDS, log_error};
use crate::{Pointer, Provider, Status, intercept};

const CANNOT_PREPARE: Status = 1002;

/// Passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
struct OpConfig {
    _version: u32,
    name: *const c_char,
    _package: *const c_char,
    type_name: *const c_char,
    _rest: [usize; 6],
}

/// The node that the next finalize fails on.
static CULPRIT: Mutex<Option<String>> = Mutex::new(None);

pub fn watch(provider: &mut Provider) {
    intercept!(provider[HEADER_WORDS + 11] = contextGetBinarySize(context: Pointer, size: Pointer) |forward| forward());
    intercept!(provider[HEADER_WORDS + 12] = contextGetBinary(context: Pointer, to: Pointer, size: u64, written: Pointer)
        |forward| forward());
    intercept!(provider[HEADER_WORDS + 15] = graphCreate(context: Pointer, name: Pointer, config: Pointer, out: Pointer)
        |forward| forward());
    intercept!(provider[HEADER_WORDS + 24] = tensorCreateGraphTensor(graph: Pointer, tensor: Pointer) |forward| forward());
    intercept!(provider[HEADER_WORDS + 7] = backendValidateOpConfig(backend: Pointer, op: OpConfig)
        |forward| forward());
    intercept!(provider[HEADER_WORDS + 18] = graphAddNode(graph: Pointer, op: OpConfig) |_forward| {
        let kind = CStr::from_ptr(op.type_name).to_string_lossy();
        numbers().add(&format!("nodes.{kind}"), 1);
        if numbers().get(&format!("unfinished.{kind}")) != 0 {
            *CULPRIT.lock().unwrap() = Some(CStr::from_ptr(op.name).to_string_lossy().into());
        }
        let is_swapped = numbers().get(&format!("tanh_for.{kind}")) != 0;
        let type_name = if is_swapped { c"Tanh".as_ptr() } else { op.type_name };
        REAL.get().unwrap()(graph, OpConfig { type_name, ..op })
    });
    intercept!(provider[HEADER_WORDS + 19] = graphFinalize(graph: Pointer, profile: Pointer, signal: Pointer) |forward| {
        let culprit = CULPRIT.lock().unwrap().take();
        culprit.map_or_else(forward, |name| {
            log_error(&format!("{name:?} generated: could not create op"));
            CANNOT_PREPARE
        })
    });
}
