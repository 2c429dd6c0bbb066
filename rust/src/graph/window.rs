//! Convolutions and pools, over one to three spatial axes. One axis is run as two.

use super::{Op, Padding, Pooling, Refusable, Term, Window};
use crate::tensor::Shape;

impl Window {
    /// Of one element on each of `axes` axes.
    pub fn point(axes: usize) -> Self {
        let ones = || vec![1; axes];
        Self { size: ones(), strides: ones(), dilations: ones(), pads: vec![[0, 0]; axes] }
    }

    /// How far it reaches along `axis`.
    pub fn extent(&self, axis: usize) -> usize {
        (self.size[axis] - 1) * self.dilations[axis] + 1
    }

    /// Sets the least padding with which it fits `long` exactly `short` times. An odd one goes
    /// at the end, or with `lower` at the start.
    pub fn pad_evenly(&mut self, long: &[usize], short: &[usize], lower: bool) {
        for axis in 0..self.size.len() {
            let total = self.span(axis, short[axis]).saturating_sub(long[axis]);
            let before = if lower { total.div_ceil(2) } else { total / 2 };
            self.pads[axis] = [before, total - before];
        }
    }

    /// A pool's window must never lie wholly in the padding.
    pub fn check_pads(&self) -> Refusable<()> {
        let is_narrow = |(pads, size): (&[usize; 2], &usize)| pads.iter().all(|pad| pad < size);
        self.pads
            .iter()
            .zip(&self.size)
            .all(is_narrow)
            .then_some(())
            .ok_or_else(|| "its padding is as wide as its window".into())
    }

    /// What it covers in `count` positions.
    pub fn span(&self, axis: usize, count: usize) -> usize {
        (count - 1) * self.strides[axis] + self.extent(axis)
    }

    fn output_shape(&self, input: &[usize], channels: usize) -> Refusable<Shape> {
        let size = |axis: usize| {
            let padded = input[axis + 1] + self.pads[axis][0] + self.pads[axis][1];
            Some(padded.checked_sub(self.extent(axis))?.checked_div(self.strides[axis])? + 1)
        };
        let sizes: Option<Shape> = (0..self.size.len()).map(size).collect();
        let sizes = sizes.ok_or("its window is larger than its input")?;
        Ok([&[input[0]], &sizes[..], &[channels]].concat().into())
    }

    /// For each position of `output`, its size over how much of it lies inside `input`.
    pub fn coverage<'b>(&self, input: Term<'b>, output: &[usize]) -> Term<'b> {
        let (sizes, limits) = (&output[1..output.len() - 1], input.shape());
        let along = |axis: usize, position: usize| {
            let (start, before) = (position * self.strides[axis], self.pads[axis][0]);
            let end = (start + self.size[axis]).min(before + limits[axis + 1]);
            self.size[axis] as f64 / end.saturating_sub(start.max(before)).max(1) as f64
        };
        let spread = |factors: Vec<f64>, (axis, &size): (usize, &usize)| {
            let row = |factor: f64| (0..size).map(move |position| factor * along(axis, position));
            factors.into_iter().flat_map(row).collect()
        };
        input.numbers(
            &[&[1], sizes, &[1]].concat(),
            sizes.iter().enumerate().fold(vec![1.0], spread),
        )
    }

    /// Puts the gaps of a dilated window into its weights, as zeros.
    pub fn undilate<'b>(&mut self, mut weights: Term<'b>) -> Refusable<Term<'b>> {
        for axis in (0..self.size.len()).filter(|&axis| self.dilations[axis] > 1).collect::<Shape>()
        {
            let (value, dilation) = (weights.value(), self.dilations[axis]);
            let numbers = value.reals().ok_or("its dilated weights are not a constant")?;
            let (mut shape, run) = (value.shape.clone(), value.shape[axis + 1..].iter().product());
            let spread = numbers.chunks(run).enumerate().flat_map(|(index, tap)| {
                let gap = if index % value.shape[axis] > 0 { (dilation - 1) * run } else { 0 };
                std::iter::repeat_n(0.0, gap).chain(tap.iter().copied())
            });
            (shape[axis], self.size[axis]) = (self.extent(axis), self.extent(axis));
            self.dilations[axis] = 1;
            weights = weights.numbers(&shape, spread);
        }
        Ok(weights)
    }

    /// The same window behind a new axis of size 1.
    fn lifted(mut self) -> Self {
        for list in [&mut self.size, &mut self.strides, &mut self.dilations] {
            list.insert(0, 1);
        }
        self.pads.insert(0, [0, 0]);
        self
    }
}

impl<'b> Term<'b> {
    /// Has `act` see a tensor with one spatial axis as a row of an image.
    fn as_row(self, act: impl FnOnce(Self) -> Refusable<Self>) -> Refusable<Self> {
        let shape = self.shape();
        let image = act(self.reshape(&[shape[0], 1, shape[1], shape[2]]))?;
        Ok(image.reshape(&[shape[0], image.shape()[2], image.shape()[3]]))
    }

    fn bias_or_zeros(self, bias: Option<Self>, channels: usize) -> Self {
        bias.unwrap_or_else(|| self.numbers(&[channels], vec![0.0; channels]))
    }

    pub fn conv(self, weights: Self, bias: Option<Self>, window: Window) -> Refusable<Self> {
        let (shape, rank) = (self.shape(), self.rank());
        if rank == 3 {
            return self.as_row(|row| row.conv(weights.with_rank(4), bias, window.lifted()));
        }
        let (groups, channels) =
            (shape[rank - 1] / weights.shape()[rank - 2], weights.shape()[rank - 1]);
        if groups * weights.shape()[rank - 2] != shape[rank - 1] || !channels.is_multiple_of(groups)
        {
            return Err("its weights do not fit the channels of its input".into());
        }
        let output = window.output_shape(&shape, channels)?;
        let others = [weights, self.bias_or_zeros(bias, channels)];
        Ok(self.compute(Op::Conv { window, groups }, &others, &output))
    }

    /// `sizes` are the output's spatial sizes. Only the window's pads at the start are read.
    pub fn transpose_conv(
        self,
        weights: Self,
        bias: Option<Self>,
        mut window: Window,
        sizes: &[usize],
    ) -> Refusable<Self> {
        let (shape, rank) = (self.shape(), self.rank());
        if rank == 3 {
            let (weights, sizes) = (weights.with_rank(4), [1, sizes[0]]);
            return self.as_row(|row| row.transpose_conv(weights, bias, window.lifted(), &sizes));
        }
        let weights = window.undilate(weights)?;
        // The output may reach past the last window, and holds only the bias there.
        let mut beyond = vec![[0, 0]; rank];
        for (axis, &size) in sizes.iter().enumerate() {
            let (full, end) = (window.span(axis, shape[axis + 1]), window.pads[axis][0] + size);
            let extra = end.saturating_sub(full).div_ceil(window.strides[axis]);
            beyond[axis + 1][1] = extra;
            window.pads[axis][1] = full + extra * window.strides[axis] - end;
        }
        let channels = weights.shape()[rank - 1];
        let others = [weights, self.bias_or_zeros(bias, channels)];
        let output = [&[shape[0]], sizes, &[channels]].concat();
        let input = self.pad(Padding::Constant(0.0), &beyond);
        Ok(input.compute(Op::TransposeConv(window), &others, &output))
    }

    pub fn pool(self, pooling: Pooling, window: Window) -> Refusable<Self> {
        let (shape, rank) = (self.shape(), self.rank());
        if window.dilations.iter().any(|&dilation| dilation > 1) {
            return Err("its window is dilated".into());
        }
        if rank == 3 {
            return self.as_row(|row| row.pool(pooling, window.lifted()));
        }
        let output = window.output_shape(&shape, shape[rank - 1])?;
        Ok(self.apply(Op::Pool(pooling, window), &output))
    }
}
