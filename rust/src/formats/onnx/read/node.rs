//! One node being translated: its operands and attributes.

use super::proto;
use crate::graph::{Refusable, Term, Value};
use crate::tensor::{DType, Quantization, Shape};

pub struct Node<'a, 'b> {
    pub proto: &'a proto::Node,
    pub opset: i64,
    /// `None` for one that is left out.
    pub inputs: Vec<Option<Term<'b>>>,
    pub outputs: Vec<Option<Value>>,
}

/// `None` from a family of operators that the node is not of.
pub type Translation<'b> = Refusable<Option<Vec<Term<'b>>>>;

/// `None` unless it is constant, and for the whole tensor or along one axis.
pub fn quantization_of(
    node: &proto::Node,
    tensor: &Value,
    scale: &Value,
    zero_point: Option<&Value>,
) -> Option<Quantization> {
    let scales: Vec<f32> = scale.reals()?.into_iter().map(|scale| scale as f32).collect();
    let mut zero_points =
        zero_point.map_or(Some(vec![0]), |value| Some(value.tensor()?.integers()))?;
    zero_points.resize(scales.len(), *zero_points.first()?);
    let axis = match &*node.op_type {
        "QLinearConv" => 0,
        "QLinearMatMul" => -1,
        _ => node.attribute_named("axis").map_or(1, |axis| axis.int),
    };
    let axis =
        (scales.len() > 1).then(|| axis.rem_euclid(tensor.shape.len().max(1) as i64) as usize);
    let fits = axis.is_none_or(|axis| tensor.shape.get(axis) == Some(&scales.len()));
    let is_blocked = node.attribute_named("block_size").is_some_and(|size| size.int != 0);
    let is_sound = scales.iter().all(|scale| scale.is_finite() && *scale > 0.0);
    (fits && is_sound && !is_blocked && tensor.dtype.is_integer()).then_some(Quantization {
        scales,
        zero_points,
        axis,
    })
}

impl<'a, 'b> Node<'a, 'b> {
    pub fn translate(&self) -> Refusable<Vec<Term<'b>>> {
        let families = [
            Self::elementwise,
            Self::movement,
            Self::reduction,
            Self::windowed,
            Self::layer,
            Self::resize,
            Self::attention,
        ];
        if ["", "ai.onnx", "com.microsoft"].contains(&&*self.proto.domain) && self.x().is_ok() {
            for family in families {
                if let Some(results) = family(self)? {
                    return Ok(results);
                }
            }
        }
        Err(crate::formats::NO_TRANSLATION.into())
    }

    pub fn op(&self) -> &'a str {
        &self.proto.op_type
    }

    pub fn optional(&self, slot: usize) -> Option<Term<'b>> {
        self.inputs.get(slot).copied().flatten().filter(|term| term.value().count() > 0)
    }

    pub fn input(&self, slot: usize) -> Refusable<Term<'b>> {
        self.optional(slot).ok_or_else(|| format!("its input {slot} is absent or empty"))
    }

    pub fn x(&self) -> Refusable<Term<'b>> {
        self.input(0)
    }

    /// The operand at `slot` of a `QLinear` operator, with its quantization.
    pub fn quantized(&self, slot: usize) -> Refusable<Term<'b>> {
        let (term, value) = (self.input(slot)?, self.input(slot)?.value());
        let zero_point = self.optional(slot + 2).map(Term::value);
        let scale = self.input(slot + 1)?.value();
        match quantization_of(self.proto, &value, &scale, zero_point.as_ref()) {
            None => Err("its quantization is not constant, or is in blocks".into()),
            quantization if quantization == value.quantization => Ok(term),
            quantization if term.is_constant() => {
                Ok(term.builder.add(Value { quantization, ..value }))
            }
            Some(Quantization { scales, zero_points, axis: None }) if !value.is_quantized() => {
                Ok((term.cast(DType::F32) - zero_points[0] as f64) * f64::from(scales[0]))
            }
            Some(_) => Err("its input is quantized along an axis, or in two ways".into()),
        }
    }

    pub fn output(&self) -> Refusable<&Value> {
        self.outputs.first().and_then(Option::as_ref).ok_or_else(|| "it has no output".into())
    }

    /// Of the first output.
    pub fn shape(&self) -> Refusable<Shape> {
        Ok(self.output()?.shape.clone())
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.proto.attribute_named(name).map_or(default, |found| found.int)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    pub fn float(&self, name: &str, default: f32) -> f32 {
        self.proto.attribute_named(name).map_or(default, |found| found.float)
    }

    pub fn real(&self, name: &str, default: f32) -> f64 {
        self.float(name, default).into()
    }

    pub fn text(&self, name: &str, default: &'a str) -> &'a str {
        self.proto
            .attribute_named(name)
            .map_or(default, |found| str::from_utf8(&found.text).unwrap_or(""))
    }

    pub fn ints(&self, name: &str) -> Option<Vec<i64>> {
        self.proto.attribute_named(name).map(|found| found.ints.clone())
    }

    /// The numbers of a constant operand, if it is given.
    pub fn constant(&self, slot: usize) -> Refusable<Option<Vec<f64>>> {
        let read =
            |term: Term| term.value().reals().ok_or(format!("its input {slot} is not a constant"));
        self.optional(slot).map(read).transpose()
    }

    /// A list that was an attribute in early opsets, and is an operand in later ones.
    pub fn list(&self, name: &str, slot: usize) -> Refusable<Option<Vec<i64>>> {
        let operand = self.constant(slot)?.map(|all| all.into_iter().map(|x| x as i64).collect());
        Ok(operand.or_else(|| self.ints(name)))
    }

    pub fn axis(&self, default: i64) -> Refusable<usize> {
        self.x()?.axis(self.int("axis", default))
    }

    /// Axes of the first input, from `list`; by default the first `count`.
    pub fn axes(&self, slot: usize, count: usize) -> Refusable<Vec<usize>> {
        let listed = self.list("axes", slot)?.filter(|axes| !axes.is_empty());
        let axes = listed.unwrap_or_else(|| (0..count as i64).collect());
        axes.into_iter().map(|axis| self.x()?.axis(axis)).collect()
    }

    /// Refuses the node if it has an attribute besides these.
    pub fn allow_only(&self, known: &[&str]) -> Refusable<()> {
        match self.proto.attribute.iter().find(|found| !known.contains(&&*found.name)) {
            Some(found) => Err(format!("its attribute {:?} has no translation", found.name)),
            None => Ok(()),
        }
    }
}
