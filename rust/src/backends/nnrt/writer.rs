//! A model under construction.

use std::collections::HashMap;

use super::codes::{self, Parameter};
use super::model::{Model, Operation, Port, Tensor};
use crate::graph::{self, Graph, Id, Node, Refusable, Value};
use crate::tensor::{DType, Quantization};

/// By the end of their names.
pub type Parameters = Vec<(&'static str, Vec<f64>)>;

pub struct Writer<'g> {
    pub values: &'g [Value],
    model: Model,
    tensors: HashMap<Id, u32>,
    /// For the result of an operation that can still take an activation, its index and parameter.
    open: HashMap<u32, (usize, Parameter)>,
}

impl<'g> Writer<'g> {
    pub fn new(values: &'g [Value]) -> Self {
        Self { values, model: Model::default(), tensors: HashMap::new(), open: HashMap::new() }
    }

    /// With `is_sole_reader`, nothing else needs its first input.
    fn write(&mut self, node: &Node, is_sole_reader: bool) -> Refusable<()> {
        let result = self.operation(node, is_sole_reader)?;
        self.tensors.insert(node.output, result);
        Ok(())
    }

    /// A model of this node alone, to ask a device about.
    pub fn alone(mut self, node: &Node) -> Refusable<Model> {
        self.write(node, false)?;
        let mut inputs = node.varying_inputs(self.values);
        // A model needs an input.
        if inputs.is_empty() {
            inputs.push(node.inputs[0]);
            self.model.tensors[self.tensors[&inputs[0]] as usize].data = None;
        }
        let port = |id: &Id| Port { tensor: self.tensors[id], ..Port::default() };
        Ok(Model {
            inputs: inputs.iter().map(port).collect(),
            outputs: vec![port(&node.output)],
            ..self.model
        })
    }

    /// Callers see the types of `original`. The error has the step of the node at fault.
    pub fn whole(lowered: &'g Graph, original: &Graph) -> Result<Model, (usize, String)> {
        let (mut writer, uses) = (Self::new(&lowered.values), lowered.uses());
        for node in &lowered.nodes {
            writer.write(node, uses[node.inputs[0]] == 1).map_err(|reason| (node.step, reason))?;
        }
        let port = |port: &graph::Port| Port {
            tensor: writer.tensors[&port.id],
            name: port.name.clone(),
            seen_as: codes::data_type(original.port_named(&port.name).dtype),
        };
        Ok(Model {
            inputs: lowered.inputs.iter().map(port).collect(),
            outputs: lowered.outputs.iter().map(port).collect(),
            ..writer.model
        })
    }

    fn push(&mut self, tensor: Tensor) -> u32 {
        self.model.tensors.push(tensor);
        self.model.tensors.len() as u32 - 1
    }

    /// Lowering holds quantized values unsigned, and MindSpore Lite's kernels take them signed.
    pub fn tensor(&mut self, value: &Value) -> Refusable<u32> {
        let shape = value.shape.iter().map(|&size| i32::try_from(size)).collect::<Result<_, _>>();
        let mut tensor = Tensor {
            data_type: codes::data_type(value.dtype),
            shape: shape.or(Err("it has too many elements"))?,
            data: value.data.clone(),
            ..Tensor::default()
        };
        match (value.dtype, &value.quantization) {
            // A bias has the product of the other two scales.
            (DType::I32, _) | (DType::Bool | DType::F16 | DType::F32, None) => {}
            (
                DType::I8 | DType::U8,
                Some(Quantization { scales, zero_points, axis: None | Some(0) }),
            ) => {
                let offset = if value.dtype == DType::U8 { 128 } else { 0 };
                tensor.data_type = codes::data_type(DType::I8);
                tensor.scales = scales.iter().map(|&scale| scale.into()).collect();
                tensor.zero_points = zero_points.iter().map(|&zero| zero as i32 - offset).collect();
                tensor.data =
                    tensor.data.map(|data| data.iter().map(|byte| byte ^ offset as u8).collect());
            }
            (dtype, _) => return Err(format!("NNRt does not compute in {dtype}")),
        }
        Ok(self.push(tensor))
    }

    pub fn operand(&mut self, id: Id) -> Refusable<u32> {
        let tensor =
            self.tensors.get(&id).copied().map_or_else(|| self.tensor(&self.values[id]), Ok)?;
        self.tensors.insert(id, tensor);
        Ok(tensor)
    }

    pub fn list(&mut self, numbers: impl IntoIterator<Item = usize>) -> Refusable<u32> {
        let numbers = reals(numbers);
        self.tensor(&Value::constant(DType::I32, &[numbers.len()], numbers))
    }

    fn parameter(
        &mut self,
        is_scalar: bool,
        (_, kind, dtype): Parameter,
        numbers: Vec<f64>,
    ) -> u32 {
        let shape = if is_scalar { vec![] } else { vec![numbers.len() as i32] };
        let data = Value::constant(dtype, &[], numbers).data;
        self.push(Tensor {
            data_type: codes::data_type(dtype),
            shape,
            kind,
            data,
            ..Tensor::default()
        })
    }

    pub fn add(
        &mut self,
        name: &str,
        inputs: Vec<u32>,
        parameters: Parameters,
        output: &Value,
    ) -> Refusable<u32> {
        let ((code, known), output) = (codes::named(name), self.tensor(output)?);
        let add = |(suffix, numbers)| {
            let parameter = known.iter().find(|row| row.0 == suffix).expect("it is in the table");
            // The builder of this one refuses a list of one.
            self.parameter(name == "LAYER_NORM", *parameter, numbers)
        };
        let parameters = parameters.into_iter().map(add).collect();
        // MindSpore Lite's quantized pools ignore theirs.
        let is_heeded =
            !name.ends_with("POOL") || self.model.tensors[output as usize].scales.is_empty();
        if let Some(&activation) =
            known.iter().find(|row| is_heeded && row.0.starts_with("ACTIVATION"))
        {
            self.open.insert(output, (self.model.operations.len(), activation));
        }
        self.model.operations.push(Operation { code, parameters, inputs, output });
        Ok(output)
    }

    /// Has the operation that makes `x` apply an activation, if it can.
    pub fn fuse(&mut self, x: u32, activation: f64) -> bool {
        let Some((operation, parameter)) = self.open.remove(&x) else { return false };
        let parameter = self.parameter(false, parameter, vec![activation]);
        self.model.operations[operation].parameters.push(parameter);
        true
    }
}

pub fn reals(numbers: impl IntoIterator<Item = usize>) -> Vec<f64> {
    numbers.into_iter().map(|number| number as f64).collect()
}
