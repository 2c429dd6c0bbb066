//! TFLite's operators in the graph's. Options are read by their slots in the schema.

use super::flatbuffer::Table;
use crate::formats::lite::{activated, binary_of, sampling, softmax, unary_of};
use crate::formats::{NO_TRANSLATION, require};
use crate::graph::{Op, Padding, Pooling, Reduction, Refusable, Term, Value, Window};
use crate::tensor::Shape;

pub struct Node<'a, 'b> {
    pub op: &'a str,
    pub options: Option<Table<'a>>,
    pub inputs: Vec<Option<Term<'b>>>,
    pub outputs: Vec<Value>,
}

fn reduction_of(op: &str) -> Option<Reduction> {
    Some(match op {
        "MEAN" => Reduction::Mean,
        "SUM" => Reduction::Sum,
        "REDUCE_MAX" | "REDUCE_ANY" => Reduction::Max,
        "REDUCE_MIN" | "REDUCE_ALL" => Reduction::Min,
        "ARG_MAX" => Reduction::ArgMax,
        "ARG_MIN" => Reduction::ArgMin,
        _ => return None,
    })
}

/// Whether all operands of `op` are data, so that none gives a size.
pub fn is_elementwise(op: &str) -> bool {
    let others = ["CONCATENATION", "FLOOR_DIV", "FLOOR_MOD", "PACK", "POW", "SELECT", "SELECT_V2"];
    binary_of(op).is_some() || others.contains(&op)
}

impl<'b> Node<'_, 'b> {
    fn optional(&self, slot: usize) -> Option<Term<'b>> {
        self.inputs.get(slot).copied().flatten()
    }

    pub(super) fn input(&self, slot: usize) -> Refusable<Term<'b>> {
        self.optional(slot).ok_or_else(|| format!("its input {slot} is absent"))
    }

    pub(super) fn integers(&self, slot: usize) -> Refusable<Vec<i64>> {
        let numbers = self.input(slot)?.value().tensor().map(|tensor| tensor.integers());
        numbers.ok_or_else(|| format!("its input {slot} is not a constant"))
    }

    pub(super) fn axes(&self) -> Refusable<Vec<usize>> {
        self.integers(1)?.into_iter().map(|axis| self.input(0)?.axis(axis)).collect()
    }

    fn option<const N: usize>(&self, slot: usize) -> [u8; N] {
        self.options.and_then(|options| options.scalar(slot).ok()).unwrap_or([0; N])
    }

    pub(super) fn int(&self, slot: usize) -> i64 {
        i32::from_le_bytes(self.option(slot)).into()
    }

    fn flag(&self, slot: usize) -> bool {
        self.option(slot) != [0]
    }

    fn shape(&self) -> &Shape {
        &self.outputs[0].shape
    }

    /// Applies the activation that the option at `slot` names.
    fn activated(&self, x: Term<'b>, slot: usize) -> Refusable<Term<'b>> {
        activated(x, self.option::<1>(slot)[0].into())
    }

    /// Options start with the padding and the strides, width first, as in `dilations`.
    fn window(
        &self,
        size: &[usize],
        dilations: Option<usize>,
        long: &[usize],
        short: &[usize],
    ) -> Window {
        let pair =
            |slot: usize| [slot + 1, slot].map(|slot| self.int(slot).max(1) as usize).to_vec();
        let dilations = dilations.map_or(vec![1, 1], pair);
        let mut window =
            Window { size: size.into(), strides: pair(1), dilations, pads: vec![[0, 0]; 2] };
        if !self.flag(0) {
            window.pad_evenly(&long[1..], &short[1..], false);
        }
        window
    }

    pub fn translate(&self) -> Refusable<Vec<Term<'b>>> {
        if self.outputs.is_empty() || self.inputs.is_empty() {
            return Err(NO_TRANSLATION.into());
        }
        self.check()?;
        let x = self.input(0)?;
        let data = &self.inputs[..if self.op == "RESHAPE" { 1 } else { self.inputs.len() }];
        if ["RESHAPE", "MAXIMUM", "MINIMUM"].contains(&self.op)
            && !data.iter().flatten().all(|it| it.value().is_stored_like(&self.outputs[0]))
        {
            return Err("LiteRT ignores that its scales differ".into());
        }
        let pieces =
            |x: Term<'b>, axis: usize| x.split(axis, self.outputs.iter().map(|it| it.shape[axis]));
        Ok(match self.op {
            "SPLIT" => pieces(self.input(1)?, self.input(1)?.axis(self.integers(0)?[0])?),
            "SPLIT_V" => pieces(x, x.axis(self.integers(2)?[0])?),
            "UNPACK" => {
                let slices = x.split(x.axis(self.int(1))?, vec![1; self.outputs.len()]);
                slices.into_iter().map(|slice| slice.reshape(self.shape())).collect()
            }
            _ => vec![self.arithmetic(x)?],
        })
    }

    fn arithmetic(&self, x: Term<'b>) -> Refusable<Term<'b>> {
        if let Some(binary) = binary_of(self.op) {
            let fold = |x: Term<'b>, slot| self.input(slot).map(|y| x.binary(binary, y));
            let result = (1..self.inputs.len()).try_fold(x, fold)?;
            let activates = ["ADD", "SUB", "MUL", "DIV"].contains(&self.op);
            return if activates { self.activated(result, 0) } else { Ok(result) };
        }
        if let Some(reduction) = reduction_of(self.op) {
            return Ok(x.reduce(reduction, &self.axes()?).reshape(self.shape()));
        }
        if let Some(unary) = unary_of(self.op) {
            return Ok(x.unary(unary));
        }
        Ok(match self.op {
            "QUANTIZE" | "DEQUANTIZE" | "DENSIFY" => x,
            "CAST" if !x.value().is_quantized() && !self.outputs[0].is_quantized() => {
                x.cast(self.outputs[0].dtype)
            }
            "RELU" => x.relu(),
            "RELU6" => x.clip(0.0, 6.0),
            "RELU_N1_TO_1" => x.clip(-1.0, 1.0),
            "RELU_0_TO_1" => x.clip(0.0, 1.0),
            "LEAKY_RELU" => x.leaky_relu(f32::from_le_bytes(self.option(0))),
            "SQUARE" => x.square(),
            "SQUARED_DIFFERENCE" => (x - self.input(1)?).square(),
            "POW" if !x.value().is_plain_integer() => x.pow(self.input(1)?),
            "FLOOR_DIV" => x.floor_div(self.input(1)?),
            "FLOOR_MOD" => x.remainder(self.input(1)?, true)?,
            "SELECT" if x.shape() == *self.shape() => x.select(self.input(1)?, self.input(2)?),
            "SELECT_V2" => x.select(self.input(1)?, self.input(2)?),
            "CUMSUM" => {
                let op = Op::CumSum {
                    axis: self.axes()?[0],
                    exclusive: self.flag(0),
                    reverse: self.flag(1),
                };
                x.compute(op, &[], self.shape())
            }
            "SOFTMAX" => {
                softmax(x, f32::from_le_bytes(self.option(0)).into(), x.axis(-1)?, Op::Softmax)
            }
            "LOG_SOFTMAX" => x.softmax(x.axis(-1)?, Op::LogSoftmax),
            "L2_NORMALIZATION" => x.unit(&[x.axis(-1)?], true),
            _ => self.layer(x)?,
        })
    }

    fn layer(&self, x: Term<'b>) -> Refusable<Term<'b>> {
        let sliding =
            |size: &[usize], dilations| self.window(size, dilations, &x.shape(), self.shape());
        match self.op {
            "CONV_2D" => {
                let weights = self.input(1)?.transpose(&[1, 2, 3, 0]);
                let window = sliding(&weights.shape()[..2], Some(4));
                self.activated(x.conv(weights, self.optional(2), window)?, 3)
            }
            "DEPTHWISE_CONV_2D" => {
                let weights = self.input(1)?.transpose(&[1, 2, 0, 3]);
                let window = sliding(&weights.shape()[..2], Some(5));
                self.activated(x.conv(weights, self.optional(2), window)?, 4)
            }
            "TRANSPOSE_CONV" => {
                let (x, weights) = (self.input(2)?, self.input(1)?.transpose(&[1, 2, 3, 0]));
                let window = self.window(&weights.shape()[..2], None, self.shape(), &x.shape());
                self.activated(
                    x.transpose_conv(weights, self.optional(3), window, &self.shape()[1..3])?,
                    3,
                )
            }
            "AVERAGE_POOL_2D" | "MAX_POOL_2D" => {
                let pooling =
                    if self.op == "MAX_POOL_2D" { Pooling::Max } else { Pooling::Average };
                let size = [4, 3].map(|slot| self.int(slot).max(1) as usize);
                self.activated(x.pool(pooling, sliding(&size, None))?, 5)
            }
            "FULLY_CONNECTED" if !self.flag(1) => {
                let (weights, output) = (self.input(1)?, self.shape());
                let rows = x
                    .reshape(&[&output[..output.len().max(1) - 1], &weights.shape()[1..]].concat());
                self.activated(rows.dense(weights, self.optional(2)), 0)
            }
            "BATCH_MATMUL" => {
                let adjoint = |slot: usize| {
                    let swap = |x: Term<'b>| x.move_axis(x.rank() - 1, x.rank() - 2);
                    self.input(slot).map(|x| if self.flag(slot) { swap(x) } else { x })
                };
                Ok(adjoint(0)?.matmul(adjoint(1)?))
            }
            "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" => {
                let linear = self.op == "RESIZE_BILINEAR";
                let first = if linear { 2 } else { 0 };
                let sampling = sampling(self.flag(first), self.flag(first + 1))?;
                Ok(x.resize(&[1, 2].map(|axis| {
                    (axis, sampling.taps(linear, x.shape()[axis], self.shape()[axis]))
                })))
            }
            _ => self.movement(x),
        }
    }

    fn movement(&self, x: Term<'b>) -> Refusable<Term<'b>> {
        let (shape, output) = (x.shape(), self.shape());
        let all =
            || (0..self.inputs.len()).map(|slot| self.input(slot)).collect::<Refusable<Vec<_>>>();
        let sizes = |slot| -> Refusable<Vec<usize>> {
            let sizes = self.integers(slot)?.into_iter().map(usize::try_from);
            sizes.collect::<Result<_, _>>().map_err(|_| format!("its input {slot} is negative"))
        };
        let padded = |padding| sizes(1).map(|amounts| x.pad(padding, amounts.as_chunks().0));
        Ok(match self.op {
            "RESHAPE" | "SQUEEZE" | "EXPAND_DIMS" => x.reshape(output),
            "TILE" | "BROADCAST_TO" => x.tile(output),
            "TRANSPOSE" => x.transpose(&self.axes()?),
            "REVERSE_V2" => self.axes()?.into_iter().fold(x, Term::flip),
            "CONCATENATION" if !self.flag(1) => Term::concat(&all()?, x.axis(self.int(0))?),
            "PACK" => {
                let (axis, mut part) =
                    (self.int(1).rem_euclid(output.len() as i64) as usize, output.clone());
                part[axis] = 1;
                Term::concat(
                    &all()?.into_iter().map(|x| x.reshape(&part)).collect::<Vec<_>>(),
                    axis,
                )
            }
            "SLICE" => {
                let starts = sizes(1)?;
                require(
                    (0..shape.len())
                        .all(|axis| starts[axis].saturating_add(output[axis]) <= shape[axis]),
                )?;
                starts
                    .into_iter()
                    .enumerate()
                    .fold(x, |x, (axis, start)| x.slice(axis, start, 1, output[axis]))
            }
            "STRIDED_SLICE" => self.strided_slice(x)?,
            "PAD" => padded(Padding::Constant(0.0))?,
            "PADV2" => padded(Padding::Constant(x.narrowed(
                self.input(2)?.value().scalar().ok_or("its filler is not a constant")?,
            )?))?,
            "MIRROR_PAD" => {
                padded(if self.flag(0) { Padding::Symmetric } else { Padding::Reflect })?
            }
            "GATHER" if self.int(1) == 0 => {
                let axis = x.axis(self.int(0))?;
                x.gather(axis, self.input(1)?.as_indices(shape[axis])?)
            }
            "EMBEDDING_LOOKUP" => {
                self.input(1)?.gather(0, x.as_indices(self.input(1)?.shape()[0])?)
            }
            "GATHER_ND" => x.gather_nd(self.input(1)?)?,
            "ONE_HOT" => {
                let axis = self.int(0).rem_euclid(output.len() as i64) as usize;
                x.one_hot(axis, output[axis]).select(self.input(2)?, self.input(3)?)
            }
            "DEPTH_TO_SPACE" => x.depth_to_space(self.int(0) as usize),
            "SPACE_TO_DEPTH" => x.space_to_depth(self.int(0) as usize),
            _ => return Err(NO_TRANSLATION.into()),
        })
    }

    fn strided_slice(&self, mut x: Term<'b>) -> Refusable<Term<'b>> {
        if self.int(2) != 0 || self.int(3) != 0 || self.flag(5) {
            return Err("it has an ellipsis, new axes or relative ends".into());
        }
        let (begins, strides) = (self.integers(1)?, self.integers(3)?);
        let mut kept = self.shape().iter();
        for (axis, (begin, stride)) in begins.into_iter().zip(strides).enumerate().take(x.rank()) {
            let (size, is_masked) =
                (x.shape()[axis] as i64, |slot| self.int(slot) >> axis & 1 == 1);
            let begin = match begin {
                _ if is_masked(0) => {
                    if stride > 0 {
                        0
                    } else {
                        size
                    }
                }
                ..0 => begin + size,
                _ => begin,
            };
            let count = if is_masked(4) { 1 } else { *kept.next().ok_or(NO_TRANSLATION)? };
            let first = begin.clamp(0, size - 1);
            require((0..size).contains(&(first + (count as i64 - 1) * stride)))?;
            x = x.slice(axis, first as usize, stride, count);
        }
        Ok(x.reshape(self.shape()))
    }
}
