//! Rewrites a graph until a device takes each node. What all devices need is here, and what one
//! does is in its `Dialect`.

pub mod checks;
pub mod ranks;
pub mod storage;
mod substitutes;

use std::collections::{HashMap, HashSet};

pub use substitutes::substitute;

use crate::graph::passes::Arithmetic;
use crate::graph::{Builder, Graph, Id, Node, Op, Port, Refusable, Term, Value};
use crate::tensor::DType;

pub trait Dialect {
    fn arithmetic(&self) -> Arithmetic;
    /// How an input or output is held at the device's edge. By default the host converts it, as it
    /// copies it.
    fn port(&self, value: &Value) -> Refusable<Value> {
        storage::inner(value)
    }
    fn max_rank(&self) -> usize {
        ranks::USUAL_RANK
    }
    /// Nodes that compute `op`.
    fn emit<'b>(&self, op: &Op, inputs: &[Term<'b>], output: &Value) -> Refusable<Term<'b>>;
    fn validate(&self, values: &[Value], node: &Node) -> Refusable<()>;
    /// Simpler nodes in place of one that is not valid.
    fn substitute<'b>(
        &self,
        op: &Op,
        inputs: &[Term<'b>],
        output: &Value,
    ) -> Option<Refusable<Term<'b>>> {
        substitute(op, inputs, output, self.arithmetic())
    }
}

/// The error has the step of the node that has no lowering.
pub fn lower(graph: &Graph, dialect: &dyn Dialect) -> Result<Graph, (usize, String)> {
    let builder = Builder::default();
    let mut lowering = Lowering { builder: &builder, dialect, terms: HashMap::new() };
    let step_of = |id: Id| {
        let node = graph.nodes.iter().find(|node| node.output == id || node.inputs.contains(&id));
        node.map_or(0, |node| node.step)
    };
    let mut inputs = Vec::new();
    for Port { name, id } in &graph.inputs {
        builder.step.set(step_of(*id));
        let outer = builder
            .add(dialect.port(&graph.values[*id]).map_err(|reason| (builder.step.get(), reason))?);
        let inner = lowering.attempt(|| Ok(outer.convert(&storage::inner(&graph.values[*id])?)));
        lowering.terms.insert(*id, inner.map_err(|reason| (builder.step.get(), reason))?);
        inputs.push(Port { name: name.clone(), id: outer.id });
    }
    for node in &graph.nodes {
        builder.step.set(node.step);
        let term = lowering.node(&graph.values, node).map_err(|reason| (node.step, reason))?;
        lowering.terms.insert(node.output, term);
    }
    let mut outputs = Vec::new();
    let mut taken: HashSet<Id> = inputs.iter().map(|port| port.id).collect();
    for Port { name, id } in &graph.outputs {
        builder.step.set(step_of(*id));
        let outer = lowering.attempt(|| {
            let outer = lowering
                .term(&graph.values, *id, &Op::Reshape)?
                .convert(&dialect.port(&graph.values[*id])?);
            // A tensor has one role and one name.
            let is_free = !outer.is_constant() && !taken.contains(&outer.id);
            Ok(if is_free { outer } else { outer.moved(Op::Reshape, &[], &outer.shape()) })
        });
        let id = outer.map_err(|reason| (builder.step.get(), reason))?.id;
        taken.insert(id);
        outputs.push(Port { name: name.clone(), id });
    }
    Ok(builder.finish(inputs, outputs))
}

struct Lowering<'b> {
    builder: &'b Builder,
    dialect: &'b dyn Dialect,
    /// What each value of the old graph has become.
    terms: HashMap<Id, Term<'b>>,
}

impl<'b> Lowering<'b> {
    fn attempt(&self, build: impl Fn() -> Refusable<Term<'b>>) -> Refusable<Term<'b>> {
        let replace = |node: &Node| {
            let inputs: Vec<Term> = node.inputs.iter().map(|&id| self.builder.term(id)).collect();
            let output = self.builder.term(node.output).value();
            Some(
                self.dialect
                    .substitute(&node.op, &inputs, &output)?
                    .map(|term| term.convert(&output)),
            )
        };
        let validate = |values: &[Value], node: &Node| {
            checks::shapes(values, node, self.dialect.max_rank())?;
            self.dialect.validate(values, node)
        };
        self.builder.attempt(&build, &validate, &replace)
    }

    fn term(&self, values: &[Value], id: Id, reader: &Op) -> Refusable<Term<'b>> {
        match self.terms.get(&id) {
            Some(&term) => Ok(term),
            None => Ok(self.builder.add(storage::constant(
                &values[id],
                reader,
                self.dialect.arithmetic(),
            )?)),
        }
    }

    fn node(&self, values: &[Value], node: &Node) -> Refusable<Term<'b>> {
        checks::exactness(values, node, self.dialect.arithmetic())?;
        let held = storage::inner(&values[node.output])?;
        let ranks::Fitted { op, inputs: shapes, output } = ranks::fit(values, node)?;
        let (output, mut inputs) = (held.shaped(&output), Vec::new());
        for (&id, shape) in node.inputs.iter().zip(&shapes) {
            inputs.push(self.attempt(|| Ok(self.term(values, id, &op)?.reshape(shape)))?);
        }
        let result = self.operator(&op, &inputs, &output, &values[node.inputs[0]].shape)?;
        self.attempt(|| Ok(result.reshape(&held.shape)))
    }

    /// Tries it as it is stored, then in floats. `source` is the first input's shape in the model.
    fn operator(
        &self,
        op: &Op,
        inputs: &[Term<'b>],
        output: &Value,
        source: &[usize],
    ) -> Refusable<Term<'b>> {
        let emit = |inputs: &[Term<'b>], output: &Value| {
            let moved = match op {
                Op::Reshape => inputs[0],
                Op::Transpose(order) if order.len() > inputs[0].rank() => {
                    ranks::transpose_in_steps(inputs[0], source, order, self.dialect.max_rank())
                }
                _ => return self.dialect.emit(op, inputs, output),
            };
            Ok(moved.reshape(&output.shape).convert(output))
        };
        let direct = self.attempt(|| emit(&storage::operands(op, inputs, output)?, output));

        let is_real = |value: &Value| {
            value.is_quantized() || (value.dtype == DType::Bool && *op != Op::Select)
        };
        let operands = inputs.iter().map(|term| term.value()).chain([output.clone()]);
        if direct.is_ok() || !operands.clone().any(|value| is_real(&value)) {
            return direct;
        }
        let float =
            operands.map(|value| value.dtype).find(|dtype| dtype.is_float()).unwrap_or(DType::F32);
        let through_floats = self.attempt(|| {
            let widen =
                |&term: &Term<'b>| if is_real(&term.value()) { term.cast(float) } else { term };
            let inputs: Vec<Term> = inputs.iter().map(widen).collect();
            let stays = !is_real(output) || matches!(op, Op::Binary(binary) if binary.compares());
            let real = if stays { output.clone() } else { Value::plain(float, &output.shape) };
            Ok(emit(&inputs, &real)?.convert(output))
        });
        through_floats.map_err(|reason| {
            direct.err().filter(|it| it != checks::NEEDS_FLOATS).unwrap_or(reason)
        })
    }
}
