//! Descriptors of tensors, and of their quantization.

use std::ffi::{CStr, CString, c_char};

use npuasync::tensor::DType::{self, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
use parking_lot::Mutex;

use crate::{
    Api, DYNAMIC_SHAPE, Handle, INVALID_PARAMETER, Object, Outcome, destroy, export, filled, lend,
    register, valid,
};

pub const NHWC: i32 = 2;

#[derive(Clone, Default)]
pub struct Description {
    pub name: CString,
    pub data_type: i32,
    pub format: i32,
    pub shape: Vec<i32>,
}

#[derive(Default)]
pub struct Descriptor {
    pub description: Mutex<Description>,
    /// Whether it belongs to a tensor.
    pub is_borrowed: bool,
}

/// Scales, zero points and widths.
#[derive(Default)]
pub struct Quantization(pub Mutex<(Vec<f64>, Vec<i32>, Vec<u32>)>);

impl Object for Descriptor {
    const KIND: &str = "descriptor";
}

impl Object for Quantization {
    const KIND: &str = "quantization";
}

pub fn dtype_of(data_type: i32) -> Option<DType> {
    [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64]
        .get(usize::try_from(data_type - 1).ok()?)
        .copied()
}

impl Description {
    fn count(&self) -> Outcome<usize> {
        valid(!self.shape.is_empty())?;
        let size =
            |&size: &i32| usize::try_from(size).ok().filter(|&size| size > 0).ok_or(DYNAMIC_SHAPE);
        self.shape
            .iter()
            .try_fold(1, |count: usize, it| count.checked_mul(size(it)?).ok_or(INVALID_PARAMETER))
    }

    /// 0 for a dynamic shape.
    pub fn byte_len(&self) -> Outcome<usize> {
        match self.count() {
            Err(DYNAMIC_SHAPE) => Ok(0),
            count => count?
                .checked_mul(dtype_of(self.data_type).ok_or(INVALID_PARAMETER)?.size())
                .ok_or(INVALID_PARAMETER),
        }
    }
}

pub fn with<T>(handle: Handle, act: impl FnOnce(&mut Description) -> Outcome<T>) -> Outcome<T> {
    act(&mut *Api::alone(&Api::get::<Descriptor>(handle)?.description)?)
}

pub fn copy(handle: Handle) -> Outcome<Description> {
    with(handle, |description| Ok(description.clone()))
}

export! {
    fn TensorDesc_Create() -> Handle {
        Ok(register(Descriptor::default()))
    }

    fn TensorDesc_Destroy(place: *mut Handle) {
        let is_borrowed = Api::get::<Descriptor>(*unsafe { place.as_ref() }.ok_or(INVALID_PARAMETER)?)?.is_borrowed;
        Api::contract(!is_borrowed, "a tensor's own descriptor is not destroyed")?;
        unsafe { destroy::<Descriptor>(place) }
    }

    fn TensorDesc_SetName(handle: Handle, name: *const c_char) {
        with(handle, |it| valid(!name.is_null()).map(|()| it.name = unsafe { CStr::from_ptr(name) }.into()))
    }

    fn TensorDesc_GetName(handle: Handle, name: *mut *const c_char) {
        with(handle, |it| unsafe { lend(name, it.name.as_ptr()) })
    }

    fn TensorDesc_SetDataType(handle: Handle, data_type: i32) {
        with(handle, |it| valid((0..=12).contains(&data_type)).map(|()| it.data_type = data_type))
    }

    fn TensorDesc_GetDataType(handle: Handle, data_type: *mut i32) {
        with(handle, |it| unsafe { Api::give(data_type, it.data_type) })
    }

    fn TensorDesc_SetFormat(handle: Handle, format: i32) {
        with(handle, |it| valid((0..=3).contains(&format)).map(|()| it.format = format))
    }

    fn TensorDesc_GetFormat(handle: Handle, format: *mut i32) {
        with(handle, |it| unsafe { Api::give(format, it.format) })
    }

    fn TensorDesc_SetShape(handle: Handle, shape: *const i32, rank: usize) {
        valid(rank <= 10)?;
        with(handle, |it| unsafe { filled(shape, rank) }.map(|shape| it.shape = shape))
    }

    fn TensorDesc_GetShape(handle: Handle, shape: *mut *const i32, rank: *mut usize) {
        with(handle, |it| unsafe { lend(shape, it.shape.as_ptr()).and_then(|()| Api::give(rank, it.shape.len())) })
    }

    fn TensorDesc_GetElementCount(handle: Handle, count: *mut usize) {
        with(handle, |it| unsafe { Api::give(count, it.count().unwrap_or(0)) }.and(it.count()).map(drop))
    }

    fn TensorDesc_GetByteSize(handle: Handle, len: *mut usize) {
        with(handle, |it| unsafe { Api::give(len, it.byte_len()?) })
    }

    fn QuantParam_Create() -> Handle {
        Ok(register(Quantization::default()))
    }

    fn QuantParam_Destroy(place: *mut Handle) {
        unsafe { destroy::<Quantization>(place) }
    }

    fn QuantParam_SetScales(handle: Handle, scales: *const f64, count: usize) {
        Api::get::<Quantization>(handle)?.0.lock().0 = unsafe { filled(scales, count) }?;
        Ok(())
    }

    fn QuantParam_SetZeroPoints(handle: Handle, zero_points: *const i32, count: usize) {
        Api::get::<Quantization>(handle)?.0.lock().1 = unsafe { filled(zero_points, count) }?;
        Ok(())
    }

    fn QuantParam_SetNumBits(handle: Handle, widths: *const u32, count: usize) {
        Api::get::<Quantization>(handle)?.0.lock().2 = unsafe { filled(widths, count) }?;
        Ok(())
    }
}
