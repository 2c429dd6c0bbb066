//! Convolutions and pools, which ONNX has with channels first.

use super::node::{Node, Translation};
use crate::graph::{Padding, Pooling, Refusable, Term, Unary, Value, Window};
use crate::tensor::Quantization;

impl<'b> Node<'_, 'b> {
    pub fn windowed(&self) -> Translation<'b> {
        let result = match self.op() {
            "Conv" => self.conv(self.x()?, self.input(1)?, self.optional(2))?,
            "QLinearConv" => {
                let (x, weights) = (self.quantized(0)?, self.quantized(3)?);
                self.conv(
                    x,
                    weights,
                    self.optional(8).map(|bias| scaled(bias, x, weights)).transpose()?,
                )?
            }
            "ConvTranspose" => self.transpose_conv()?,
            "MaxPool" | "AveragePool" | "LpPool" => self.pool()?,
            _ => return Ok(None),
        };
        Ok(Some(vec![result.move_axis(result.rank() - 1, 1)]))
    }

    /// With the pads as given, or as `auto_pad` makes them for an ordinary window.
    fn window(&self, size: &[usize]) -> Refusable<Window> {
        let count = size.len();
        if !(1..=3).contains(&count) {
            return Err(format!("it has {count} spatial axes"));
        }
        let list = |name, len, default| match self.ints(name).filter(|list| list.len() == len) {
            None => Ok(vec![default; len]),
            Some(list) => (list.into_iter().map(usize::try_from).collect::<Result<Vec<_>, _>>())
                .map_err(|_| format!("its {name} are negative")),
        };
        let pads = list("pads", 2 * count, 0)?;
        let mut window = Window {
            size: size.into(),
            strides: list("strides", count, 1)?,
            dilations: list("dilations", count, 1)?,
            pads: (0..count).map(|axis| [pads[axis], pads[axis + count]]).collect(),
        };
        let (input, output) = (self.x()?.shape(), self.shape()?);
        let (long, short) =
            if self.op() == "ConvTranspose" { (output, input) } else { (input, output) };
        match self.text("auto_pad", "NOTSET") {
            "NOTSET" => {}
            "VALID" => window.pads.fill([0, 0]),
            _ if (0..count).any(|axis| window.span(axis, short[axis + 2]) + 1 < long[axis + 2])
                && self.op() != "ConvTranspose" =>
            {
                return Err("its automatic padding is negative".into());
            }
            same => window.pad_evenly(&long[2..], &short[2..], same == "SAME_LOWER"),
        }
        Ok(window)
    }

    fn conv(&self, x: Term<'b>, weights: Term<'b>, bias: Option<Term<'b>>) -> Refusable<Term<'b>> {
        let (window, rank) = (self.window(&weights.shape()[2..])?, x.rank());
        let order: Vec<usize> = (2..rank).chain([1, 0]).collect();
        x.move_axis(1, rank - 1).conv(weights.transpose(&order), bias, window)
    }

    fn transpose_conv(&self) -> Refusable<Term<'b>> {
        let (x, weights, output) = (self.x()?, self.input(1)?, self.shape()?);
        let (mut window, rank) = (self.window(&weights.shape()[2..])?, x.rank());
        let mode = self.text("auto_pad", "NOTSET");
        if self.ints("output_shape").is_some() || mode.starts_with("SAME") {
            let extra = self.ints("output_padding").unwrap_or_else(|| vec![0; rank]);
            let sizes = output[2..]
                .iter()
                .zip(extra)
                .map(|(size, extra)| size.saturating_sub(extra as usize));
            window.pad_evenly(&sizes.collect::<Vec<_>>(), &x.shape()[2..], mode != "SAME_UPPER");
        }
        let order: Vec<usize> = (2..rank).chain([0, 1]).collect();
        let weights = ungrouped(weights, self.int("group", 1) as usize)?.transpose(&order);
        x.move_axis(1, rank - 1).transpose_conv(weights, self.optional(2), window, &output[2..])
    }

    fn pool(&self) -> Refusable<Term<'b>> {
        let size = self.ints("kernel_shape").ok_or("it has no kernel_shape")?;
        let mut window =
            self.window(&size.into_iter().map(|size| size as usize).collect::<Vec<_>>())?;
        let (mut x, output) = (self.x()?.move_axis(1, self.x()?.rank() - 1), self.shape()?);
        let starts_outside = |axis: usize| {
            (output[axis + 2] - 1) * window.strides[axis]
                >= window.pads[axis][0] + x.shape()[axis + 1]
        };
        if (0..window.size.len()).any(starts_outside) {
            return Err("its last window lies wholly in the padding".into());
        }
        let is_lp = self.op() == "LpPool";
        let counts_pads = is_lp || self.flag("count_include_pad");
        let reach = |window: &mut Window, x: Term| {
            // `ceil_mode` lets the last window hang over the end.
            for axis in 0..window.size.len() {
                let inside = window.pads[axis][0] + x.shape()[axis + 1];
                window.pads[axis][1] = window.span(axis, output[axis + 2]).saturating_sub(inside);
            }
        };
        if is_lp {
            reach(&mut window, x);
        }
        if counts_pads {
            x = x.pad(Padding::Constant(0.0), &[&[[0, 0]], &window.pads[..], &[[0, 0]]].concat());
            window.pads.fill([0, 0]);
        }
        reach(&mut window, x);
        match self.op() {
            "MaxPool" => x.pool(Pooling::Max, window),
            "AveragePool" => x.pool(Pooling::Average, window),
            _ => {
                let (p, count) = (self.int("p", 2) as f64, window.size.iter().product::<usize>());
                let mean = x.unary(Unary::Abs).pow(x.number(p)).pool(Pooling::Average, window)?;
                Ok(mean.pow(x.number(1.0 / p)) * (count as f64).powf(1.0 / p))
            }
        }
    }
}

/// A `QLinearConv`'s bias has the product of the other two scales.
fn scaled<'b>(bias: Term<'b>, x: Term, weights: Term) -> Refusable<Term<'b>> {
    let (Some(x), Some(weights), true) =
        (x.value().quantization, weights.value().quantization, bias.is_constant())
    else {
        return Err("its bias is not a constant, or its input not quantized".into());
    };
    let scales: Vec<f32> = weights.scales.iter().map(|scale| scale * x.scales[0]).collect();
    let quantization =
        Quantization { zero_points: vec![0; scales.len()], scales, axis: weights.axis };
    Ok(bias.builder.add(Value { quantization: Some(quantization), ..bias.value() }))
}

/// The weights of a grouped `ConvTranspose`, as those of one group with zeros between the others.
fn ungrouped(weights: Term, groups: usize) -> Refusable<Term> {
    if groups == 1 {
        return Ok(weights);
    }
    let (mut shape, value) = (weights.shape(), weights.value());
    let numbers = value.reals().ok_or("its grouped weights are not a constant")?;
    let (rows, row) = (shape[0] / groups, value.count() / shape[0]);
    let spread = numbers.chunks(row).enumerate().flat_map(|(i, own)| {
        (0..groups * row).map(move |at| if at / row == i / rows { own[at % row] } else { 0.0 })
    });
    shape[1] *= groups;
    Ok(weights.numbers(&shape, spread))
}
