//! ONNX Runtime as a preprocessor: it folds constants, infers shapes and gathers external weights.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;

use bytes::Bytes;
use ort_sys::{OrtAllocator, OrtCompileApi, OrtModelCompilationOptions, OrtStatusPtr};

use super::handles::{Owned, Session, call};
use super::{Api, Engine, Weights};
use crate::backends::library::c_slice;
use crate::error::Result;
use crate::formats::onnx::Model;
use crate::log;
use crate::process::fork::Section;
use crate::tensor::TensorSpec;

/// Inlining a function leaves new constants to fold, which leaves new values to infer.
const MOST_PASSES: usize = 4;
const NO_OPTIMIZATION: u32 = 0;
/// The level whose rewrites keep to standard operators and suit any device.
const BASIC: u32 = 1;
/// Its reshapes would hide the model's own nodes, and the graph adds biases itself.
const UNWANTED_REWRITES: &str = "MatMulAddFusion";

/// `ort-sys` declares the table only as far as version 1.22 had it.
#[repr(C)]
#[expect(non_snake_case, reason = "the name of the C member")]
struct CompileApi {
    first: OrtCompileApi,
    _flags_and_binary_information: [usize; 2],
    SetGraphOptimizationLevel:
        unsafe extern "system" fn(*mut OrtModelCompilationOptions, u32) -> OrtStatusPtr,
}

/// Bytes from the engine's default allocator.
struct Allocated {
    api: Api,
    allocator: *mut OrtAllocator,
    start: *mut c_void,
    len: usize,
}

// SAFETY: the allocator lasts as long as the process, and serves any thread.
unsafe impl Send for Allocated {}

impl AsRef<[u8]> for Allocated {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: they are freed only on drop.
        unsafe { c_slice(self.start.cast(), self.len) }
    }
}

impl Drop for Allocated {
    fn drop(&mut self) {
        // SAFETY: they came from this allocator.
        unsafe { call!(self.api, AllocatorFree(self.allocator, self.start)) }.ok();
    }
}

impl Engine {
    /// The model at these inputs, with its constants folded and a type for every value.
    pub fn fold(&self, mut model: Model, inputs: &[TensorSpec]) -> Result<Model> {
        let bulk = model.take_bulk()?;
        let inputs: Vec<TensorSpec> = inputs.iter().chain(bulk.stand_ins()).cloned().collect();
        let pass = |model: &Model, level| {
            Model::parse(self.rewrite(&model.pinned(&inputs), &Weights::default(), level)?)
        };
        let mut folded = pass(&model, BASIC)?;
        let mut is_open = folded.has_new_values(&model);
        for left in (0..MOST_PASSES - 1).rev() {
            if is_open {
                let next = pass(&folded, if left == 0 { NO_OPTIMIZATION } else { BASIC })?;
                (is_open, folded) = (next.has_new_values(&folded), next);
            }
        }
        folded.restore_bulk(bulk);
        Ok(folded)
    }

    /// The model with its weights inside it.
    pub fn embed_weights(&self, model: &[u8], weights: &Weights) -> Result<Bytes> {
        let _no_fork = Section::enter();
        weights.detach(|| self.rewrite(model, weights, NO_OPTIMIZATION))
    }

    fn rewrite(&self, model: &[u8], weights: &Weights, level: u32) -> Result<Bytes> {
        let (api, env) = (self.api, self.env.raw());
        let _no_fork = Section::enter();
        let options = Session::options(self, Some(1), weights)?;
        let unwanted = CString::new(UNWANTED_REWRITES).expect("no NUL");
        let (mut start, mut len): (*mut c_void, usize) = (null_mut(), 0);
        // SAFETY: the handles are live, and all pointers outlive `CompileModel`.
        log::asking(|| unsafe {
            let key = c"optimization.disable_specified_optimizers";
            call!(api, AddSessionConfigEntry(options.raw(), key.as_ptr(), unwanted.as_ptr()))?;
            let allocator = call!(api, GetAllocatorWithDefaultOptions() => value)?;
            let CompileApi { first: table, SetGraphOptimizationLevel: set_level, .. } =
                &*(api.0.GetCompileApi)().cast();
            let check = |status| api.check("CompileModel", status);
            let mut job = null_mut();
            check((table.CreateModelCompilationOptionsFromSessionOptions)(
                env,
                options.raw(),
                &mut job,
            ))?;
            let _job = Owned::new(job, table.ReleaseModelCompilationOptions);
            check((table.ModelCompilationOptions_SetInputModelFromBuffer)(
                job,
                model.as_ptr().cast(),
                model.len(),
            ))?;
            check((table.ModelCompilationOptions_SetOutputModelBuffer)(
                job, allocator, &mut start, &mut len,
            ))?;
            check(set_level(job, level))?;
            check((table.CompileModel)(env, job))?;
            Ok(Bytes::from_owner(Allocated { api, allocator, start, len }))
        })
    }
}
