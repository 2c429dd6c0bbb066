//! Operators that pick and place elements.

use super::node::{Node, Translation};
use crate::graph::{Op, Padding, Refusable, Term, Value};
use crate::tensor::DType;

impl<'b> Node<'_, 'b> {
    pub fn movement(&self) -> Translation<'b> {
        let (x, shape) = (self.x()?, self.x()?.shape());
        let result = match self.op() {
            "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" => x.reshape(&self.shape()?),
            "Expand" | "Tile" => x.tile(&self.shape()?),
            "Transpose" => {
                let order =
                    self.ints("perm").unwrap_or_else(|| (0..x.rank() as i64).rev().collect());
                x.transpose(
                    &order.into_iter().map(|axis| x.axis(axis)).collect::<Refusable<Vec<_>>>()?,
                )
            }
            "Concat" => {
                let parts: Vec<Term> =
                    (0..self.inputs.len()).filter_map(|i| self.optional(i)).collect();
                Term::concat(&parts, self.axis(0)?)
            }
            "Split" => {
                let axis = self.axis(0)?;
                let size = |output: &Option<Value>| output.as_ref()?.shape.get(axis).copied();
                let sizes: Option<Vec<usize>> = self.outputs.iter().map(size).collect();
                return Ok(Some(x.split(axis, sizes.ok_or("the size of a piece is unknown")?)));
            }
            "Slice" => self.slice(x)?,
            "Pad" => self.pad(x)?,
            "Gather" => {
                let axis = self.axis(0)?;
                x.gather(axis, self.input(1)?.as_indices(shape[axis])?)
            }
            "GatherElements" => {
                let axis = self.axis(0)?;
                let indices = self.input(1)?.as_indices(shape[axis])?;
                x.moved(Op::GatherElements { axis }, &[indices], &indices.shape())
            }
            "GatherND" if !self.flag("batch_dims") => x.gather_nd(self.input(1)?)?,
            "DepthToSpace" | "SpaceToDepth" => {
                let block = self.int("blocksize", 1) as usize;
                // Swaps the two factors of the channel index, of which `first` is the size of one.
                let swap = |x: Term<'b>, first: usize| {
                    let count = x.shape()[3];
                    let source = |channel| channel % first * (count / first) + channel / first;
                    if self.text("mode", "DCR") == "DCR" {
                        x
                    } else {
                        x.take(3, (0..count).map(source))
                    }
                };
                x.along(1, |image| match self.op() {
                    "DepthToSpace" => swap(image, shape[1] / (block * block)).depth_to_space(block),
                    _ => swap(image.space_to_depth(block), block * block),
                })
            }
            "Trilu" => {
                let offset = self.constant(1)?.map_or(0, |k| k[0] as i64);
                let (size, upper) = (&shape[x.rank() - 2..], self.int("upper", 1) != 0);
                let is_kept = |at: usize| {
                    let diagonal = (at % size[1]) as i64 - (at / size[1]) as i64;
                    f64::from(if upper { diagonal >= offset } else { diagonal <= offset })
                };
                let mask = Value::constant(DType::Bool, size, (0..size[0] * size[1]).map(is_kept));
                x.builder.add(mask).select(x, x.number(0.0))
            }
            "OneHot" if x.value().is_plain_integer() => {
                let output = self.output()?;
                let axis = self.int("axis", -1).rem_euclid(output.shape.len() as i64) as usize;
                let values = self.constant(2)?.ok_or("it has no values")?;
                let value =
                    |i: usize| x.builder.add(Value::constant(output.dtype, &[], [values[i]]));
                let depth = output.shape[axis];
                x.as_indices(depth)?.one_hot(axis, depth).select(value(1), value(0))
            }
            _ => return Ok(None),
        };
        Ok(Some(vec![result]))
    }

    fn slice(&self, mut x: Term<'b>) -> Refusable<Term<'b>> {
        let starts = self.list("starts", 1)?.ok_or("it has no starts")?;
        let steps = self.list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
        for ((axis, start), step) in self.axes(3, starts.len())?.into_iter().zip(starts).zip(steps)
        {
            let size = x.shape()[axis] as i64;
            let start = if start < 0 { start.saturating_add(size) } else { start };
            x = x.slice(axis, start.clamp(0, size - 1) as usize, step, self.shape()?[axis]);
        }
        Ok(x)
    }

    fn pad(&self, mut x: Term<'b>) -> Refusable<Term<'b>> {
        let pads = self.list("pads", 1)?.ok_or("it has no pads")?;
        let mut amounts = vec![[0, 0]; x.rank()];
        for (i, axis) in self.axes(3, x.rank())?.into_iter().enumerate() {
            let ends = [pads[i], pads[i + pads.len() / 2]];
            // A negative amount cuts.
            let [front, back] = ends.map(|amount| amount.min(0).unsigned_abs() as usize);
            let left = x.shape()[axis].checked_sub(front + back).filter(|&left| left > 0);
            x = x.slice(axis, front, 1, left.ok_or("it cuts everything away")?);
            amounts[axis] = ends.map(|amount| amount.max(0) as usize);
        }
        let padding = match self.text("mode", "constant") {
            "constant" => Padding::Constant(
                x.narrowed(self.constant(2)?.map_or(self.real("value", 0.0), |it| it[0]))?,
            ),
            "edge" => Padding::Edge,
            "reflect" => Padding::Reflect,
            _ => Padding::Wrap,
        };
        Ok(match amounts[..] {
            [none @ [0, 0], [0, 0], rows, columns] => {
                x.along(1, |image| image.pad(padding, &[none, rows, columns, none]))
            }
            _ => x.pad(padding, &amounts),
        })
    }
}
