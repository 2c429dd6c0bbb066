//! One ONNX Runtime session, which any number of workers run at once.

use std::ffi::{CString, c_char};
use std::path::Path;
use std::ptr::{null, null_mut};

use ort_sys::{OrtErrorCode, OrtValue};
use smallvec::SmallVec;

use super::handles::{Owned, Session, Side, call};
use super::{Engine, Weights, int8};
use crate::backends::{Executable, Load};
use crate::error::{Error, Result};
use crate::process::generation;
use crate::tensor::{Tensor, TensorRef, TensorSpec, Tensors};

#[derive(Clone, Copy)]
pub enum Source<'a> {
    File(&'a Path),
    Bytes(&'a [u8]),
}

pub struct Onnx {
    engine: &'static Engine,
    session: Session,
    uses_shared_pool: bool,
    inputs: Names,
    outputs: Names,
}

/// Specs, with their names as the array of C strings that `Run` takes.
struct Names {
    specs: Vec<TensorSpec>,
    pointers: Vec<*const c_char>,
    _texts: Vec<CString>,
}

// SAFETY: the pointers refer to `_texts`, which never changes.
unsafe impl Send for Names {}
// SAFETY: as above.
unsafe impl Sync for Names {}

impl Names {
    fn new(specs: Vec<TensorSpec>) -> Self {
        let text = |spec: &TensorSpec| CString::new(&*spec.name).expect("it was a C string");
        let texts: Vec<CString> = specs.iter().map(text).collect();
        Self { specs, pointers: texts.iter().map(|text| text.as_ptr()).collect(), _texts: texts }
    }
}

impl Onnx {
    pub fn from_bytes(
        engine: &'static Engine,
        model: &[u8],
        threads: Option<usize>,
    ) -> Result<Self> {
        Self::load(engine, Source::Bytes(model), &Weights::default(), threads)
    }

    pub fn load(
        engine: &'static Engine,
        source: Source,
        weights: &Weights,
        threads: Option<usize>,
    ) -> Result<Self> {
        // A forked child has the pool's queues, perhaps locked, and none of its threads.
        let threads = threads.or((engine.generation != generation()).then_some(1));
        let create = |setting| Session::create(engine, source, weights, threads, setting);
        let session = int8::exactly(source, create).map_err(|error| {
            let text = format!("ONNX Runtime cannot load the model: {error}");
            match error {
                Error::OutOfMemory { .. } | Error::File { .. } => error,
                _ if error.code() == Some(OrtErrorCode::ORT_NOT_IMPLEMENTED as i64) => {
                    Error::Unsupported(text)
                }
                _ => Error::Model(text),
            }
        })?;
        Ok(Self {
            engine,
            uses_shared_pool: threads.is_none(),
            inputs: Names::new(session.specs(Side::Input)?),
            outputs: Names::new(session.specs(Side::Output)?),
            session,
        })
    }
}

impl Executable for Onnx {
    fn inputs(&self) -> &[TensorSpec] {
        &self.inputs.specs
    }

    fn outputs(&self) -> &[TensorSpec] {
        &self.outputs.specs
    }

    /// If a buffer is at fault, the run without it shows how.
    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        match self.run(inputs, load) {
            Err(_) if !load.out.is_empty() => self.run(inputs, Load { out: &[], ..load }),
            outcome => outcome,
        }
    }

    fn rest(&self) {
        if self.uses_shared_pool {
            self.engine.rest();
        }
    }
}

impl Onnx {
    /// The engine would leave unwritten the buffer of an output that is an input, or listed twice.
    fn is_computed(&self, output: usize) -> bool {
        let all = self.inputs.specs.iter().chain(&self.outputs.specs);
        all.filter(|spec| spec.name == self.outputs.specs[output].name).count() == 1
    }

    fn run(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        assert_eq!(inputs.len(), self.inputs.pointers.len());
        let _share = self.uses_shared_pool.then(|| self.engine.share_cores(load));
        let (api, session) = (self.session.api, &self.session);
        let mut feeds = SmallVec::<_, 4>::new();
        for input in inputs {
            // SAFETY: the values are dropped before this function returns.
            feeds.push(unsafe { session.wrap(input) }?);
        }
        let raw_feeds: SmallVec<*const OrtValue, 4> =
            feeds.iter().map(|feed| feed.raw().cast_const()).collect();
        let mut fetched: SmallVec<_, 4> =
            std::iter::repeat_n(null_mut(), self.outputs.pointers.len()).collect();
        let mut placed = Vec::new();
        for (index, buffer) in load.out.iter().enumerate() {
            if let Some(buffer) =
                buffer.as_ref().filter(|it| it.byte_len() > 0 && self.is_computed(index))
            {
                let tensor = buffer.tensor(&buffer.shape)?;
                // SAFETY: the value is dropped before this function returns.
                let value = unsafe { session.wrap(&tensor.view()) }?;
                fetched[index] = value.raw();
                placed.push((index, value, tensor));
            }
        }
        // SAFETY: each array has the length given with it.
        unsafe {
            call!(
                api,
                Run(
                    session.handle.raw(),
                    null(),
                    self.inputs.pointers.as_ptr(),
                    raw_feeds.as_ptr(),
                    raw_feeds.len(),
                    self.outputs.pointers.as_ptr(),
                    fetched.len(),
                    fetched.as_mut_ptr()
                )
            )
        }
        .map_err(|error| {
            match error.code() == Some(OrtErrorCode::ORT_INVALID_ARGUMENT as i64) {
                true => Error::Input(format!("the model cannot run on these inputs: {error}")),
                false => error,
            }
        })?;
        let mut placed = placed.into_iter().peekable();
        let own = |(index, value)| match placed.next_if(|(other, ..)| *other == index) {
            Some((_, value, tensor)) => (value, Some(tensor)),
            // SAFETY: a successful run gives a new value for each other output.
            None => (unsafe { Owned::new(value, api.0.ReleaseValue) }, None),
        };
        let fetched: SmallVec<_, 2> = fetched.into_iter().enumerate().map(own).collect();
        let mut outputs = Tensors::with_capacity(fetched.len());
        for (value, placed) in fetched {
            let is_in_use = |address| {
                let mut others = inputs.iter().copied().chain(outputs.iter().map(Tensor::view));
                others.any(|other| other.bytes.as_ptr_range().contains(&address))
            };
            outputs.push(placed.map_or_else(|| session.unwrap(value, is_in_use), Ok)?);
        }
        Ok(outputs)
    }
}
