//! Requests become the inputs of one run, and its outputs become theirs.

use std::ops::Range;

use super::axes::Role;
use super::{Batcher, Extent};
use crate::error::{Error, Result};
use crate::tensor::{Corner, Tensor, TensorRef, Tensors, show_shape};

pub struct Merged<'a> {
    batcher: &'a Batcher,
    frame: Extent,
    inputs: Vec<Tensor>,
    rows: usize,
}

fn corner(role: &Role, row: usize) -> Corner {
    role.batch().map(|axis| (axis, row))
}

impl<'a> Merged<'a> {
    pub fn new(batcher: &'a Batcher, frame: Extent) -> Self {
        Self { batcher, frame, inputs: Vec::new(), rows: 0 }
    }

    /// Adds `rows` of a request whose extent is `own`, and returns the row at which they begin.
    /// The inputs that have no batch axis are the first request's.
    pub fn push(
        &mut self,
        inputs: &[TensorRef],
        own: &Extent,
        rows: Range<usize>,
    ) -> Result<usize> {
        let Batcher { axes, fills, .. } = self.batcher;
        let (is_first, extent) = (self.inputs.is_empty(), own.with_rows(rows.len()));
        for (index, (role, &input)) in axes.inputs.iter().zip(inputs).enumerate() {
            if is_first {
                let mut merged =
                    Tensor::blank(input.dtype, &role.shape_at(input.shape, &self.frame))?;
                if axes.lengths > 0 || rows.is_empty() {
                    merged.fill(&fills[index]);
                }
                self.inputs.push(merged);
            }
            if is_first || role.batch_axis.is_some() {
                let (at, start) = (corner(role, self.rows), corner(role, rows.start));
                self.inputs[index].write_block(
                    at,
                    input,
                    start,
                    &role.shape_at(input.shape, &extent),
                );
            }
        }
        self.rows += rows.len();
        Ok(self.rows - rows.len())
    }

    /// Spare rows repeat the first, which is valid as zeros need not be.
    pub fn finish(&mut self) -> Result<Vec<TensorRef<'_>>> {
        let one_row = self.frame.with_rows(1);
        for (role, merged) in self.batcher.axes.inputs.iter().zip(&mut self.inputs) {
            if role.batch_axis.is_some() && self.rows < self.frame.rows {
                let sizes = role.shape_at(merged.view().shape, &one_row);
                let mut first = Tensor::blank(merged.view().dtype, &sizes)?;
                first.write_block(None, merged.view(), None, &sizes);
                for row in self.rows..self.frame.rows {
                    merged.write_block(corner(role, row), first.view(), None, &sizes);
                }
            }
        }
        Ok(self.inputs.iter().map(Tensor::view).collect())
    }

    /// Refuses outputs whose shapes are not as the study found.
    pub fn check(&self, outputs: &[Tensor]) -> Result<()> {
        for (index, (role, output)) in self.batcher.axes.outputs.iter().zip(outputs).enumerate() {
            let shape = output.view().shape;
            if role.batch().is_some_and(|axis| axis >= shape.len())
                || *role.shape_at(shape, &self.frame) != *shape
            {
                return Err(self.misshapen(index, shape));
            }
        }
        Ok(())
    }

    /// Writes the rows that begin at `at` into a request's outputs, as its `rows`. These are made
    /// if `own_outputs` is empty.
    pub fn hand_out(
        &self,
        outputs: &[Tensor],
        at: usize,
        (own, rows): (&Extent, Range<usize>),
        own_outputs: &mut Tensors,
    ) -> Result<()> {
        let extent = own.with_rows(rows.len());
        for (index, (role, output)) in self.batcher.axes.outputs.iter().zip(outputs).enumerate() {
            let (output, whole) = (output.view(), role.shape_at(output.view().shape, own));
            if own_outputs.len() == index {
                own_outputs.push(Tensor::blank(output.dtype, &whole)?);
            } else if *own_outputs[index].view().shape != *whole {
                return Err(self.misshapen(index, output.shape));
            }
            let sizes = role.shape_at(output.shape, &extent);
            own_outputs[index].write_block(
                corner(role, rows.start),
                output,
                corner(role, at),
                &sizes,
            );
        }
        Ok(())
    }

    fn misshapen(&self, output: usize, shape: &[usize]) -> Error {
        let (name, shape) = (&self.batcher.declared.outputs[output].name, show_shape(shape));
        Error::Unsupported(format!(
            "output {name:?} has the shape {shape}, which does not follow from the rows and \
             lengths of the inputs; compile the model without `batching` and `pad`"
        ))
    }
}
