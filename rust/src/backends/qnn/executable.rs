//! One graph of a loaded context.

use std::ptr::null_mut;
use std::sync::Arc;

use super::binary::TensorInfo;
use super::sys::{self, Handle};
use super::{BACKEND, Context, call, profile};
use crate::backends::{Executable, Load};
use crate::error::{Error, Fault, Result};
use crate::tensor::{Region, Tensor, TensorRef, TensorSpec, Tensors, show_shape};

pub struct Compiled {
    context: Arc<Context>,
    handle: Handle,
    inputs: Vec<TensorInfo>,
    outputs: Vec<TensorInfo>,
    input_specs: Vec<TensorSpec>,
    output_specs: Vec<TensorSpec>,
}

// SAFETY: a graph may run on several threads at once, each with tensors of its own.
unsafe impl Send for Compiled {}
// SAFETY: as above.
unsafe impl Sync for Compiled {}

impl Compiled {
    /// `index` is a position in `context.graph_names()`.
    pub fn retrieve(context: &Arc<Context>, index: usize) -> Result<Self> {
        let info = &context.info.graphs[index];
        let (inputs, outputs) = info.tensors.clone()?;
        let mut handle = null_mut();
        // SAFETY: the context is live, and the graph keeps it so.
        unsafe {
            call!(
                context.driver.api,
                graphRetrieve(context.handle, info.name.as_ptr(), &mut handle)
            )
        }
        .inspect_err(|error| context.driver.note_restart(error, context.restarts))?;
        let specs =
            |tensors: &[TensorInfo]| tensors.iter().map(|tensor| tensor.spec.clone()).collect();
        let (input_specs, output_specs) = (specs(&inputs), specs(&outputs));
        Ok(Self { context: context.clone(), handle, inputs, outputs, input_specs, output_specs })
    }

    /// The caller holds any region that the bytes lie in, and so its registration.
    fn bind(&self, info: &TensorInfo, bytes: &[u8]) -> sys::Tensor {
        match Region::holding(bytes).and_then(|region| self.context.memory_handle(&region, info)) {
            Some(handle) => sys::Tensor::with_handle(info.bind(null_mut()), handle),
            None => info.bind(bytes.as_ptr().cast_mut()),
        }
    }
}

impl Executable for Compiled {
    fn inputs(&self) -> &[TensorSpec] {
        &self.input_specs
    }

    fn outputs(&self) -> &[TensorSpec] {
        &self.output_specs
    }

    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let Context { driver, restarts, .. } = *self.context;
        if restarts != driver.restarts() {
            let message = "qnn: the device has restarted".into();
            return Err(Fault { backend: BACKEND, message, lost: true, ..Fault::default() }.into());
        }
        let mut feeds = Vec::with_capacity(inputs.len());
        for (info, input) in self.inputs.iter().zip(inputs) {
            // The driver ignores the size that it is given, and this may be another stage's output.
            if input.dtype != info.spec.dtype || input.bytes.len() != info.byte_len {
                let (name, wanted, got) =
                    (&info.spec.name, show_shape(&info.shape), show_shape(input.shape));
                return Err(Error::Model(format!(
                    "the QNN graph takes {name:?} as {} {wanted}, but the model makes it {} {got}",
                    info.spec.dtype, input.dtype
                )));
            }
            feeds.push(self.bind(info, input.bytes));
        }
        let place = |(index, info): (usize, &TensorInfo)| match load.buffer_for(
            index,
            info.spec.dtype,
            info.byte_len,
        ) {
            Some(buffer) => buffer.tensor(&info.shape),
            None => Tensor::blank(info.spec.dtype, &info.shape),
        };
        let outputs: Tensors = self.outputs.iter().enumerate().map(place).collect::<Result<_>>()?;
        let bind = |(info, output): (_, &Tensor)| self.bind(info, output.view().bytes);
        let mut fetches: Vec<sys::Tensor> = self.outputs.iter().zip(&outputs).map(bind).collect();
        // SAFETY: every buffer has the size of its tensor, and outlives this blocking call.
        profile::traced(driver, |profile| unsafe {
            call!(
                driver.api,
                graphExecute(
                    self.handle,
                    feeds.as_ptr(),
                    feeds.len() as u32,
                    fetches.as_mut_ptr(),
                    fetches.len() as u32,
                    profile,
                    null_mut()
                )
            )
        })
        .inspect_err(|error| driver.note_restart(error, restarts))?;
        Ok(outputs)
    }
}
