//! The pieces of a new model that is written in front of an old one, and refers to its objects.

use super::Model;
use super::flatbuffer::{Object, Table};
use super::schema::{buffer, model, operator, signature, subgraph, tensor, tensor_map};
use crate::error::Result;

/// Bytes and their position in the new model.
pub type Patch = (usize, Vec<u8>);

impl Model<'_> {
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

    /// A root whose only signature runs these, still without operator codes and buffers.
    pub(super) fn root_with(
        &self,
        tensors: Vec<Object>,
        operators: Vec<Object>,
        inputs: &[usize],
        outputs: &[usize],
    ) -> Result<Vec<(usize, Object)>> {
        let mut entry = kept(self.subgraphs[self.entry].table, &[subgraph::NAME])?;
        entry.extend([
            (subgraph::TENSORS, Object::Vector(tensors)),
            (subgraph::INPUTS, indices(inputs)),
            (subgraph::OUTPUTS, indices(outputs)),
            (subgraph::OPERATORS, Object::Vector(operators)),
        ]);
        let mut subgraphs = old(&self.root.tables(model::SUBGRAPHS)?);
        subgraphs[self.entry] = Object::Table(entry);
        let only_signature = Object::Table(vec![
            (signature::INPUTS, numbered(inputs)),
            (signature::OUTPUTS, numbered(outputs)),
            (signature::KEY, Object::Text("main".into())),
            (signature::SUBGRAPH, scalar(self.entry)),
        ]);
        Ok(vec![
            (model::VERSION, scalar(self.root.index(model::VERSION)?)),
            (model::SUBGRAPHS, Object::Vector(subgraphs)),
            (model::SIGNATURES, Object::Vector(vec![only_signature])),
        ])
    }
}

/// The fields of a tensor with the type and quantization of `source`, and these slots of it.
pub fn typed_like(source: Table, slots: &[usize]) -> Result<Vec<(usize, Object)>> {
    let mut fields = kept(source, &[slots, &[tensor::QUANTIZATION]].concat())?;
    fields.push((tensor::TYPE, scalar(source.scalar::<1>(tensor::TYPE)?[0].into())));
    Ok(fields)
}

pub fn scalar(value: usize) -> Object {
    Object::Scalar(value as u32)
}

pub fn indices(values: &[usize]) -> Object {
    Object::Vector(values.iter().copied().map(scalar).collect())
}

/// LiteRT binds buffers by name, so each tensor gets one that is sure to be unique.
fn numbered(tensors: &[usize]) -> Object {
    let entry = |&index: &usize| {
        let name = Object::Text(format!("t{index}"));
        Object::Table(vec![(tensor_map::NAME, name), (tensor_map::TENSOR, scalar(index))])
    };
    Object::Vector(tensors.iter().map(entry).collect())
}

pub fn old(tables: &[Table]) -> Vec<Object> {
    tables.iter().map(|table| Object::Old(table.position)).collect()
}

/// Fields that refer to the same objects as these slots of `table`.
pub fn kept(table: Table, slots: &[usize]) -> Result<Vec<(usize, Object)>> {
    let mut fields = Vec::new();
    for &slot in slots {
        fields.extend(table.target(slot)?.map(|position| (slot, Object::Old(position))));
    }
    Ok(fields)
}
