//! Finds the tensors whose sizes depend on the values of the inputs.

use super::schema::{self, tensor};
use super::{Model, Operator};
use crate::error::Result;
use crate::tensor::DType;

/// They count or choose elements.
const SELECTING: [&str; 3] = ["NON_MAX", "UNIQUE", "WHERE"];
/// Their outputs' sizes do not depend on their integer operands, as those of others may.
const SIZELESS: [&str; 9] = [
    "BITWISE_XOR",
    "DYNAMIC_UPDATE_SLICE",
    "EMBEDDING_LOOKUP",
    "GATHER",
    "GATHER_ND",
    "HASHTABLE_FIND",
    "REVERSE_SEQUENCE",
    "RIGHT_SHIFT",
    "SQUARED_DIFFERENCE",
];
/// Their first operand gives sizes, where that of others is data.
const SIZED_BY_FIRST: [&str; 4] = ["BROADCAST_ARGS", "FILL", "RANDOM", "TRANSPOSE_CONV"];
const CONTROL_FLOW: [&str; 2] = ["IF", "WHILE"];

impl Operator<'_> {
    pub(super) fn is(&self, prefixes: &[&str]) -> bool {
        prefixes.iter().any(|prefix| self.label.op.starts_with(prefix))
    }

    pub(super) fn reads_only_shapes(&self) -> bool {
        ["SHAPE", "RANK"].contains(&&*self.label.op)
    }

    /// Whether nothing is known of what it computes.
    pub(super) fn is_opaque(&self) -> bool {
        self.is(&["BUILTIN", "CUSTOM"]) || self.is(&CONTROL_FLOW)
    }
}

impl Model<'_> {
    /// For each tensor of the entry subgraph, whether its size may differ between runs on inputs
    /// of one shape. `doubts_opaque` also counts all that an opaque operator makes.
    pub(super) fn varying(&self, doubts_opaque: bool) -> Result<Vec<bool>> {
        let tensors = &self.subgraphs[self.entry].tensors;
        let (mut is_data, mut varies) = (vec![false; tensors.len()], vec![false; tensors.len()]);
        self.interface.inputs.iter().for_each(|input| is_data[input.tensor] = true);
        let is_integer = |id: usize| {
            let dtype = tensors[id].scalar(tensor::TYPE).map(|[code]| schema::dtype_of(code));
            matches!(dtype, Ok(Ok(DType::I32 | DType::I64)))
        };
        let is_open = |&id: &usize| {
            let dims = tensors[id].ints(tensor::SHAPE_SIGNATURE).unwrap_or_default();
            dims.iter().skip(1).any(|&size| size < 0)
        };
        for operator in self.operators()? {
            let takes_sizes = !operator.is_opaque()
                && !SIZELESS.contains(&&*operator.label.op)
                && !super::operators::is_elementwise(&operator.label.op);
            let gives_size = |slot: usize, id: usize| {
                let is_size = is_integer(id)
                    && match &*operator.label.op {
                        "SPLIT" => slot == 0,
                        _ => slot > 0 || operator.is(&SIZED_BY_FIRST),
                    };
                takes_sizes && is_data[id] && (is_size || operator.is(&["RANGE"]))
            };
            let mut inputs =
                operator.inputs.iter().enumerate().filter_map(|(slot, id)| Some((slot, (*id)?)));
            let reads_data =
                !operator.reads_only_shapes() && inputs.clone().any(|(_, id)| is_data[id]);
            let is_varying = (operator.is(&SELECTING) && reads_data)
                || (operator.is_opaque() && doubts_opaque)
                || (operator.is(&CONTROL_FLOW) && operator.outputs.iter().any(is_open))
                || inputs.any(|(slot, id)| varies[id] || gives_size(slot, id));
            let is_random = operator.is(&["RANDOM", "MULTINOMIAL"]);
            for &id in &operator.outputs {
                (varies[id], is_data[id]) = (is_varying, reads_data || is_varying || is_random);
            }
        }
        Ok(varies)
    }

    pub fn has_varying_sizes(&self) -> Result<bool> {
        Ok(self.varying(false)?.contains(&true))
    }
}
