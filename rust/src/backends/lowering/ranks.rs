//! The shapes that a node has on a device, which holds values with one to four axes.

use crate::graph::{Node, Op, Refusable, Term, Value};
use crate::tensor::Shape;

pub const USUAL_RANK: usize = 4;

pub struct Fitted {
    pub op: Op,
    pub inputs: Vec<Shape>,
    pub output: Shape,
}

/// A scalar becomes a vector, and leading axes past the limit are joined.
pub fn held_shape(shape: &[usize]) -> Shape {
    let (joined, rest) =
        shape.split_at(shape.len().saturating_sub(USUAL_RANK - 1).max(1).min(shape.len()));
    [&[joined.iter().product()], rest].concat().into()
}

pub fn fit(values: &[Value], node: &Node) -> Refusable<Fitted> {
    let shapes: Vec<&[usize]> =
        node.inputs.iter().chain([&node.output]).map(|&id| &values[id].shape[..]).collect();
    let is_usual = shapes.iter().all(|shape| (1..=USUAL_RANK).contains(&shape.len()));
    let own = || shapes.iter().map(|&shape| shape.into()).collect();
    let (op, mut inputs): (Op, Vec<Shape>) = match node.op {
        Op::Conv { .. } | Op::TransposeConv(_) | Op::Pool(..) => (node.op.clone(), own()),
        Op::Gather { axis } if !is_usual || (axis > 0 && shapes[1].len() > 1) => {
            let size = |sizes: &[usize]| sizes.iter().product();
            let (before, after) = (size(&shapes[0][..axis]), size(&shapes[0][axis + 1..]));
            let (length, count) = (shapes[0][axis], size(shapes[1]));
            let shapes = [&[before, length, after][..], &[count], &[before, count, after]];
            (Op::Gather { axis: 1 }, shapes.map(Into::into).into())
        }
        _ if is_usual => (node.op.clone(), own()),
        Op::Binary(_)
        | Op::Select
        | Op::MatMul
        | Op::Reduce(..)
        | Op::CumSum { .. }
        | Op::Concat { .. }
        | Op::Slice(_)
        | Op::Pad(..)
        | Op::Tile
        | Op::GatherElements { .. } => join_axes(&node.op, &shapes)?,
        _ => (node.op.clone(), shapes.iter().map(|shape| held_shape(shape)).collect()),
    };
    Ok(Fitted { op, output: inputs.pop().expect("the last is the output's"), inputs })
}

/// Joins the neighbouring axes that `op` treats alike. All shapes have one rank.
fn join_axes(op: &Op, shapes: &[&[usize]]) -> Refusable<(Op, Vec<Shape>)> {
    let output = shapes[shapes.len() - 1];
    let pattern = |axis: usize| shapes.iter().map(move |shape| shape[axis] == output[axis]);
    let stands_alone = |at: usize| match *op {
        Op::Binary(_) | Op::Select => false,
        Op::MatMul => at + 2 >= output.len(),
        Op::Reduce(reduction, ref axes) => reduction.is_index() && axes.contains(&at),
        Op::CumSum { axis, .. } | Op::GatherElements { axis } if axis == at => true,
        _ => pattern(at).any(|is_same| !is_same),
    };
    let counts = |&axis: &usize| stands_alone(axis) || shapes.iter().any(|shape| shape[axis] > 1);
    let axes: Vec<usize> = (0..output.len()).filter(counts).collect();
    let are_alike =
        |&a: &usize, &b: &usize| !stands_alone(a) && !stands_alone(b) && pattern(a).eq(pattern(b));
    let groups: Vec<&[usize]> = axes.chunk_by(are_alike).collect();
    if groups.len() > USUAL_RANK {
        return Err(format!("it needs {} axes, and the device has {USUAL_RANK}", groups.len()));
    }
    let joined = |shape: &&[usize]| {
        let size = |group: &&[usize]| group.iter().map(|&axis| shape[axis]).product();
        held_shape(&groups.iter().map(size).collect::<Shape>())
    };
    let firsts: Vec<usize> = groups.iter().map(|group| group[0]).collect();
    Ok((op.on_axes(&firsts), shapes.iter().map(joined).collect()))
}

/// Joins the axes that stay neighbours. If too many are left, moves one at a time.
pub fn transpose_in_steps<'b>(
    mut x: Term<'b>,
    shape: &[usize],
    order: &[usize],
    max_rank: usize,
) -> Term<'b> {
    let order: Vec<usize> = order.iter().copied().filter(|&axis| shape[axis] > 1).collect();
    let follows = |&a: &usize, &b: &usize| b > a && shape[a + 1..b].iter().all(|&size| size == 1);
    let runs: Vec<&[usize]> = order.chunk_by(follows).collect();
    let size = |runs: &[&[usize]]| {
        runs.iter().flat_map(|run| *run).map(|&axis| shape[axis]).product::<usize>()
    };
    let mut current = runs.clone();
    current.sort();
    let position = |current: &[&[usize]], run| {
        current.iter().position(|other| other == run).expect("it is a run")
    };
    if (1..=max_rank).contains(&runs.len()) {
        let sizes: Vec<usize> = current.chunks(1).map(size).collect();
        return x
            .reshape(&sizes)
            .transpose(&runs.iter().map(|run| position(&current, run)).collect::<Vec<_>>());
    }
    for (to, run) in runs.iter().enumerate() {
        let from = position(&current, run);
        if from > to {
            let parts =
                [&current[..to], &current[to..from], &current[from..=from], &current[from + 1..]];
            x = x.reshape(&parts.map(size)).transpose(&[0, 2, 1, 3]);
            current[to..=from].rotate_right(1);
        }
    }
    x
}
