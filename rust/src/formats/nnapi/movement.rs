//! The operations that pick and place elements.

use super::codes;
use super::operations::Node;
use crate::formats::{UNFIT, require};
use crate::graph::{Padding, Refusable, Term, Value};
use crate::tensor::{DType, Shape};

impl<'b> Node<'_, 'b> {
    /// For an operation whose sizes are inputs of the model.
    fn declared_shape(&self) -> Refusable<Shape> {
        Some(self.outputs[0].shape.clone())
            .filter(|shape| !shape.is_empty())
            .ok_or_else(|| "its sizes are known only at run time".into())
    }

    pub fn movement(&self, x: Term<'b>) -> Refusable<Term<'b>> {
        let (shape, rank) = (x.shape(), x.rank());
        let padded = |padding| {
            let amounts = self.sizes(1)?;
            require(amounts.len() == 2 * rank).map(|()| x.pad(padding, amounts.as_chunks().0))
        };
        let is_given = |slot| self.input(slot).map(Term::is_constant);
        Ok(match self.op {
            "RESHAPE" => {
                let sizes = if is_given(1)? {
                    self.numbers(1)?
                } else {
                    self.declared_shape()?.iter().map(|&it| it as f64).collect()
                };
                let left = x.value().count() as f64 / sizes.iter().product::<f64>().abs();
                let sizes: Shape = sizes
                    .iter()
                    .map(|&size| if size == -1.0 { left } else { size } as usize)
                    .collect();
                require(
                    sizes.iter().map(|&size| size as f64).product::<f64>()
                        == x.value().count() as f64,
                )?;
                x.reshape(&sizes)
            }
            "SQUEEZE" => {
                let ones = (0..rank).filter(|&axis| shape[axis] == 1).collect();
                let axes = self.optional(1).map_or(Ok(ones), |_| self.axes(1))?;
                require(axes.iter().all(|&axis| shape[axis] == 1))?;
                x.reshape(
                    &(0..rank)
                        .filter(|axis| !axes.contains(axis))
                        .map(|axis| shape[axis])
                        .collect::<Shape>(),
                )
            }
            "EXPAND_DIMS" => {
                let axis = x.with_rank(rank + 1).axis(self.number(1)? as i64)?;
                x.reshape(&[&shape[..axis], &[1], &shape[axis..]].concat())
            }
            "TRANSPOSE" => {
                let order =
                    self.optional(1).map_or(Ok((0..rank).rev().collect()), |_| self.axes(1))?;
                require(order.len() == rank && (0..rank).all(|axis| order.contains(&axis)))?;
                x.transpose(&order)
            }
            "REVERSE" => x.flip(self.axis(1)?),
            "CONCATENATION" => {
                let last = self.inputs.len() - 1;
                join(
                    (0..last).map(|slot| self.input(slot)).collect::<Refusable<_>>()?,
                    self.axis(last)?,
                )?
            }
            "PACK" => {
                let (axis, shape) = (self.sizes(0)?[0], self.input(1)?.shape());
                let layer = [shape.get(..axis).ok_or(UNFIT)?, &[1], &shape[axis..]].concat();
                let part = |slot| {
                    self.input(slot)
                        .and_then(|it| require(it.shape() == shape).map(|()| it.reshape(&layer)))
                };
                join((1..self.inputs.len()).map(part).collect::<Refusable<_>>()?, axis)?
            }
            "SLICE" => {
                let sizes =
                    if is_given(2)? { self.sizes(2)? } else { self.declared_shape()?.to_vec() };
                require(sizes.len() == rank && *self.input(1)?.shape() == [rank])?;
                (0..rank).try_fold(x, |x, axis| self.slice(x, axis, sizes[axis]))?
            }
            "STRIDED_SLICE" => self.strided_slice(x)?,
            "TILE" if is_given(1)? => {
                let multiples = self.sizes(1)?;
                require(multiples.len() == rank)?;
                x.tile(
                    &shape
                        .iter()
                        .zip(multiples)
                        .map(|(size, times)| size * times)
                        .collect::<Shape>(),
                )
            }
            "TILE" => {
                let tiled = self.declared_shape()?;
                require(
                    tiled.len() == rank
                        && tiled.iter().zip(&shape).all(|(to, from)| to % from == 0),
                )?;
                x.tile(&tiled)
            }
            "PAD" => padded(Padding::Constant(0.0))?,
            "PAD_V2" => {
                let (filler, stored) = (self.number(2)?, self.operands[0]);
                let real = if x.value().is_quantized() {
                    (filler - f64::from(stored.zero_point)) * f64::from(stored.scale)
                } else {
                    filler
                };
                padded(Padding::Constant(real as f32))?
            }
            "MIRROR_PAD" => {
                let (amounts, mirror) = (
                    self.sizes(1)?,
                    if self.flag(2)? { Padding::Symmetric } else { Padding::Reflect },
                );
                require(amounts.len() == 2 * rank)?;
                require(amounts.iter().enumerate().all(|(at, &amount)| amount <= shape[at / 2]))?;
                x.pad_piecewise(mirror, amounts.as_chunks().0)
            }
            "GATHER" => x.gather(self.axis(1)?, self.input(2)?.as_indices(shape[self.axis(1)?])?),
            "EMBEDDING_LOOKUP" => {
                let table = self.input(1)?;
                table.gather(table.axis(0)?, x.as_indices(table.shape()[0])?)
            }
            "CHANNEL_SHUFFLE" => {
                let (groups, axis) = (self.count(1)?, self.axis(2)?);
                require(shape[axis] % groups == 0)?;
                x.take(
                    axis,
                    (0..shape[axis]).map(|at| at % groups * (shape[axis] / groups) + at / groups),
                )
            }
            "FILL" => {
                let sizes =
                    if is_given(0)? { self.sizes(0)? } else { self.declared_shape()?.to_vec() };
                require(codes::is_scalar(self.operands.get(1).ok_or(UNFIT)?.code))?;
                self.input(1)?.tile(&sizes)
            }
            "RANK" => x.builder.add(Value::constant(DType::I32, &[], [rank as f64])),
            _ => self.on_image(x)?,
        })
    }

    /// Its start may be an input of the model.
    fn slice(&self, x: Term<'b>, axis: usize, size: usize) -> Refusable<Term<'b>> {
        let starts = self.input(1)?;
        require(size <= x.shape()[axis])?;
        if !starts.is_constant() {
            return Ok(x.gather(
                axis,
                starts.slice(0, axis, 1, 1) + starts.numbers(&[size], (0..size).map(|i| i as f64)),
            ));
        }
        let start = self.sizes(1)?[axis];
        require(size > 0 && start + size <= x.shape()[axis]).map(|()| x.slice(axis, start, 1, size))
    }

    fn strided_slice(&self, mut x: Term<'b>) -> Refusable<Term<'b>> {
        let [begins, ends, strides] = [self.numbers(1)?, self.numbers(2)?, self.numbers(3)?];
        require(
            [&begins, &ends, &strides].iter().all(|list| list.len() == x.rank())
                && strides.iter().all(|stride| (1.0..f64::from(i32::MAX)).contains(&stride.abs())),
        )?;
        let mut kept = Shape::new();
        for (axis, size) in x.shape().into_iter().enumerate() {
            let is_masked = |slot| self.number(slot).map(|mask| mask as i64 >> axis & 1 == 1);
            let (size, stride) = (size as i64, strides[axis] as i64);
            let (first, last) = if stride > 0 { (0, size) } else { (-1, size - 1) };
            let bound = |index: f64| {
                (i64::from(index as i32) + if index < 0.0 { size } else { 0 }).clamp(first, last)
            };
            let whole = if stride > 0 { [first, last] } else { [last, first] };
            let begin = if is_masked(4)? { whole[0] } else { bound(begins[axis]) };
            let end = if is_masked(5)? { whole[1] } else { bound(ends[axis]) };
            let count = (end - begin + stride - stride.signum()) / stride;
            require(count > 0 && (count == 1 || !is_masked(6)?))?;
            x = x.slice(axis, begin as usize, stride, count as usize);
            kept.extend((!is_masked(6)?).then_some(count as usize));
        }
        Ok(x.reshape(&kept))
    }
}

fn join(parts: Vec<Term>, axis: usize) -> Refusable<Term> {
    let others = |part: &Term| {
        part.shape()
            .into_iter()
            .enumerate()
            .map(|(i, size)| if i == axis { 0 } else { size })
            .collect::<Shape>()
    };
    require(
        parts.first().is_some_and(|first| parts.iter().all(|part| others(part) == others(first))),
    )?;
    Ok(Term::concat(&parts, axis))
}
