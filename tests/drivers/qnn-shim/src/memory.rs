//! `libcdsprpc`, and registration as `QnnMem.h` defines it. The emulator has neither, so it is
//! given a mapping of each registered descriptor as a client buffer.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Mutex, MutexGuard};

use driver_control::{file_of, numbers};

use crate::backend::{HEADER_WORDS, TENSOR_SIZE, check};
use crate::{Pointer, Provider, Status, count_handle, intercept, member};

const INVALID_ARGUMENT: Status = 8000;
const INVALID_HANDLE: Status = 8001;
const ALREADY_REGISTERED: Status = 8002;
const MAPPING: Status = 8003;
const UNSUPPORTED_TYPE: Status = 8005;

struct State {
    /// By address, the descriptors and sizes that FastRPC knows.
    known: BTreeMap<usize, (c_int, usize)>,
    registered: BTreeMap<usize, Registration>,
    last_handle: usize,
}

struct Registration {
    context: usize,
    fd: c_int,
    offset: usize,
    /// Of the whole file.
    mapping: (usize, usize),
    runs: usize,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> =
        Mutex::new(State { known: BTreeMap::new(), registered: BTreeMap::new(), last_handle: 0 });
    STATE.lock().unwrap()
}

fn map(fd: c_int, size: usize) -> Option<usize> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping replaces nothing.
    let start = unsafe { libc::mmap(null_mut(), size, access, libc::MAP_SHARED, fd, 0) };
    (start != libc::MAP_FAILED).then(|| start.expose_provenance())
}

/// A descriptor must be deregistered first.
fn forget(address: usize) -> Option<(c_int, usize)> {
    let mut state = state();
    let found = state.known.remove(&address);
    check(found.is_some_and(|(fd, _)| state.registered.values().all(|it| it.fd != fd)));
    numbers().add("live.rpcmem", -1);
    found
}

#[unsafe(no_mangle)]
extern "C" fn rpcmem_alloc(heap: c_int, _flags: u32, size: c_int) -> usize {
    check(heap == 25 && size > 0);
    let allocate = || {
        // SAFETY: the name is a C string, and the descriptor is new.
        let fd = unsafe {
            let fd = libc::memfd_create(c"rpcmem".as_ptr(), libc::MFD_CLOEXEC);
            libc::ftruncate(fd, size.into());
            fd
        };
        map(fd, size as usize).inspect(|&start| remote_register_buf(start, size, fd))
    };
    driver_control::intercept("rpcmem_alloc", allocate, |_| None).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn rpcmem_free(address: usize) {
    // SAFETY: both are those of `rpcmem_alloc`.
    forget(address).inspect(|&(fd, size)| unsafe {
        libc::munmap(with_exposed_provenance_mut(address), size);
        libc::close(fd);
    });
}

#[unsafe(no_mangle)]
extern "C" fn rpcmem_to_fd(address: usize) -> c_int {
    state().known.get(&address).map_or(-1, |(fd, _)| *fd)
}

#[unsafe(no_mangle)]
extern "C" fn remote_register_buf(address: usize, size: c_int, fd: c_int) {
    if fd < 0 {
        forget(address);
    } else {
        check(state().known.insert(address, (fd, size as usize)).is_none());
        numbers().add("live.rpcmem", 1);
    }
}

/// # Safety
/// The pointers must be those of `QnnMem_register`.
unsafe fn register(context: usize, descriptor: Pointer, handle: *mut usize) -> Status {
    // SAFETY: by the contract above.
    let (size, fd, offset) = unsafe {
        let custom = *member::<Pointer>(descriptor, 32);
        if *member::<u32>(descriptor, 28) != 2 || *member::<u32>(custom, 0) != 1 {
            return UNSUPPORTED_TYPE;
        }
        (*member::<usize>(custom, 8), *member::<c_int>(custom, 16), *member::<usize>(custom, 24))
    };
    let mut state = state();
    if numbers().get(&format!("handle.live.{context}")) == 0 {
        return INVALID_HANDLE;
    } else if offset >= size {
        return INVALID_ARGUMENT;
    } else if state
        .registered
        .values()
        .any(|it| (it.context, it.fd, it.offset) == (context, fd, offset))
    {
        return ALREADY_REGISTERED;
    }
    let is_known = state.known.values().any(|known| known.0 == fd);
    let Some(start) = is_known.then(|| map(fd, size)).flatten() else { return MAPPING };
    state.last_handle += 16;
    let made = state.last_handle;
    state
        .registered
        .insert(made, Registration { context, fd, offset, mapping: (start, size), runs: 0 });
    // SAFETY: by the contract above.
    unsafe { *handle = made };
    0
}

fn deregister(handle: usize) -> Status {
    let found = state().registered.remove(&handle);
    check(found.as_ref().is_some_and(|it| it.runs == 0));
    let Some(Registration { mapping: (start, size), .. }) = found else { return INVALID_HANDLE };
    // SAFETY: it is the registration's own mapping.
    unsafe { libc::munmap(with_exposed_provenance_mut(start), size) };
    0
}

pub fn watch(provider: &mut Provider) {
    intercept!(provider[HEADER_WORDS + 35] = memRegister(
        context: usize, descriptor: Pointer, count: u32, handle: *mut usize
    ) |forward| match count {
        1 => count_handle("registration", 1, register(context, descriptor, handle)),
        _ => forward(),
    });
    intercept!(provider[HEADER_WORDS + 36] = memDeRegister(handle: *const usize, count: u32) |forward| match count {
        1 => count_handle("registration", -1, deregister(*handle)),
        _ => forward(),
    });
}

pub fn has_registrations(context: usize) -> bool {
    state().registered.values().any(|it| it.context == context)
}

/// Runs `execute` with client buffers in place of the memory handles of these inputs and outputs.
///
/// # Safety
/// Each list must have that many tensors.
pub unsafe fn resolved(
    context: usize,
    lists: [(Pointer, u32); 2],
    execute: impl FnOnce() -> Status,
) -> Status {
    let mut changed = Vec::new();
    for (side, (list, count)) in ["input", "output"].into_iter().zip(lists) {
        for index in 0..count as usize {
            // SAFETY: by the contract above.
            unsafe {
                let tensor = list.byte_add(index * TENSOR_SIZE);
                let (kind, data) = (member::<u32>(tensor, 96), member::<usize>(tensor, 104));
                let mut place = *data as i64;
                if *kind == 1 {
                    let mut state = state();
                    let found = state.registered.get_mut(&*data).filter(|it| it.context == context);
                    check(found.is_some());
                    let Some(it) = found else { return INVALID_HANDLE };
                    let dims = std::slice::from_raw_parts(
                        *member::<*const u32>(tensor, 88),
                        *member::<u32>(tensor, 80) as usize,
                    );
                    // The low byte of a type is its bits in decimal digits.
                    let digits = *member::<u32>(tensor, 32) & 0xff;
                    let len = dims.iter().product::<u32>() * (digits / 16 * 10 + digits % 16) / 8;
                    check(it.offset + len as usize <= it.mapping.1);
                    changed.push((tensor, *data));
                    (*kind, *data, *member::<u32>(tensor, 112)) =
                        (0, it.mapping.0 + it.offset, len);
                    (it.runs, place) = (it.runs + 1, file_of(it.fd));
                }
                numbers().set(&format!("{side}.{index}"), place);
            }
        }
    }
    let status = execute();
    for (tensor, handle) in changed {
        state().registered.entry(handle).and_modify(|it| it.runs -= 1);
        // SAFETY: by the contract above.
        unsafe { (*member::<u32>(tensor, 96), *member::<usize>(tensor, 104)) = (1, handle) };
    }
    status
}
