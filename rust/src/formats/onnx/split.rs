//! Cuts a model at its `EPContext` nodes, each of which stands for a precompiled QNN graph.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use bytes::Bytes;
use prost::Message;

use super::{Model, bodies, declare, initializers, proto, visit};
use crate::error::{Error, Result};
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
    nodes: Range<usize>,
    /// Every value that the nodes use and do not make, weights included.
    pub reads: BTreeSet<String>,
    /// The values that later stages or the caller need.
    outputs: Vec<String>,
}

pub(super) fn is_context(node: &proto::Node) -> bool {
    node.op_type == "EPContext"
}

impl Model {
    pub fn is_precompiled(&self) -> bool {
        self.nodes.iter().any(is_context)
    }

    /// The stages in run order.
    pub fn stages(&self) -> Result<Vec<Stage>> {
        let mut needed: HashSet<String> = self.output_names().map(Into::into).collect();
        let mut stages = Vec::new();
        let mut end = self.nodes.len();
        for nodes in self.nodes.chunk_by(|a, b| !is_context(a) && !is_context(b)).rev() {
            let range = end - nodes.len()..end;
            end = range.start;
            let reads = outer_reads(nodes)?;
            let made = nodes.iter().flat_map(|node| &node.output);
            let outputs: Vec<String> =
                made.filter(|name| needed.contains(*name)).cloned().collect();
            needed.extend(reads.iter().cloned());
            if is_context(&nodes[0]) {
                stages.push(Stage::Context(ContextNode::read(&nodes[0])?));
            } else if !outputs.is_empty() {
                stages.push(Stage::Cpu(CpuNodes { nodes: range, reads, outputs }));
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
            stages.push(Stage::Cpu(CpuNodes { nodes: 0..0, reads, outputs }));
        }
        stages.reverse();
        Ok(stages)
    }

    /// A model of these nodes alone. ONNX Runtime infers the types of its outputs.
    pub fn extract(&self, part: &CpuNodes, inputs: &[&TensorSpec]) -> Result<Vec<u8>> {
        let weights = initializers(&self.graph)?.into_iter().zip(&self.graph.initializer);
        let weights = weights.filter(|(tensor, _)| part.reads.contains(&tensor.name));
        let untyped = |name: &String| proto::ValueInfo { name: name.clone(), value_type: None };
        let graph = proto::Graph {
            node: self.graph.node[part.nodes.clone()].to_vec(),
            name: self.graph.name.clone(),
            initializer: weights.map(|(_, encoded)| encoded.clone()).collect(),
            input: inputs.iter().copied().map(declare).collect(),
            output: part.outputs.iter().map(untyped).collect(),
            value_info: Vec::new(),
        };
        // Before version 4, weights had to be listed as inputs as well.
        let ir_version = self.header.ir_version.max(4);
        Ok(proto::Model { ir_version, graph: Some(graph), ..self.header.clone() }.encode_to_vec())
    }
}

/// The names that `nodes` and their bodies read without making them.
fn outer_reads(nodes: &[proto::Node]) -> Result<BTreeSet<String>> {
    let mut reads: BTreeSet<String> = nodes.iter().flat_map(|node| node.input.clone()).collect();
    for body in nodes.iter().flat_map(bodies) {
        visit(body, 1, &mut |graph, nodes| {
            reads.extend(nodes.iter().flat_map(|node| node.input.clone()));
            reads.extend(graph.output.iter().map(|output| output.name.clone()));
            Ok(())
        })?;
    }
    for made in nodes.iter().flat_map(|node| &node.output) {
        reads.remove(made);
    }
    Ok(reads)
}

impl ContextNode {
    fn read(node: &proto::Node) -> Result<Self> {
        let find = |name: &str| node.attribute.iter().find(|attribute| attribute.name == name);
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
