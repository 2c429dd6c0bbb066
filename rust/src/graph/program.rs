//! A whole model at fixed input shapes, as steps that can each go to a device or stay on the CPU.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::{Builder, Graph, Id, Node, Op, Port, Refusable, Term, Value};
use crate::tensor::{Quantization, show_shape};

/// A node of the model's file.
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Label {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub op: String,
}

/// A value of the model's file.
pub struct Edge {
    /// Unique.
    pub name: String,
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Fixed,
    /// A tensor whose shape is not known before it is computed.
    Varying,
    /// No numeric tensor. It cannot leave its engine.
    Foreign,
}

/// Nodes of the file that are placed together.
pub struct Step {
    pub labels: Vec<Label>,
    /// Edges, without constants.
    pub reads: Vec<Id>,
    pub makes: Vec<Id>,
    /// Its nodes in the graph, unless it has no translation.
    pub(super) nodes: Refusable<Range<usize>>,
}

#[derive(Default)]
pub struct Program {
    pub(super) builder: Builder,
    /// The first values of the graph are these.
    pub edges: Vec<Edge>,
    pub steps: Vec<Step>,
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
}

impl Step {
    /// The node that does its work, among those that only quantize and dequantize.
    pub fn principal(&self) -> Option<&Label> {
        let is_storage =
            |label: &&Label| ["QuantizeLinear", "DequantizeLinear"].contains(&&*label.op);
        self.labels.iter().find(|label| !is_storage(label)).or(self.labels.last())
    }

    pub fn refusal(&self) -> Option<&String> {
        self.nodes.as_ref().err()
    }
}

impl Program {
    /// All edges are added before the first step.
    pub fn add_edge(&mut self, edge: Edge, value: Value) -> Id {
        self.edges.push(edge);
        self.builder.add(value).id
    }

    pub fn value(&self, id: Id) -> Value {
        self.builder.term(id).value()
    }

    pub fn set_value(&mut self, id: Id, value: Value) {
        self.builder.values.get_mut()[id] = value;
    }

    pub fn fix_shape(&mut self, id: Id, shape: &[usize]) {
        self.set_value(id, self.value(id).shaped(shape));
        self.edges[id].form = Form::Fixed;
    }

    pub fn quantize(&mut self, id: Id, quantization: Quantization) {
        self.builder.values.get_mut()[id].quantization = Some(quantization);
    }

    pub fn port(&self, id: Id) -> Port {
        Port { name: self.edges[id].name.clone(), id }
    }

    /// `translate` gives a term for each of `makes`. If all are constants, so become the edges,
    /// and no step is added.
    pub fn add_step(
        &mut self,
        labels: Vec<Label>,
        reads: &[Id],
        makes: Vec<Id>,
        translate: impl for<'b> FnOnce(&'b Builder) -> Refusable<Vec<Term<'b>>>,
    ) {
        let start = self.builder.nodes.get_mut().len();
        self.builder.step.set(self.steps.len());
        let is_folded = self.check_forms(reads, &makes).and_then(|()| {
            let results = translate(&self.builder)?;
            if results.len() < makes.len() {
                return Err("one of its outputs has no translation".into());
            }
            let is_folded = results.iter().all(|result| result.is_constant());
            let mut pairs = results.into_iter().zip(&makes);
            pairs.try_for_each(|(result, &edge)| self.bind(result, edge, start, is_folded))?;
            Ok(is_folded)
        });
        let reads = reads.iter().copied().filter(|&id| self.value(id).data.is_none()).collect();
        let nodes = self.builder.nodes.get_mut();
        if is_folded != Ok(false) {
            nodes.truncate(start);
        }
        if is_folded != Ok(true) {
            let nodes = is_folded.map(|_| start..nodes.len());
            self.steps.push(Step { labels, reads, makes, nodes });
        }
    }

    fn check_forms(&self, reads: &[Id], makes: &[Id]) -> Refusable<()> {
        for &id in reads.iter().chain(makes) {
            let (Edge { name, form }, value) = (&self.edges[id], self.value(id));
            return Err(match form {
                Form::Foreign => format!("{name:?} is state, or of a type that only the CPU has"),
                Form::Varying => format!("the shape of {name:?} is known only at run time"),
                // An empty constant can stand for an absent operand.
                Form::Fixed if value.count() == 0 && value.data.is_none() => {
                    format!("{name:?} is empty")
                }
                Form::Fixed => continue,
            });
        }
        Ok(())
    }

    /// Makes `result`, built by the nodes from `start` on, the value of `edge`.
    fn bind(&self, result: Term, edge: Id, start: usize, fold: bool) -> Refusable<()> {
        let target = self.value(edge);
        if result.shape() != target.shape {
            let (ours, theirs) = (show_shape(&result.shape()), show_shape(&target.shape));
            return Err(format!("its translation gives shape {ours}, not {theirs}"));
        }
        if fold {
            let keeps_storage = result.value().is_quantized() && target.dtype.is_float();
            let constant = if keeps_storage { result } else { result.convert(&target) }.value();
            self.builder.values.borrow_mut()[edge] = constant;
            return Ok(());
        }
        let result = result.convert(&target);
        let mut nodes = self.builder.nodes.borrow_mut();
        if result.id >= self.edges.len() && !result.is_constant() {
            for node in &mut nodes[start..] {
                let ids = node.inputs.iter_mut().chain([&mut node.output]);
                ids.filter(|id| **id == result.id).for_each(|id| *id = edge);
            }
        }
        if !nodes[start..].iter().any(|node| node.output == edge) {
            let step = self.steps.len();
            nodes.push(Node { op: Op::Reshape, inputs: vec![result.id], output: edge, step });
        }
        Ok(())
    }

    /// Drops the steps that no output depends on.
    pub fn prune(&mut self) {
        let mut needed: HashSet<Id> = self.outputs.iter().copied().collect();
        let mut kept = Vec::new();
        for step in std::mem::take(&mut self.steps).into_iter().rev() {
            if step.makes.iter().any(|id| needed.contains(id)) {
                needed.extend(&step.reads);
                kept.push(step);
            }
        }
        self.steps = kept.into_iter().rev().collect();
    }

    /// The whole of it, with even the inputs that nothing reads. The error names each step that has
    /// no translation.
    pub fn graph(&self) -> Refusable<Graph> {
        let steps: Vec<usize> = (0..self.steps.len()).collect();
        let refusal = |&index: &usize| {
            let (Label { name, op }, reason) =
                (self.steps[index].principal()?, self.steps[index].refusal()?);
            Some(format!("\n  {name:?} ({op}): {reason}"))
        };
        let refusals: String = steps.iter().filter_map(refusal).collect();
        if !refusals.is_empty() {
            return Err(refusals);
        }
        let mut graph = self.subgraph(&steps, &self.outputs);
        let read: HashMap<String, Id> =
            graph.inputs.drain(..).map(|port| (port.name, port.id)).collect();
        for &id in &self.inputs {
            let port = self.port(id);
            graph.inputs.push(Port {
                id: read.get(&port.name).copied().unwrap_or(graph.values.len()),
                ..port
            });
            graph.values.push(self.value(id));
        }
        Ok(graph)
    }

    /// The graph of translated steps. Its inputs are the edges that they read and do not make.
    pub fn subgraph(&self, steps: &[usize], outputs: &[Id]) -> Graph {
        let (values, nodes) = (self.builder.values.borrow(), self.builder.nodes.borrow());
        let (mut graph, mut ids) = (Graph::default(), HashMap::new());
        let mut renumber = |graph: &mut Graph, id: Id, is_read: bool| {
            *ids.entry(id).or_insert_with(|| {
                let new = graph.values.len();
                graph.values.push(values[id].clone());
                if is_read && values[id].data.is_none() {
                    graph.inputs.push(Port { id: new, ..self.port(id) });
                }
                new
            })
        };
        for &step in steps {
            for node in &nodes[self.steps[step].nodes.clone().expect("the step is translated")] {
                let inputs = node.inputs.iter().map(|&id| renumber(&mut graph, id, true)).collect();
                let output = renumber(&mut graph, node.output, false);
                graph.nodes.push(Node { op: node.op.clone(), inputs, output, step });
            }
        }
        for &id in outputs {
            let port = Port { id: renumber(&mut graph, id, false), ..self.port(id) };
            graph.outputs.push(port);
        }
        graph.prune();
        graph
    }
}
