//! The operations on images, which a flag may give their channels first.

use super::codes;
use super::operations::Node;
use crate::formats::lite::sampling;
use crate::formats::{LONGEST_ENUMERATED, NO_TRANSLATION, UNFIT, require};
use crate::graph::{Padding, Pooling, Refusable, Term, Unary, Window};

const SAME: f64 = 1.0;

impl<'b> Node<'_, 'b> {
    pub fn on_image(&self, x: Term<'b>) -> Refusable<Term<'b>> {
        require(x.rank() == 4)?;
        let flag = self.operands.iter().position(|operand| operand.code == codes::BOOL);
        let layout = flag.unwrap_or(self.operands.len());
        if !self.flag(layout)? {
            return self.channels_last(x, layout, false);
        }
        Ok(self.channels_last(x.move_axis(1, 3), layout, true)?.move_axis(3, 1))
    }

    /// `layout` is the slot of that flag. An activation comes right before it.
    fn channels_last(&self, x: Term<'b>, layout: usize, was_first: bool) -> Refusable<Term<'b>> {
        let shape = x.shape();
        let result = match self.op {
            "CONV_2D" | "DEPTHWISE_CONV_2D" | "GROUPED_CONV_2D" => self.conv(x, layout)?,
            "TRANSPOSE_CONV_2D" => self.transpose_conv(x, layout, was_first)?,
            "AVERAGE_POOL_2D" | "MAX_POOL_2D" | "L2_POOL_2D" => {
                let size =
                    [self.count(layout.saturating_sub(2))?, self.count(layout.saturating_sub(3))?];
                let window = self.window(
                    Window { size: size.into(), ..Window::point(2) },
                    1,
                    layout == 10,
                    &shape,
                )?;
                window.check_pads()?;
                match self.op {
                    "MAX_POOL_2D" => x.pool(Pooling::Max, window)?,
                    "AVERAGE_POOL_2D" => x.pool(Pooling::Average, window)?,
                    _ => x.square().pool(Pooling::Average, window)?.unary(Unary::Sqrt),
                }
            }
            _ => return self.rearranged(x, layout),
        };
        self.activated(result, layout - 1)
    }

    /// From `first` on come four pads or a scheme, then the strides. Widths come before heights.
    fn window(
        &self,
        mut window: Window,
        first: usize,
        has_pads: bool,
        input: &[usize],
    ) -> Refusable<Window> {
        let strides = first + if has_pads { 4 } else { 1 };
        window.strides = vec![self.count(strides + 1)?, self.count(strides)?];
        if has_pads {
            let pair =
                |slot: usize| Ok::<_, String>([self.sizes(slot)?[0], self.sizes(slot + 1)?[0]]);
            window.pads = vec![pair(first + 2)?, pair(first)?];
        } else if self.number(first)? == SAME {
            let positions = [0, 1].map(|axis| input[axis + 1].div_ceil(window.strides[axis]));
            window.pad_evenly(&input[1..3], &positions, false);
        }
        Ok(window)
    }

    /// In the graph's order.
    fn weights(&self) -> Refusable<Term<'b>> {
        let weights = self.input(1)?;
        require(weights.rank() == 4)?;
        Ok(weights.transpose(if self.op == "DEPTHWISE_CONV_2D" {
            &[1, 2, 0, 3]
        } else {
            &[1, 2, 3, 0]
        }))
    }

    fn conv(&self, x: Term<'b>, layout: usize) -> Refusable<Term<'b>> {
        let (weights, channels) = (self.weights()?, x.shape()[3]);
        let mut window = Window { size: weights.shape()[..2].into(), ..Window::point(2) };
        if self.inputs.len() > layout + 1 {
            window.dilations = vec![self.count(layout + 2)?, self.count(layout + 1)?];
        }
        let window = self.window(window, 3, layout >= 10, &x.shape())?;
        let (inner, outer) = (weights.shape()[2], weights.shape()[3]);
        require(self.op != "CONV_2D" || inner == channels)?;
        x.conv(weights, Some(self.bias(outer)?), window)
    }

    fn transpose_conv(&self, x: Term<'b>, layout: usize, was_first: bool) -> Refusable<Term<'b>> {
        let (weights, shape, has_pads) = (self.weights()?, x.shape(), layout == 10);
        require(weights.shape()[2] == shape[3])?;
        let wanted = if has_pads { vec![1; 4] } else { self.sizes(3)? };
        let wanted = wanted
            .get(usize::from(was_first)..)
            .filter(|it| it.len() >= 3 && !it.contains(&0))
            .ok_or(UNFIT)?;
        let window = Window { size: weights.shape()[..2].into(), ..Window::point(2) };
        let window = self.window(window, if has_pads { 3 } else { 4 }, has_pads, wanted)?;
        let size = |axis: usize| match has_pads || self.number(4)? != SAME {
            true => window
                .span(axis, shape[axis + 1])
                .checked_sub(window.pads[axis].iter().sum())
                .filter(|&size| size > 0)
                .ok_or(UNFIT.into()),
            false => Ok::<_, String>(wanted[axis + 1]),
        };
        let sizes = [size(0)?, size(1)?];
        x.transpose_conv(weights, Some(self.bias(weights.shape()[3])?), window, &sizes)
    }

    fn rearranged(&self, x: Term<'b>, layout: usize) -> Refusable<Term<'b>> {
        let &[batch, rows, columns, channels] = &x.shape()[..] else {
            unreachable!("it has four axes")
        };
        let blocks = || match self.sizes(1)?[..] {
            [high, wide] if high.min(wide) > 0 => Ok::<_, String>((high, wide)),
            _ => Err(UNFIT.into()),
        };
        Ok(match self.op {
            "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" => {
                let sampling = sampling(self.flag(layout + 1)?, self.flag(layout + 2)?)?;
                let taps = |axis: usize, slot: usize| {
                    let (from, given) = (x.shape()[axis], self.number(slot)?);
                    let is_scale = self.operands[slot].code != codes::INT32;
                    let to = if is_scale {
                        (from as f32 * given as f32) as usize
                    } else {
                        given as usize
                    };
                    require((1..=LONGEST_ENUMERATED).contains(&to))?;
                    Ok::<_, String>((axis, sampling.taps(self.op == "RESIZE_BILINEAR", from, to)))
                };
                x.resize(&[taps(1, 2)?, taps(2, 1)?])
            }
            "DEPTH_TO_SPACE" => {
                require(channels % self.count(1)?.pow(2) == 0)?;
                x.depth_to_space(self.count(1)?)
            }
            "SPACE_TO_DEPTH" => {
                require(rows % self.count(1)? == 0 && columns % self.count(1)? == 0)?;
                x.space_to_depth(self.count(1)?)
            }
            "SPACE_TO_BATCH_ND" => {
                let ((high, wide), pads) = (blocks()?, self.sizes(2)?);
                let &[top, bottom, left, right] = &pads[..] else { return Err(UNFIT.into()) };
                let padded =
                    x.pad(Padding::Constant(0.0), &[[0, 0], [top, bottom], [left, right], [0, 0]]);
                let (rows, columns) = (rows + top + bottom, columns + left + right);
                require(rows % high == 0 && columns % wide == 0)?;
                (padded.reshape(&[batch, rows / high, high, columns / wide, wide, channels]))
                    .transpose(&[2, 4, 0, 1, 3, 5])
                    .reshape(&[batch * high * wide, rows / high, columns / wide, channels])
            }
            "BATCH_TO_SPACE_ND" => {
                let (high, wide) = blocks()?;
                require(batch % (high * wide) == 0)?;
                (x.reshape(&[high, wide, batch / (high * wide), rows, columns, channels]))
                    .transpose(&[2, 3, 0, 4, 1, 5])
                    .reshape(&[batch / (high * wide), rows * high, columns * wide, channels])
            }
            "INSTANCE_NORMALIZATION" => {
                x.standardized(&[1, 2], self.number(3)?) * self.number(1)? + self.number(2)?
            }
            _ => return Err(NO_TRANSLATION.into()),
        })
    }
}
