//! One graph of a loaded context.

use std::ptr::null_mut;
use std::sync::Arc;

use super::binary::TensorInfo;
use super::sys::{self, Handle};
use super::{Context, call};
use crate::backends::{Executable, Load};
use crate::error::{Error, Result};
use crate::tensor::{Memory, Tensor, TensorRef, TensorSpec, Tensors, show_shape};

pub struct Graph {
    context: Arc<Context>,
    handle: Handle,
    inputs: Vec<TensorInfo>,
    outputs: Vec<TensorInfo>,
    input_specs: Vec<TensorSpec>,
    output_specs: Vec<TensorSpec>,
}

// SAFETY: a graph may run on several threads at once, each with tensors of its own.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

impl Graph {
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
        }?;
        let specs =
            |tensors: &[TensorInfo]| tensors.iter().map(|tensor| tensor.spec.clone()).collect();
        let (input_specs, output_specs) = (specs(&inputs), specs(&outputs));
        Ok(Self { context: context.clone(), handle, inputs, outputs, input_specs, output_specs })
    }
}

impl Executable for Graph {
    fn inputs(&self) -> &[TensorSpec] {
        &self.input_specs
    }

    fn outputs(&self) -> &[TensorSpec] {
        &self.output_specs
    }

    fn execute(&self, inputs: &[TensorRef], _: Load) -> Result<Tensors> {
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
            feeds.push(info.bind(input.bytes.as_ptr().cast_mut()));
        }
        let allocate = |info: &TensorInfo| {
            Tensor::new(info.spec.dtype, &info.shape, Memory::allocate(info.byte_len)?)
        };
        let mut outputs: Tensors = self.outputs.iter().map(allocate).collect::<Result<_>>()?;
        let mut fetches: Vec<sys::Tensor> = self
            .outputs
            .iter()
            .zip(&mut outputs)
            .map(|(info, output)| info.bind(output.as_mut_ptr()))
            .collect();
        // SAFETY: every buffer has the size of its tensor, and outlives this blocking call.
        unsafe {
            call!(
                self.context.driver.api,
                graphExecute(
                    self.handle,
                    feeds.as_ptr(),
                    feeds.len() as u32,
                    fetches.as_mut_ptr(),
                    fetches.len() as u32,
                    null_mut(),
                    null_mut()
                )
            )
        }?;
        Ok(outputs)
    }
}
