//! Puts off each transpose until an operator needs it, so that those around convolutions meet
//! and cancel.

use std::collections::HashMap;

use crate::graph::{Builder, Graph, Id, Node, Op, Port, Term};
use crate::tensor::Shape;

type Order = Vec<usize>;

pub fn cancel_transposes(graph: &Graph) -> Graph {
    // Behind a fork, a transpose that was put off may be needed on each branch.
    let count = |graph: &Graph| {
        graph.nodes.iter().filter(|node| matches!(node.op, Op::Transpose(_))).count()
    };
    [false, true].map(|sink| rewrite(graph, sink)).into_iter().min_by_key(count).expect("two")
}

pub(super) fn inverse(order: &[usize]) -> Order {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(new, &old)| inverse[old] = new);
    inverse
}

fn permuted<T: Clone>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&axis| items[axis].clone()).collect()
}

/// With `sink`, transposes pass through the operators that work in any layout.
fn rewrite(graph: &Graph, sink: bool) -> Graph {
    let builder = Builder::over(graph.values.clone());
    let mut layouts = Layouts { builder: &builder, held: HashMap::new(), made: HashMap::new() };
    for node in &graph.nodes {
        builder.step.set(node.step);
        let held = layouts.place(node, sink);
        layouts.held.insert(node.output, held);
    }
    let output = |port: &Port| Port { id: layouts.upright(port.id).id, name: port.name.clone() };
    let outputs = graph.outputs.iter().map(output).collect();
    builder.finish(graph.inputs.clone(), outputs)
}

struct Layouts<'b> {
    builder: &'b Builder,
    /// Each old value is a new one, transposed by this order.
    held: HashMap<Id, (Term<'b>, Order)>,
    /// The transposes that exist.
    made: HashMap<(Id, Order), Term<'b>>,
}

impl<'b> Layouts<'b> {
    fn held(&self, id: Id) -> (Term<'b>, Order) {
        let term = self.builder.term(id);
        self.held.get(&id).cloned().unwrap_or_else(|| (term, (0..term.rank()).collect()))
    }

    /// The old value `id`, transposed by `order`.
    fn transposed(&mut self, id: Id, order: &[usize]) -> Term<'b> {
        let (term, pending) = self.held(id);
        let (order, shape) = (permuted(&pending, order), term.shape());
        *self.made.entry((term.id, order.clone())).or_insert_with(|| {
            match order.iter().filter(|&&axis| shape[axis] > 1).is_sorted() {
                true => term.reshape(&permuted(&shape, &order)),
                false => term.transpose(&order),
            }
        })
    }

    fn upright(&mut self, id: Id) -> Term<'b> {
        self.transposed(id, &(0..self.builder.term(id).rank()).collect::<Order>())
    }

    fn place(&mut self, node: &Node, sink: bool) -> (Term<'b>, Order) {
        let output = self.builder.term(node.output).value();
        let (first, pending) = self.held(node.inputs[0]);
        match &node.op {
            Op::Transpose(order) => return (first, permuted(&pending, order)),
            Op::Reshape => {
                let regrouped = regroup(&first.shape(), &pending, &output.shape);
                if let Some((shape, order)) = regrouped.filter(|_| sink || pending.is_sorted()) {
                    return (first.reshape(&shape), order);
                }
            }
            _ => {}
        }
        // The largest operand with a transpose pending decides.
        let operands = node.inputs.iter().map(|&id| self.held(id));
        let waiting =
            operands.filter(|(_, order)| order.len() == output.shape.len() && !order.is_sorted());
        let chosen = waiting.max_by_key(|(term, _)| term.value().count()).filter(|_| sink);
        let changes_rank =
            matches!(node.op, Op::Gather { .. }) && self.held(node.inputs[1]).1.len() != 1;
        let chosen = chosen.filter(|_| !changes_rank);
        let sunk = chosen.and_then(|(_, order)| Some((in_layout(&node.op, &order)?, order)));
        let Some((op, order)) = sunk else {
            let inputs: Vec<Term> = node.inputs.iter().map(|&id| self.upright(id)).collect();
            let order = (0..output.shape.len()).collect();
            return (self.builder.node(node.op.clone(), &inputs, output), order);
        };
        let back = inverse(&order);
        let operand = |(position, &id): (usize, &Id)| match (&op, position) {
            (Op::Gather { .. }, 1) => self.upright(id),
            _ => self.transposed(id, &back),
        };
        let inputs: Vec<Term> = node.inputs.iter().enumerate().map(operand).collect();
        (self.builder.node(op, &inputs, output.shaped(&permuted(&output.shape, &back))), order)
    }
}

/// The operator that does the same before a transpose by `order` as `op` does after it.
fn in_layout(op: &Op, order: &[usize]) -> Option<Op> {
    let commutes = match op {
        Op::Unary(_) | Op::Binary(_) | Op::Clip { .. } | Op::Select | Op::Convert | Op::Tile => {
            true
        }
        Op::Concat { .. } | Op::Gather { .. } | Op::Slice(_) | Op::Pad(..) | Op::Reduce(..) => true,
        Op::Softmax | Op::LogSoftmax => order.last() == Some(&(order.len() - 1)),
        _ => false,
    };
    commutes.then(|| op.on_axes(&inverse(order)))
}

/// Swaps a transpose by `order` with the reshape to `target` behind it, if that only splits axes
/// and joins neighbours. Gives the new reshape's shape, and the order of the new transpose.
fn regroup(shape: &[usize], order: &[usize], target: &[usize]) -> Option<(Shape, Order)> {
    // Runs of axes that stay neighbours, as (first axis, size), in the order after the transpose.
    let mut runs: Vec<(usize, usize)> = Vec::new();
    let mut next = None;
    for &axis in order.iter().filter(|&&axis| shape[axis] > 1) {
        match runs.last_mut().filter(|_| next == Some(axis)) {
            Some(run) => run.1 *= shape[axis],
            None => runs.push((axis, shape[axis])),
        }
        next = (axis + 1..shape.len()).find(|&later| shape[later] > 1);
    }
    // Each axis of the target lies in one run. One of size 1 stays beside its predecessor.
    let (mut runs, mut homes) = (runs.into_iter(), Vec::new());
    let (mut home, mut left) = (0, 1);
    for &size in target {
        if left == 1 && size > 1 {
            (home, left) = runs.next()?;
        }
        left = (left % size == 0).then_some(left / size)?;
        homes.push(home);
    }
    let mut back: Order = (0..target.len()).collect();
    back.sort_by_key(|&axis| homes[axis]);
    Some((permuted(target, &back).into(), inverse(&back)))
}
