//! Rewrites a model so that LiteRT's C API answers as its `Interpreter` does.
//!
//! - Each output passes through a copy. An operator that sizes its result at run time otherwise
//!   leaves the caller's buffer unwritten, with success.
//! - Variable tensors become further inputs, as the API has no call that resets them.
//! - One signature remains, whose order is that of `inputs`, `variables` and `outputs`.

use super::flatbuffer::{Table, Value, write_prefix};
use super::schema::{
    buffer, builtin, model, operator, operator_code, signature, subgraph, tensor, tensor_map,
};
use super::{Endpoint, Model};
use crate::error::Result;
use crate::tensor::DType;

/// The new model is `prefix`, then the old bytes, with `relocations` applied.
pub struct Rewrite {
    pub prefix: Vec<u8>,
    pub relocations: Vec<Patch>,
    /// Variable flags and intermediates. LiteRT's loader refuses them and its kernels need them,
    /// so they are zeroed while it loads and put back before it compiles.
    pub hidden_while_loading: Vec<Patch>,
}

/// Bytes and their position in the new model.
pub type Patch = (usize, Vec<u8>);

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

    /// What changes in the old bytes when `shift` others are put before them.
    pub(super) fn relocations(&self, shift: usize) -> Result<Vec<Patch>> {
        let mut relocations = Vec::new();
        // These two fields count from the start of the file; 0 and 1 mean that they are unused.
        let mut relocate = |table: Table, slot| -> Result<()> {
            let offset = u64::from_le_bytes(table.scalar(slot)?);
            if let Some(at) = table.field(slot)?.filter(|_| offset > 1) {
                let moved = offset.saturating_add(shift as u64);
                relocations.push((shift + at, moved.to_le_bytes().to_vec()));
            }
            Ok(())
        };
        for table in self.root.tables(model::BUFFERS)? {
            relocate(table, buffer::OFFSET)?;
        }
        for &op in self.subgraphs.iter().flat_map(|subgraph| &subgraph.operators) {
            relocate(op, operator::LARGE_OPTIONS_OFFSET)?;
        }
        Ok(relocations)
    }

    fn new_root(&self) -> Result<Value> {
        let main = &self.subgraphs[self.entry];
        let mut codes = old(&self.root.tables(model::OPERATOR_CODES)?);
        let (mut tensors, mut operators) = (old(&main.tensors), old(&main.operators));
        let mut outputs = Vec::new();
        for output in &self.interface.outputs {
            let mut copy =
                typed_like(main.tensors[output.tensor], &[tensor::SHAPE, tensor::SHAPE_SIGNATURE])?;
            copy.push((tensor::NAME, Value::Text(output.spec.name.clone())));
            operators.push(Value::Table(vec![
                (operator::CODE_INDEX, scalar(codes.len())),
                (operator::INPUTS, indices(&[output.tensor])),
                (operator::OUTPUTS, indices(&[tensors.len()])),
            ]));
            codes.push(copy_operator(output));
            outputs.push(tensors.len());
            tensors.push(Value::Table(copy));
        }
        let inputs: Vec<usize> = self
            .interface
            .inputs
            .iter()
            .chain(&self.interface.variables)
            .map(|input| input.tensor)
            .collect();

        let mut root = self.root_with(tensors, operators, &inputs, &outputs)?;
        root.push((model::OPERATOR_CODES, Value::Vector(codes)));
        root.extend(kept(self.root, &[&model::OTHER_OBJECTS[..], &[model::BUFFERS]].concat())?);
        Ok(Value::Table(root))
    }

    /// A root whose only signature runs these, still without operator codes and buffers.
    pub(super) fn root_with(
        &self,
        tensors: Vec<Value>,
        operators: Vec<Value>,
        inputs: &[usize],
        outputs: &[usize],
    ) -> Result<Vec<(usize, Value)>> {
        let mut entry = kept(self.subgraphs[self.entry].table, &[subgraph::NAME])?;
        entry.extend([
            (subgraph::TENSORS, Value::Vector(tensors)),
            (subgraph::INPUTS, indices(inputs)),
            (subgraph::OUTPUTS, indices(outputs)),
            (subgraph::OPERATORS, Value::Vector(operators)),
        ]);
        let mut subgraphs = old(&self.root.tables(model::SUBGRAPHS)?);
        subgraphs[self.entry] = Value::Table(entry);
        let only_signature = Value::Table(vec![
            (signature::INPUTS, numbered(inputs)),
            (signature::OUTPUTS, numbered(outputs)),
            (signature::KEY, Value::Text("main".into())),
            (signature::SUBGRAPH, scalar(self.entry)),
        ]);
        Ok(vec![
            (model::VERSION, scalar(self.root.index(model::VERSION)?)),
            (model::SUBGRAPHS, Value::Vector(subgraphs)),
            (model::SIGNATURES, Value::Vector(vec![only_signature])),
        ])
    }
}

/// CAST to the same type, or BITCAST for the types that CAST lacks.
fn copy_operator(output: &Endpoint) -> Value {
    let lacking = matches!(output.spec.dtype, DType::U64 | DType::C128);
    let code = if lacking { builtin::BITCAST } else { builtin::CAST };
    Value::Table(vec![
        (operator_code::NARROW_CODE, Value::Scalar(code.min(127))),
        (operator_code::CODE, Value::Scalar(code)),
    ])
}

/// The fields of a tensor with the type and quantization of `source`, and these slots of it.
pub(super) fn typed_like(source: Table, slots: &[usize]) -> Result<Vec<(usize, Value)>> {
    let mut fields = kept(source, &[slots, &[tensor::QUANTIZATION]].concat())?;
    fields.push((tensor::TYPE, scalar(source.scalar::<1>(tensor::TYPE)?[0].into())));
    Ok(fields)
}

pub(super) fn scalar(value: usize) -> Value {
    Value::Scalar(value as u32)
}

pub(super) fn indices(values: &[usize]) -> Value {
    Value::Vector(values.iter().copied().map(scalar).collect())
}

/// LiteRT binds buffers by name, so each tensor gets one that is sure to be unique.
fn numbered(tensors: &[usize]) -> Value {
    let entry = |&index: &usize| {
        let name = Value::Text(format!("t{index}"));
        Value::Table(vec![(tensor_map::NAME, name), (tensor_map::TENSOR, scalar(index))])
    };
    Value::Vector(tensors.iter().map(entry).collect())
}

pub(super) fn old(tables: &[Table]) -> Vec<Value> {
    tables.iter().map(|table| Value::Old(table.position)).collect()
}

/// Fields that refer to the same objects as these slots of `table`.
pub(super) fn kept(table: Table, slots: &[usize]) -> Result<Vec<(usize, Value)>> {
    let mut fields = Vec::new();
    for &slot in slots {
        fields.extend(table.target(slot)?.map(|position| (slot, Value::Old(position))));
    }
    Ok(fields)
}
