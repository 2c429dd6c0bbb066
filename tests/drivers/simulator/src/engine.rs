//! ONNX Runtime, on which the simulators compute.

use std::path::PathBuf;
use std::sync::OnceLock;

use npuasync::backends::onnxruntime::Engine;
use npuasync::backends::{Load, Location};
use npuasync::error::Result;

pub const ON_ONE_THREAD: Load = Load { crowded: true, ..Load::ALONE };

/// `variable` may name its library.
pub fn open(variable: &str) -> Result<&'static Engine> {
    static ENGINE: OnceLock<Result<&Engine>> = OnceLock::new();
    let open = || {
        // ONNX Runtime uploads telemetry unless this is set before it starts.
        if std::env::var_os("ORT_DISABLE_TELEMETRY").is_none_or(|value| value != "1") {
            // SAFETY: only for a client other than npuasync, which has set it.
            unsafe { std::env::set_var("ORT_DISABLE_TELEMETRY", "1") };
        }
        let path = std::env::var_os(variable).map(PathBuf::from).or_else(find_in_python);
        Engine::open(&Location {
            path,
            search: format!("Set {variable} to ONNX Runtime's library."),
        })
    };
    ENGINE.get_or_init(open).clone()
}

/// Among the packages from which this process has mapped any file.
fn find_in_python() -> Option<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let root = |line: &str| {
        Some(format!("{}-packages", line[line.find('/')?..].rsplit_once("-packages/")?.0))
    };
    let mut files = maps
        .lines()
        .filter_map(root)
        .flat_map(|root| std::fs::read_dir(root + "/onnxruntime/capi"))
        .flatten()
        .flatten();
    files
        .find(|file| file.file_name().to_string_lossy().starts_with("libonnxruntime.so"))
        .map(|file| file.path())
}
