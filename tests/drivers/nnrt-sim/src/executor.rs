//! Running a compilation.

use std::ffi::{CString, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use driver_control::{Life, numbers};
use npuasync::tensor::{Shape, TensorRef};

use crate::compilation::{Compilation, Settings};
use crate::descriptor::{self, Description, Descriptor, NHWC};
use crate::engine::{IS_INSTANT, Prepared};
use crate::tensor::Tensor;
use crate::{
    Api, Handle, INVALID_PARAMETER, OPERATION_FORBIDDEN, Object, Outcome, UNAVAILABLE_DEVICE,
    destroy, ensure, export, lend, register, valid,
};

struct Executor {
    settings: Settings,
    prepared: Arc<Prepared>,
    has_run: AtomicBool,
    life: Life,
}

impl Object for Executor {
    const KIND: &str = "executor";
}

fn describe(prepared: &Prepared, index: Option<&u32>) -> Outcome<Description> {
    let index = *index.ok_or(INVALID_PARAMETER)?;
    let operand = &prepared.graph.tensors[index as usize];
    let name = CString::new(format!("Tensor: {index}")).unwrap();
    Ok(Description {
        name,
        data_type: operand.data_type,
        format: NHWC,
        shape: operand.shape.clone(),
    })
}

impl Executor {
    /// Whatever the driver refuses, the runtime reports as an unavailable device.
    fn run(&self, inputs: &[Handle], outputs: &[Handle]) -> Outcome {
        let graph = &self.prepared.graph;
        valid((inputs.len(), outputs.len()) == (graph.inputs.len(), graph.outputs.len()))?;
        let shapes = self.prepared.output_shapes.try_lock();
        Api::contract(shapes.is_some(), "the runs of one compilation take turns")?;
        if *IS_INSTANT && self.has_run.swap(true, Relaxed) {
            return Ok(());
        }
        ensure(self.life.goes_on(), UNAVAILABLE_DEVICE)?;
        let (is_idle, extra_rows) = {
            let numbers = numbers();
            (numbers.get("idle") != 0, numbers.get("extra_row") as i32)
        };
        if is_idle && let Some(cache) = self.settings.cache()? {
            valid(cache.restore()?.is_some())?;
        }
        let take = |(&handle, &index): (&Handle, &u32)| {
            let (tensor, declared) = (Api::get::<Tensor>(handle)?, &graph.tensors[index as usize]);
            Api::contract(
                unsafe { libc::fcntl(tensor.fd, libc::F_GETFD) } >= 0,
                "a tensor's file stays open",
            )?;
            let given = descriptor::copy(tensor.descriptor)?;
            ensure(
                given.format != 0
                    && given.data_type == declared.data_type
                    && given.byte_len()? <= tensor.len,
                UNAVAILABLE_DEVICE,
            )?;
            Ok((tensor, given, declared))
        };
        let [inputs, outputs] =
            [(inputs, &graph.inputs), (outputs, &graph.outputs)].map(|(handles, indices)| {
                handles.iter().zip(indices).map(take).collect::<Outcome<Vec<_>>>()
            });
        let (inputs, outputs) = (inputs?, outputs?);
        for (side, tensors) in [("input", &inputs), ("output", &outputs)] {
            for (index, (tensor, ..)) in tensors.iter().enumerate() {
                let mut numbers = numbers();
                numbers.set(&format!("{side}.{index}"), driver_control::file_of(tensor.fd));
                ensure(
                    numbers.get("own_memory") == 0 || tensor.is_the_drivers(),
                    UNAVAILABLE_DEVICE,
                )?;
            }
        }
        let mut sizes: Vec<Shape> = Vec::new();
        for (_, given, declared) in &inputs {
            let fits =
                |(&ours, &theirs): (&i32, &i32)| ours > 0 && (theirs == -1 || ours == theirs);
            Api::contract(
                given.shape.len() == declared.shape.len()
                    && given.shape.iter().zip(&declared.shape).all(fits),
                "an input has the model's shape",
            )?;
            sizes.push(given.shape.iter().map(|&size| size as usize).collect());
        }
        let views: Vec<TensorRef> = (inputs.iter().zip(&sizes))
            .map(|((tensor, given, declared), shape)| TensorRef {
                dtype: declared.dtype().unwrap(),
                shape,
                bytes: unsafe {
                    std::slice::from_raw_parts(tensor.start(), given.byte_len().unwrap())
                },
            })
            .collect();
        let mut shapes = shapes.unwrap();
        for (index, (made, (tensor, ..))) in
            self.prepared.run(&views)?.iter().zip(&outputs).enumerate()
        {
            let TensorRef { shape, bytes, .. } = made.view();
            ensure(bytes.len() <= tensor.len, UNAVAILABLE_DEVICE)?;
            unsafe { tensor.start().copy_from(bytes.as_ptr(), bytes.len()) };
            shapes[index] = shape.iter().map(|&size| size as i32).collect();
            *shapes[index].first_mut().ok_or(INVALID_PARAMETER)? += extra_rows;
            Api::get::<Descriptor>(tensor.descriptor)?
                .description
                .lock()
                .shape
                .clone_from(&shapes[index]);
        }
        Ok(())
    }
}

fn prepared(executor: Handle) -> Outcome<Arc<Prepared>> {
    Ok(Api::get::<Executor>(executor)?.prepared.clone())
}

export! {
    fn Executor_Construct(compilation: Handle) -> Handle {
        let settings = Api::get::<Compilation>(compilation)?.0.lock().clone();
        let prepared = settings.cache().and(settings.prepared.clone().ok_or(INVALID_PARAMETER))?;
        Ok(register(Executor { settings, prepared, has_run: false.into(), life: Life::now() }))
    }

    fn Executor_Destroy(place: *mut Handle) {
        unsafe { destroy::<Executor>(place) }
    }

    fn Executor_GetInputCount(executor: Handle, count: *mut usize) {
        unsafe { Api::give(count, prepared(executor)?.graph.inputs.len()) }
    }

    fn Executor_GetOutputCount(executor: Handle, count: *mut usize) {
        unsafe { Api::give(count, prepared(executor)?.graph.outputs.len()) }
    }

    fn Executor_CreateInputTensorDesc(executor: Handle, index: usize) -> Handle {
        let prepared = prepared(executor)?;
        Ok(register(Descriptor { description: describe(&prepared, prepared.graph.inputs.get(index))?.into(), is_borrowed: false }))
    }

    fn Executor_CreateOutputTensorDesc(executor: Handle, index: usize) -> Handle {
        let prepared = prepared(executor)?;
        let mut description = describe(&prepared, prepared.graph.outputs.get(index))?;
        description.shape.clone_from(&Api::alone(&prepared.output_shapes)?[index]);
        Ok(register(Descriptor { description: description.into(), is_borrowed: false }))
    }

    fn Executor_GetOutputShape(executor: Handle, index: u32, shape: *mut *const i32, rank: *mut u32) {
        let prepared = prepared(executor)?;
        let shapes = Api::alone(&prepared.output_shapes)?;
        let sizes = shapes.get(index as usize).ok_or(INVALID_PARAMETER)?;
        unsafe { lend(shape, sizes.as_ptr()).and_then(|()| Api::give(rank, sizes.len() as u32)) }
    }

    fn Executor_GetInputDimRange(executor: Handle, _index: usize, _least: *mut c_void, _most: *mut c_void, _rank: *mut usize) {
        prepared(executor).and(Err(OPERATION_FORBIDDEN))
    }

    fn Executor_RunSync(executor: Handle, inputs: *const Handle, reads: usize, outputs: *const Handle, makes: usize) {
        unsafe { Api::get::<Executor>(executor)?.run(Api::list(inputs, reads)?, Api::list(outputs, makes)?) }
    }

    fn Executor_RunAsync(executor: Handle, _inputs: *const Handle, _reads: usize, _outputs: *const Handle, _makes: usize, _timeout: i32, _data: *mut c_void) {
        prepared(executor).and(Err(OPERATION_FORBIDDEN))
    }

    fn Executor_SetOnRunDone(executor: Handle, _callback: *const c_void) {
        prepared(executor).and(Err(OPERATION_FORBIDDEN))
    }

    fn Executor_SetOnServiceDied(executor: Handle, _callback: *const c_void) {
        prepared(executor).and(Err(OPERATION_FORBIDDEN))
    }
}
