//! Executables that run one after another, passing values by name.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::backends::{Allocator, Executable, Load};
use crate::error::{Error, Result};
use crate::sync::Mutex;
use crate::tensor::{Buffer, Region, Shape, Tensor, TensorRef, TensorSpec, Tensors, byte_len};
use crate::trace;

/// Values are numbered in the order in which they appear: the inputs, then each link's outputs.
pub struct Chain {
    values: Vec<TensorSpec>,
    numbers: HashMap<String, usize>,
    input_count: usize,
    links: Vec<Link>,
    outputs: Vec<TensorSpec>,
    output_numbers: Vec<usize>,
    allocator: &'static dyn Allocator,
    /// For each run at a time, the buffers in which values pass from link to link.
    idle: Mutex<Vec<Vec<Option<Buffer>>>>,
}

struct Link {
    /// Its number in the placement and its device, unless it only gives constants.
    partition: Option<(usize, &'static str)>,
    executable: Arc<dyn Executable>,
    reads: Vec<usize>,
    /// For each output, the shape that it has in the model, if the executable's is another.
    reshapes: Vec<Option<Shape>>,
    fastest_nanos: AtomicU64,
}

impl Link {
    /// With the whole chain's time, an engine would wake its threads for the least of parts.
    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let expected = load.expected.min(Duration::from_nanos(self.fastest_nanos.load(Relaxed)));
        let started = Instant::now();
        let outputs = self.executable.execute(inputs, Load { expected, ..load })?;
        self.fastest_nanos.fetch_min(started.elapsed().as_nanos() as u64, Relaxed);
        Ok(outputs)
    }
}

impl Chain {
    pub fn new(inputs: Vec<TensorSpec>, allocator: &'static dyn Allocator) -> Self {
        let numbers = inputs.iter().enumerate().map(|(i, spec)| (spec.name.clone(), i)).collect();
        Self {
            input_count: inputs.len(),
            values: inputs,
            numbers,
            links: Vec::new(),
            outputs: Vec::new(),
            output_numbers: Vec::new(),
            allocator,
            idle: Mutex::default(),
        }
    }

    pub fn value(&self, name: &str) -> Option<&TensorSpec> {
        self.numbers.get(name).map(|&number| &self.values[number])
    }

    fn number(&self, name: &str) -> Result<usize> {
        let missing =
            || Error::Model(format!("the model uses {name:?}, which no earlier node makes"));
        self.numbers.get(name).copied().ok_or_else(missing)
    }

    /// `reads` and `makes` are in the order of the executable's inputs and outputs.
    pub fn push(
        &mut self,
        device: Option<&'static str>,
        executable: Arc<dyn Executable>,
        reads: &[TensorSpec],
        makes: Vec<TensorSpec>,
    ) -> Result<()> {
        if (reads.len(), makes.len()) != (executable.inputs().len(), executable.outputs().len()) {
            return Err(Error::Model(
                "a part of the model has other inputs or outputs than it should".into(),
            ));
        }
        let numbers: Vec<usize> =
            reads.iter().map(|spec| self.number(&spec.name)).collect::<Result<_>>()?;
        // A reader may know the shape that a CPU engine did not.
        for (&number, spec) in numbers.iter().zip(reads).filter(|(it, _)| **it >= self.input_count)
        {
            if self.values[number].shape.is_none() {
                self.values[number].shape.clone_from(&spec.shape);
            }
        }
        let reshape = |(ours, theirs): (&TensorSpec, &TensorSpec)| {
            ours.fixed_shape().filter(|_| ours.shape != theirs.shape)
        };
        let reshapes = makes.iter().zip(executable.outputs()).map(reshape).collect();
        let number = 1 + self.links.iter().filter(|link| link.partition.is_some()).count();
        let partition = device.map(|device| (number, device));
        let fastest_nanos = u64::MAX.into();
        self.links.push(Link { partition, executable, reads: numbers, reshapes, fastest_nanos });
        for spec in makes {
            self.numbers.insert(spec.name.clone(), self.values.len());
            self.values.push(spec);
        }
        Ok(())
    }

    pub fn expose(&mut self, name: &str) -> Result<()> {
        let number = self.number(name)?;
        self.outputs.push(self.values[number].clone());
        self.output_numbers.push(number);
        Ok(())
    }

    /// For each value that a link makes. An output has none, as it outlives the run.
    fn take_buffers(&self) -> Result<Vec<Option<Buffer>>> {
        if self.links.len() < 2 {
            return Ok(Vec::new());
        } else if let Some(idle) = self.idle.lock().pop() {
            return Ok(idle);
        }
        let buffer = |(number, spec): (usize, &TensorSpec)| {
            let shape = spec.fixed_shape().filter(|_| !self.output_numbers.contains(&number));
            let Some(shape) = shape else { return Ok(None) };
            let len = byte_len(spec.dtype, &shape)?;
            let region = self.allocator.allocate(len).unwrap_or_else(|| Region::private(len))?;
            Ok(Some(Buffer { region, dtype: spec.dtype, shape }))
        };
        self.values.iter().enumerate().skip(self.input_count).map(buffer).collect()
    }

    fn run_links(
        &self,
        inputs: &[TensorRef],
        load: Load,
        buffers: &[Option<Buffer>],
    ) -> Result<Vec<Tensor>> {
        let mut made: Vec<Tensor> = Vec::with_capacity(self.values.len() - self.input_count);
        for link in &self.links {
            let read = |&number: &usize| match number.checked_sub(self.input_count) {
                Some(index) => made[index].view(),
                None => inputs[number],
            };
            let out = buffers.get(made.len()..made.len() + link.reshapes.len()).unwrap_or_default();
            let reads: Vec<TensorRef> = link.reads.iter().map(read).collect();
            let name = || {
                link.partition.map_or("constants".into(), |(n, device)| format!("{n}: {device}"))
            };
            let outputs =
                trace::span("partition", name, || link.execute(&reads, Load { out, ..load }))?;
            for (output, shape) in outputs.into_iter().zip(&link.reshapes) {
                made.push(match shape {
                    Some(shape) => output.reshape(shape)?,
                    None => output,
                });
            }
        }
        Ok(made)
    }
}

impl Executable for Chain {
    fn inputs(&self) -> &[TensorSpec] {
        &self.values[..self.input_count]
    }

    fn outputs(&self) -> &[TensorSpec] {
        &self.outputs
    }

    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let pooled = self.take_buffers()?;
        let mut buffers = Cow::Borrowed(&pooled[..]);
        for (&number, given) in self.output_numbers.iter().zip(load.out) {
            // Of a value that is listed twice, the last listing is the one that is not copied.
            if let Some(index) = number.checked_sub(self.input_count) {
                buffers.to_mut().resize(self.values.len() - self.input_count, None);
                buffers.to_mut()[index].clone_from(given);
            }
        }
        let made = self.run_links(inputs, load, &buffers);
        if !pooled.is_empty() {
            self.idle.lock().push(pooled);
        }
        let mut made: Vec<Option<Tensor>> = made?.into_iter().map(Some).collect();
        let mut outputs = Tensors::new();
        for (position, &number) in self.output_numbers.iter().enumerate() {
            let Some(index) = number.checked_sub(self.input_count) else {
                outputs.push(inputs[number].to_tensor()?);
                continue;
            };
            let is_listed_again = self.output_numbers[position + 1..].contains(&number);
            let tensor = &mut made[index];
            outputs.push(match tensor.as_ref().filter(|_| is_listed_again) {
                Some(shared) => shared.view().to_tensor()?,
                None => tensor.take().expect("this is its last listing"),
            });
        }
        Ok(outputs)
    }

    fn rest(&self) {
        self.links.iter().for_each(|link| link.executable.rest());
    }
}
