//! Terms that pick and place elements. Reshapes and transposes of constants happen at once.

use super::{Binary, Op, Padding, Refusable, Span, Term, Value};
use crate::tensor::{DType, Shape};

impl<'b> Term<'b> {
    /// A node whose output is stored as this term is.
    pub fn moved(self, op: Op, others: &[Self], shape: &[usize]) -> Self {
        let has_axis = self.value().quantization.is_some_and(|stored| stored.axis.is_some());
        let source = if has_axis { self.cast(DType::F32) } else { self };
        self.builder.node(op, &[&[source], others].concat(), source.value().shaped(shape))
    }

    /// For an operator that moves elements in some of its forms.
    pub(super) fn apply(self, op: Op, shape: &[usize]) -> Self {
        if op.moves() { self.moved(op, &[], shape) } else { self.compute(op, &[], shape) }
    }

    pub fn reshape(self, shape: &[usize]) -> Self {
        let value = self.value();
        if *value.shape == *shape {
            return self;
        }
        match value.reshaped(shape) {
            Some(constant) => self.builder.add(constant),
            None => self.moved(Op::Reshape, &[], shape),
        }
    }

    /// Adds leading axes of size 1.
    pub fn with_rank(self, rank: usize) -> Self {
        self.reshape(&[&vec![1; rank.saturating_sub(self.rank())], &self.shape()[..]].concat())
    }

    pub fn transpose(self, order: &[usize]) -> Self {
        let value = self.value();
        let shape: Shape = order.iter().map(|&axis| value.shape[axis]).collect();
        if order.is_sorted() {
            return self;
        }
        match value.transposed(order) {
            Some(constant) => self.builder.add(constant),
            None => self.moved(Op::Transpose(order.to_vec()), &[], &shape),
        }
    }

    pub fn move_axis(self, from: usize, to: usize) -> Self {
        let mut order: Vec<usize> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transpose(&order)
    }

    /// Applies to `axis` what `act` does to the last one.
    pub fn along(self, axis: usize, act: impl FnOnce(Self) -> Self) -> Self {
        let last = self.rank() - 1;
        act(self.move_axis(axis, last)).move_axis(last, axis)
    }

    /// Takes `count` elements of `axis`, from `start` on. The stride may be negative.
    pub fn slice(self, axis: usize, start: usize, stride: i64, count: usize) -> Self {
        let mut shape = self.shape();
        if stride == 1 && count == shape[axis] {
            return self;
        }
        if stride < 0 && count > 1 {
            return self
                .take(axis, (0..count as i64).map(|i| (start as i64 + i * stride) as usize));
        }
        let mut spans = vec![Span { start: 0, stride: 1 }; shape.len()];
        spans[axis] = Span { start, stride: if count > 1 { stride as usize } else { 1 } };
        shape[axis] = count;
        self.moved(Op::Slice(spans), &[], &shape)
    }

    pub fn flip(self, axis: usize) -> Self {
        let size = self.shape()[axis];
        self.slice(axis, size - 1, -1, size)
    }

    /// Cuts `axis` into pieces of these sizes.
    pub fn split(self, axis: usize, sizes: impl IntoIterator<Item = usize>) -> Vec<Self> {
        let piece = |start: &mut usize, size| {
            *start += size;
            Some(self.slice(axis, *start - size, 1, size))
        };
        sizes.into_iter().scan(0, piece).collect()
    }

    pub fn concat(parts: &[Self], axis: usize) -> Self {
        let (first, mut shape) = (parts[0], parts[0].shape());
        shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
        match &parts[1..] {
            [] => first,
            rest if rest.iter().all(|part| part.value().is_stored_like(&first.value())) => {
                first.moved(Op::Concat { axis }, rest, &shape)
            }
            rest => first.compute(Op::Concat { axis }, rest, &shape),
        }
    }

    pub fn pad(self, padding: Padding, amounts: &[[usize; 2]]) -> Self {
        let grown = self.shape().into_iter().zip(amounts).map(|(size, [a, b])| size + a + b);
        let is_outside = |(least, most): (f64, f64)| matches!(padding, Padding::Constant(filler) if !(least..=most).contains(&filler.into()));
        match grown.collect::<Shape>() {
            shape if shape == self.shape() => self,
            _ if self.value().real_range().is_some_and(is_outside) => {
                self.cast(DType::F32).pad(padding, amounts)
            }
            shape => self.moved(Op::Pad(padding, amounts.to_vec()), &[], &shape),
        }
    }

    /// `pad` in concatenations and gathers.
    pub fn pad_piecewise(self, padding: Padding, amounts: &[[usize; 2]]) -> Self {
        let padded = amounts.iter().enumerate().filter(|(_, ends)| **ends != [0, 0]);
        padded.fold(self, |x, (axis, &[front, back])| {
            let (value, size) = (x.value(), x.shape()[axis] as i64);
            // A mirror `between` elements repeats the outermost one.
            let mirrored = |at: i64, between: i64| {
                let period = (2 * (size - 1 + between)).max(1);
                at.rem_euclid(period).min(period - between - at.rem_euclid(period))
            };
            let source: &dyn Fn(i64) -> i64 = match padding {
                Padding::Edge => &|at| at.clamp(0, size - 1),
                Padding::Reflect => &|at| mirrored(at, 0),
                Padding::Symmetric => &|at| mirrored(at, 1),
                Padding::Wrap => &|at| at.rem_euclid(size),
                Padding::Constant(filler) => {
                    let border = |amount: usize| {
                        let shape =
                            [&value.shape[..axis], &[amount], &value.shape[axis + 1..]].concat();
                        let numbers = vec![filler.into(); shape.iter().product()];
                        (amount > 0).then(|| x.numbers(&shape, numbers).convert(&value))
                    };
                    let parts = [border(front), Some(x), border(back)];
                    return Self::concat(&parts.into_iter().flatten().collect::<Vec<_>>(), axis);
                }
            };
            x.take(axis, (-(front as i64)..size + back as i64).map(|at| source(at) as usize))
        })
    }

    /// Repeats it up to `shape`, which also broadcasts.
    pub fn tile(self, shape: &[usize]) -> Self {
        let source = self.with_rank(shape.len());
        if *source.shape() == *shape { source } else { source.moved(Op::Tile, &[], shape) }
    }

    /// Picks these indices of `axis`.
    pub fn take(self, axis: usize, indices: impl IntoIterator<Item = usize>) -> Self {
        let indices: Vec<f64> = indices.into_iter().map(|index| index as f64).collect();
        self.gather(axis, self.builder.add(Value::constant(DType::I32, &[indices.len()], indices)))
    }

    pub fn gather(self, axis: usize, indices: Self) -> Self {
        let shape = self.shape();
        let shape = [&shape[..axis], &indices.shape(), &shape[axis + 1..]].concat();
        match indices.value().scalar() {
            Some(index) => self.slice(axis, index as usize, 1, 1).reshape(&shape),
            None => self.moved(Op::Gather { axis }, &[indices], &shape),
        }
    }

    /// Indices as the graph takes them, from ones that count back from `size` if negative.
    pub fn as_indices(self, size: usize) -> Refusable<Self> {
        let Some(numbers) = self.value().reals() else {
            let indices = self.cast(DType::I32);
            let is_negative = indices.binary(Binary::Less, indices.number(0.0));
            return Ok(is_negative.select(indices + size as f64, indices));
        };
        let wrapped: Refusable<Vec<f64>> = numbers.into_iter().map(|it| wrap(it, size)).collect();
        Ok(self.builder.add(Value::constant(DType::I32, &self.shape(), wrapped?)))
    }

    /// The last axis of `indices` holds an index for each of this term's first axes.
    pub fn gather_nd(self, indices: Self) -> Refusable<Self> {
        let (shape, places) = (self.shape(), indices.shape());
        let (&depth, leading) =
            places.split_last().filter(|(depth, _)| **depth > 0).ok_or("it has no indices")?;
        let (sizes, rest) = shape.split_at(depth);
        let indices = match indices.value().reals() {
            _ if depth == 1 => indices.reshape(leading).as_indices(sizes[0])?,
            Some(numbers) => {
                let flat = |place: &[f64]| {
                    let within =
                        |flat, (&index, &size)| Ok(flat * size as f64 + wrap(index, size)?);
                    place.iter().zip(sizes).try_fold(0.0, within)
                };
                let flat: Vec<f64> = numbers.chunks(depth).map(flat).collect::<Refusable<_>>()?;
                self.builder.add(Value::constant(DType::I32, leading, flat))
            }
            None => return Err("its indices vary over several axes, and cannot be checked".into()),
        };
        Ok(self.reshape(&[&[sizes.iter().product()], rest].concat()).gather(0, indices))
    }

    /// On a channels-last image.
    pub fn depth_to_space(self, block: usize) -> Self {
        let shape = self.shape();
        let output = [shape[0], shape[1] * block, shape[2] * block, shape[3] / (block * block)];
        self.moved(Op::DepthToSpace, &[], &output)
    }

    pub fn space_to_depth(self, block: usize) -> Self {
        let shape = self.shape();
        let output = [shape[0], shape[1] / block, shape[2] / block, shape[3] * block * block];
        self.moved(Op::SpaceToDepth, &[], &output)
    }
}

fn wrap(index: f64, size: usize) -> Refusable<f64> {
    let size = size as f64;
    let wrapped = (-size..size).contains(&index).then(|| index.rem_euclid(size));
    wrapped.ok_or_else(|| "an index is out of range".into())
}
