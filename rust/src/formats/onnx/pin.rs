//! Prepares a model for ONNX Runtime to fold its constants and to infer every value's shape.

use std::collections::HashSet;

use super::{Model, declare, proto, untyped};
use crate::tensor::TensorSpec;

impl Model {
    /// The model with exactly these inputs: a weight that is listed as one is never folded.
    /// Every other value is listed by name alone, as only listed values get their shapes written.
    pub fn pinned(&self, inputs: &[TensorSpec]) -> Vec<u8> {
        let outputs: HashSet<&str> = self.output_names().collect();
        let inner = self.made_names().filter(|name| !outputs.contains(name));
        self.with_graph(proto::Graph {
            input: inputs.iter().map(declare).collect(),
            output: self.output_names().map(untyped).collect(),
            value_info: inner.map(untyped).collect(),
            ..self.graph.clone()
        })
    }

    /// Whether it has values that `earlier`, which it was optimized from, had not.
    pub fn has_new_values(&self, earlier: &Self) -> bool {
        let known: HashSet<&str> = earlier.made_names().collect();
        self.made_names().any(|name| !known.contains(name))
    }

    fn made_names(&self) -> impl Iterator<Item = &str> {
        let names = self.nodes.iter().flat_map(|node| &node.output);
        names.map(String::as_str).filter(|name| !name.is_empty())
    }
}
