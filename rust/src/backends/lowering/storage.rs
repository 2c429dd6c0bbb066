//! The types in which a device holds values: unsigned quantized ones, and 32-bit integers.

use half::f16;

use super::ranks::held_shape;
use crate::graph::passes::{Arithmetic, LARGEST_FLOAT, is_mask};
use crate::graph::{Binary, Node, Op, Reduction, Refusable, Term, Value};
use crate::tensor::{DType, Quantization};

const SMALLEST_FLOAT: f64 = f16::MIN_POSITIVE_SUBNORMAL.to_f64_const();
pub const MIXED: &str = "it has both quantized and float operands";

pub fn outer(value: &Value) -> Value {
    value.shaped(&held_shape(&value.shape))
}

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
    let is_large = |bytes: &[u8; 4]| f64::from(f32::from_ne_bytes(*bytes)).abs() > LARGEST_FLOAT;
    let is_lost = |x: f64| x != 0.0 && x.abs() < SMALLEST_FLOAT;
    if let Some(factor) = value.scalar().filter(|&x| *op == Op::Binary(Binary::Mul) && is_lost(x)) {
        return Err(format!("its factor {factor:e} would be zero in float16"));
    } else if value.dtype == DType::F32 && !data.as_chunks().0.iter().any(is_large) {
        return Ok(Value { data: Some(data.clone()), ..held });
    }
    let numbers = value.reals().unwrap_or_default();
    check_range(
        &numbers,
        value.dtype,
        !op.is_heavy() && *op != Op::Binary(Binary::Div),
        arithmetic,
    )?;
    // As infinity, zero times a mask would be NaN.
    let limit = if value.dtype.is_float() { LARGEST_FLOAT } else { f64::INFINITY };
    Ok(Value::constant(
        held.dtype,
        &held.shape,
        numbers.into_iter().map(|x| x.clamp(-limit, limit)),
    ))
}

pub fn check_range(
    numbers: &[f64],
    dtype: DType,
    may_mask: bool,
    arithmetic: Arithmetic,
) -> Refusable<()> {
    let (held, fits): (_, &dyn Fn(f64) -> bool) = match dtype.is_float() {
        true => (DType::F16, &|x| x.abs() <= LARGEST_FLOAT || (may_mask && is_mask(x))),
        false => (DType::I32, &|x| {
            f64::from(x as i32) == x && x.abs() <= arithmetic.integer_limit as f64
        }),
    };
    let unfit = numbers.iter().find(|&&x| !fits(x));
    unfit.map_or(Ok(()), |x| Err(format!("its constant {x} does not fit the device's {held}")))
}

/// Refuses integers that would differ from the CPU's.
pub fn check_exactness(values: &[Value], node: &Node, arithmetic: Arithmetic) -> Refusable<()> {
    let (input, output) = (&values[node.inputs[0]], &values[node.output]);
    let may_wrap = match node.op {
        Op::Binary(Binary::Min | Binary::Max) | Op::Reduce(Reduction::Min | Reduction::Max, _) => {
            false
        }
        Op::Select | Op::Concat { .. } => false,
        Op::Convert if input.real_dtype().is_float() && output.is_plain_integer() => {
            let float = if arithmetic.is_half {
                "round the number to float16 first"
            } else {
                "not overflow as the CPU does"
            };
            return Err(format!("the device would {float}"));
        }
        Op::Convert => input.dtype.may_overflow(output.dtype),
        ref op => !op.moves(),
    };
    match may_wrap && output.is_plain_integer() && output.dtype.size() < 4 {
        true => Err(format!("the device would not wrap {} as the CPU does", output.dtype)),
        false => Ok(()),
    }
}

/// A driver may validate these, and then crash.
pub fn check_shapes(values: &[Value], node: &Node, max_rank: usize) -> Refusable<()> {
    let shapes = || node.inputs.iter().chain([&node.output]).map(|&id| &values[id].shape);
    if shapes().any(|shape| shape.contains(&0)) {
        return Err("it has an empty operand".into());
    }
    match shapes().find(|shape| !(1..=max_rank).contains(&shape.len())) {
        Some(shape) => Err(format!("the device has no tensors of rank {}", shape.len())),
        None => Ok(()),
    }
}

/// Only a conversion may have both quantized and float values.
pub fn check_quantized(
    op: &Op,
    inputs: &[&Value],
    output: &Value,
    has_kernel: bool,
) -> Refusable<()> {
    let all = || inputs.iter().copied().chain([output]);
    let is_mixed = *op != Op::Convert
        && all().any(Value::is_quantized)
        && (!has_kernel || all().any(|value| value.dtype.is_float()));
    if is_mixed { Err(MIXED.into()) } else { Ok(()) }
}

/// Devices lack these on plain integers, or round them otherwise.
pub fn needs_reals(op: &Op) -> bool {
    op.is_heavy()
        || matches!(
            op,
            Op::Binary(Binary::Div | Binary::Pow | Binary::Prelu)
                | Op::Reduce(Reduction::Mean, _)
                | Op::Pool(..)
                | Op::Resize { .. }
        )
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
                return Some(inputs[slot]).filter(|_| !value.dtype.is_float());
            }
            _ if slot == 2 && has_bias => bias(value, &values[0], &values[1])?,
            // The driver mishandles scales that are far apart.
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
    operands.filter(|_| !output.dtype.is_float()).ok_or_else(|| MIXED.into())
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
