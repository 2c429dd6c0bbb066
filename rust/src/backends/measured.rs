//! What was measured from vendors' headers, for the tests of our declarations.

use std::io::Write;

/// `None` unless it lies beside the checkout.
pub fn measured(name: &str) -> Option<serde_json::Value> {
    let path = format!("{}/../shared/vendor/{name}.json", env!("CARGO_MANIFEST_DIR"));
    // Written directly, since the test harness hides what a passing test prints.
    let skip = |_: &_| _ = writeln!(std::io::stderr(), "skipped: {path} is absent");
    Some(serde_json::from_slice(&std::fs::read(&path).inspect_err(skip).ok()?).unwrap())
}

/// A type as both languages can name it. Every handle and buffer is an address.
pub fn plain_type(name: &str) -> &str {
    match name {
        _ if name.contains('*') || name == "Handle" => "address",
        _ if name.starts_with("OH_NN_") => "i32",
        "c_int" | "int" | "int32_t" | "ANeuralNetworksOperationType" => "i32",
        "uint32_t" => "u32",
        "uint64_t" => "u64",
        "size_t" => "usize",
        other => other,
    }
}
