//! A compilation with its one executor. Executors of a compilation share their descriptors, so a
//! second one could not run beside it.

use std::ptr::NonNull;

use parking_lot::Mutex;

use super::compilation::Compilation;
use super::handles::{Owned, own, set_shape, shape_of};
use super::model::{Model, Port};
use super::sys::{Functions, Handle};
use super::{BACKEND, Driver, call, codes};
use crate::backends::{Executable, Load, staging};
use crate::error::{Error, Result};
use crate::tensor::{DType, Memory, Shape, TensorRef, TensorSpec, Tensors, byte_len, show_shape};

/// Fields are declared in the order in which they are freed.
pub struct Compiled {
    /// The inputs and then the outputs. Whoever holds the lock may run.
    tensors: Mutex<Vec<DeviceTensor>>,
    handles: Vec<Handle>,
    executor: Owned,
    _compilation: Compilation,
    driver: &'static Driver,
    inputs: Vec<TensorSpec>,
    outputs: Vec<TensorSpec>,
}

// SAFETY: the handles are used only under the lock.
unsafe impl Send for Compiled {}
// SAFETY: as above.
unsafe impl Sync for Compiled {}

struct DeviceTensor {
    dtype: DType,
    shape: Shape,
    /// It owns the tensor, and so these.
    memory: Memory,
    handle: Handle,
    descriptor: Handle,
}

impl DeviceTensor {
    /// Only an executor's own descriptor has the format that drivers demand.
    fn new(driver: &Driver, descriptor: Owned, dtype: DType, shape: Shape) -> Result<Self> {
        let (api, mut data_type) = (driver.api, 0);
        // SAFETY: the tensor copies the descriptor, and has room for its shape and type.
        unsafe {
            call!(api, TensorDesc_GetDataType(descriptor.raw, &mut data_type))?;
            let theirs = shape_of(api, descriptor.raw)?;
            if codes::dtype(data_type) != Some(dtype)
                || !(theirs.contains(&-1) || is_same(theirs, &shape))
            {
                return Err(Error::device(
                    BACKEND,
                    "nnrt: the driver has built a model with other inputs or outputs",
                ));
            }
            set_shape(api, descriptor.raw, &shape)?;
            let tensor = own!(api, Tensor_Create(driver.number, descriptor.raw), Tensor_Destroy)?;
            let (handle, start) =
                (tensor.raw, NonNull::new((api.Tensor_GetDataBuffer)(tensor.raw)));
            let start =
                start.ok_or_else(|| Error::device(BACKEND, "nnrt: a tensor has no memory"))?;
            let memory = Memory::adopt(start, byte_len(dtype, &shape)?, Box::new(tensor));
            Ok(Self {
                dtype,
                shape,
                memory,
                handle,
                descriptor: (api.Tensor_GetTensorDesc)(handle),
            })
        }
    }

    /// A run writes the shape that it gave into the descriptor.
    fn check_shape(&self, api: &Functions, name: &str) -> Result<()> {
        // SAFETY: the descriptor is the tensor's, and no run is under way.
        let theirs = unsafe { shape_of(api, self.descriptor) }?;
        if is_same(theirs, &self.shape) {
            return Ok(());
        }
        let (theirs, ours) = (show_shape(theirs), show_shape(&self.shape));
        // SAFETY: as above. The next run would otherwise fail too.
        unsafe { set_shape(api, self.descriptor, &self.shape) }?;
        Err(Error::device(
            BACKEND,
            format!("nnrt: the device gives {name:?} the shape {theirs}, not {ours}"),
        ))
    }
}

/// A driver may add or drop axes of one element.
fn is_same(theirs: &[i32], ours: &[usize]) -> bool {
    theirs
        .iter()
        .map(|&size| size as usize)
        .filter(|&size| size != 1)
        .eq(ours.iter().copied().filter(|&size| size != 1))
}

impl Compiled {
    pub fn new(driver: &'static Driver, compilation: Compilation, model: &Model) -> Result<Self> {
        let api = driver.api;
        // SAFETY: the compilation is built, and outlives the executor.
        let executor =
            unsafe { own!(api, Executor_Construct(compilation.handle.raw), Executor_Destroy) }?;
        let mut tensors = Vec::new();
        let mut side = |ports: &[Port], describe: &dyn Fn(usize) -> Result<Owned>| {
            let add = |(index, port)| {
                let (spec, held) = model.describe(port)?;
                let shape = spec.fixed_shape().expect("a port has one");
                tensors.push(DeviceTensor::new(driver, describe(index)?, held, shape)?);
                Ok(spec)
            };
            ports.iter().enumerate().map(add).collect::<Result<Vec<_>>>()
        };
        let raw = executor.raw;
        // SAFETY: a descriptor is the caller's to destroy, and a bad index gives none.
        let (inputs, outputs) = unsafe {
            (
                side(&model.inputs, &|index| {
                    own!(api, Executor_CreateInputTensorDesc(raw, index), TensorDesc_Destroy)
                })?,
                side(&model.outputs, &|index| {
                    own!(api, Executor_CreateOutputTensorDesc(raw, index), TensorDesc_Destroy)
                })?,
            )
        };
        let handles = tensors.iter().map(|tensor| tensor.handle).collect();
        Ok(Self {
            tensors: tensors.into(),
            handles,
            executor,
            _compilation: compilation,
            driver,
            inputs,
            outputs,
        })
    }
}

impl Executable for Compiled {
    fn inputs(&self) -> &[TensorSpec] {
        &self.inputs
    }

    fn outputs(&self) -> &[TensorSpec] {
        &self.outputs
    }

    fn execute(&self, inputs: &[TensorRef], _: Load) -> Result<Tensors> {
        let (api, mut tensors) = (self.driver.api, self.tensors.lock());
        for (tensor, &input) in tensors.iter_mut().zip(inputs) {
            staging::convert(input, tensor.dtype, &mut tensor.memory);
        }
        let (reads, makes) = self.handles.split_at(self.inputs.len());
        // SAFETY: the tensors are the executor's own, and nothing else uses them now.
        unsafe {
            call!(
                api,
                Executor_RunSync(
                    self.executor.raw,
                    reads.as_ptr(),
                    reads.len(),
                    makes.as_ptr(),
                    makes.len()
                )
            )
        }?;
        let read = |(tensor, spec): (&DeviceTensor, &TensorSpec)| {
            let DeviceTensor { dtype, shape, memory, .. } = tensor;
            staging::converted(
                TensorRef { dtype: *dtype, shape, bytes: memory.as_ref() },
                spec.dtype,
            )
        };
        let made = || tensors[reads.len()..].iter().zip(&self.outputs);
        // Each is checked, as that also mends it.
        made()
            .map(|(tensor, spec)| tensor.check_shape(api, &spec.name))
            .fold(Ok(()), Result::and)?;
        made().map(read).collect()
    }
}
