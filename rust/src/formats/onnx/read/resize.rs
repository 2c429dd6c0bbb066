//! `Resize` and `Upsample`, with positions computed in float32 as ONNX Runtime does.

use super::node::{Node, Translation};
use crate::graph::{Interpolation, Refusable, Sampling, Taps};

/// Its axes are only ever an attribute.
const NO_OPERAND: usize = usize::MAX;

impl<'b> Node<'_, 'b> {
    pub fn resize(&self) -> Translation<'b> {
        if !["Resize", "Upsample"].contains(&self.op()) {
            return Ok(None);
        }
        let (x, output, is_old) =
            (self.x()?, self.shape()?, self.op() == "Upsample" || self.opset < 11);
        if self.flag("antialias") || self.text("keep_aspect_ratio_policy", "stretch") != "stretch" {
            return Err("it antialiases, or keeps an aspect ratio".into());
        }
        if x.value().is_plain_integer() && self.text("mode", "nearest") != "nearest" {
            return Err("it interpolates integers".into());
        }
        let mode = self.text(
            "coordinate_transformation_mode",
            if is_old { "asymmetric" } else { "half_pixel" },
        );
        let listed = self.proto.attribute_named("scales");
        let listed = listed.map(|scales| scales.floats.iter().map(|&scale| scale.into()).collect());
        let scales: Option<Vec<f64>> = self.constant(if is_old { 1 } else { 2 })?.or(listed);
        let mut taps = Vec::new();
        for (i, axis) in self.axes(NO_OPERAND, x.rank())?.into_iter().enumerate() {
            let (from, to) = (x.shape()[axis], output[axis]);
            let scale = scales.as_ref().map_or(to as f32 / from as f32, |scales| scales[i] as f32);
            let position = |index: usize| {
                let half_pixel = (index as f32 + 0.5) / scale - 0.5;
                Ok(match mode {
                    _ if scale == 1.0 => index as f32,
                    "half_pixel" => half_pixel,
                    "pytorch_half_pixel" => {
                        if to > 1 {
                            half_pixel
                        } else {
                            0.0
                        }
                    }
                    "half_pixel_symmetric" => {
                        half_pixel + from as f32 / 2.0 * (1.0 - to as f32 / (scale * from as f32))
                    }
                    "tf_half_pixel_for_nn" => half_pixel + 0.5,
                    "asymmetric" => index as f32 / scale,
                    "align_corners" => Sampling::AlignCorners.position(index, from, to),
                    _ => return Err(format!("its mode {mode:?} has no translation")),
                })
            };
            let positions: Vec<f32> = (0..to).map(position).collect::<Refusable<_>>()?;
            taps.push((
                axis,
                Taps::new(self.interpolation(is_old, scale), from, positions.into_iter()),
            ));
        }
        Ok(Some(vec![x.resize(&taps)]))
    }

    fn interpolation(&self, is_old: bool, scale: f32) -> Interpolation {
        match self.text("mode", "nearest") {
            "nearest" => {
                Interpolation::Nearest(match self.text("nearest_mode", "round_prefer_floor") {
                    _ if is_old => {
                        if scale < 1.0 {
                            f32::ceil
                        } else {
                            f32::floor
                        }
                    }
                    "floor" => f32::floor,
                    "ceil" => f32::ceil,
                    "round_prefer_ceil" => |position| (position + 0.5).floor(),
                    _ => |position| (position - 0.5).ceil(),
                })
            }
            "cubic" => Interpolation::Cubic {
                coefficient: self.float("cubic_coeff_a", -0.75),
                exclude_outside: self.flag("exclude_outside"),
            },
            _ => Interpolation::Linear,
        }
    }
}
