//! Executables that run one after another, passing values by name.

use std::collections::HashMap;
use std::sync::Arc;

use crate::backends::{Executable, Load};
use crate::error::{Error, Result};
use crate::tensor::{Shape, Tensor, TensorRef, TensorSpec, Tensors};

/// Values are numbered in the order in which they appear: the inputs, then each link's outputs.
pub struct Chain {
    values: Vec<TensorSpec>,
    numbers: HashMap<String, usize>,
    input_count: usize,
    links: Vec<Link>,
    outputs: Vec<TensorSpec>,
    output_numbers: Vec<usize>,
}

struct Link {
    executable: Arc<dyn Executable>,
    reads: Vec<usize>,
    /// For each output, the shape that it has in the model, if the executable's is another.
    reshapes: Vec<Option<Shape>>,
}

impl Chain {
    pub fn new(inputs: Vec<TensorSpec>) -> Self {
        let numbers = inputs.iter().enumerate().map(|(i, spec)| (spec.name.clone(), i)).collect();
        Self {
            input_count: inputs.len(),
            values: inputs,
            numbers,
            links: Vec::new(),
            outputs: Vec::new(),
            output_numbers: Vec::new(),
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
        executable: Arc<dyn Executable>,
        reads: &[TensorSpec],
        makes: Vec<TensorSpec>,
    ) -> Result<()> {
        if (reads.len(), makes.len()) != (executable.inputs().len(), executable.outputs().len()) {
            return Err(Error::Model(
                "a part of the model has other inputs or outputs than it should".into(),
            ));
        }
        let reads = reads.iter().map(|spec| self.number(&spec.name)).collect::<Result<_>>()?;
        let reshape = |(ours, theirs): (&TensorSpec, &TensorSpec)| {
            ours.fixed_shape().filter(|_| ours.shape != theirs.shape)
        };
        let reshapes = makes.iter().zip(executable.outputs()).map(reshape).collect();
        self.links.push(Link { executable, reads, reshapes });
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
}

impl Executable for Chain {
    fn inputs(&self) -> &[TensorSpec] {
        &self.values[..self.input_count]
    }

    fn outputs(&self) -> &[TensorSpec] {
        &self.outputs
    }

    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let mut made: Vec<Tensor> = Vec::with_capacity(self.values.len() - self.input_count);
        for link in &self.links {
            let read = |&number: &usize| match number.checked_sub(self.input_count) {
                Some(index) => made[index].view(),
                None => inputs[number],
            };
            let outputs =
                link.executable.execute(&link.reads.iter().map(read).collect::<Vec<_>>(), load)?;
            for (output, shape) in outputs.into_iter().zip(&link.reshapes) {
                made.push(match shape {
                    Some(shape) => output.reshape(shape)?,
                    None => output,
                });
            }
        }
        let mut made: Vec<Option<Tensor>> = made.into_iter().map(Some).collect();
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
