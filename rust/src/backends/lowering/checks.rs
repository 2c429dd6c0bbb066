//! What no device is asked to compute, as it would crash or differ from the CPU.

use crate::graph::passes::{Arithmetic, is_mask};
use crate::graph::{Binary, Node, Op, Reduction, Refusable, Value};
use crate::tensor::{DType, LARGEST_HALF};

/// Refuses a node as it is stored. If it fails in floats too, that reason is told instead.
pub const NEEDS_FLOATS: &str = "it has both quantized and float operands";

pub fn range(
    numbers: &[f64],
    dtype: DType,
    may_mask: bool,
    arithmetic: Arithmetic,
) -> Refusable<()> {
    let (held, fits): (_, &dyn Fn(f64) -> bool) = match dtype.is_float() {
        true => (DType::F16, &|x| x.abs() <= LARGEST_HALF || (may_mask && is_mask(x))),
        false => (DType::I32, &|x| {
            f64::from(x as i32) == x && x.abs() <= arithmetic.integer_limit as f64
        }),
    };
    let unfit = numbers.iter().find(|&&x| !fits(x));
    unfit.map_or(Ok(()), |x| Err(format!("its constant {x} does not fit the device's {held}")))
}

/// Refuses integers that would differ from the CPU's.
pub fn exactness(values: &[Value], node: &Node, arithmetic: Arithmetic) -> Refusable<()> {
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
pub fn shapes(values: &[Value], node: &Node, max_rank: usize) -> Refusable<()> {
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
pub fn quantized(op: &Op, inputs: &[&Value], output: &Value, has_kernel: bool) -> Refusable<()> {
    let all = || inputs.iter().copied().chain([output]);
    let is_mixed = *op != Op::Convert
        && all().any(Value::is_quantized)
        && (!has_kernel || all().any(|value| value.dtype.is_float()));
    if is_mixed { Err(NEEDS_FLOATS.into()) } else { Ok(()) }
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
