//! NNAPI's models and compilations. It counts no references, so fields are declared in the order
//! in which they must be freed.

use std::ffi::CStr;

use bytes::Bytes;

use super::{Driver, Settings, call, sys};
use crate::backends::library::{Owned, start_of};
use crate::error::Result;
use crate::formats::nnapi::{self, Operand, Port};

/// It points into `dims`.
pub fn type_of(operand: &Operand, dims: &[u32]) -> sys::OperandType {
    let Operand { code, scale, zero_point, .. } = *operand;
    sys::OperandType {
        code,
        dimension_count: dims.len() as u32,
        dimensions: start_of(dims),
        scale,
        zero_point,
    }
}

pub struct Model {
    handle: Owned,
    pub driver: &'static Driver,
    /// NNAPI reads its large constants in place.
    pub source: nnapi::Model,
}

impl Model {
    pub fn new(driver: &'static Driver, mut source: nnapi::Model) -> Result<Self> {
        for data in source.operands.iter_mut().filter_map(|operand| operand.data.as_mut()) {
            // A constant must be aligned to its elements, which a slice of a file need not be.
            if !data.as_ptr().cast::<u32>().is_aligned() {
                *data = Bytes::copy_from_slice(data);
            }
        }
        let api = driver.api;
        // SAFETY: each list has the length given with it, and the constants outlive the handle.
        unsafe {
            let handle = Owned::create(api.Model_free, |made| call!(api, Model_create(made)))?;
            let model = Self { handle, driver, source };
            let (raw, source) = (model.handle.raw, &model.source);
            for (index, operand) in (0..).zip(&source.operands) {
                call!(api, Model_addOperand(raw, &type_of(operand, &operand.dims)))?;
                if let scales @ [_, ..] = &operand.channel_scales[..] {
                    let scales = sys::ChannelScales {
                        axis: operand.channel_axis,
                        count: scales.len() as u32,
                        scales: scales.as_ptr(),
                    };
                    call!(api, Model_setOperandSymmPerChannelQuantParams(raw, index, &scales))?;
                }
                if let Some(data) = &operand.data {
                    call!(api, Model_setOperandValue(raw, index, start_of(data), data.len()))?;
                }
            }
            for nnapi::Operation { code, inputs, outputs } in &source.operations {
                let (reads, makes) = (inputs.len() as u32, outputs.len() as u32);
                call!(
                    api,
                    Model_addOperation(raw, *code, reads, inputs.as_ptr(), makes, outputs.as_ptr())
                )?;
            }
            let operands =
                |ports: &[Port]| ports.iter().map(|port| port.operand).collect::<Vec<_>>();
            let (inputs, outputs) = (operands(&source.inputs), operands(&source.outputs));
            let (reads, makes) = (inputs.len() as u32, outputs.len() as u32);
            call!(
                api,
                Model_identifyInputsAndOutputs(
                    raw,
                    reads,
                    inputs.as_ptr(),
                    makes,
                    outputs.as_ptr()
                )
            )?;
            call!(api, Model_relaxComputationFloat32toFloat16(raw, source.is_relaxed))?;
            call!(api, Model_finish(raw)).map(|()| model)
        }
    }

    pub fn first_unsupported(&self) -> Result<Option<&nnapi::Operation>> {
        let (driver, mut supported) = (self.driver, vec![false; self.source.operations.len()]);
        // SAFETY: there is a flag for each operation.
        unsafe {
            call!(
                driver.api,
                Model_getSupportedOperationsForDevices(
                    self.handle.raw,
                    &driver.handle,
                    1,
                    supported.as_mut_ptr()
                )
            )
        }?;
        Ok(supported.iter().position(|is| !is).map(|index| &self.source.operations[index]))
    }
}

pub struct Compilation {
    pub handle: Owned,
    pub model: Model,
}

impl Compilation {
    /// For its one device: a compilation for all would fall back to the CPU in silence.
    /// `cache` is a folder and the token of the model.
    pub fn new(
        model: Model,
        settings: &Settings,
        cache: Option<(&CStr, [u8; 32])>,
    ) -> Result<Self> {
        let (api, device) = (model.driver.api, model.driver.handle);
        // SAFETY: the model outlives the handle, and the folder and token are copied.
        unsafe {
            let create =
                |made| call!(api, Compilation_createForDevices(model.handle.raw, &device, 1, made));
            let compilation = Self { handle: Owned::create(api.Compilation_free, create)?, model };
            let raw = compilation.handle.raw;
            if let Some(preference) = compilation.model.source.preference {
                call!(api, Compilation_setPreference(raw, preference))?;
            }
            if let Some(priority) = settings.priority {
                call!(api, later Compilation_setPriority(raw, priority))?;
            }
            if let Some(nanoseconds) = settings.compile_timeout {
                call!(api, later Compilation_setTimeout(raw, nanoseconds))?;
            }
            if let Some((folder, token)) = cache {
                call!(api, Compilation_setCaching(raw, folder.as_ptr(), token.as_ptr()))?;
            }
            call!(api, Compilation_finish(raw)).map(|()| compilation)
        }
    }
}
