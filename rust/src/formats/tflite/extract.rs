//! Cuts a part for the CPU out of a model.

use std::collections::HashSet;

use super::Model;
use super::flatbuffer::{Object, write_prefix};
use super::schema::{buffer, model, tensor};
use super::write::{indices, kept, old, scalar, typed_like};
use crate::error::Result;
use crate::graph::{Form, Id, Program};

impl Model<'_> {
    /// A model that computes `outputs` from `inputs`, which are edges of its `program`. Options are
    /// opaque and can only be referred to, so the part holds the old bytes from `tables_start` on.
    pub fn extract(&self, program: &Program, inputs: &[Id], outputs: &[Id]) -> Result<Vec<u8>> {
        let main = &self.subgraphs[self.entry];
        let (old_buffers, start) = (self.root.tables(model::BUFFERS)?, self.tables_start()?);
        let (mut tensors, mut buffers) = (old(&main.tensors), old(&old_buffers));
        let described = |id: Id| -> Result<Vec<(usize, Object)>> {
            let mut fields = typed_like(main.tensors[id], &[tensor::NAME])?;
            fields.push((tensor::SHAPE, indices(&program.value(id).shape)));
            if program.edges[id].form != Form::Fixed {
                fields.push((tensor::SHAPE_SIGNATURE, indices(&[usize::MAX])));
            }
            Ok(fields)
        };
        for &id in inputs {
            tensors[id] = Object::Table(described(id)?);
        }
        let given: HashSet<&Id> = inputs.iter().collect();
        let (mut needed, mut operators): (HashSet<Id>, _) =
            (outputs.iter().copied().collect(), Vec::new());
        for operator in self.operators()?.into_iter().rev() {
            let Some(&made) =
                operator.outputs.iter().find(|id| needed.contains(id) && !given.contains(id))
            else {
                continue;
            };
            match program.value(made).data.filter(|_| operator.reads_only_shapes()) {
                // The part need not have the tensor whose shape this is.
                Some(data) => {
                    let mut fields = described(made)?;
                    fields.push((tensor::BUFFER, scalar(buffers.len())));
                    tensors[made] = Object::Table(fields);
                    buffers.push(Object::Table(vec![(buffer::DATA, Object::Bytes(data.into()))]));
                }
                None => {
                    needed.extend(operator.inputs.iter().flatten());
                    operators.push(Object::Old(operator.table.position));
                }
            }
        }
        operators.reverse();
        let mut root = self.root_with(tensors, operators, inputs, outputs)?;
        if start > 0 {
            let others =
                self.subgraphs.iter().enumerate().filter(|(index, _)| *index != self.entry);
            let used = needed
                .iter()
                .map(|&id| &main.tensors[id])
                .chain(others.flat_map(|(_, it)| &it.tensors));
            let used: HashSet<usize> =
                used.map(|table| table.index(tensor::BUFFER)).collect::<Result<_>>()?;
            for (index, table) in old_buffers.iter().enumerate() {
                let data = Some(table.vector::<1>(buffer::DATA)?.as_flattened())
                    .filter(|data| !data.is_empty() && used.contains(&index));
                buffers[index] = Object::Table(
                    data.map(|data| (buffer::DATA, Object::Bytes(data.into())))
                        .into_iter()
                        .collect(),
                );
            }
        } else {
            root.extend(kept(self.root, &model::OTHER_OBJECTS)?);
        }
        root.push((model::BUFFERS, Object::Vector(buffers)));
        root.extend(kept(self.root, &[model::OPERATOR_CODES])?);
        let mut bytes = write_prefix(&Object::Table(root), b"TFL3", start);
        let relocations = self.relocations(bytes.len())?;
        bytes.extend_from_slice(&self.bytes[start..]);
        for (at, patch) in relocations {
            bytes[at..at + patch.len()].copy_from_slice(&patch);
        }
        Ok(bytes)
    }

    /// Where the subgraphs and operator codes begin. Converters put the weights before them, so a
    /// part can do without the others'. It is 0 for a file that counts offsets from its start.
    fn tables_start(&self) -> Result<usize> {
        let codes = self.root.tables(model::OPERATOR_CODES)?;
        let mut start = self.root.target(model::OPERATOR_CODES)?.unwrap_or(usize::MAX);
        for table in self.subgraphs.iter().map(|subgraph| &subgraph.table).chain(&codes) {
            start = start.min(table.position).min(table.vtable()?);
        }
        Ok(if self.relocations(0)?.is_empty() { start - start % 64 } else { 0 })
    }
}
