//! The core of a `Buffer`.

use std::sync::Arc;

use numpy::PyArrayDescr;
use pyo3::prelude::*;

use super::call::{Call, Work};
use super::outputs::to_array;
use super::session::Session;
use crate::error::{Error, Result};
use crate::scheduler::{Claim, Guarded};
use crate::sync::Mutex;
use crate::tensor::{self, DType, Region, byte_len};

#[pyclass(frozen, subclass, module = "npuasync._core")]
pub struct Buffer(Mutex<Option<Arc<Guarded>>>);

#[derive(FromPyObject)]
enum Source<'py> {
    Device(Bound<'py, Session>),
    /// A descriptor, and an offset in it.
    File(i32, usize),
}

impl Buffer {
    fn guarded(&self) -> Result<Arc<Guarded>> {
        self.0.lock().clone().ok_or(Error::Closed("the buffer is closed"))
    }

    pub fn claim(&self, writes: bool) -> Result<Claim> {
        self.guarded()?.claim(writes)
    }
}

#[pymethods]
impl Buffer {
    #[new]
    #[pyo3(signature = (source, dtype, shape, /))]
    fn new(source: Source, dtype: &str, shape: Vec<usize>) -> PyResult<Self> {
        let unknown = || Error::Input(format!("a buffer cannot hold {dtype}"));
        let dtype = DType::all().find(|known| known.name() == dtype).ok_or_else(unknown)?;
        let len = byte_len(dtype, &shape)?;
        let region = match source {
            Source::Device(session) => {
                let lane = &session.get().lane;
                session.py().detach(|| lane.allocate(len))?
            }
            Source::File(_, offset) if !offset.is_multiple_of(dtype.size()) => {
                let size = dtype.size();
                return Err(Error::Input(format!(
                    "offset {offset} is no multiple of the {size} bytes of a {dtype}"
                ))
                .into());
            }
            Source::File(fd, offset) => Region::from_fd(fd, offset, len)?,
        };
        Ok(Self(Some(Guarded::new(tensor::Buffer { region, dtype, shape: shape.into() })).into()))
    }

    /// An array in the buffer's own memory, which it keeps alive.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let buffer = &self.guarded()?.buffer;
        buffer.region.check_size()?;
        to_array(&PyArrayDescr::new(py, buffer.dtype.name())?, buffer.tensor(&buffer.shape)?)
    }

    /// The descriptor of its memory, which stays the buffer's own.
    fn fileno(&self) -> PyResult<i32> {
        let absent = || Error::Unsupported("on this system a buffer has no descriptor".into());
        Ok(self.guarded()?.buffer.region.file.ok_or_else(absent)?.fd)
    }

    /// Whether a request, perhaps a cancelled one, may still read or write it.
    #[getter]
    fn busy(&self) -> PyResult<bool> {
        Ok(self.guarded()?.is_busy())
    }

    /// Its memory is freed once no array or request holds it.
    fn close(&self, py: Python) {
        let guarded = self.0.lock().take();
        py.detach(|| drop(guarded));
    }

    fn _idle(&self) -> PyResult<Call> {
        Ok(Call::new(Work::Idle(self.guarded()?.idle())))
    }

    /// Whether any array or request holds its memory.
    fn _is_held(&self) -> PyResult<bool> {
        let guarded = self.guarded()?;
        Ok(guarded.is_busy() || Arc::strong_count(&guarded.buffer.region) > 1)
    }
}
