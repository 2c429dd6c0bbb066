//! `libneural_network_runtime.so` for tests. It has the checks and the traps of OpenHarmony's own,
//! counts what would crash that as a violation, and computes on ONNX Runtime. Of API 9's deprecated
//! functions it has none.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `NNRT_SIM_DEVICES` | `name:type:TRAIT+TRAIT,...`, by NNRt's numbers; by default one accelerator |
//! | `NNRT_SIM_API` | With 11, the operations of API 12 are unknown |
//! | `NNRT_SIM_ORT_LIBRARY` | ONNX Runtime; by default that of the process's Python |
//! | `NNRT_SIM_INSTANT` | If set, an executor computes once and then takes no time |
//!
//! | Trait | The device |
//! |---|---|
//! | `TANH`, `int8` | Lacks an operation, or all on a data type |
//! | `cache`, `fp16`, `performance`, `priority` | Lacks an option |
//! | `silent`, `boastful` | Answers which operations it has with an empty list, or with all |
//! | `api-casts` | Misreads the types of `QUANT_DTYPE_CAST`, and writes zeros |
//! | `flawed` | Loses activations and miscomputes operations as NNRt on MindSpore Lite 2.0 does |
//!
//! Beside the numbers of `driver-control`, where `F` is a name such as `Compilation_Build`:
//!
//! | Number | Meaning |
//! |---|---|
//! | `live.model`, `.compilation`, `.executor`, `.tensor`, `.descriptor`, `.quantization` | Handles not yet freed |
//! | `violations` | What would crash or mislead the real library; each is also printed |
//! | `operations.T` | Operations of type `T` in models that were compiled |
//! | `fp16`, `performance`, `priority` | What the last successful build had |
//! | `cache_hits` | Builds that were loaded from a folder |
//! | `own_memory` | Runs fail on a descriptor that the driver did not make, as with ashmem |
//! | `idle` | While set, each run reloads its model from the cache, as after ten idle minutes |
//! | `extra_row` | While set, a run reports one row more than it has written |

#![expect(clippy::undocumented_unsafe_blocks, reason = "each pointer is valid by NNRt's contract")]

mod builders;
mod cache;
mod compilation;
mod decode;
mod descriptor;
mod devices;
mod engine;
mod executor;
mod layers;
mod model;
mod movement;
mod tensor;

use std::ffi::c_int;

use simulator::{Handle, Object, Outcome, ensure, register};

type Api = simulator::Checks<INVALID_PARAMETER, INVALID_PARAMETER>;

const FAILED: c_int = 1;
const INVALID_PARAMETER: c_int = 2;
const OPERATION_FORBIDDEN: c_int = 4;
const UNSUPPORTED: c_int = 10;
const DYNAMIC_SHAPE: c_int = 13;
const UNAVAILABLE_DEVICE: c_int = 14;
const MOST_OPERANDS: usize = 200;

/// Exports functions of NNRt, which tests can count, hold and fail. One that is declared with a
/// result gives an address, or null if it fails.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[expect(non_snake_case, reason = "the name of the C function")]
        #[unsafe(export_name = concat!("OH_NN", stringify!($name)))]
        unsafe extern "C" fn $name($($argument: $type),*) -> export!(@type $($result)?) {
            let run = || -> crate::Outcome<$($result)?> { $body };
            let outcome = match *crate::engine::IS_INSTANT {
                true => run(),
                false => driver_control::intercept(stringify!($name), run, |code| Err(code as _)),
            };
            export!(@give outcome $($result)?)
        }
    )*};
    (@type) => { std::ffi::c_int };
    (@type $result:ty) => { $result };
    (@give $outcome:ident) => { $outcome.err().unwrap_or(0) };
    (@give $outcome:ident $result:ty) => { $outcome.unwrap_or(0) };
}
use export;

fn valid(holds: bool) -> Outcome {
    ensure(holds, INVALID_PARAMETER)
}

/// A place for an address must hold null before.
unsafe fn lend<T>(place: *mut *const T, address: *const T) -> Outcome {
    valid(unsafe { place.as_ref() }.is_some_and(|before| before.is_null()))?;
    unsafe { Api::give(place, address) }
}

unsafe fn destroy<T: Object>(place: *mut Handle) -> Outcome {
    Api::free::<T>(std::mem::take(unsafe { place.as_mut() }.ok_or(INVALID_PARAMETER)?))
}

/// A list that must not be empty.
unsafe fn filled<T: Clone>(start: *const T, count: usize) -> Outcome<Vec<T>> {
    valid(count > 0).and_then(|()| unsafe { Api::list(start, count) }.map(Vec::from))
}
