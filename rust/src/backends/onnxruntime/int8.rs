//! On x86-64 without VNNI, ONNX Runtime sums pairs of uint8 by int8 products in 16 bits. Those
//! saturate, and a quantized model answers wrongly.

use std::ffi::CStr;
use std::fs::File;
use std::io::Cursor;

use super::Source;
use crate::error::{Error, Result};
use crate::formats::onnx::Outline;

/// The session setting that stores int8 weights as uint8.
const UNSIGNED: &CStr = c"session.x64quantprecision";
/// The one that computes quantized layers in floats, which is slower.
const FLOATS: &CStr = c"session.disable_quant_qdq";

/// Calls `load` with the setting, if any, that is to be on for this model to answer rightly.
pub fn exactly<T>(source: Source, load: impl Fn(Option<&'static CStr>) -> Result<T>) -> Result<T> {
    if !saturates() {
        return load(None);
    }
    // `UNSIGNED` makes up a zero point that fails a run where there are several scales.
    if outline(source)?.omits_a_zero_point {
        return load(Some(FLOATS));
    }
    match load(Some(UNSIGNED)) {
        // It cannot convert a weight or zero point that two nodes share.
        Err(error) if error.to_string().contains("replace the existing") => load(Some(FLOATS)),
        outcome => outcome,
    }
}

fn saturates() -> bool {
    #[cfg(target_arch = "x86_64")]
    return !(is_x86_feature_detected!("avx512vnni") || is_x86_feature_detected!("avxvnni"));
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn outline(source: Source) -> Result<Outline> {
    match source {
        Source::Bytes(bytes) => Outline::read(Cursor::new(bytes), bytes.len() as u64),
        Source::File(path) => {
            let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
            let (len, file) = opened.map_err(|error| Error::file(path, &error))?;
            Outline::read(file, len)
        }
    }
}
