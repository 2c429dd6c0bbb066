//! Tells what a file is by its first bytes, never by its suffix.

use super::{nnapi, qnn, sealed};
use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Onnx,
    /// It has no mark at all, which few ONNX writers do.
    PerhapsOnnx,
    Tflite,
    NnapiBlob,
    /// Sealed, with its weights.
    Nnapi,
    QnnContext,
    Export,
}

/// Files that people take for models: where their mark is, the mark, and what they are.
const FOREIGN: [(usize, &[u8], &str); 10] = [
    (0, b"version https://git-lfs", "a Git LFS pointer; fetch the model with `git lfs pull`"),
    (0, b"PK\x03\x04", "a zip archive that holds no whole model; unpack it, or fetch it again"),
    (0, b"\x80\x02\x8a\x0al\xfc", "a PyTorch checkpoint; export the model to ONNX"),
    (0, b"\x1f\x8b", "a gzip archive; unpack it first"),
    (0, b"\x89HDF", "an HDF5 file, as Keras saves; convert the model to TFLite"),
    (0, b"GGUF", "a GGUF file"),
    (4, b"ET12", "an ExecuTorch program; export the model to ONNX"),
    (4, b"ORTM", "in ONNX Runtime's own format; use the ONNX file that it was made from"),
    (5, b"\0\0\0{\"", "a safetensors file, which holds weights alone; export the model to ONNX"),
    (0, b"{\"", "JSON, as in a server's error or a configuration"),
];

impl Kind {
    /// How many bytes `identify` needs.
    pub const HEAD: usize = 512;

    pub fn identify(head: &[u8]) -> Result<Self> {
        let has =
            |at: usize, mark: &[u8]| head.get(at..).is_some_and(|rest| rest.starts_with(mark));
        let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start();
        if head.is_empty() {
            Err(foreign("empty"))
        } else if has(0, sealed::EXPORT) {
            Ok(Self::Export)
        } else if has(4, b"TFL3") {
            Ok(Self::Tflite)
        } else if qnn::is_context_binary(head) {
            Ok(Self::QnnContext)
        } else if has(0, sealed::NNAPI) {
            Ok(Self::Nnapi)
        } else if nnapi::is_blob(head) {
            Ok(Self::NnapiBlob)
        } else if let Some((.., what)) = FOREIGN.iter().find(|(at, mark, _)| has(*at, mark)) {
            Err(foreign(what))
        } else if text.starts_with(b"<") {
            Err(foreign("a web page or other markup; download the raw file instead"))
        } else {
            // Field 1, the IR version, with which ONNX writers begin.
            Ok(if has(0, b"\x08") { Self::Onnx } else { Self::PerhapsOnnx })
        }
    }

    /// For a file of this kind that could not be read.
    pub fn explain(self, error: Error) -> Error {
        if self == Self::PerhapsOnnx { foreign("of an unknown kind") } else { error }
    }
}

fn foreign(what: &str) -> Error {
    Error::Model(format!(
        "not an ONNX, TFLite or NNAPI model or a QNN context binary: the file is {what}"
    ))
}
