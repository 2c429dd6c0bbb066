//! `libneuralnetworks.so` for tests. It keeps NNAPI's state machine, also checks the rules that
//! Android leaves to its callers, and computes on ONNX Runtime.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `NNAPI_SIM_DEVICES` | `name:type:level:GAP+GAP,...`, by NNAPI's numbers; by default one accelerator |
//! | `NNAPI_SIM_ORT_LIBRARY` | ONNX Runtime; by default that of the process's Python |
//! | `NNAPI_SIM_INSTANT` | If set, a compilation computes once and then takes no time |
//!
//! Beside the numbers of `driver-control`, where `F` is a name such as `Model_finish`:
//!
//! | Get | Meaning |
//! |---|---|
//! | `live.model`, `.compilation`, `.execution`, `.burst`, `.event`, `.memory` | Handles not yet freed |
//! | `violations` | Broken rules that Android does not check; each is also printed |
//! | `operations.T` | Operations of type `T` in models that were compiled |
//! | `preference`, `priority`, `relaxed`, `compile_timeout`, `run_timeout` | What was last set |
//! | `bound_bytes` | The length of the last binding, with its padding |
//! | `cache_hits` | Compilations whose token was in their cache folder |

#![expect(clippy::undocumented_unsafe_blocks, reason = "each pointer is valid by NNAPI's contract")]

mod compilation;
mod devices;
mod engine;
mod execution;
mod memory;
mod model;
mod rules;

use std::ffi::c_int;

use simulator::{Handle, Object, Outcome, ensure};

type Api = simulator::Checks<UNEXPECTED_NULL, BAD_DATA>;

const UNEXPECTED_NULL: c_int = 3;
const BAD_DATA: c_int = 4;
const OP_FAILED: c_int = 5;
const BAD_STATE: c_int = 6;
const UNMAPPABLE: c_int = 7;
const OUTPUT_INSUFFICIENT_SIZE: c_int = 8;
const DEAD_OBJECT: c_int = 14;

/// Exports functions of NNAPI, which tests can count, hold and fail.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[expect(non_snake_case, reason = "the name of the C function")]
        #[unsafe(export_name = concat!("ANeuralNetworks", stringify!($name)))]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            let run = || -> crate::Outcome { $body };
            let outcome = match *crate::engine::IS_INSTANT {
                true => run(),
                false => driver_control::intercept(stringify!($name), run, |code| Err(code as _)),
            };
            outcome.err().unwrap_or(0)
        }
    )*};
}
use export;
