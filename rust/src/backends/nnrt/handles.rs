//! NNRt's handles, and its models.

use std::ptr::null;

use super::model::{self, Port, Tensor};
use super::sys::{Functions, Handle, Indices};
use super::{BACKEND, call};
use crate::backends::library::{c_slice, start_of};
use crate::error::{Error, Result};

pub struct Owned {
    pub raw: Handle,
    api: &'static Functions,
    destroy: fn(&Functions, *mut Handle),
}

// SAFETY: no handle is bound to a thread, and their owners use them from one at a time.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

/// Calls a constructor, whose result is destroyed by the function that comes last.
macro_rules! own {
    ($api:expr, $create:ident($($argument:expr),*), $destroy:ident) => {
        Owned::new($api, concat!("OH_NN", stringify!($create)), ($api.$create)($($argument),*), |api, handle| {
            (api.$destroy)(handle);
        })
    };
}
pub(super) use own;

impl Owned {
    /// # Safety
    /// `raw` must be null or a new handle, which `destroy` destroys.
    pub unsafe fn new(
        api: &'static Functions,
        constructor: &str,
        raw: Handle,
        destroy: fn(&Functions, *mut Handle),
    ) -> Result<Self> {
        match raw.is_null() {
            true => Err(Error::device(
                BACKEND,
                format!("nnrt: {constructor} failed; hilog has the cause"),
            )),
            false => Ok(Self { raw, api, destroy }),
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        (self.destroy)(self.api, &mut self.raw);
    }
}

/// It points into `list`.
fn indices(list: &[u32]) -> Indices {
    Indices { data: start_of(list), size: list.len() as u32 }
}

/// # Safety
/// The descriptor must be live, and stay unchanged while the slice is used.
pub unsafe fn shape_of<'a>(api: &Functions, descriptor: Handle) -> Result<&'a [i32]> {
    let (mut start, mut rank) = (null(), 0);
    // SAFETY: by the contract above.
    unsafe {
        call!(api, TensorDesc_GetShape(descriptor, &mut start, &mut rank))
            .map(|()| c_slice(start, rank))
    }
}

/// A scalar is a tensor whose shape was never set.
///
/// # Safety
/// The descriptor must be live.
pub unsafe fn set_shape(api: &Functions, descriptor: Handle, shape: &[usize]) -> Result<()> {
    let sizes: Vec<i32> = shape.iter().map(|&size| size as i32).collect();
    if sizes.is_empty() {
        return Ok(());
    }
    // SAFETY: by the contract above; the sizes are copied.
    unsafe { call!(api, TensorDesc_SetShape(descriptor, sizes.as_ptr(), sizes.len())) }
}

/// A finished model, with its own copy of all constants.
pub struct Model {
    pub handle: Owned,
    operation_count: usize,
}

impl Model {
    pub fn new(api: &'static Functions, source: &model::Model) -> Result<Self> {
        // SAFETY: each list has the length given with it, and is copied.
        unsafe {
            let model = Self {
                handle: own!(api, Model_Construct(), Model_Destroy)?,
                operation_count: source.operations.len(),
            };
            let raw = model.handle.raw;
            (0..).zip(&source.tensors).try_for_each(|(index, tensor)| model.add(index, tensor))?;
            for operation in &source.operations {
                let [parameters, inputs, outputs] = [
                    &operation.parameters,
                    &operation.inputs,
                    std::slice::from_ref(&operation.output),
                ]
                .map(indices);
                call!(
                    api,
                    Model_AddOperation(raw, operation.code, &parameters, &inputs, &outputs)
                )?;
            }
            let tensors = |ports: &[Port]| ports.iter().map(|port| port.tensor).collect::<Vec<_>>();
            let (inputs, outputs) = (tensors(&source.inputs), tensors(&source.outputs));
            call!(api, Model_SpecifyInputsAndOutputs(raw, &indices(&inputs), &indices(&outputs)))?;
            call!(api, Model_Finish(raw)).map(|()| model)
        }
    }

    fn add(&self, index: u32, tensor: &Tensor) -> Result<()> {
        let (api, raw, Tensor { scales, zero_points, .. }) =
            (self.handle.api, self.handle.raw, tensor);
        // SAFETY: as in `new`.
        unsafe {
            let descriptor = own!(api, TensorDesc_Create(), TensorDesc_Destroy)?;
            call!(api, TensorDesc_SetDataType(descriptor.raw, tensor.data_type))?;
            set_shape(api, descriptor.raw, &tensor.sizes())?;
            call!(api, Model_AddTensorToModel(raw, descriptor.raw))?;
            call!(api, Model_SetTensorType(raw, index, tensor.kind))?;
            if let Some(data) = &tensor.data {
                call!(api, Model_SetTensorData(raw, index, data.as_ptr(), data.len()))?;
            }
            if !scales.is_empty() {
                let (stored, bits) =
                    (own!(api, QuantParam_Create(), QuantParam_Destroy)?, vec![8; scales.len()]);
                call!(api, QuantParam_SetScales(stored.raw, scales.as_ptr(), scales.len()))?;
                call!(
                    api,
                    QuantParam_SetZeroPoints(stored.raw, zero_points.as_ptr(), zero_points.len())
                )?;
                call!(api, QuantParam_SetNumBits(stored.raw, bits.as_ptr(), bits.len()))?;
                call!(api, Model_SetTensorQuantParams(raw, index, stored.raw))?;
            }
            Ok(())
        }
    }

    /// Whether the device takes each operation. `None` if it does not say.
    pub fn availability(&self, device: usize) -> Option<Vec<bool>> {
        let (mut flags, mut count) = (null(), 0);
        // SAFETY: the flags last until the next such call.
        let flags = unsafe {
            call!(
                self.handle.api,
                Model_GetAvailableOperations(self.handle.raw, device, &mut flags, &mut count)
            )
            .ok()?;
            c_slice(flags, count as usize)
        };
        (flags.len() == self.operation_count).then(|| flags.iter().map(|&flag| flag != 0).collect())
    }
}
