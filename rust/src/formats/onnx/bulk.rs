//! The large weights that ONNX Runtime would only copy, several times over, as it folds constants.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;

use super::{Model, decode, dtype_of, proto};
use crate::error::Result;
use crate::tensor::{Dim, TensorSpec};

const FEWEST_BYTES: usize = 256 << 10;
/// They have two operands, and are folded only if both are constant.
const PLAIN_READERS: [&str; 2] = ["Gather", "MatMul"];
/// What they make is constant once shapes are fixed.
const SHAPE_READERS: [&str; 2] = ["Shape", "Size"];

/// Each weight by name, as an input that stands in for it and as it was encoded.
pub struct Bulk(BTreeMap<String, (TensorSpec, Bytes)>);

impl Bulk {
    pub fn stand_ins(&self) -> impl Iterator<Item = &TensorSpec> {
        self.0.values().map(|(spec, _)| spec)
    }
}

impl Model {
    pub fn take_bulk(&mut self) -> Result<Bulk> {
        let (plain, mut bulk, mut kept) = (self.plainly_read()?, BTreeMap::new(), Vec::new());
        for encoded in &self.graph.initializer {
            let proto::Tensor { name, dims, data_type } = decode(encoded)?;
            match dtype_of(data_type) {
                Some(dtype) if encoded.len() >= FEWEST_BYTES && plain.contains(&*name) => {
                    let shape = Some(dims.into_iter().map(|size| Dim::new(size, "")).collect());
                    let spec = TensorSpec { name: name.clone(), dtype, shape, quantization: None };
                    bulk.insert(name, (spec, encoded.clone()));
                }
                _ => kept.push(encoded.clone()),
            }
        }
        self.graph.initializer = kept;
        Ok(Bulk(bulk))
    }

    pub fn restore_bulk(&mut self, Bulk(bulk): Bulk) {
        self.graph.input.retain(|input| !bulk.contains_key(&input.name));
        self.graph.initializer.extend(bulk.into_values().map(|(_, encoded)| encoded));
    }

    /// The values that only `PLAIN_READERS` read, each with one that depends on a request's elements.
    fn plainly_read(&self) -> Result<HashSet<&str>> {
        // It is folded into the weights of a product before it.
        if self.nodes.iter().any(|node| node.op_type == "BatchNormalization") {
            return Ok(HashSet::new());
        }
        let mut varying: HashSet<&str> = self.input_names()?.into_iter().collect();
        let (mut plain, mut others) = (HashSet::new(), self.output_names().collect());
        for node in &self.nodes {
            let (op, reads) = (node.op_type.as_str(), || node.input.iter().map(String::as_str));
            let varies = reads().any(|name| varying.contains(name)) && !SHAPE_READERS.contains(&op);
            if varies {
                varying.extend(node.output.iter().map(String::as_str).filter(|it| !it.is_empty()));
            }
            let is_plain = varies && node.domain.is_empty() && PLAIN_READERS.contains(&op);
            if is_plain { &mut plain } else { &mut others }.extend(reads());
        }
        Ok(&plain - &others)
    }
}
