//! Rewrites a model so that LiteRT's C API answers as its `Interpreter` does.
//!
//! - Each output passes through a copy. An operator that sizes its result at run time otherwise
//!   leaves the caller's buffer unwritten, with success.
//! - Variable tensors become further inputs, as the API has no call that resets them.
//! - One signature remains, whose order is that of `inputs`, `variables` and `outputs`.

use super::Model;
use super::flatbuffer::{Object, write_prefix};
use super::schema::{builtin, model, operator, operator_code, tensor};
use super::write::{Patch, indices, kept, old, scalar, typed_like};
use crate::error::Result;

/// The new model is `prefix`, then the old bytes, with `relocations` applied.
pub struct Rewrite {
    pub prefix: Vec<u8>,
    pub relocations: Vec<Patch>,
    /// Variable flags and intermediates. LiteRT's loader refuses them and its kernels need them,
    /// so they are zeroed while it loads and put back before it compiles.
    pub hidden_while_loading: Vec<Patch>,
}

impl Model<'_> {
    pub fn rewrite(&self) -> Result<Rewrite> {
        let prefix = write_prefix(&self.new_root()?, b"TFL3", 0);
        let (shift, mut hidden_while_loading) = (prefix.len(), Vec::new());
        for subgraph in &self.subgraphs {
            for &op in &subgraph.operators {
                let count = op.vector::<4>(operator::INTERMEDIATES)?.len() as u32;
                let at = op.target(operator::INTERMEDIATES)?;
                hidden_while_loading
                    .extend(at.map(|at| (shift + at, count.to_le_bytes().to_vec())));
            }
            for index in subgraph.variables()? {
                let at = subgraph.tensors[index].field(tensor::IS_VARIABLE)?;
                hidden_while_loading.extend(at.map(|at| (shift + at, vec![1])));
            }
        }
        Ok(Rewrite { prefix, relocations: self.relocations(shift)?, hidden_while_loading })
    }

    fn new_root(&self) -> Result<Object> {
        let main = &self.subgraphs[self.entry];
        let mut codes = old(&self.root.tables(model::OPERATOR_CODES)?);
        let (mut tensors, mut operators) = (old(&main.tensors), old(&main.operators));
        let mut outputs = Vec::new();
        for output in &self.interface.outputs {
            let mut copy =
                typed_like(main.tensors[output.tensor], &[tensor::SHAPE, tensor::SHAPE_SIGNATURE])?;
            copy.push((tensor::NAME, Object::Text(output.spec.name.clone())));
            operators.push(Object::Table(vec![
                (operator::CODE_INDEX, scalar(codes.len())),
                (operator::INPUTS, indices(&[output.tensor])),
                (operator::OUTPUTS, indices(&[tensors.len()])),
            ]));
            outputs.push(tensors.len());
            tensors.push(Object::Table(copy));
        }
        let inputs: Vec<usize> = self
            .interface
            .inputs
            .iter()
            .chain(&self.interface.variables)
            .map(|input| input.tensor)
            .collect();

        codes.push(copy_operator());
        let mut root = self.root_with(tensors, operators, &inputs, &outputs)?;
        root.push((model::OPERATOR_CODES, Object::Vector(codes)));
        root.extend(kept(self.root, &[&model::OTHER_OBJECTS[..], &[model::BUFFERS]].concat())?);
        Ok(Object::Table(root))
    }
}

/// BITCAST to the same type. XNNPACK would take a CAST, and fail it beyond six axes.
fn copy_operator() -> Object {
    Object::Table(vec![
        (operator_code::NARROW_CODE, Object::Scalar(builtin::BITCAST.min(127))),
        (operator_code::CODE, Object::Scalar(builtin::BITCAST)),
    ])
}
