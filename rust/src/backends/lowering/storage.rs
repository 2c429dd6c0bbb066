//! The types in which a device holds values: unsigned quantized ones, and 32-bit integers.

use half::f16;

use super::checks;
use super::ranks::held_shape;
use crate::graph::passes::Arithmetic;
use crate::graph::{Binary, Op, Refusable, Term, Value};
use crate::tensor::{DType, LARGEST_HALF, Quantization};

const SMALLEST_FLOAT: f64 = f16::MIN_POSITIVE_SUBNORMAL.to_f64_const();

/// As it is held at the edge of a device that converts it itself.
pub fn outer(value: &Value) -> Value {
    value.shaped(&held_shape(&value.shape))
}

/// As it is held between nodes.
pub fn inner(value: &Value) -> Refusable<Value> {
    let mut held = outer(value);
    held.dtype = match (value.dtype, &mut held.quantization) {
        (DType::I8 | DType::I16, Some(Quantization { zero_points, .. })) => {
            zero_points.iter_mut().for_each(|zero| *zero -= value.dtype.range().0 as i64);
            if value.dtype == DType::I8 { DType::U8 } else { DType::U16 }
        }
        (DType::U8 | DType::U16, Some(_)) | (DType::Bool | DType::F16 | DType::F32, None) => {
            value.dtype
        }
        (DType::I8 | DType::I16 | DType::I32 | DType::I64 | DType::U8 | DType::U16, None) => {
            DType::I32
        }
        (dtype, _) => return Err(format!("the device does not compute in {dtype}")),
    };
    Ok(held)
}

/// An operand of `op`. A quantized one stays as it is, for `operands`.
pub fn constant(value: &Value, op: &Op, arithmetic: Arithmetic) -> Refusable<Value> {
    if value.is_quantized() {
        return Ok(value.clone());
    }
    let held = inner(value)?;
    let data = value.data.as_ref().ok_or("an operand has no value")?;
    if value.dtype.is_float() && !arithmetic.is_half {
        return Ok(Value { data: Some(data.clone()), ..held });
    }
    let is_large = |bytes: &[u8; 4]| f32::from_ne_bytes(*bytes).abs() > LARGEST_HALF as f32;
    // Counting is vectorized, and `any` is not.
    let has_large = || data.as_chunks().0.iter().filter(|it| is_large(it)).count() > 0;
    let is_lost = |x: f64| x != 0.0 && x.abs() < SMALLEST_FLOAT;
    if let Some(factor) = value.scalar().filter(|&x| *op == Op::Binary(Binary::Mul) && is_lost(x)) {
        return Err(format!("its factor {factor:e} would be zero in float16"));
    } else if value.dtype == DType::F32 && !has_large() {
        return Ok(Value { data: Some(data.clone()), ..held });
    }
    let numbers = value.reals().unwrap_or_default();
    checks::range(
        &numbers,
        value.dtype,
        !op.is_heavy() && *op != Op::Binary(Binary::Div),
        arithmetic,
    )?;
    // As infinity, zero times a mask would be NaN.
    let limit = if value.dtype.is_float() { LARGEST_HALF } else { f64::INFINITY };
    Ok(Value::constant(
        held.dtype,
        &held.shape,
        numbers.into_iter().map(|x| x.clamp(-limit, limit)),
    ))
}

/// The operands of a node that runs as it is stored: wholly quantized, or not at all.
pub fn operands<'b>(op: &Op, inputs: &[Term<'b>], output: &Value) -> Refusable<Vec<Term<'b>>> {
    let values: Vec<Value> = inputs.iter().map(|term| term.value()).collect();
    if *op == Op::Convert || !values.iter().chain([output]).any(Value::is_quantized) {
        return Ok(inputs.into());
    }
    let has_bias = op.is_heavy() || matches!(op, Op::LayerNorm { .. } | Op::InstanceNorm { .. });
    let operand = |(slot, value): (usize, &Value)| {
        let stored = match &value.quantization {
            _ if value.data.is_none() => {
                return (!value.dtype.is_float()).then_some(inputs[slot]);
            }
            _ if slot == 2 && has_bias => bias(value, &values[0], &values[1])?,
            // The HTP mishandles scales that are far apart.
            Some(_) if !op.is_heavy() && value.scalar() == Some(0.0) => {
                exactly_quantized(value, &values, op)?
            }
            None if value.dtype.is_float() => exactly_quantized(value, &values, op)?,
            None => return Some(inputs[slot]),
            Some(Quantization { axis: None, .. }) => value.converted(&inner(value).ok()?)?,
            Some(_) => per_channel(op, value).filter(|_| slot == 1)?,
        };
        Some(inputs[slot].builder.add(stored))
    };
    let operands: Option<Vec<Term>> = values.iter().enumerate().map(operand).collect();
    operands.filter(|_| !output.dtype.is_float()).ok_or_else(|| checks::NEEDS_FLOATS.into())
}

/// A float constant of one magnitude, such as a slope or a scale of ones, loses nothing.
fn exactly_quantized(value: &Value, others: &[Value], op: &Op) -> Option<Value> {
    let numbers = value.reals().filter(|_| !op.is_heavy())?;
    let number = Some(numbers[0]).filter(|first| numbers.iter().all(|other| other == first))?;
    let like = others.iter().find(|other| other.is_quantized() && other.data.is_none())?;
    if number == 0.0 {
        return value.converted(like);
    }
    let (dtype, most) = (like.dtype, like.dtype.range().1);
    let scale = number.abs() / most;
    let quantization =
        Some(Quantization::whole(scale as f32, if number < 0.0 { most as i64 } else { 0 }));
    value.converted(&Value { quantization, ..Value::plain(dtype, &[]) })
}

/// Weights with a scale for each output channel must be signed and symmetric.
fn per_channel(op: &Op, weights: &Value) -> Option<Value> {
    let stored = weights.quantization.as_ref()?;
    let axis = match op {
        Op::Conv { .. } | Op::TransposeConv(_) => weights.shape.len() - 1,
        Op::FullyConnected => 0,
        _ => return None,
    };
    let middle = if weights.dtype == DType::U8 { 128 } else { 0 };
    if stored.axis != Some(axis)
        || weights.dtype.size() > 1
        || stored.zero_points.iter().any(|&it| it != middle)
    {
        return None;
    }
    let quantization =
        Some(Quantization { zero_points: vec![0; stored.scales.len()], ..stored.clone() });
    let data = Some(weights.data.as_ref()?.iter().map(|byte| byte ^ middle as u8).collect());
    Some(Value { dtype: DType::I8, shape: weights.shape.clone(), quantization, data })
}

/// In 32 bits, with the product of the other two scales.
fn bias(bias: &Value, input: &Value, weights: &Value) -> Option<Value> {
    let (input, weights) = (input.quantization.as_ref()?, weights.quantization.as_ref()?);
    let scales: Vec<f32> = weights.scales.iter().map(|scale| scale * input.scales[0]).collect();
    let steps = bias.reals()?.into_iter().zip(scales.iter().cycle());
    let steps: Vec<f64> = steps.map(|(real, &scale)| (real / f64::from(scale)).round()).collect();
    steps.iter().all(|step| step.abs() <= i32::MAX.into()).then_some(())?;
    let quantization = Quantization {
        zero_points: vec![0; scales.len()],
        scales,
        axis: weights.axis.and(Some(0)),
    };
    Some(Value {
        quantization: Some(quantization),
        ..Value::constant(DType::I32, &bias.shape, steps)
    })
}

/// For the operands of a fully connected layer.
pub fn bias_or_zeros<'b>(inputs: &[Term<'b>]) -> Term<'b> {
    inputs.get(2).copied().unwrap_or_else(|| {
        let (input, weights) = (inputs[0].value(), inputs[1].value());
        let zeros =
            Value::constant(input.real_dtype(), &weights.shape[..1], vec![0.0; weights.shape[0]]);
        inputs[0].builder.add(bias(&zeros, &input, &weights).unwrap_or(zeros))
    })
}
