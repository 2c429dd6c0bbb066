//! Model files. The bytes are untrusted, so all of this is safe Rust.

#![forbid(unsafe_code)]

mod elementwise;
pub mod nnapi;
pub mod onnx;
pub mod qnn;
pub mod sealed;
pub mod tflite;

use bytes::Bytes;

use crate::error::{Error, Result};
use crate::tensor::DType;

const NO_TRANSLATION: &str = "npuasync has no translation for this operator or this form of it";

pub enum Model {
    Onnx(Box<onnx::Model>),
    Tflite(Bytes),
    /// Sealed, with its weights.
    Nnapi(Bytes),
    QnnContext(Bytes),
    Export(Bytes),
}

/// Files that people take for models: where their mark is, the mark, and what they are.
const FOREIGN: [(usize, &[u8], &str); 7] = [
    (0, b"version https://git-lfs", "a Git LFS pointer; fetch the model with `git lfs pull`"),
    (0, b"<", "a web page or other markup; download the raw file instead"),
    (
        0,
        b"PK\x03\x04",
        "a zip archive, but no whole one from PyTorch's NNAPI converter; export the model to ONNX",
    ),
    (0, b"\x1f\x8b", "a gzip archive; unpack it first"),
    (0, b"GGUF", "a GGUF file"),
    (4, b"ET12", "an ExecuTorch program"),
    (4, b"ORTM", "in ONNX Runtime's own format; use the ONNX file that it was made from"),
];

impl Model {
    /// The content decides, never a file's suffix.
    pub fn identify(bytes: Bytes) -> Result<Self> {
        let has =
            |at: usize, mark: &[u8]| bytes.get(at..).is_some_and(|rest| rest.starts_with(mark));
        let foreign = |what: &str| {
            Error::Model(format!(
                "not an ONNX, TFLite or NNAPI model or a QNN context binary: {what}"
            ))
        };
        if bytes.is_empty() {
            Err(foreign("the file is empty"))
        } else if has(0, sealed::EXPORT) {
            Ok(Self::Export(bytes))
        } else if has(4, b"TFL3") {
            Ok(Self::Tflite(bytes))
        } else if qnn::is_context_binary(&bytes) {
            Ok(Self::QnnContext(bytes))
        } else if has(0, sealed::NNAPI) {
            Ok(Self::Nnapi(bytes))
        } else if nnapi::is_blob(&bytes) {
            Ok(Self::Nnapi(
                nnapi::Parts { blob: bytes, ..Default::default() }.assemble()?.seal().into(),
            ))
        } else if let Some((.., what)) = FOREIGN.iter().find(|(at, mark, _)| has(*at, mark)) {
            Err(foreign(&format!("the file is {what}")))
        } else if has(0, b"\x08") {
            // Field 1, the IR version, with which ONNX writers begin.
            onnx::Model::parse(bytes).map(Box::new).map(Self::Onnx)
        } else {
            onnx::Model::parse(bytes)
                .map(Box::new)
                .map(Self::Onnx)
                .map_err(|_| foreign("its content is unknown"))
        }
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
