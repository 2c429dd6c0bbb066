//! Cuts a model into parts, and at its `EPContext` nodes, each of which stands for a precompiled
//! QNN graph.

use std::collections::{BTreeSet, HashMap, HashSet};

use bytes::Bytes;

use super::{Model, bodies, declare, decode, initializers, label, proto, untyped, weight_names};
use crate::error::{Error, Result};
use crate::graph::Label;
use crate::tensor::TensorSpec;

pub enum Stage {
    Context(ContextNode),
    Cpu(CpuNodes),
}

pub struct ContextNode {
    pub graph_name: String,
    /// `None` where the graph lies in the binary of another node.
    pub source: Option<ContextSource>,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// The binary's own names for those values that it calls otherwise.
    pub aliases: HashMap<String, String>,
}

pub enum ContextSource {
    Embedded(Bytes),
    /// Relative to the model's folder.
    File(String),
}

/// Neighbouring nodes that ONNX Runtime runs as one model.
pub struct CpuNodes {
    pub labels: Vec<Label>,
    /// Every value that the nodes use and do not make, weights included.
    pub reads: BTreeSet<String>,
    /// The values that later stages or the caller need.
    pub outputs: Vec<String>,
}

pub(super) const CONTEXT: &str = "EPContext";

fn is_context(node: &proto::Node) -> bool {
    node.op_type == CONTEXT
}

impl Model {
    /// The context binaries that lie beside it.
    pub fn context_files(&self) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for node in self.nodes.iter().filter(|node| is_context(node)) {
            if let Some(ContextSource::File(name)) = ContextNode::read(node)?.source {
                names.insert(name);
            }
        }
        Ok(names)
    }

    /// The stages in run order.
    pub fn stages(&self) -> Result<Vec<Stage>> {
        let mut needed: HashSet<String> = self.output_names().map(Into::into).collect();
        let mut stages = Vec::new();
        for nodes in self.nodes.chunk_by(|a, b| !is_context(a) && !is_context(b)).rev() {
            let reads = outer_reads(nodes)?;
            let made = nodes.iter().flat_map(|node| &node.output);
            let outputs: Vec<String> =
                made.filter(|name| needed.contains(*name)).cloned().collect();
            needed.extend(reads.iter().cloned());
            if is_context(&nodes[0]) {
                stages.push(Stage::Context(ContextNode::read(&nodes[0])?));
            } else if !outputs.is_empty() {
                stages.push(Stage::Cpu(CpuNodes {
                    labels: nodes.iter().map(label).collect(),
                    reads,
                    outputs,
                }));
            }
        }
        // A weight that is also listed as an input is not compiled in, and has to be fed.
        let mut fed: HashSet<&str> = self.output_names().collect();
        let contexts = self.nodes.iter().filter(|node| is_context(node));
        fed.extend(contexts.flat_map(|node| &node.input).map(String::as_str));
        let weights = initializers(&self.graph)?.into_iter().map(|tensor| tensor.name);
        let outputs: Vec<String> = weights.filter(|name| fed.contains(name.as_str())).collect();
        if !outputs.is_empty() {
            let reads = outputs.iter().cloned().collect();
            stages.push(Stage::Cpu(CpuNodes { labels: Vec::new(), reads, outputs }));
        }
        stages.reverse();
        Ok(stages)
    }

    /// A model that computes `outputs` from `inputs`, with whatever nodes and weights that takes.
    pub fn extract(&self, inputs: &[TensorSpec], outputs: &[String]) -> Result<Vec<u8>> {
        let given: HashSet<&String> = inputs.iter().map(|spec| &spec.name).collect();
        let mut needed: HashSet<String> = outputs.iter().cloned().collect();
        let mut node = Vec::new();
        for (parsed, encoded) in self.nodes.iter().zip(&self.graph.node).rev() {
            let is_needed = |name| needed.contains(name) && !given.contains(name);
            if parsed.output.iter().any(is_needed) {
                needed.extend(outer_reads(std::slice::from_ref(parsed))?);
                node.push(encoded.clone());
            }
        }
        node.reverse();
        let mut is_used = weight_names(&self.graph)?.into_iter().map(|name| needed.contains(&name));
        let mut used = |weights: &[Bytes]| {
            weights.iter().filter(|_| is_used.next() == Some(true)).cloned().collect()
        };
        Ok(self.with_graph(proto::Graph {
            node,
            name: self.graph.name.clone(),
            initializer: used(&self.graph.initializer),
            sparse_initializer: used(&self.graph.sparse_initializer),
            input: inputs.iter().map(declare).collect(),
            output: outputs.iter().map(|name| untyped(name)).collect(),
            value_info: Vec::new(),
        }))
    }
}

/// The names that `nodes` and their bodies read without making them.
pub(super) fn outer_reads(nodes: &[proto::Node]) -> Result<BTreeSet<String>> {
    let mut reads: BTreeSet<String> = nodes.iter().flat_map(|node| node.input.clone()).collect();
    for body in nodes.iter().flat_map(bodies) {
        let inner: Vec<proto::Node> = body.node.iter().map(decode).collect::<Result<_>>()?;
        let mut names = outer_reads(&inner)?;
        names.extend(body.output.iter().map(|output| output.name.clone()));
        let made = inner.into_iter().flat_map(|node| node.output);
        let given = body.input.iter().map(|input| input.name.clone());
        for own in made.chain(given).chain(weight_names(body)?) {
            names.remove(&own);
        }
        reads.extend(names);
    }
    for made in nodes.iter().flat_map(|node| &node.output) {
        reads.remove(made);
    }
    // Stands for an operand that is left out.
    reads.remove("");
    Ok(reads)
}

impl ContextNode {
    fn read(node: &proto::Node) -> Result<Self> {
        let find = |name: &str| node.attribute_named(name);
        let flag = |name: &str, default: bool| find(name).map_or(default, |found| found.int != 0);
        let bytes = |name: &str| find(name).map(|found| found.text.clone()).unwrap_or_default();
        let text = |name: &str| String::from_utf8_lossy(&bytes(name)).into_owned();

        let provider = text("source");
        if !["qnn", "qnnexecutionprovider"].contains(&provider.to_lowercase().as_str()) {
            return Err(Error::Unsupported(format!(
                "the model was precompiled for {provider:?}, not for QNN; use the original model"
            )));
        }
        if flag("is_multi_soc_ep_context", false) {
            return Err(Error::Unsupported(
                "the model holds binaries for several chips; compile it for one `soc_model`".into(),
            ));
        }
        let source = flag("main_context", true).then(|| match flag("embed_mode", true) {
            true => ContextSource::Embedded(bytes("ep_cache_context")),
            false => ContextSource::File(text("ep_cache_context")),
        });
        let aliases = text("io_name_overrides");
        let aliases = aliases.split(';').filter_map(|pair| pair.split_once('='));
        Ok(Self {
            graph_name: String::from_utf8_lossy(&node.name).into_owned(),
            source,
            inputs: node.input.clone(),
            outputs: node.output.clone(),
            aliases: aliases.map(|(ours, theirs)| (ours.into(), theirs.into())).collect(),
        })
    }
}
