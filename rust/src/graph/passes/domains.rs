//! Finds the inputs for which a device's narrow numbers are right. It neither checks an index nor
//! reports an overflow.

use crate::graph::{Binary, Graph, Id, Node, Op, Reduction, Value};
use crate::tensor::{DType, LARGEST_HALF};

const INTEGER_LIMIT: u64 = 1 << 31;

/// The HTP sums and compares integers along an axis as float32.
const LARGEST_REDUCED: f64 = (1 << 24) as f64;

/// A number so vast that only its sign matters, as in an attention mask. float16's largest does too.
pub fn is_mask(number: f64) -> bool {
    number.abs() >= 1e9
}

/// What a device computes in.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    /// Whether it computes float32 in float16.
    pub is_half: bool,
    /// Integers are right in `-limit..limit`.
    pub integer_limit: u64,
    /// Whether it applies a leaky ReLU inside a quantized convolution, before any rounding.
    pub fuses_slopes: bool,
}

/// What an input or output may hold. A float is otherwise within float16's range.
#[derive(Clone, Copy, prost::Message)]
pub struct Domain {
    /// Integers are in `-limit..limit`.
    #[prost(uint64, optional, tag = "1")]
    pub limit: Option<u64>,
    #[prost(bool, tag = "2")]
    pub is_index: bool,
    /// Floats may be as low as they like, since all that are very low mean the same.
    #[prost(bool, tag = "3")]
    pub has_masks: bool,
    /// Only a softmax reads it, so adding a number to a row changes nothing.
    #[prost(bool, tag = "4")]
    pub is_logits: bool,
    /// Floats keep their own precision, and may hold anything.
    #[prost(bool, tag = "5")]
    pub is_exact: bool,
}

/// One for each input, and the one of all outputs.
pub fn domains(graph: &Graph, arithmetic: Arithmetic) -> (Vec<Domain>, Domain) {
    let (indices, masks) = (index_limits(graph), masks(graph));
    let limits = integer_limits(graph, &indices, arithmetic);
    let is_exact = !arithmetic.is_half
        && graph.values.iter().all(|value| value.dtype != DType::F16 || value.data.is_some());
    let domain = |(id, limit): (Id, u64)| {
        let (value, mut readers) = (&graph.values[id], readers(graph, id));
        let is_limited = limit < INTEGER_LIMIT || value.dtype == DType::I64;
        Domain {
            limit: (value.is_plain_integer() && is_limited).then_some(limit),
            is_index: value.is_plain_integer() && indices[id].is_some(),
            has_masks: masks[id],
            is_logits: readers.all(|node| matches!(node.op, Op::Softmax | Op::LogSoftmax)),
            is_exact,
        }
    };
    let inputs: Vec<Domain> = graph.inputs.iter().map(|it| it.id).zip(limits).map(domain).collect();
    let operands = graph.nodes.iter().filter(|node| !node.op.is_heavy() && !node.op.moves());
    let mut constants =
        operands.flat_map(|it| &it.inputs).filter_map(|&id| graph.values[id].reals());
    let has_masks =
        constants.any(|numbers| numbers.into_iter().any(|x| is_mask(x) || x == -LARGEST_HALF));
    (inputs, Domain { has_masks, is_exact, ..Domain::default() })
}

fn readers(graph: &Graph, id: Id) -> impl Iterator<Item = &Node> {
    graph.nodes.iter().filter(move |node| node.inputs.contains(&id))
}

/// For each value, whether it is only moved and added on its way into a softmax.
fn masks(graph: &Graph) -> Vec<bool> {
    let mut masks = vec![true; graph.values.len()];
    graph.outputs.iter().for_each(|port| masks[port.id] = false);
    for node in graph.nodes.iter().rev() {
        let passes_on = node.op.moves()
            || matches!(node.op, Op::Binary(Binary::Add) | Op::Select | Op::Concat { .. });
        let is_masking = node.op == Op::Softmax || (passes_on && masks[node.output]);
        node.inputs.iter().for_each(|&id| masks[id] &= is_masking);
    }
    masks
}

/// For each value, the size of the smallest axis that it indexes, if any.
fn index_limits(graph: &Graph) -> Vec<Option<u64>> {
    let mut limits: Vec<Option<u64>> = vec![None; graph.values.len()];
    for node in graph.nodes.iter().rev() {
        let (position, limit) = match (&node.op, passed_on(graph, node)) {
            (Op::Gather { axis } | Op::GatherElements { axis }, _) => {
                (1, Some(graph.values[node.inputs[0]].shape[*axis] as u64))
            }
            (_, Some(position)) => (position, limits[node.output]),
            (_, None) => continue,
        };
        let known = &mut limits[node.inputs[position]];
        *known = known.iter().chain(&limit).min().copied();
    }
    limits
}

/// The position of the operand whose numbers a node gives, if those are indices.
fn passed_on(graph: &Graph, node: &Node) -> Option<usize> {
    match node.op {
        // The last operand is the index as it came, where `as_indices` made the select.
        Op::Select if wraps(graph, node) => Some(2),
        Op::Reshape | Op::Transpose(_) | Op::Tile | Op::Convert => Some(0),
        _ => None,
    }
}

/// The nodes that compute indices, each with the domain in which those are valid.
pub fn computed_indices(graph: &Graph) -> Vec<(Node, Domain)> {
    let limits = index_limits(graph);
    let may_stray = |node: &&Node| {
        limits[node.output].is_some()
            && graph.values[node.output].is_plain_integer()
            && passed_on(graph, node).is_none()
    };
    let domain =
        |node: &Node| Domain { limit: limits[node.output], is_index: true, ..Domain::default() };
    graph.nodes.iter().filter(may_stray).map(|node| (node.clone(), domain(node))).collect()
}

fn wraps(graph: &Graph, select: &Node) -> bool {
    readers(graph, select.inputs[2]).any(|node| {
        node.output == select.inputs[0]
            && node.op == Op::Binary(Binary::Less)
            && graph.values[node.inputs[1]].scalar() == Some(0.0)
    })
}

/// How large a value can get, and the input with the largest limit among those that it comes from.
#[derive(Clone, Copy)]
struct Bound(f64, Option<usize>);

/// Halves the inputs' limits until no integer outgrows the device's, and none overflows a float.
fn integer_limits(graph: &Graph, indices: &[Option<u64>], arithmetic: Arithmetic) -> Vec<u64> {
    let of_type = |value: &Value| match value.data.is_some() && value.is_plain_integer() {
        true => value.reals().into_iter().flatten().fold(0.0, |most, x| x.abs().max(most)),
        false if value.is_plain_integer() => value.dtype.range().1,
        false if value.dtype == DType::Bool => 1.0,
        false => LARGEST_HALF,
    };
    let mut bounds: Vec<Bound> = graph.values.iter().map(|it| Bound(of_type(it), None)).collect();
    let mut limits: Vec<u64> = graph
        .inputs
        .iter()
        .map(|port| indices[port.id].unwrap_or(arithmetic.integer_limit))
        .collect();
    'lower: loop {
        for (position, port) in graph.inputs.iter().enumerate() {
            let (value, most) = (&graph.values[port.id], limits[position] as f64);
            if value.is_plain_integer() {
                bounds[port.id] = Bound(of_type(value).min(most), Some(position));
            }
        }
        for node in &graph.nodes {
            let (input, output) = (&graph.values[node.inputs[0]], &graph.values[node.output]);
            let is_floated = node.op == Op::Convert && input.is_plain_integer();
            let room = match output.dtype {
                _ if input.is_plain_integer()
                    && matches!(node.op, Op::Reduce(..) | Op::CumSum { .. }) =>
                {
                    LARGEST_REDUCED
                }
                _ if output.is_plain_integer() && is_computed_in_place(node, output) => {
                    INTEGER_LIMIT as f64
                }
                _ if output.is_plain_integer() => arithmetic.integer_limit as f64,
                dtype
                    if is_floated
                        && (dtype == DType::F16
                            || (arithmetic.is_half && dtype != DType::Bool)) =>
                {
                    LARGEST_HALF
                }
                _ => continue,
            };
            let Bound(most, source) = bound(graph, node, &bounds, &limits);
            if let Some(source) = source.filter(|&source| most > room && limits[source] > 0) {
                limits[source] /= 2;
                continue 'lower;
            }
            if matches!(node.op, Op::Reduce(reduction, _) if reduction.is_index()) {
                bounds[node.output] = Bound(input.count() as f64, None);
            } else if output.is_plain_integer() {
                bounds[node.output] = Bound(most.min(of_type(output)), source);
            }
        }
        return limits;
    }
}

/// Whether no device has to move its elements, for which some have narrower integers.
fn is_computed_in_place(node: &Node, output: &Value) -> bool {
    matches!(node.op, Op::Binary(_)) && output.shape.len() <= 4
}

fn bound(graph: &Graph, node: &Node, bounds: &[Bound], limits: &[u64]) -> Bound {
    let data = if node.op.moves() { &node.inputs[..1] } else { &node.inputs[..] };
    let (input, sizes) = (&graph.values[data[0]], data.iter().map(|&id| bounds[id].0));
    let most = match node.op {
        Op::Binary(Binary::Add | Binary::Sub) => sizes.sum::<f64>() + 1.0,
        Op::Binary(Binary::Mul) => sizes.product::<f64>() + 1.0,
        Op::Binary(Binary::Div) => bounds[data[0]].0,
        Op::CumSum { axis, .. } => sizes.product::<f64>() * input.shape[axis] as f64,
        Op::Reduce(Reduction::Sum, _) => {
            sizes.product::<f64>() * (input.count() / graph.values[node.output].count()) as f64
        }
        _ => sizes.fold(0.0, f64::max),
    };
    Bound(most, data.iter().filter_map(|&id| bounds[id].1).max_by_key(|&source| limits[source]))
}
