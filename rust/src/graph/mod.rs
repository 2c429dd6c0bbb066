//! The one operator graph that every format is read into and every device is lowered from.
//!
//! Shapes are fixed, windows slide over channels-last tensors, and each node has one output.
//! Operators act on real values: quantization only says how a value is stored.

#![forbid(unsafe_code)]

mod formulas;
mod movement;
mod op;
pub mod passes;
mod program;
mod resize;
mod rows;
mod term;
mod value;
mod window;

use std::cell::RefCell;
use std::collections::BTreeSet;

pub use op::{Binary, Op, Padding, Pooling, Reduction, Sampling, Span, Unary, Window};
pub use program::{Edge, Form, Label, Program, Step};
pub use resize::{Interpolation, Taps};
pub use term::Term;
pub use value::Value;

/// A position in `Graph::values`.
pub type Id = usize;
/// The error is why a node cannot go to a device, in words for its user.
pub type Refusable<T> = Result<T, String>;

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<Id>,
    pub output: Id,
    /// The step of the program that it comes from.
    pub step: usize,
}

/// An input or output.
#[derive(Clone, Debug)]
pub struct Port {
    pub name: String,
    pub id: Id,
}

/// Nodes are in run order.
#[derive(Clone, Default)]
pub struct Graph {
    pub values: Vec<Value>,
    pub nodes: Vec<Node>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

impl Node {
    /// Each once.
    pub fn varying_inputs(&self, values: &[Value]) -> Vec<Id> {
        let varying = self.inputs.iter().copied().filter(|&id| values[id].data.is_none());
        varying.collect::<BTreeSet<Id>>().into_iter().collect()
    }
}

impl Graph {
    /// The value of an input or output.
    pub fn port_named(&self, name: &str) -> &Value {
        let port = self.inputs.iter().chain(&self.outputs).find(|port| port.name == name);
        &self.values[port.expect("it has such a port").id]
    }

    /// How many nodes and outputs use each value.
    pub fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.values.len()];
        let reads = self.nodes.iter().flat_map(|node| &node.inputs);
        reads.chain(self.outputs.iter().map(|port| &port.id)).for_each(|&id| uses[id] += 1);
        uses
    }

    /// Drops the nodes and inputs that no output depends on.
    pub fn prune(&mut self) {
        let mut needed = vec![false; self.values.len()];
        self.outputs.iter().for_each(|port| needed[port.id] = true);
        for node in self.nodes.iter().rev() {
            if needed[node.output] {
                node.inputs.iter().for_each(|&id| needed[id] = true);
            }
        }
        self.nodes.retain(|node| needed[node.output]);
        self.inputs.retain(|port| needed[port.id]);
    }
}

/// Adds values and nodes through `Term`s.
#[derive(Default)]
pub struct Builder {
    values: RefCell<Vec<Value>>,
    nodes: RefCell<Vec<Node>>,
    /// What new nodes are attributed to.
    pub step: std::cell::Cell<usize>,
}

impl Builder {
    /// For rewriting a graph: its values keep their ids.
    pub fn over(values: Vec<Value>) -> Self {
        Self { values: values.into(), ..Self::default() }
    }

    pub fn term(&self, id: Id) -> Term<'_> {
        Term { builder: self, id }
    }

    /// A constant, or a value that is given from outside.
    pub fn add(&self, value: Value) -> Term<'_> {
        let mut values = self.values.borrow_mut();
        values.push(value);
        self.term(values.len() - 1)
    }

    pub fn node<'b>(&'b self, op: Op, inputs: &[Term], output: Value) -> Term<'b> {
        let output = self.add(Value { data: None, ..output });
        let inputs = inputs.iter().map(|term| term.id).collect();
        self.nodes.borrow_mut().push(Node { op, inputs, output: output.id, step: self.step.get() });
        output
    }

    /// Runs `build`, and keeps the nodes that it adds only if `accept` takes each, or takes in
    /// turn what `replace` makes of it.
    pub fn attempt<'b>(
        &'b self,
        build: &dyn Fn() -> Refusable<Term<'b>>,
        accept: &dyn Fn(&[Value], &Node) -> Refusable<()>,
        replace: &dyn Fn(&Node) -> Option<Refusable<Term<'b>>>,
    ) -> Refusable<Term<'b>> {
        let start = self.nodes.borrow().len();
        let settle = |node: Node| {
            let accepted = accept(&self.values.borrow(), &node);
            let Err(reason) = accepted else {
                self.nodes.borrow_mut().push(node);
                return Ok(());
            };
            let first_new = self.values.borrow().len();
            let stand_in =
                self.attempt(&|| replace(&node).unwrap_or(Err(reason.clone())), accept, replace)?;
            let mut nodes = self.nodes.borrow_mut();
            match nodes
                .last_mut()
                .filter(|last| last.output == stand_in.id && stand_in.id >= first_new)
            {
                Some(last) => last.output = node.output,
                None => nodes.push(Node { op: Op::Reshape, inputs: vec![stand_in.id], ..node }),
            }
            Ok(())
        };
        let built = build();
        let added = self.nodes.borrow_mut().split_off(start);
        let settled =
            built.and_then(|result| added.into_iter().try_for_each(settle).map(|()| result));
        settled.inspect_err(|_| self.nodes.borrow_mut().truncate(start))
    }

    pub fn finish(self, inputs: Vec<Port>, outputs: Vec<Port>) -> Graph {
        let (values, nodes) = (self.values.into_inner(), self.nodes.into_inner());
        let mut graph = Graph { values, nodes, inputs, outputs };
        graph.prune();
        graph
    }
}
