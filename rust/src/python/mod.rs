//! The extension module `npuasync._core`: conversion and completion, and nothing else.

mod buffer;
mod call;
mod draft;
mod errors;
mod exit;
mod inputs;
mod mailbox;
mod outputs;
mod port;
mod reports;
mod session;
mod waiter;

#[pyo3::pymodule(name = "_core", gil_used = true)]
mod extension {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        buffer::Buffer,
        call::Call,
        draft::{Draft, open},
        port::Port,
        session::{Session, Variables, discover},
    };

    /// For `os.register_at_fork`.
    #[pyfunction]
    fn forked() {
        crate::process::forked();
    }

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        super::exit::register();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
