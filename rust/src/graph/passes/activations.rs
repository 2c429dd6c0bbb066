//! Finds activations that an exporter wrote out in simpler operators.
//!
//! There are too many spellings to list, so a value that depends elementwise on one other is
//! evaluated at a few points, and recognized by its results.

use std::f64::consts::FRAC_1_SQRT_2;

use crate::graph::{Binary, Graph, Id, Op, Unary};
use crate::tensor::LARGEST_HALF;

const POINTS: [f64; 12] =
    [-LARGEST_HALF, -20.0, -3.5, -2.6, -1.4, -0.6, 0.2, 0.9, 1.7, 2.8, 7.0, LARGEST_HALF];
/// GELU's tanh form is within 5e-4 of it, as close as float16 gets.
const TOLERANCE: f64 = 1e-3;

type Samples = [f64; POINTS.len()];

pub fn fuse(graph: &mut Graph) {
    // For each value, the one that it is a function of, and that function's results.
    let mut curves: Vec<Option<(Id, Samples)>> = vec![None; graph.values.len()];
    for node in &mut graph.nodes {
        let is_float = |&id: &Id| graph.values[id].dtype.is_float();
        let shape = &graph.values[node.output].shape;
        let operand = |&id: &Id| match graph.values[id].scalar() {
            Some(number) => (None, [number; POINTS.len()]),
            None => curves[id].map_or((Some(id), POINTS), |(root, samples)| (Some(root), samples)),
        };
        if !node.inputs.iter().chain([&node.output]).all(is_float) {
            continue;
        }
        let (roots, operands): (Vec<_>, Vec<_>) = node.inputs.iter().map(operand).unzip();
        let mut roots = roots.into_iter().flatten();
        let root = roots.next().filter(|&root| roots.all(|other| other == root));
        let at = |i: usize| evaluate(&node.op, operands[0][i], operands[operands.len() - 1][i]);
        let (Some(root), Some(_)) = (root, at(0)) else { continue };
        let samples: Samples = std::array::from_fn(|i| at(i).unwrap_or(f64::NAN));
        let is = |known: &Unary| {
            let wanted = POINTS.map(|x| evaluate(&Op::Unary(*known), x, x).unwrap_or(f64::NAN));
            (samples.iter().zip(wanted))
                .all(|(got, y)| (got - y).abs() <= TOLERANCE * y.abs().max(1.0))
        };
        let is_alike = graph.values[root].shape == *shape;
        match [Unary::Gelu, Unary::HardSwish].into_iter().find(is).filter(|_| is_alike) {
            Some(known) => (node.op, node.inputs) = (Op::Unary(known), vec![root]),
            None => curves[node.output] = Some((root, samples)),
        }
    }
}

/// Only the operators that the activations are spelled in.
fn evaluate(op: &Op, x: f64, y: f64) -> Option<f64> {
    Some(match *op {
        Op::Unary(Unary::Erf) => libm::erf(x),
        Op::Unary(Unary::Tanh) => x.tanh(),
        Op::Unary(Unary::Gelu) => x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)) / 2.0,
        Op::Unary(Unary::HardSwish) => x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
        Op::Clip { min, max } => x.max(min.into()).min(max.into()),
        Op::Binary(Binary::Add) => x + y,
        Op::Binary(Binary::Sub) => x - y,
        Op::Binary(Binary::Mul) => x * y,
        Op::Binary(Binary::Div) => x / y,
        Op::Binary(Binary::Pow) => x.powf(y),
        Op::Binary(Binary::Min) => x.min(y),
        Op::Binary(Binary::Max) => x.max(y),
        _ => return None,
    })
}
