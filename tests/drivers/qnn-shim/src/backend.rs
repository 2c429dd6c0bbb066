//! The backend interface.

use std::ffi::{CString, c_char};
use std::sync::OnceLock;

use driver_control::numbers;

use crate::{Pointer, Provider, Status, count_handle, intercept, member, memory, real_backend};

pub const HEADER_WORDS: usize = 5;
const SLOTS: usize = 82;
const MOST_SEEN: i64 = 1 << 14;
const SUBSYSTEM_RESTART: Status = 1007;
pub const TENSOR_SIZE: usize = 144;

type LogCallback = unsafe extern "C" fn(*const c_char, u32, u64, Pointer);
static LOG: OnceLock<LogCallback> = OnceLock::new();

pub fn log_error(text: &str) {
    let (format, mut empty_va_list) = (CString::new(text).unwrap(), [0u64; 4]);
    // SAFETY: the format has no conversions, so the list is never read from.
    LOG.get()
        .inspect(|log| unsafe { log(format.as_ptr(), 1, 0, empty_va_list.as_mut_ptr().cast()) });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn QnnInterface_getProviders(
    list: *mut *const *const usize,
    count: *mut u32,
) -> Status {
    let mut provider =
        Provider::copy(&real_backend(), "QnnInterface_getProviders", HEADER_WORDS + SLOTS);
    for (name, offset) in [("backend_id", 0), ("api_minor", 20)] {
        if let claimed @ 1.. = numbers().get(name) {
            // SAFETY: both are 32-bit members of the header.
            unsafe { *member(provider.0.as_mut_ptr().cast(), offset) = claimed as u32 };
        }
    }
    intercept!(provider[HEADER_WORDS + 1] = backendCreate(log: Pointer, config: Pointer, out: Pointer)
        |forward| count_handle("backend", 1, forward()));
    intercept!(provider[HEADER_WORDS + 8] = backendFree(backend: Pointer)
        |forward| count_handle("backend", -1, forward()));
    intercept!(provider[HEADER_WORDS + 13] = contextCreateFromBinary(
        backend: Pointer, device: Pointer, config: Pointer, binary: Pointer, size: u64,
        out: *mut usize, profile: Pointer
    ) |forward| adopt_context(forward(), *out));
    intercept!(provider[HEADER_WORDS + 9] = contextCreate(
        backend: Pointer, device: Pointer, config: Pointer, out: *mut usize
    ) |forward| adopt_context(forward(), *out));
    intercept!(provider[HEADER_WORDS + 14] = contextFree(context: usize, profile: Pointer) |forward| {
        numbers().set(&format!("handle.live.{context}"), 0);
        let running = numbers().get(&format!("handle.running.{context}"));
        check(running == 0 && !memory::has_registrations(context));
        count_handle("context", -1, forward())
    });
    intercept!(provider[HEADER_WORDS + 20] = graphRetrieve(context: usize, name: Pointer, out: *mut usize) |forward| {
        let status = forward();
        numbers().set(&format!("handle.context.{}", *out), context as i64);
        status
    });
    intercept!(provider[HEADER_WORDS + 21] = graphExecute(
        graph: usize, inputs: Pointer, input_count: u32, outputs: Pointer, output_count: u32,
        profile: Pointer, signal: Pointer
    ) |forward| {
        let context = numbers().get(&format!("handle.context.{graph}")) as usize;
        memory::resolved(context, [(inputs, input_count), (outputs, output_count)], || {
            let (data, size) = (*member::<*const u32>(inputs, 104), *member::<u32>(inputs, 112));
            let status = execute(context, if size >= 4 { data.read_unaligned() } else { 0 }, forward);
            corrupt(outputs.byte_add((output_count as usize - 1) * TENSOR_SIZE));
            status
        })
    });
    intercept!(provider[HEADER_WORDS + 25] = logCreate(callback: LogCallback, level: u32, out: Pointer) |forward| {
        LOG.get_or_init(|| callback);
        count_handle("log", 1, forward())
    });
    intercept!(provider[HEADER_WORDS + 27] = logFree(log: Pointer) |forward| count_handle("log", -1, forward()));
    intercept!(provider[HEADER_WORDS + 40] = deviceCreate(log: Pointer, config: Pointer, out: Pointer)
        |forward| count_handle("device", 1, forward()));
    intercept!(provider[HEADER_WORDS + 43] = deviceFree(device: Pointer) |forward| count_handle("device", -1, forward()));
    intercept!(provider[HEADER_WORDS + 4] = backendGetBuildId(out: *mut *const c_char) |forward| {
        let status = forward();
        if numbers().get("other_sdk") != 0 {
            *out = c"v9.9.9.other".as_ptr();
        }
        status
    });
    crate::compiler::watch(&mut provider);
    memory::watch(&mut provider);
    crate::power::watch(&mut provider);
    // SAFETY: by the contract of `getProviders`.
    unsafe { provider.offer(list, count) }
}

fn adopt_context(status: Status, context: usize) -> Status {
    if status == 0 {
        let mut numbers = numbers();
        let restarts = numbers.get("restarts");
        numbers.set(&format!("handle.live.{context}"), 1 + restarts);
    }
    count_handle("context", 1, status)
}

/// # Safety
/// `tensor` must have a client buffer.
unsafe fn corrupt(tensor: Pointer) {
    // SAFETY: by the contract above.
    let bytes = unsafe {
        std::slice::from_raw_parts_mut(
            *member::<*mut u8>(tensor, 104),
            *member::<u32>(tensor, 112) as usize,
        )
    };
    match numbers().get("corrupt") {
        1 => bytes.fill(0),
        2 => bytes[..4].copy_from_slice(&f32::NAN.to_ne_bytes()),
        3 => bytes[..4].copy_from_slice(&f32::INFINITY.to_ne_bytes()),
        4 => bytes.rotate_left(12),
        _ => {}
    }
}

fn execute(context: usize, first_word: u32, forward: impl FnOnce() -> Status) -> Status {
    let mut state = numbers();
    let position = state.add("seen", 1) - 1;
    if position < MOST_SEEN {
        state.set(&format!("seen.{position}"), first_word.into());
    }
    state.add(&format!("handle.running.{context}"), 1);
    if first_word != 0 && state.get("fatal") == first_word.into() {
        state.add("restarts", 1);
    }
    let (life, restarts) = (state.get(&format!("handle.live.{context}")), state.get("restarts"));
    drop(state);
    check(life > 0);
    let status = if life > restarts { forward() } else { SUBSYSTEM_RESTART };
    numbers().add(&format!("handle.running.{context}"), -1);
    status
}

pub fn check(rule_holds: bool) {
    numbers().add("violations", (!rule_holds).into());
}
