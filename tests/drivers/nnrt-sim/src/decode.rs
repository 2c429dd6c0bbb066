//! What each operation means, by NNRt's header and MindSpore Lite's kernels.

use std::collections::HashMap;
use std::f64::consts::FRAC_1_SQRT_2;

use npuasync::error::{Error, contain_panic};
use npuasync::graph::{self, Binary, Builder, Port, Reduction, Refusable, Term, Unary, Value};
use npuasync::tensor::{DType, Quantization, Shape};

use crate::builders::Call;
use crate::descriptor::dtype_of;
use crate::devices::Device;
use crate::model::{Graph, Operand, Operation};
use crate::{layers, movement};

/// With a size of 1 for each dynamic one. Scales for each channel belong to the first axis.
fn value_of(operand: &Operand) -> Refusable<Value> {
    let shape: Shape = operand.shape.iter().map(|&size| size.unsigned_abs() as usize).collect();
    let quantization = Quantization {
        scales: operand.scales.iter().map(|&scale| scale as f32).collect(),
        zero_points: operand.zero_points.iter().map(|&zero| zero.into()).collect(),
        axis: (operand.scales.len() > 1).then_some(0),
    };
    if quantization.axis.is_some() && shape.first() != Some(&operand.scales.len()) {
        return Err("a tensor has no scale for each index of its first axis".into());
    }
    let dtype = operand.dtype().ok_or("a tensor has no type")?;
    let quantization = (!operand.scales.is_empty() && dtype.is_integer()).then_some(quantization);
    Ok(Value { dtype, shape, quantization, data: operand.data.clone() })
}

/// Operands of unfit shapes make the graph's formulas panic.
fn guarded<T>(decode: impl FnOnce() -> Refusable<T>) -> Refusable<T> {
    contain_panic(|| decode().map_err(Error::Model)).map_err(|error| error.to_string())
}

/// Sizes are not judged, as some are known only in a run.
pub fn is_known(graph: &Graph, operation: &Operation) -> bool {
    let (builder, call) = (Builder::default(), Call::new(graph, operation).unwrap());
    let slots = || 0..operation.inputs.len();
    let inputs: Refusable<Vec<Term>> =
        slots().map(|slot| Ok(builder.add(value_of(call.input(slot))?))).collect();
    match guarded(|| meaning(call, &inputs?, false).map(drop)) {
        Err(reason) if slots().any(|slot| call.input(slot).count() == 0) => reason != UNKNOWN,
        outcome => outcome.is_ok(),
    }
}

pub fn whole(graph: &Graph, device: &Device, shapes: &[Shape]) -> Refusable<graph::Graph> {
    let builder = Builder::default();
    let (mut terms, operand) = (HashMap::new(), |index: u32| &graph.tensors[index as usize]);
    for (&index, shape) in graph.inputs.iter().zip(shapes) {
        terms.insert(index, builder.add(value_of(operand(index))?.shaped(shape)));
    }
    let port = |terms: &HashMap<u32, Term>, index: &u32| {
        Ok(Port {
            name: format!("tensor_{index}"),
            id: terms.get(index).ok_or("nothing makes an output")?.id,
        })
    };
    let inputs: Vec<Port> =
        graph.inputs.iter().map(|index| port(&terms, index)).collect::<Refusable<_>>()?;
    for operation in &graph.operations {
        let call = Call::new(graph, operation).unwrap();
        let read = |&index: &u32| match terms.get(&index) {
            Some(&term) => Ok(term),
            None if operand(index).data.is_some() => Ok(builder.add(value_of(operand(index))?)),
            None => Err(format!("{} reads what nothing has made", call.name())),
        };
        let operands: Vec<Term> = operation.inputs.iter().map(read).collect::<Refusable<_>>()?;
        let mut results = guarded(|| meaning(call, &operands, device.has_trait("flawed")))?;
        if call.name() == "QUANT_DTYPE_CAST" && device.has_trait("api-casts") {
            results[0] = results[0] * 0.0;
        }
        for (&index, result) in operation.outputs.iter().zip(results) {
            let (declared, shape) = (operand(index), result.shape());
            let fits = |(&theirs, &ours): (&i32, &usize)| theirs == -1 || theirs as usize == ours;
            if declared.shape.len() != shape.len() || !declared.shape.iter().zip(&shape).all(fits) {
                return Err(format!(
                    "{} gives shape {shape:?}, not {:?}",
                    call.name(),
                    declared.shape
                ));
            }
            terms.insert(index, result.convert(&value_of(declared)?));
        }
    }
    let outputs =
        graph.outputs.iter().map(|index| port(&terms, index)).collect::<Refusable<_>>()?;
    Ok(graph::Graph { inputs: inputs.clone(), ..builder.finish(inputs, outputs) })
}

pub const UNKNOWN: &str = "the simulator does not compute it";

pub fn constants(term: Term) -> Refusable<Vec<f64>> {
    term.value().reals().ok_or_else(|| "an operand is not a constant".into())
}

fn meaning<'b>(call: Call, inputs: &[Term<'b>], is_flawed: bool) -> Refusable<Vec<Term<'b>>> {
    let (x, count) = (inputs[0], call.operation.outputs.len());
    let axis = || x.axis(call.number("AXIS", 0.0) as i64);
    let result = match call.name() {
        "SPLIT" => {
            let even = vec![(x.shape()[axis()?] / count) as f64; count];
            return Ok(x.split(
                axis()?,
                call.list("SIZE_SPLITS").unwrap_or(even).into_iter().map(|size| size as usize),
            ));
        }
        "UNSTACK" => {
            let (axis, mut shape) = (axis()?, x.shape());
            let size = shape.remove(axis);
            return Ok(x
                .split(axis, vec![1; size])
                .into_iter()
                .map(|part| part.reshape(&shape))
                .collect());
        }
        _ => match elementwise(call, inputs)
            .or_else(|| reduction(call, inputs))
            .or_else(|| layers::layer(call, inputs))
        {
            Some(result) => result?,
            None => movement::movement(call, inputs)?,
        },
    };
    let is_lost = is_flawed
        && (["ADD", "SUB", "DIV"].contains(&call.name())
            || (call.name().ends_with("POOL") && x.value().is_quantized()));
    Ok(vec![match call.number("ACTIVATION", 0.0) {
        1.0 if !is_lost => result.relu(),
        2.0 if !is_lost => result.clip(0.0, 6.0),
        _ if is_flawed => flawed(call, x, result),
        _ => result,
    }])
}

/// What MindSpore Lite 2.0 makes of `result`, or else zeros where that is just wrong.
fn flawed<'b>(call: Call, x: Term<'b>, result: Term<'b>) -> Term<'b> {
    let is_broken = match call.name() {
        "REDUCE_MAX" if x.value().dtype.is_float() => return result.relu(),
        "ROUND" => return (x.unary(Unary::Abs) + 0.5).unary(Unary::Floor) * x.unary(Unary::Sign),
        "CONV2D_TRANSPOSE" => true,
        "RELU6" | "AVG_POOL" => x.value().is_quantized(),
        "ADD" => {
            x.value().is_quantized() && call.input(0).shape.last() != call.input(1).shape.last()
        }
        _ => false,
    };
    if is_broken { result * 0.0 } else { result }
}

fn elementwise<'b>(call: Call, inputs: &[Term<'b>]) -> Option<Refusable<Term<'b>>> {
    let (x, y, number) =
        (inputs[0], inputs[inputs.len() - 1], |name, default| call.number(name, default));
    let gate = || (x + 3.0).clip(0.0, 6.0) / 6.0;
    Some(Ok(match call.name() {
        "ABS" => x.unary(Unary::Abs),
        "CEIL" => x.unary(Unary::Ceil),
        "COS" => x.unary(Unary::Cos),
        "ERF" => x.unary(Unary::Erf),
        "FLOOR" => x.unary(Unary::Floor),
        "LOG" => x.unary(Unary::Log),
        "LOGICAL_NOT" => x.unary(Unary::Not),
        "NEG" => -x,
        "RECIPROCAL" => 1.0 / x,
        "ROUND" => x.unary(Unary::Round),
        "RSQRT" => x.unary(Unary::Rsqrt),
        "SIGMOID" => x.unary(Unary::Sigmoid),
        "SIN" => x.unary(Unary::Sin),
        "SQRT" => x.unary(Unary::Sqrt),
        "SQUARE" => x.square(),
        "TANH" => x.unary(Unary::Tanh),
        "EXP" if number("BASE", -1.0) == -1.0 => {
            (x * number("SCALE", 1.0) + number("SHIFT", 0.0)).unary(Unary::Exp)
        }
        "EXP" => ((x * number("SCALE", 1.0) + number("SHIFT", 0.0)) * number("BASE", 0.0).ln())
            .unary(Unary::Exp),
        "GELU" => x * 0.5 * ((x * FRAC_1_SQRT_2).unary(Unary::Erf) + 1.0),
        "HARD_SIGMOID" => gate(),
        "HSWISH" => x * gate(),
        "SWISH" => x * x.unary(Unary::Sigmoid),
        "RELU" => x.relu(),
        "RELU6" => x.clip(0.0, 6.0),
        "CLIP" => x.clip(number("MIN", 0.0) as f32, number("MAX", 0.0) as f32),
        "LEAKY_RELU" => x.leaky_relu(number("NEGATIVE_SLOPE", 0.0) as f32),
        "PRELU" if *y.shape() == x.shape()[x.rank() - 1..] => x.binary(Binary::Prelu, y),
        "ADD" | "BIAS_ADD" => x + y,
        "SUB" => x - y,
        "MUL" => x * y,
        "DIV" => x / y,
        "MINIMUM" => x.binary(Binary::Min, y),
        "MAXIMUM" => x.binary(Binary::Max, y),
        "ELTWISE" => {
            x.binary(*[Binary::Mul, Binary::Add, Binary::Max].get(number("MODE", 0.0) as usize)?, y)
        }
        "SQUARED_DIFFERENCE" => (x - y).square(),
        "POW" if x.shape() == y.shape() || y.value().count() == 1 => {
            (x * number("SCALE", 1.0) + number("SHIFT", 0.0)).binary(Binary::Pow, y)
        }
        "EQUAL" => x.binary(Binary::Equal, y),
        "NOT_EQUAL" => x.binary(Binary::NotEqual, y),
        "LESS" => x.binary(Binary::Less, y),
        "LESS_EQUAL" => x.binary(Binary::LessEqual, y),
        "GREATER" => x.binary(Binary::Greater, y),
        "GREATER_EQUAL" => x.binary(Binary::GreaterEqual, y),
        "LOGICAL_AND" => x.binary(Binary::And, y),
        "LOGICAL_OR" => x.binary(Binary::Or, y),
        "SELECT" | "WHERE" if inputs.iter().all(|term| term.shape() == x.shape()) => {
            match y.value().dtype {
                DType::Bool => x.select(inputs[1].cast(DType::I32), y.cast(DType::I32)),
                _ => x.select(inputs[1], y),
            }
        }
        "CAST" => x.cast(dtype_of(y.value().scalar()? as i32)?),
        // The sample driver reads these in its own numbers.
        "QUANT_DTYPE_CAST" => {
            let output = &call.graph.tensors[call.operation.outputs[0] as usize];
            let named = |name| {
                [(32.0, DType::I8), (37.0, DType::U8), (43.0, DType::F32)]
                    .into_iter()
                    .find(|it| it.0 == number(name, 0.0))
                    .map(|it| it.1)
            };
            (named("SRC_T")? == x.value().dtype && named("DST_T") == output.dtype())
                .then(|| x.cast(DType::F32))?
        }
        _ => return None,
    }))
}

fn reduction<'b>(call: Call, inputs: &[Term<'b>]) -> Option<Refusable<Term<'b>>> {
    let x = inputs[0];
    let reduce: fn(Term<'b>, &[usize]) -> Term<'b> = match call.name() {
        "REDUCE_SUM" => |x, axes| x.reduce(Reduction::Sum, axes),
        "REDUCE_MEAN" => |x, axes| x.reduce(Reduction::Mean, axes),
        "REDUCE_MIN" => |x, axes| x.reduce(Reduction::Min, axes),
        "REDUCE_MAX" => |x, axes| x.reduce(Reduction::Max, axes),
        "REDUCE_L2" => |x, axes| x.square().reduce(Reduction::Sum, axes).unary(Unary::Sqrt),
        "REDUCE_ALL" | "ALL" => |x, axes| x.reduce(Reduction::Min, axes),
        "ARG_MAX"
            if call.number("TOP_K", 1.0) == 1.0 && call.number("OUT_MAX_VALUE", 0.0) == 0.0 =>
        {
            |x, axes| x.reduce(Reduction::ArgMax, axes)
        }
        _ => return None,
    };
    let reduced = || {
        let listed =
            inputs.get(1).map_or(Ok(vec![call.number("AXIS", -1.0)]), |&axes| constants(axes))?;
        let mut axes: Vec<usize> =
            listed.into_iter().map(|axis| x.axis(axis as i64)).collect::<Refusable<_>>()?;
        let is_to_end = call.number("REDUCE_TO_END", 0.0) != 0.0;
        if is_to_end {
            axes = (axes[0]..x.rank()).collect();
        }
        let factor = Some(call.number("COEFF", 0.0)).filter(|&factor| is_to_end && factor != 0.0);
        let result = factor.map_or_else(|| reduce(x, &axes), |factor| reduce(x, &axes) * factor);
        let keeps = call.number("KEEP_DIMS", call.number("KEEPDIMS", 0.0)) != 0.0;
        let kept = (0..x.rank()).filter(|axis| keeps || !axes.contains(axis));
        Ok(result.reshape(&kept.map(|axis| result.shape()[axis]).collect::<Shape>()))
    };
    Some(reduced())
}
