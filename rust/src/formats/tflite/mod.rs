//! TFLite models: the inputs, outputs, state and operators of one signature.

mod check;
mod constants;
mod extract;
mod flatbuffer;
mod limits;
mod operators;
mod read;
mod rewrite;
mod schema;
mod sizes;
mod write;

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use flatbuffer::{Table, damaged};
pub use rewrite::Rewrite;
use schema::{
    buffer, builtin, call_once, model, operator, operator_code, quantization, signature, subgraph,
    tensor, tensor_map,
};

use super::{not_numeric, select_graph};
use crate::error::{Error, Result};
use crate::graph::Label;
use crate::tensor::{Dim, Quantization, Shape, TensorSpec};

pub struct Model<'a> {
    bytes: &'a Bytes,
    root: Table<'a>,
    subgraphs: Vec<Subgraph<'a>>,
    /// The subgraph of the chosen signature.
    entry: usize,
    pub interface: Interface,
}

pub struct Interface {
    pub inputs: Vec<Endpoint>,
    pub outputs: Vec<Endpoint>,
    /// The variable tensors of the entry subgraph, such as the state of a fused LSTM.
    pub variables: Vec<Endpoint>,
    /// Whether a run changes state that cannot be reached from outside.
    pub has_hidden_state: bool,
}

struct Subgraph<'a> {
    table: Table<'a>,
    tensors: Vec<Table<'a>>,
    operators: Vec<Table<'a>>,
}

struct Operator<'a> {
    table: Table<'a>,
    label: Label,
    /// `None` for one that is left out.
    inputs: Vec<Option<usize>>,
    outputs: Vec<usize>,
}

/// A tensor at the edge of the entry subgraph.
pub struct Endpoint {
    pub spec: TensorSpec,
    /// The shape that it has until an input is resized.
    pub initial_shape: Shape,
    pub tensor: usize,
}

impl<'a> Model<'a> {
    pub fn parse(bytes: &'a Bytes, graph: Option<&str>) -> Result<Self> {
        let root = Table::root(bytes)?;
        limits::check(root, bytes.len())?;
        check_buffers(root, bytes.len())?;
        let codes: Vec<u32> = root
            .tables(model::OPERATOR_CODES)?
            .into_iter()
            .map(builtin_code)
            .collect::<Result<_>>()?;
        let subgraphs = read_subgraphs(root, codes.len())?;
        let signature = select_signature(root, graph)?;
        let entry = signature.map_or(Ok(0), |table| table.index(signature::SUBGRAPH))?;
        let main = subgraphs.get(entry).ok_or_else(|| damaged("a subgraph is missing"))?;
        let names = |slot| signature.map_or(Ok(Vec::new()), |table| table.tables(slot));
        let interface = Interface {
            inputs: main.endpoints("input", subgraph::INPUTS, &names(signature::INPUTS)?)?,
            outputs: main.endpoints("output", subgraph::OUTPUTS, &names(signature::OUTPUTS)?)?,
            variables: (main.variables()?.into_iter())
                .map(|index| main.endpoint("variable", index, String::new()))
                .collect::<Result<_>>()?,
            has_hidden_state: has_hidden_state(&subgraphs, entry, &codes)?,
        };
        Ok(Self { bytes, root, subgraphs, entry, interface })
    }

    /// The operators of the entry subgraph. Each goes by the name of its first output.
    fn operators(&self) -> Result<Vec<Operator<'a>>> {
        let (main, codes) = (&self.subgraphs[self.entry], self.root.tables(model::OPERATOR_CODES)?);
        let read = |&table: &Table<'a>| {
            let code = codes[table.index(operator::CODE_INDEX)?];
            let op = match builtin_code(code)? {
                builtin::CUSTOM => format!("CUSTOM {}", code.text(operator_code::CUSTOM_NAME)?),
                builtin => schema::operator_name(builtin),
            };
            let indices = |slot| {
                table.ints(slot).map(|all| all.into_iter().map(|index| usize::try_from(index).ok()))
            };
            let outputs: Vec<usize> = indices(operator::OUTPUTS)?.flatten().collect();
            let name = outputs.first().map(|&index| main.tensors[index].text(tensor::NAME));
            let label = Label { name: name.transpose()?.unwrap_or_default(), op };
            Ok(Operator { table, label, inputs: indices(operator::INPUTS)?.collect(), outputs })
        };
        main.operators.iter().map(read).collect()
    }

    pub fn labels(&self) -> Result<Vec<Label>> {
        Ok(self.operators()?.into_iter().map(|operator| operator.label).collect())
    }
}

impl Subgraph<'_> {
    fn tensor(&self, index: usize) -> Result<Table<'_>> {
        self.tensors.get(index).copied().ok_or_else(|| damaged("a tensor index is out of range"))
    }

    fn variables(&self) -> Result<Vec<usize>> {
        let mut variables = Vec::new();
        for (index, table) in self.tensors.iter().enumerate() {
            if table.scalar(tensor::IS_VARIABLE)? != [0] {
                variables.push(index);
            }
        }
        Ok(variables)
    }

    /// Names come from the signature where there is one, else from the tensors.
    fn endpoints(&self, role: &str, slot: usize, signature: &[Table]) -> Result<Vec<Endpoint>> {
        let mut aliases: HashMap<usize, Vec<String>> = HashMap::new();
        for entry in signature.iter().rev() {
            let names = aliases.entry(entry.index(tensor_map::TENSOR)?).or_default();
            names.push(entry.text(tensor_map::NAME)?);
        }
        let mut taken = HashSet::new();
        let endpoint = |(position, index): (usize, i32)| {
            let index = index as usize;
            let mut name = match aliases.get_mut(&index).and_then(Vec::pop) {
                Some(alias) => alias,
                None => self.tensor(index)?.text(tensor::NAME)?,
            };
            if name.is_empty() {
                name = format!("{role}_{position}");
            }
            while !taken.insert(name.clone()) {
                name = format!("{name}_{position}");
            }
            self.endpoint(role, index, name)
        };
        self.table.ints(slot)?.into_iter().enumerate().map(endpoint).collect()
    }

    fn endpoint(&self, role: &str, index: usize, name: String) -> Result<Endpoint> {
        let table = self.tensor(index)?;
        let [tensor_type] = table.scalar(tensor::TYPE)?;
        let dtype = schema::dtype_of(tensor_type).map_err(|what| not_numeric(role, &name, what))?;
        let sizes = table.ints(tensor::SHAPE)?;
        let declared = Some(table.ints(tensor::SHAPE_SIGNATURE)?).filter(|dims| !dims.is_empty());
        let dims =
            declared.as_ref().unwrap_or(&sizes).iter().map(|&size| Dim::new(size.into(), ""));
        let quantization = match table.table(tensor::QUANTIZATION)? {
            Some(parameters) if dtype.is_integer() => read_quantization(parameters)?,
            _ => None,
        };
        Ok(Endpoint {
            spec: TensorSpec { name, dtype, shape: Some(dims.collect()), quantization },
            initial_shape: sizes.iter().map(|&size| usize::try_from(size).unwrap_or(1)).collect(),
            tensor: index,
        })
    }
}

fn read_quantization(table: Table) -> Result<Option<Quantization>> {
    let scales: Vec<f32> =
        table.vector(quantization::SCALE)?.iter().copied().map(f32::from_le_bytes).collect();
    let mut zero_points: Vec<i64> =
        table.vector(quantization::ZERO_POINT)?.iter().copied().map(i64::from_le_bytes).collect();
    zero_points.resize(scales.len(), zero_points.first().copied().unwrap_or(0));
    let axis = (scales.len() > 1).then_some(table.index(quantization::AXIS)?);
    let quantized = scales.iter().any(|&scale| scale != 0.0);
    Ok(quantized.then_some(Quantization { scales, zero_points, axis }))
}

fn builtin_code(table: Table) -> Result<u32> {
    let [narrow] = table.scalar(operator_code::NARROW_CODE)?;
    Ok(u32::from_le_bytes(table.scalar(operator_code::CODE)?).max(narrow.into()))
}

/// Checks indices too: one just past the end would otherwise reach what the rewrite adds, and
/// LiteRT never checks those of intermediates.
fn read_subgraphs(root: Table<'_>, code_count: usize) -> Result<Vec<Subgraph<'_>>> {
    let mut subgraphs = Vec::new();
    for table in root.tables(model::SUBGRAPHS)? {
        let tensors = table.tables(subgraph::TENSORS)?;
        let operators = table.tables(subgraph::OPERATORS)?;
        for op in &operators {
            let used = [op.ints(operator::INPUTS)?, op.ints(operator::OUTPUTS)?].concat();
            let intermediates = op.ints(operator::INTERMEDIATES)?;
            if op.index(operator::CODE_INDEX)? >= code_count
                || intermediates.iter().any(|&index| index as usize >= tensors.len())
                || used.iter().any(|&index| i64::from(index) >= tensors.len() as i64)
            {
                return Err(damaged("an operator's code or tensor index is out of range"));
            }
        }
        subgraphs.push(Subgraph { table, tensors, operators });
    }
    Ok(subgraphs)
}

/// Large models keep their weights behind the flatbuffer, where its verifier does not look.
fn check_buffers(root: Table, file_len: usize) -> Result<()> {
    // LiteRT would open any path that they name.
    if !root.vector::<4>(model::EXTERNAL_BUFFERS)?.is_empty() {
        return Err(Error::Unsupported(
            "the TFLite model keeps weights in other files; convert it with all of them inside"
                .into(),
        ));
    }
    for table in root.tables(model::BUFFERS)? {
        let word = |slot| table.scalar(slot).map(u64::from_le_bytes);
        let offset = word(buffer::OFFSET)?;
        if offset > 1 && offset.saturating_add(word(buffer::SIZE)?) > file_len as u64 {
            return Err(damaged("weights lie outside the file"));
        }
    }
    Ok(())
}

fn select_signature<'a>(root: Table<'a>, graph: Option<&str>) -> Result<Option<Table<'a>>> {
    let signatures = root.tables(model::SIGNATURES)?;
    if signatures.is_empty() && graph.is_none() {
        return Ok(None);
    }
    Ok(Some(signatures[select_graph(&signature_keys(root)?, graph, "signature")?]))
}

fn signature_keys(root: Table) -> Result<Vec<String>> {
    root.tables(model::SIGNATURES)?.iter().map(|table| table.text(signature::KEY)).collect()
}

pub fn signatures(bytes: &[u8]) -> Result<Vec<String>> {
    let root = Table::root(bytes)?;
    limits::check(root, bytes.len()).and_then(|()| signature_keys(root))
}

/// Resource variables assigned after start-up, and variable tensors in other subgraphs.
fn has_hidden_state(subgraphs: &[Subgraph], entry: usize, codes: &[u32]) -> Result<bool> {
    let (mut start_up, mut stateful) = (HashSet::new(), HashSet::new());
    for (index, subgraph) in subgraphs.iter().enumerate() {
        if index != entry && !subgraph.variables()?.is_empty() {
            stateful.insert(index);
        }
        for op in &subgraph.operators {
            match (codes[op.index(operator::CODE_INDEX)?], op.table(operator::OPTIONS)?) {
                (builtin::ASSIGN_VARIABLE, _) => stateful.insert(index),
                (builtin::CALL_ONCE, Some(options)) => {
                    start_up.insert(options.index(call_once::SUBGRAPH)?)
                }
                _ => continue,
            };
        }
    }
    Ok(!stateful.is_subset(&start_up))
}
