//! A compilation with its one executor. Executors of a compilation share their descriptors, so a
//! second one could not run beside it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::compilation::Compilation;
use super::handles::{Owned, own, set_shape, shape_of};
use super::model::{Model, Port};
use super::sys::{self, Functions, Handle};
use super::{BACKEND, Driver, call, codes};
use crate::backends::{Executable, Load, staging};
use crate::error::{Error, Result};
use crate::sync::Mutex;
use crate::tensor::{
    DType, Memory, Region, Registry, Shape, TensorRef, TensorSpec, Tensors, byte_len, show_shape,
};

/// Fields are declared in the order in which they are freed.
pub struct Compiled {
    /// The inputs and then the outputs. Whoever holds the lock may run.
    tensors: Mutex<Vec<DeviceTensor>>,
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
    /// Tensors like it, over callers' regions.
    others: Registry<Owned>,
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
            let (handle, start) = (tensor.raw, driver.data_of(tensor.raw)?);
            let memory = Memory::adopt(start, byte_len(dtype, &shape)?, Box::new(tensor));
            Ok(Self {
                dtype,
                shape,
                memory,
                handle,
                descriptor: (api.Tensor_GetTensorDesc)(handle),
                others: Registry::default(),
            })
        }
    }

    fn handle_over(&self, driver: &Driver, region: &Region) -> Option<Handle> {
        // SAFETY: the registry destroys the tensor before the region goes.
        let create = || unsafe { driver.tensor_over(region, self.descriptor) };
        self.others.with(region, create, |tensor| tensor.raw)
    }

    /// A run writes the shape that it gave into the descriptor of the tensor that it `used`.
    fn check_shape(&self, api: &Functions, used: Handle, name: &str) -> Result<()> {
        let descriptor = if used == self.handle {
            self.descriptor
        } else {
            // SAFETY: the tensor is live, and no run is under way.
            unsafe { (api.Tensor_GetTensorDesc)(used) }
        };
        // SAFETY: as above.
        let theirs = unsafe { shape_of(api, descriptor) }?;
        if is_same(theirs, &self.shape) {
            return Ok(());
        }
        let (theirs, ours) = (show_shape(theirs), show_shape(&self.shape));
        // SAFETY: as above. The next run would otherwise fail too.
        unsafe { set_shape(api, descriptor, &self.shape) }?;
        Err(Error::device(
            BACKEND,
            format!("nnrt: the device gives {name:?} the shape {theirs}, not {ours}"),
        ))
    }
}

/// An idle executor drops its model, and says this if the cache that it reloads from is gone.
fn lost_if_unloaded(mut error: Error) -> Error {
    if let (Some(sys::INVALID_PARAMETER), Error::Device(fault)) = (error.code(), &mut error) {
        fault.lost = true;
    }
    error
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
        Ok(Self {
            tensors: tensors.into(),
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

    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let mut tensors = self.tensors.lock();
        let offered = |(position, tensor): (usize, &DeviceTensor)| match inputs.get(position) {
            Some(input) => Region::holding(input.bytes).filter(|_| input.dtype == tensor.dtype),
            None => load
                .buffer_for(position - inputs.len(), tensor.dtype, tensor.memory.len())
                .map(|it| it.region.clone()),
        };
        let mut regions: Regions = tensors.iter().enumerate().map(offered).collect();
        let outcome = self.run(&mut tensors, inputs, &regions, load);
        // A driver may take only its own memory, which shows only in a run.
        let is_foreign =
            |region: &mut Arc<Region>| region.file.is_some_and(|it| it.maker != Some(BACKEND));
        let foreign: Regions = match outcome {
            Ok(_) => return outcome,
            Err(_) => regions.iter_mut().map(|region| region.take_if(is_foreign)).collect(),
        };
        if foreign.iter().all(Option::is_none) {
            return outcome;
        }
        let outputs = self.run(&mut tensors, inputs, &regions, load)?;
        for (tensor, region) in tensors.iter().zip(foreign) {
            region.inspect(|region| tensor.others.refuse(region));
        }
        Ok(outputs)
    }
}

/// For each input and then each output, a caller's region to use in place.
type Regions = SmallVec<Option<Arc<Region>>, 4>;

impl Compiled {
    fn run(
        &self,
        tensors: &mut [DeviceTensor],
        inputs: &[TensorRef],
        regions: &Regions,
        load: Load,
    ) -> Result<Tensors> {
        let (api, mut handles) = (self.driver.api, SmallVec::<Handle, 4>::new());
        for (position, (tensor, region)) in tensors.iter_mut().zip(regions).enumerate() {
            let theirs = region.as_ref().and_then(|region| tensor.handle_over(self.driver, region));
            if let (None, Some(&input)) = (theirs, inputs.get(position)) {
                staging::convert(input, tensor.dtype, &mut tensor.memory);
            }
            handles.push(theirs.unwrap_or(tensor.handle));
        }
        let (reads, makes) = handles.split_at(inputs.len());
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
        }
        .map_err(lost_if_unloaded)?;
        let made = || tensors[reads.len()..].iter().zip(makes).zip(&self.outputs);
        // Each is checked, as that also mends it.
        made()
            .map(|((tensor, &used), spec)| tensor.check_shape(api, used, &spec.name))
            .fold(Ok(()), Result::and)?;
        let read =
            |(index, ((tensor, &used), spec)): (usize, ((&DeviceTensor, &Handle), &TensorSpec))| {
                let DeviceTensor { dtype, shape, memory, .. } = tensor;
                match load.out.get(index) {
                    Some(Some(buffer)) if used != tensor.handle => buffer.tensor(shape),
                    _ => staging::output(
                        TensorRef { dtype: *dtype, shape, bytes: memory.as_ref() },
                        spec.dtype,
                        index,
                        load,
                    ),
                }
            };
        made().enumerate().map(read).collect()
    }
}
