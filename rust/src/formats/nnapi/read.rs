//! A model becomes a program, whose edges are its operands, and parts of that become models again.

use std::collections::{HashMap, HashSet};

use super::operations::Node;
use super::{Model, Operand, Operation, Port, codes, label};
use crate::error::{Error, Result};
use crate::graph::{Builder, Edge, Form, Id, Program, Refusable, Term, Value};
use crate::tensor::{Shape, show_shape};

impl Model {
    /// With inputs of these shapes. The sizes that the model leaves open follow from them.
    pub fn program(&self, shapes: &[Shape]) -> Result<Program> {
        let ports = self.inputs.iter().chain(&self.outputs);
        let names: HashMap<u32, &String> = ports.map(|port| (port.operand, &port.name)).collect();
        let mut program = Program::default();
        for (index, operand) in (0..).zip(&self.operands) {
            let name =
                names.get(&index).map_or_else(|| format!("operand_{index}"), |&name| name.clone());
            let is_fixed = operand.shape().is_some() || operand.is_omitted();
            let form = if is_fixed { Form::Fixed } else { Form::Varying };
            program.add_edge(Edge { name, form }, operand.value());
        }
        let ids = |operands: &[u32]| operands.iter().map(|&it| it as Id).collect::<Vec<_>>();
        program.inputs = self.inputs.iter().map(|port| port.operand as Id).collect();
        program.outputs = self.outputs.iter().map(|port| port.operand as Id).collect();
        for (id, shape) in program.inputs.clone().into_iter().zip(shapes) {
            program.fix_shape(id, shape);
        }
        for operation in &self.operations {
            let (reads, makes) = (ids(&operation.inputs), ids(&operation.outputs));
            self.infer(operation, &mut program, &reads, &makes)?;
            let outputs = makes.iter().map(|&id| program.value(id)).collect();
            program.add_step(vec![label(operation)], &reads, makes, |builder| {
                self.translate(operation, reads.iter().map(|&id| builder.term(id)), outputs)
            });
        }
        program.prune();
        Ok(program)
    }

    /// Gives shapes to the outputs that lack them, by a translation that is thrown away.
    fn infer(
        &self,
        operation: &Operation,
        program: &mut Program,
        reads: &[Id],
        makes: &[Id],
    ) -> Result<()> {
        let is_fixed = |id: &Id| program.edges[*id].form == Form::Fixed;
        if makes.iter().all(is_fixed)
            || !reads.iter().all(is_fixed)
            || !Node::knows(operation.name())
        {
            return Ok(());
        }
        let builder = Builder::default();
        let inputs = reads.iter().map(|&id| builder.add(program.value(id)));
        let outputs = makes.iter().map(|&id| program.value(id)).collect();
        for (result, &id) in
            self.translate(operation, inputs, outputs).into_iter().flatten().zip(makes)
        {
            let (shape, declared) = (result.shape(), &self.operands[id].dims);
            let agrees = |(&size, &dim): (&usize, &u32)| dim == 0 || size == dim as usize;
            if !declared.is_empty()
                && (declared.len() != shape.len() || !shape.iter().zip(declared).all(agrees))
            {
                let (name, shape) = (operation.name(), show_shape(&shape));
                return Err(Error::Input(format!(
                    "on these inputs {name} gives shape {shape}, not {declared:?}"
                )));
            }
            program.fix_shape(id, &shape);
        }
        Ok(())
    }

    fn translate<'b>(
        &self,
        operation: &Operation,
        inputs: impl Iterator<Item = Term<'b>>,
        outputs: Vec<Value>,
    ) -> Refusable<Vec<Term<'b>>> {
        let operands: Vec<&Operand> = operation.inputs.iter().map(|&it| self.operand(it)).collect();
        let inputs =
            inputs.zip(&operands).map(|(term, it)| (!it.is_omitted()).then_some(term)).collect();
        let results = Node { op: operation.name(), operands, inputs, outputs }.translate()?;
        // A tensor has at least one axis.
        let ranked = |(result, &operand): (Term<'b>, &u32)| {
            result.with_rank(usize::from(!codes::is_scalar(self.operand(operand).code)))
        };
        Ok(results.into_iter().zip(&operation.outputs).map(ranked).collect())
    }

    /// The names of the operations that have no translation, whatever their operands are.
    pub fn unknown_operations(&self) -> Vec<&'static str> {
        let mut names: Vec<&str> =
            self.operations.iter().map(Operation::name).filter(|name| !Node::knows(name)).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// The operations that compute `outputs` from `inputs`, as they are but for the shapes that
    /// its `program` has found.
    pub fn extract(&self, program: &Program, inputs: &[Id], outputs: &[Id]) -> Self {
        let given: HashSet<u32> = inputs.iter().map(|&id| id as u32).collect();
        let mut needed: HashSet<u32> = outputs.iter().map(|&id| id as u32).collect();
        let mut kept = Vec::new();
        for operation in self.operations.iter().rev() {
            if operation.outputs.iter().any(|it| needed.contains(it) && !given.contains(it)) {
                needed.extend(&operation.inputs);
                kept.push(operation);
            }
        }
        let mut part =
            Self { is_relaxed: self.is_relaxed, preference: self.preference, ..Self::default() };
        let mut numbers = HashMap::new();
        let mut renumber = |old: u32| {
            *numbers.entry(old).or_insert_with(|| {
                let mut operand = self.operand(old).clone();
                if program.edges[old as Id].form == Form::Fixed && !operand.is_omitted() {
                    operand.set_shape(&program.value(old as Id).shape);
                }
                part.add(operand)
            })
        };
        let mut ports = |ids: &[Id]| {
            ids.iter()
                .map(|&id| Port::new(renumber(id as u32), program.edges[id].name.clone()))
                .collect()
        };
        // An operation may read one operand twice.
        let mut listed = HashSet::new();
        let inputs: Vec<Id> = inputs.iter().copied().filter(|&id| listed.insert(id)).collect();
        let (inputs, outputs) = (ports(&inputs), ports(outputs));
        let renumbered = |operation: &Operation| {
            let [inputs, outputs] = [&operation.inputs, &operation.outputs]
                .map(|all| all.iter().map(|&it| renumber(it)).collect());
            Operation { code: operation.code, inputs, outputs }
        };
        let operations = kept.into_iter().rev().map(renumbered).collect();
        Self { operations, inputs, outputs, ..part }
    }
}
