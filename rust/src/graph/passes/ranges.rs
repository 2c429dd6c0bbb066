//! Finds the inputs that are used as indices. A device does not check them as an engine does.

use crate::graph::{Binary, Graph, Op};

/// For each input, the size of the smallest axis that it indexes, if any.
pub fn index_limits(graph: &Graph) -> Vec<Option<usize>> {
    let mut limits: Vec<Option<usize>> = vec![None; graph.values.len()];
    for node in graph.nodes.iter().rev() {
        let size = |axis: usize| Some(graph.values[node.inputs[0]].shape[axis]);
        let (position, limit) = match node.op {
            Op::Gather { axis } | Op::GatherElements { axis } => (1, size(axis)),
            // The last operand is the index as it came, where `as_indices` made the select.
            Op::Select if wraps(graph, node.inputs[0], node.inputs[2]) => (2, limits[node.output]),
            Op::Reshape | Op::Transpose(_) | Op::Tile | Op::Convert => (0, limits[node.output]),
            _ => continue,
        };
        let known = &mut limits[node.inputs[position]];
        *known = known.iter().chain(&limit).min().copied();
    }
    let is_index = |id: usize| graph.values[id].is_plain_integer();
    graph.inputs.iter().map(|port| limits[port.id].filter(|_| is_index(port.id))).collect()
}

fn wraps(graph: &Graph, condition: usize, index: usize) -> bool {
    graph.nodes.iter().find(|node| node.output == condition).is_some_and(|node| {
        node.op == Op::Binary(Binary::Less)
            && node.inputs[0] == index
            && graph.values[node.inputs[1]].scalar() == Some(0.0)
    })
}
