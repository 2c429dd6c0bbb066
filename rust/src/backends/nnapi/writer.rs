//! A model under construction: its operands, and the operations that only change how one is held.

use std::collections::HashMap;

use super::{Nnapi, sys};
use crate::backends::Accelerator;
use crate::formats::nnapi::{Model, Operand, Operation, Port, codes};
use crate::graph::{self, Graph, Id, Node, Refusable, Value};
use crate::tensor::DType;

pub struct Writer<'g> {
    pub values: &'g [Value],
    device: &'g Nnapi,
    pub model: Model,
    operands: HashMap<Id, u32>,
    /// For the result of an operation that can fuse an activation, the operand that names it.
    pub activations: HashMap<u32, u32>,
}

impl<'g> Writer<'g> {
    pub fn new(values: &'g [Value], device: &'g Nnapi) -> Self {
        Self {
            values,
            device,
            model: Model::default(),
            operands: HashMap::new(),
            activations: HashMap::new(),
        }
    }

    /// With `is_sole_reader`, nothing else needs its first input.
    pub fn write(&mut self, node: &Node, is_sole_reader: bool) -> Refusable<()> {
        let result = self.operation(node, is_sole_reader)?;
        self.operands.insert(node.output, result);
        Ok(())
    }

    /// A model of this node alone, to ask a device about.
    pub fn alone(mut self, node: &Node) -> Refusable<Model> {
        self.write(node, false)?;
        let mut inputs: Vec<u32> =
            node.varying_inputs(self.values).iter().map(|id| self.operands[id]).collect();
        // A model needs an input.
        if inputs.is_empty() {
            inputs.push(self.operands[&node.inputs[0]]);
            self.model.operands[inputs[0] as usize].data = None;
        }
        let port = |operand| Port::new(operand, String::new());
        let outputs = vec![port(self.operands[&node.output])];
        Ok(Model { inputs: inputs.into_iter().map(port).collect(), outputs, ..self.model })
    }

    /// Callers see the types of `original`.
    pub fn finish(self, lowered: &Graph, original: &Graph) -> Model {
        let port = |port: &graph::Port| {
            Port::new(self.operands[&port.id], port.name.clone())
                .seen_as(original.port_named(&port.name).dtype)
        };
        let [inputs, outputs] =
            [&lowered.inputs, &lowered.outputs].map(|side| side.iter().map(port).collect());
        Model { inputs, outputs, ..self.model }
    }

    pub fn tensor(&mut self, value: &Value) -> Refusable<u32> {
        let mut operand = Operand { data: value.data.clone(), ..Operand::default() };
        operand.set_shape(&value.shape);
        let axis = value.quantization.as_ref().and_then(|stored| stored.axis);
        operand.code = match (value.dtype, value.is_quantized(), axis) {
            (DType::F32, ..) => codes::TENSOR_FLOAT32,
            (DType::F16, ..) => codes::TENSOR_FLOAT16,
            (DType::I32, ..) => codes::TENSOR_INT32,
            (DType::Bool, ..) => codes::TENSOR_BOOL8,
            (DType::U8, true, None) => codes::TENSOR_QUANT8_ASYMM,
            (DType::I8, true, Some(_)) => codes::TENSOR_QUANT8_SYMM_PER_CHANNEL,
            (dtype, ..) => return Err(format!("NNAPI does not compute in {dtype}")),
        };
        match (&value.quantization, axis) {
            (Some(stored), None) => {
                (operand.scale, operand.zero_point) =
                    (stored.scales[0], stored.zero_points[0] as i32)
            }
            (Some(stored), Some(axis)) if value.dtype == DType::I8 => {
                (operand.channel_axis, operand.channel_scales) =
                    (axis as u32, stored.scales.clone());
            }
            // The bias of such weights states no scale.
            _ => {}
        }
        operand.check_type().map_err(|what| format!("an operand {what}"))?;
        Ok(self.model.add(operand))
    }

    pub fn operand(&mut self, id: Id) -> Refusable<u32> {
        let operand =
            self.operands.get(&id).copied().map_or_else(|| self.tensor(&self.values[id]), Ok)?;
        self.operands.insert(id, operand);
        Ok(operand)
    }

    pub fn value(&self, operand: u32) -> Value {
        self.model.operand(operand).value()
    }

    pub fn scalar(&mut self, code: i32, number: f64) -> u32 {
        self.model.add(Operand::constant(code, &[], [number]))
    }

    pub fn ints(&mut self, numbers: impl IntoIterator<Item = usize>) -> Vec<u32> {
        numbers.into_iter().map(|number| self.scalar(codes::INT32, number as f64)).collect()
    }

    pub fn flag(&mut self, is_set: bool) -> u32 {
        self.scalar(codes::BOOL, is_set.into())
    }

    /// A parameter of an operation on `x`.
    pub fn float(&mut self, x: u32, number: f32) -> u32 {
        self.scalar(
            if self.value(x).dtype == DType::F16 { codes::FLOAT16 } else { codes::FLOAT32 },
            number.into(),
        )
    }

    pub fn list(&mut self, numbers: impl IntoIterator<Item = usize>) -> u32 {
        let numbers: Vec<f64> = numbers.into_iter().map(|number| number as f64).collect();
        self.model.add(Operand::constant(codes::TENSOR_INT32, &[numbers.len() as u32], numbers))
    }

    /// A tensor of one element, with the rank and storage of `like`.
    pub fn number(&mut self, like: &Value, number: f64) -> Refusable<u32> {
        let real = Value::constant(DType::F64, &vec![1; like.shape.len()], [number]);
        self.tensor(&real.converted(like).expect("it is a constant"))
    }

    pub fn add(
        &mut self,
        name: &str,
        inputs: impl Into<Vec<u32>>,
        output: &Value,
    ) -> Refusable<u32> {
        let (code, result) = (
            codes::operation_code(name).expect("it is an operation"),
            self.tensor(&output.shaped(&output.shape))?,
        );
        self.model.operations.push(Operation {
            code,
            inputs: inputs.into(),
            outputs: vec![result],
        });
        Ok(result)
    }

    /// An operation with an activation between `before` and `after`.
    pub fn add_fusing(
        &mut self,
        name: &str,
        before: &[u32],
        after: &[u32],
        output: &Value,
    ) -> Refusable<u32> {
        let activation = self.scalar(codes::INT32, 0.0);
        let result = self.add(name, [before, &[activation], after].concat(), output)?;
        self.activations.insert(result, activation);
        Ok(result)
    }

    pub fn convert(&mut self, x: u32, like: &Value) -> Refusable<u32> {
        let input = self.value(x);
        let (output, floats) = (like.shaped(&input.shape), Value::plain(DType::F32, &input.shape));
        match (input.is_quantized(), output.is_quantized()) {
            _ if input.is_stored_like(&output) => Ok(x),
            (true, true) => {
                let zero = self.number(&input, 0.0)?;
                self.add_fusing("ADD", &[x, zero], &[], &output)
            }
            (true, false) if output.dtype.is_float() => self.add("DEQUANTIZE", [x], &output),
            (false, true) if input.dtype.is_float() => self.add("QUANTIZE", [x], &output),
            (true, false) | (false, true) => {
                self.convert(x, &floats).and_then(|real| self.convert(real, &output))
            }
            _ if input.dtype == DType::Bool => {
                let [one, zero] = [1.0, 0.0].map(|number| {
                    self.number(&output, number).and_then(|it| self.tile(it, &input.shape))
                });
                self.add("SELECT", [x, one?, zero?], &output)
            }
            _ if output.dtype == DType::Bool => {
                let zero = self.number(&input, 0.0)?;
                self.add("NOT_EQUAL", [x, zero], &output)
            }
            _ => self.add("CAST", [x], &output),
        }
    }

    /// For an operation that takes no truth values, and no integers unless it is one that does.
    pub fn add_numeric(
        &mut self,
        name: &str,
        data: &[u32],
        parameters: &[u32],
        output: &Value,
    ) -> Refusable<u32> {
        let takes_integers = ["GATHER", "TILE"].contains(&name)
            || (name == "RESHAPE" && self.device.driver.level >= sys::LEVEL_6);
        if output.dtype != DType::Bool && (takes_integers || !output.is_plain_integer()) {
            return self.add(name, [data, parameters].concat(), output);
        } else if output.is_plain_integer() && self.device.arithmetic().is_half {
            return Err("its integers would pass through float16".into());
        }
        let floats = Value::plain(DType::F32, &output.shape);
        let data: Vec<u32> =
            data.iter().map(|&x| self.convert(x, &floats)).collect::<Refusable<_>>()?;
        let result = self.add(name, [&data, parameters].concat(), &floats)?;
        self.convert(result, output)
    }

    /// Always makes a new operand.
    pub fn reshape(&mut self, x: u32, shape: &[usize]) -> Refusable<u32> {
        let input = self.value(x);
        let kept = |axis: &usize| {
            [&shape[..*axis], &shape[axis + 1..]].concat() == *input.shape && shape[*axis] == 1
        };
        match (0..shape.len()).find(kept) {
            Some(axis) if input.is_plain_integer() => {
                let axis = self.ints([axis])[0];
                self.add("EXPAND_DIMS", [x, axis], &input.shaped(shape))
            }
            _ if input.is_plain_integer() && *input.shape == *shape => {
                self.add("CAST", [x], &input)
            }
            _ => {
                let sizes = self.list(shape.iter().copied());
                self.add_numeric("RESHAPE", &[x], &[sizes], &input.shaped(shape))
            }
        }
    }

    pub fn tile(&mut self, x: u32, shape: &[usize]) -> Refusable<u32> {
        let input = self.value(x);
        if *input.shape == *shape {
            return Ok(x);
        }
        let multiples = self.list(shape.iter().zip(&input.shape).map(|(to, from)| to / from));
        self.add_numeric("TILE", &[x], &[multiples], &input.shaped(shape))
    }

    pub fn transpose(&mut self, x: u32, order: &[usize]) -> Refusable<u32> {
        let input = self.value(x);
        let (axes, shape): (_, Vec<usize>) = (
            self.list(order.iter().copied()),
            order.iter().map(|&axis| input.shape[axis]).collect(),
        );
        self.add_numeric("TRANSPOSE", &[x], &[axes], &input.shaped(&shape))
    }
}
