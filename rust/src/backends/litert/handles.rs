//! Owning types for LiteRT's handles. Fields drop in order, children before parents.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use smallvec::SmallVec;

use super::sys::{self, EnvironmentOption, Handle, Layout, RankedType, Status};
use super::{BACKEND, Engine};
use crate::backends::library::{Owned, c_text};
use crate::backends::stdio;
use crate::error::{Error, FailedCall, Fault, Result};
use crate::formats::tflite::Rewrite;
use crate::log::{self, Level};
use crate::process::fork::Section;
use crate::sync::Mutex;
use crate::tensor::{ALIGNMENT, DType, Memory, Region, byte_len};

/// LiteRT writes every dimension of an output, also past the eight that a layout holds.
const SPARE_LAYOUTS: usize = 8;

/// Calls a function and checks its status. With `=> DestroyX`, it appends an out-pointer and
/// returns the handle, which is destroyed on drop.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        check(concat!("LiteRt", stringify!($function)), ($api.$function)($($argument),*))
    };
    ($api:expr, $function:ident($($argument:expr),*) => $destroy:ident) => {
        Owned::create($api.$destroy, |made| call!($api, $function($($argument,)* made)))
    };
}

fn check(name: &'static str, status: Status) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let call = Some(FailedCall { name, code: status.into(), code_name: sys::status_name(status) });
    Err(Fault { backend: BACKEND, call, ..Fault::default() }.into())
}

pub struct Model {
    engine: &'static Engine,
    /// The model and its environment. Compiling is not known to be safe on two threads at once.
    handles: Mutex<(Owned, Owned)>,
    _bytes: Memory,
}

impl Model {
    pub fn create(engine: &'static Engine, original: &[u8], rewrite: &Rewrite) -> Result<Self> {
        let mut bytes = Memory::allocate(rewrite.prefix.len() + original.len())?;
        bytes.write(0, &rewrite.prefix);
        bytes.write(rewrite.prefix.len(), original);
        rewrite.relocations.iter().for_each(|(at, patch)| bytes.write(*at, patch));
        let hidden = &rewrite.hidden_while_loading;
        hidden.iter().for_each(|(at, patch)| bytes.write(*at, &vec![0; patch.len()]));

        let api = &engine.api;
        let options = [
            // Keeps LiteRT from probing for GPU libraries.
            EnvironmentOption::integer(sys::OPTION_ACCELERATORS, sys::ACCELERATOR_CPU.into()),
            EnvironmentOption::integer(sys::OPTION_LOG_SEVERITY, sys::SEVERITY_SILENT),
        ];
        let _no_fork = Section::enter();
        // SAFETY: the model borrows `bytes`, which this struct drops last.
        let handles = stdio::capture(BACKEND, || unsafe {
            let count = options.len() as i32;
            let environment =
                call!(api, CreateEnvironment(count, options.as_ptr()) => DestroyEnvironment)?;
            let (start, len) = (bytes.as_mut_ptr(), bytes.len());
            let model =
                call!(api, CreateModelFromBuffer(environment.raw, start, len) => DestroyModel)?;
            Ok::<_, Error>((model, environment))
        })?;
        hidden.iter().for_each(|(at, patch)| bytes.write(*at, patch));
        Ok(Self { engine, handles: Mutex::new(handles), _bytes: bytes })
    }
}

/// An interpreter: it runs one request at a time, on `threads` threads.
pub struct CompiledModel {
    handle: Owned,
    _options: Owned,
    model: Arc<Model>,
}

impl CompiledModel {
    pub fn create(model: &Arc<Model>, threads: usize) -> Result<Self> {
        let api = &model.engine.api;
        let on_cpu = format!("num_threads = {threads}\n");
        let settings: [(&CStr, &str); _] = [
            // Releases of one ABI know these by either name, and ignore the other in silence.
            (c"xnnpack", &on_cpu),
            (c"cpu_options", &on_cpu),
            // Collects error messages rather than printing them.
            (c"runtime_options_string", "error_reporter_mode = 2\n"),
        ];
        let _no_fork = Section::enter();
        let parents = model.handles.lock();
        // XNNPACK announces itself on stderr, whatever the log level.
        // SAFETY: the parents are live and locked; the options take over each opaque option.
        stdio::capture(BACKEND, || unsafe {
            let options = call!(api, CreateOptions() => DestroyOptions)?;
            call!(api, SetOptionsHardwareAccelerators(options.raw, sys::ACCELERATOR_CPU))?;
            for (name, toml) in settings {
                let payload = CString::new(toml).expect("no NUL").into_raw().cast();
                let mut opaque = null_mut();
                call!(api, CreateOpaqueOptions(name.as_ptr(), payload, free_payload, &mut opaque))?;
                call!(api, AddOpaqueOptions(options.raw, opaque))?;
            }
            let (source, environment) = (parents.0.raw, parents.1.raw);
            let handle = call!(api, CreateCompiledModel(environment, source, options.raw) => DestroyCompiledModel)?;
            Ok(Self { handle, _options: options, model: model.clone() })
        })
    }

    pub fn resize(&mut self, input: usize, layout: &Layout) -> Result<()> {
        let (api, dims) = (&self.model.engine.api, layout.dimensions());
        // SAFETY: `dims` has the length given with it.
        let result = unsafe {
            call!(
                api,
                CompiledModelResizeInputTensorNonStrict(
                    self.handle.raw,
                    0,
                    input,
                    dims.as_ptr(),
                    dims.len()
                )
            )
        };
        self.explain(result)
    }

    /// With `allocate`, operators are prepared first, and those that cannot work say so.
    pub fn output_layouts(&mut self, count: usize, allocate: bool) -> Result<Vec<Layout>> {
        let mut layouts = vec![Layout::default(); count + SPARE_LAYOUTS];
        let result = self.read_layouts(&mut layouts, allocate);
        layouts.truncate(count);
        self.explain(result).map(|()| layouts)
    }

    /// Fills all but the spare ones.
    fn read_layouts(&self, layouts: &mut [Layout], allocate: bool) -> Result<()> {
        let (api, count) = (&self.model.engine.api, layouts.len() - SPARE_LAYOUTS);
        // SAFETY: there is room for `count` layouts.
        unsafe {
            call!(
                api,
                GetCompiledModelOutputTensorLayouts(
                    self.handle.raw,
                    0,
                    count,
                    layouts.as_mut_ptr(),
                    allocate
                )
            )
        }?;
        if layouts[..count].iter().any(|layout| layout.rank() > sys::MAX_RANK) {
            return Err(Error::Unsupported(format!("an output has over {} axes", sys::MAX_RANK)));
        }
        Ok(())
    }

    pub fn buffer(&self, dtype: DType, layout: Layout, len: usize) -> Result<Buffer> {
        self.buffer_over(dtype, layout, Memory::for_request(len.max(1))?)
    }

    /// `None` for a region that LiteRT cannot use in place.
    pub fn buffer_in(&self, dtype: DType, layout: Layout, region: Arc<Region>) -> Option<Buffer> {
        let is_aligned = region.address().is_multiple_of(ALIGNMENT);
        is_aligned.then(|| self.buffer_over(dtype, layout, Memory::within(region)).ok())?
    }

    fn buffer_over(&self, dtype: DType, layout: Layout, mut memory: Memory) -> Result<Buffer> {
        let (api, tensor_type) = (&self.model.engine.api, RankedType::new(dtype, layout));
        // SAFETY: the memory is aligned, has slack, and outlives the handle.
        let handle = unsafe {
            call!(api, CreateTensorBufferFromHostMemory(
                &tensor_type, memory.as_mut_ptr(), memory.len(), None
            ) => DestroyTensorBuffer)
        }?;
        Ok(Buffer { handle, dtype, memory })
    }

    pub fn run(&mut self, inputs: &[&Buffer], outputs: &mut [Buffer]) -> Result<()> {
        type Handles = SmallVec<Handle, 8>;
        let inputs: Handles = inputs.iter().map(|buffer| buffer.handle.raw).collect();
        let layouts =
            std::iter::repeat_n(Layout::default(), outputs.len() + SPARE_LAYOUTS).collect();
        let mut guard = OverflowGuard { model: self, outputs, layouts };
        let api = &self.model.engine.api;
        let outputs: Handles = outputs.iter().map(|buffer| buffer.handle.raw).collect();
        // SAFETY: the buffers are live, and the guard sees to their sizes. It is called only
        // during a run, and each run sets its own.
        let result = unsafe {
            let (model, guard) = (self.handle.raw, (&raw mut guard).cast());
            call!(api, SetCompiledModelCancellationFunction(model, guard, would_overflow)).and_then(
                |()| {
                    call!(
                        api,
                        RunCompiledModel(
                            model,
                            0,
                            inputs.len(),
                            inputs.as_ptr(),
                            outputs.len(),
                            outputs.as_ptr()
                        )
                    )
                },
            )
        };
        drop(guard);
        self.explain(result)
    }

    /// Adds to an error the messages that the interpreter has collected.
    fn explain(&mut self, result: Result<()>) -> Result<()> {
        let Err(Error::Device(mut fault)) = result else { return result };
        let (api, mut text) = (&self.model.engine.api, null_mut());
        // SAFETY: the text is null or ours to free.
        let messages = unsafe {
            (api.CompiledModelGetErrorMessages)(self.handle.raw, &mut text);
            (api.CompiledModelClearErrors)(self.handle.raw);
            let messages = c_text(text);
            libc::free(text.cast());
            messages
        };
        log::write(BACKEND, Level::Debug, &messages);
        fault.log = messages.lines().filter(|line| !line.is_empty()).map(Into::into).collect();
        Err(Error::Device(fault))
    }
}

pub struct Buffer {
    handle: Owned,
    dtype: DType,
    pub memory: Memory,
}

/// Stops a run before an output outgrows its buffer. LiteRT's own check looks at the wrong
/// operators once XNNPACK has taken some over, and the heap is overwritten.
struct OverflowGuard<'a> {
    model: &'a CompiledModel,
    outputs: &'a [Buffer],
    layouts: SmallVec<Layout, 16>,
}

/// LiteRT asks between sizing an operator's result and running the operator.
unsafe extern "C" fn would_overflow(guard: *mut c_void) -> bool {
    // SAFETY: `run` passes its guard, and does not use it meanwhile.
    let OverflowGuard { model, outputs, layouts } = unsafe { &mut *guard.cast() };
    let fits = |(buffer, layout): (&Buffer, &Layout)| {
        byte_len(buffer.dtype, &layout.shape()).is_ok_and(|len| len <= buffer.memory.len())
    };
    model.read_layouts(layouts, false).is_err() || !outputs.iter().zip(layouts.iter()).all(fits)
}

unsafe extern "C" fn free_payload(payload: *mut c_void) {
    // SAFETY: every payload comes from `CString::into_raw`.
    drop(unsafe { CString::from_raw(payload.cast()) });
}
