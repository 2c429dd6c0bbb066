//! A model becomes a program. Its edges are the tensors of the entry subgraph, by index.

use std::collections::{HashMap, HashSet};

use super::operators::Node;
use super::schema::{model, operator, tensor};
use super::{Model, Operator};
use crate::error::{Error, Result};
use crate::graph::{Edge, Form, Id, Program, Value};
use crate::tensor::{DType, Shape, Tensors};

/// How many times the file's size its weights may take when unpacked. The rest stay with the engine.
const MOST_UNPACKED: usize = 64;

impl Operator<'_> {
    /// Whether it gives the same in every run.
    fn is_constant(&self, program: &Program) -> bool {
        let is_known = |&id: &Id| match self.reads_only_shapes() {
            true => program.edges[id].form == Form::Fixed,
            false => program.value(id).data.is_some(),
        };
        !self.is_opaque()
            && !self.is(&["RANDOM", "MULTINOMIAL", "DEQUANTIZE", "DENSIFY"])
            && self.inputs.iter().flatten().all(is_known)
    }
}

impl Model<'_> {
    /// The file has shapes only for its own input sizes, and none that operators compute. Then
    /// `probe` is asked to run a model on inputs of `shapes`.
    pub fn program(
        &self,
        shapes: &[Shape],
        probe: impl FnOnce(Vec<u8>) -> Result<Tensors>,
    ) -> Result<Program> {
        let operators = self.operators()?;
        if operators
            .iter()
            .any(|it| ["CALL_ONCE", "VAR_HANDLE", "HASHTABLE"].contains(&&*it.label.op))
        {
            return Err(Error::Unsupported(
                "the model keeps resources, which tie its operators together".into(),
            ));
        }
        let mut program = self.edges()?;
        for (id, _) in self.varying(true)?.into_iter().enumerate().filter(|(_, varies)| *varies) {
            if program.edges[id].form == Form::Fixed {
                program.edges[id].form = Form::Varying;
            }
        }
        // A shape that the file leaves out looks like a scalar's.
        let lacks_shape =
            |&id: &Id| program.edges[id].form == Form::Fixed && program.value(id).shape.is_empty();
        let mut is_stale = operators
            .iter()
            .any(|it| it.is_constant(&program) || it.outputs.iter().any(lacks_shape));
        for (&id, shape) in program.inputs.clone().iter().zip(shapes) {
            is_stale |= program.value(id).shape != *shape;
            program.set_value(id, program.value(id).shaped(shape));
        }
        let mut probed = HashMap::new();
        if is_stale {
            let made = operators.iter().filter(|it| {
                !it.is(&["DEQUANTIZE", "DENSIFY"]) || {
                    it.inputs.iter().flatten().any(|&id| program.value(id).data.is_none())
                }
            });
            let made = made.flat_map(|operator| operator.outputs.iter().copied());
            let made: Vec<Id> = made.filter(|&id| program.edges[id].form == Form::Fixed).collect();
            if !made.is_empty() {
                let tensors = probe(self.extract(&program, &program.inputs, &made)?)?;
                probed.extend(made.into_iter().zip(tensors));
            }
        }
        for operator in &operators {
            let is_constant = operator.is_constant(&program);
            let mut is_folded = is_constant;
            for &id in &operator.outputs {
                let found = probed.remove(&id);
                is_folded &= found.is_some();
                if let Some(tensor) = found.as_ref().map(|tensor| tensor.view()) {
                    let data = is_constant.then(|| tensor.bytes.to_vec().into());
                    program.set_value(id, Value { data, ..program.value(id).shaped(tensor.shape) });
                }
            }
            if !is_folded {
                add_step(&mut program, operator)?;
            }
        }
        program.prune();
        Ok(program)
    }

    /// Inputs and outputs keep the names that callers know.
    fn edges(&self) -> Result<Program> {
        let (buffers, mut program) = (self.root.tables(model::BUFFERS)?, Program::default());
        let ends = self.interface.outputs.iter().chain(&self.interface.inputs);
        let names: HashMap<Id, &String> = ends.map(|end| (end.tensor, &end.spec.name)).collect();
        let (reserved, mut taken): (HashSet<&String>, _) =
            (names.values().copied().collect(), HashSet::new());
        let mut room = self.bytes.len().saturating_mul(MOST_UNPACKED);
        for (id, &table) in self.subgraphs[self.entry].tensors.iter().enumerate() {
            let mut name = names
                .get(&id)
                .map_or_else(|| table.text(tensor::NAME), |&name| Ok(name.clone()))?;
            while name.is_empty()
                || (reserved.contains(&name) && names.get(&id) != Some(&&name))
                || !taken.insert(name.clone())
            {
                name = format!("{name}#{id}");
            }
            let value = self.value(table, &buffers, &mut room)?;
            let form = if value.is_some() { Form::Fixed } else { Form::Foreign };
            program.add_edge(Edge { name, form }, value.unwrap_or(Value::plain(DType::U8, &[])));
        }
        program.inputs = self.interface.inputs.iter().map(|end| end.tensor).collect();
        program.outputs = self.interface.outputs.iter().map(|end| end.tensor).collect();
        Ok(program)
    }
}

fn add_step(program: &mut Program, operator: &Operator) -> Result<()> {
    let options = operator.table.table(operator::OPTIONS)?;
    let reads: Vec<Id> = operator.inputs.iter().flatten().copied().collect();
    let outputs = operator.outputs.iter().map(|&id| program.value(id)).collect();
    program.add_step(vec![operator.label.clone()], &reads, operator.outputs.clone(), |builder| {
        let inputs = operator.inputs.iter().map(|id| id.map(|id| builder.term(id))).collect();
        Node { op: &operator.label.op, options, inputs, outputs }.translate()
    });
    Ok(())
}
