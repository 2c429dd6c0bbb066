//! Has an operator on quantized values give a quantized result at once, where its floats would
//! only be moved and clipped on their way to being quantized.

use super::Arithmetic;
use crate::graph::{Binary, Graph, Id, Node, Op, Value};
use crate::tensor::Quantization;

pub fn quantize_early(mut graph: Graph, arithmetic: Arithmetic) -> Graph {
    let (uses, mut makers) = (graph.uses(), vec![None; graph.values.len()]);
    for index in 0..graph.nodes.len() {
        let Node { ref op, ref inputs, output, .. } = graph.nodes[index];
        let (input, target) = (inputs[0], &graph.values[output]);
        let search = Search { graph: &graph, uses: &uses, makers: &makers, arithmetic };
        makers[output] = match (*op == Op::Convert && target.is_quantized())
            .then(|| search.floats_behind(input, target))
            .flatten()
        {
            Some(changes) => {
                changes.into_iter().for_each(|(id, value)| graph.values[id] = value);
                makers[input].inspect(|&maker| graph.nodes[maker].output = output)
            }
            None => Some(index),
        };
    }
    let mut indices = 0..;
    graph.nodes.retain(|node| makers[node.output] == indices.next());
    graph
}

struct Search<'a> {
    graph: &'a Graph,
    uses: &'a [usize],
    makers: &'a [Option<usize>],
    arithmetic: Arithmetic,
}

impl Search<'_> {
    fn maker(&self, id: Id) -> Option<&Node> {
        Some(&self.graph.nodes[self.makers[id]?])
    }

    fn is_convolved(&self, id: Id) -> bool {
        self.maker(id).is_some_and(|node| match node.op {
            Op::Transpose(_) => self.is_convolved(node.inputs[0]),
            ref op => matches!(op, Op::Conv { .. }),
        })
    }

    /// The values from `id` back to quantized operands, each as it is then stored.
    fn floats_behind(&self, id: Id, target: &Value) -> Option<Vec<(Id, Value)>> {
        let values = &self.graph.values;
        let is_float = |id: Id| values[id].dtype.is_float() && values[id].data.is_none();
        let node = self.maker(id).filter(|_| is_float(id) && self.uses[id] == 1)?;
        let mut changes = vec![(id, target.shaped(&values[id].shape))];
        for &input in node.inputs.iter().filter(|&&input| is_float(input)) {
            let target = match node.op {
                Op::Clip { .. } | Op::Concat { .. } => target.clone(),
                Op::Binary(Binary::Prelu)
                    if self.arithmetic.fuses_slopes && self.is_convolved(input) =>
                {
                    before_slope(target, values[node.inputs[1]].scalar()?)?
                }
                ref op if op.moves() && !matches!(op, Op::Pad(..)) => target.clone(),
                _ => return None,
            };
            changes.extend(self.floats_behind(input, &target)?);
        }
        Some(changes)
    }
}

/// Wide enough for all that a leaky ReLU takes into the target's range. A device joins that with
/// its convolution, so the wider steps are never rounded to.
fn before_slope(target: &Value, slope: f64) -> Option<Value> {
    let ((least, most), (first, last)) = (target.real_range()?, target.dtype.range());
    let least = least / Some(slope).filter(|slope| (0.005..1.0).contains(slope))?;
    let scale = (most - least) / (last - first);
    let quantization = Quantization::whole(scale as f32, (first - least / scale).round() as i64);
    Some(Value { quantization: Some(quantization), ..target.clone() })
}
