//! Joins what an exporter wrote out. A normalization's squares overflow float16 unless it is one
//! operator, and a bias is free inside a matrix product.

use super::activations;
use crate::graph::{Binary, Builder, Graph, Id, Node, Op, Reduction, Term, Unary, Value};

pub fn fuse(mut graph: Graph) -> Graph {
    activations::fuse(&mut graph);
    let mut graph = rewrite(graph, |matcher, node| matcher.normalization(node));
    // A scale, then a bias.
    for _ in 0..2 {
        graph = rewrite(graph, |matcher, node| matcher.affine(node));
    }
    graph
}

/// Puts a rule's result, if it has one, in the place of each node.
fn rewrite(mut graph: Graph, rule: for<'b> fn(&Matcher<'b>, &Node) -> Option<Term<'b>>) -> Graph {
    graph.prune();
    let mut makers = vec![None; graph.values.len()];
    graph.nodes.iter().for_each(|node| makers[node.output] = Some(node.clone()));
    let (uses, builder) = (graph.uses(), Builder::over(graph.values));
    let matcher = Matcher { builder: &builder, makers, uses };
    for node in graph.nodes {
        builder.step.set(node.step);
        let output = builder.term(node.output).value();
        let fused = output.dtype.is_float().then_some(&node).and_then(|it| rule(&matcher, it));
        let mut nodes = builder.nodes.borrow_mut();
        match (fused, nodes.last_mut()) {
            (Some(fused), Some(last))
                if last.output == fused.id && fused.shape() == output.shape =>
            {
                last.output = node.output;
            }
            _ => nodes.push(node),
        }
    }
    builder.finish(graph.inputs, graph.outputs)
}

struct Matcher<'b> {
    builder: &'b Builder,
    makers: Vec<Option<Node>>,
    uses: Vec<usize>,
}

/// `1 / sqrt(mean(x * x) + epsilon)`, where x is `input`, or that less its mean if `centered`.
struct Spread {
    input: Id,
    centered: bool,
    axes: Vec<usize>,
    epsilon: f32,
}

impl<'b> Matcher<'b> {
    fn value(&self, id: Id) -> Value {
        self.builder.term(id).value()
    }

    /// The node that makes a float value.
    fn maker(&self, id: Id) -> Option<&Node> {
        self.makers[id].as_ref().filter(|_| self.value(id).dtype.is_float())
    }

    fn operands(&self, id: Id, op: Op) -> Option<&[Id]> {
        self.maker(id).filter(|node| node.op == op).map(|node| &node.inputs[..])
    }

    fn pair(&self, id: Id, binary: Binary) -> Option<(Id, Id)> {
        self.operands(id, Op::Binary(binary)).map(|inputs| (inputs[0], inputs[1]))
    }

    /// Tries both orders of a commutative operator's operands.
    fn either<T>(&self, id: Id, binary: Binary, find: impl Fn(Id, Id) -> Option<T>) -> Option<T> {
        let (left, right) = self.pair(id, binary)?;
        find(left, right).or_else(|| find(right, left))
    }

    fn mean(&self, id: Id) -> Option<(Id, &[usize])> {
        match self.maker(id)? {
            Node { op: Op::Reduce(Reduction::Mean, axes), inputs, .. } => Some((inputs[0], axes)),
            _ => None,
        }
    }

    /// The x of `x - mean(x)`.
    fn uncentered(&self, id: Id, axes: &[usize]) -> Option<Id> {
        let (input, mean) = self.pair(id, Binary::Sub)?;
        (self.mean(mean)? == (input, axes)).then_some(input)
    }

    /// `id` is `mean(x * x) + epsilon`.
    fn variance(&self, id: Id) -> Option<Spread> {
        self.either(id, Binary::Add, |mean, epsilon| {
            let (squares, axes) = self.mean(mean)?;
            let (x, _) = self.pair(squares, Binary::Mul).filter(|(left, right)| left == right)?;
            let source = self.uncentered(x, axes);
            let epsilon = self.value(epsilon).scalar()? as f32;
            Some(Spread {
                input: source.unwrap_or(x),
                centered: source.is_some(),
                axes: axes.into(),
                epsilon,
            })
        })
    }

    fn deviation(&self, id: Id) -> Option<Spread> {
        self.variance(self.operands(id, Op::Unary(Unary::Sqrt))?[0])
    }

    fn inverse_deviation(&self, id: Id) -> Option<Spread> {
        if let Some((one, deviation)) = self.pair(id, Binary::Div) {
            return self.deviation(deviation).filter(|_| self.value(one).scalar() == Some(1.0));
        }
        self.variance(self.operands(id, Op::Unary(Unary::Rsqrt))?[0])
    }

    fn normalization(&self, node: &Node) -> Option<Term<'b>> {
        let of = |x: Id, spread: Spread| {
            let input = if spread.centered { self.uncentered(x, &spread.axes)? } else { x };
            (input == spread.input).then(|| self.normalized(&spread))?
        };
        let divided = |(x, deviation)| of(x, self.deviation(deviation)?);
        (self.pair(node.output, Binary::Div).and_then(divided))
            .or_else(|| {
                self.either(node.output, Binary::Mul, |x, by| of(x, self.inverse_deviation(by)?))
            })
            .or_else(|| self.either(node.output, Binary::Add, |a, b| self.distributed(a, b)))
    }

    /// Keras writes `x * k + (bias - mean(x) * k)`, with `k = scale / deviation`.
    fn distributed(&self, scaled: Id, shift: Id) -> Option<Term<'b>> {
        let (bias, scaled_mean) = self.pair(shift, Binary::Sub)?;
        self.either(scaled, Binary::Mul, |x, factor| {
            let (spread, scale) = self.either(factor, Binary::Mul, |inverse, scale| {
                Some((
                    self.inverse_deviation(inverse).filter(|it| it.centered && it.input == x)?,
                    scale,
                ))
            })?;
            self.either(scaled_mean, Binary::Mul, |mean, same| {
                (same == factor && self.mean(mean)? == (x, &spread.axes)).then_some(())
            })?;
            Some(self.normalized(&spread)? * self.builder.term(scale) + self.builder.term(bias))
        })
    }

    /// With the axes moved to the end, and back.
    fn normalized(
        &self,
        &Spread { input, centered, ref axes, epsilon }: &Spread,
    ) -> Option<Term<'b>> {
        let input = Some(self.builder.term(input)).filter(|x| x.value().dtype.is_float())?;
        let mut order: Vec<usize> = (0..input.rank()).filter(|axis| !axes.contains(axis)).collect();
        let first = order.len();
        order.extend(axes);
        let op = if centered { Op::LayerNorm { epsilon } } else { Op::RmsNorm { epsilon } };
        let normal = input.transpose(&order).normalize(op, first, None, None);
        Some(normal.transpose(&super::layout::inverse(&order)))
    }

    /// Moves a constant scale or bias into the operator before it.
    fn affine(&self, node: &Node) -> Option<Term<'b>> {
        let Op::Binary(binary @ (Binary::Add | Binary::Mul)) = node.op else { return None };
        self.either(node.output, binary, |x, constant| {
            let maker = self.maker(x).filter(|_| self.uses[x] == 1)?;
            let (output, constant) = (self.value(x), self.builder.term(constant));
            let size = *output.shape.last().filter(|&&size| constant.is_per_channel(size))?;
            constant.value().reals().filter(|all| !all.iter().copied().any(super::is_mask))?;
            let mut inputs: Vec<Term> =
                maker.inputs.iter().map(|&id| self.builder.term(id)).collect();
            let is_all = |slot: usize, number: f64| {
                inputs.get(slot).is_none_or(|term| {
                    term.value().reals().is_some_and(|all| all.iter().all(|&x| x == number))
                })
            };
            let slot = match (&maker.op, binary) {
                (Op::FullyConnected | Op::LayerNorm { .. }, Binary::Add) if is_all(2, 0.0) => 2,
                (Op::LayerNorm { .. } | Op::RmsNorm { .. }, Binary::Mul)
                    if is_all(1, 1.0) && is_all(2, 0.0) =>
                {
                    1
                }
                _ => return None,
            };
            inputs.resize(inputs.len().max(slot + 1), constant);
            inputs[slot] = constant.reshape(&[size]);
            Some(self.builder.node(maker.op.clone(), &inputs, output))
        })
    }
}
