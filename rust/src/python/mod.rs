//! The extension module `npuasync._core`: conversion and completion, and nothing else.

mod buffer;
mod call;
mod draft;
mod errors;
mod exit;
mod inputs;
mod outputs;
mod port;
mod reports;
mod session;
mod statics;
mod waiter;

#[pyo3::pymodule(name = "_core", gil_used = true)]
mod extension {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        buffer::Buffer,
        call::Call,
        draft::{Draft, files_beside, graphs, open},
        port::Port,
        session::{Session, Variables, cache_entries, discover},
    };
    use crate::process::fork;

    /// For `os.register_at_fork`, like the next two.
    #[pyfunction]
    fn before_fork(py: Python) {
        py.detach(fork::before);
    }

    #[pyfunction]
    fn after_fork_in_parent() {
        fork::after_in_parent();
    }

    #[pyfunction]
    fn after_fork_in_child() {
        fork::after_in_child();
    }

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        super::statics::fill(module.py())?;
        super::exit::register();
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        fork::register();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
