//! Model files. The bytes are untrusted, so all of this is safe Rust.

#![forbid(unsafe_code)]

mod kind;
mod lite;
pub mod nnapi;
pub mod onnx;
pub mod qnn;
pub mod sealed;
pub mod tflite;

use bytes::Bytes;
pub use kind::Kind;

use crate::error::{Error, Result};
use crate::graph::Refusable;
use crate::tensor::{DType, Shape};

const NO_TRANSLATION: &str = "npuasync has no translation for this operator or this form of it";

const UNFIT: &str = "its operands do not fit each other";
const MAX_RANK: usize = 32;

/// Operators whose translation has a number for each index of an axis.
const ENUMERATING: [&str; 7] =
    ["CONV", "MIRROR_PAD", "ONE_HOT", "RESIZE", "REVERSE", "SHUFFLE", "SLICE"];
const LONGEST_ENUMERATED: usize = 1 << 20;

fn require(holds: bool) -> Refusable<()> {
    holds.then_some(()).ok_or_else(|| UNFIT.into())
}

/// For the operands of an operator, by its name in TFLite or NNAPI.
fn check_axes(op: &str, mut shapes: impl Iterator<Item = Shape>) -> Refusable<()> {
    let is_long = |shape: Shape| shape.iter().any(|&size| size > LONGEST_ENUMERATED);
    match shapes.any(is_long) && ENUMERATING.iter().any(|word| op.contains(word)) {
        true => Err(format!("it has an axis of over {LONGEST_ENUMERATED} elements")),
        false => Ok(()),
    }
}

/// Picks what the `graph` option names, or the only one. `noun` is what the format calls them.
pub fn select_graph(names: &[String], wanted: Option<&str>, noun: &str) -> Result<usize> {
    match wanted {
        None if names.len() == 1 => Ok(0),
        None => Err(Error::Model(format!(
            "the model has {} {noun}s; choose one of {names:?} with the `graph` option",
            names.len()
        ))),
        Some(wanted) => names.iter().position(|name| name == wanted).ok_or_else(|| {
            Error::Model(format!("the model has no {noun} named {wanted:?}; it has {names:?}"))
        }),
    }
}

/// The first `count` 4-bit integers, low half first, as a byte each of `dtype`.
fn widen_nibbles(packed: &[u8], dtype: DType, count: usize) -> Bytes {
    let widen = |high: u8| if dtype == DType::I8 { (high as i8 >> 4) as u8 } else { high >> 4 };
    packed.iter().flat_map(|&byte| [widen(byte << 4), widen(byte)]).take(count).collect()
}

/// The error for an input or output that no numpy array can hold.
pub fn not_numeric(role: &str, name: &str, what: &str) -> Error {
    Error::Unsupported(format!(
        "{role} {name:?} is {what}, but inputs and outputs must be numeric tensors of a type \
         that numpy has; export the model with a plain tensor there"
    ))
}
