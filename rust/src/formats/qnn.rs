//! The little that can be told of a QNN context binary without Qualcomm's library.

/// The binary opens with a small big-endian format number. No protobuf starts with a zero.
pub fn is_context_binary(bytes: &[u8]) -> bool {
    matches!(bytes, [0, 0, 0, 1..=7, 0, 0, 0, ..])
}

/// The SDK's build id, such as `v2.53.0.261127142438`, which survives truncation.
pub fn find_build_id(bytes: &[u8]) -> Option<&str> {
    let head = &bytes[..bytes.len().min(1 << 20)];
    head.split(|byte| !matches!(byte, b'v' | b'.' | b'_' | b'0'..=b'9'))
        .filter_map(|word| str::from_utf8(word).ok())
        .find(|word| word.starts_with('v') && word.len() > 16 && word.split('.').count() == 4)
}
