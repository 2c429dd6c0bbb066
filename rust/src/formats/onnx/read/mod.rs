//! A folded model with known shapes becomes a program.
//!
//! In a QDQ model a node reads the quantized values behind its `DequantizeLinear`s, and makes that
//! of the `QuantizeLinear` behind it. A part for the CPU takes back the nodes that it needs.

mod attention;
mod elementwise;
mod layers;
mod movement;
mod node;
mod reductions;
mod resize;
mod windows;

use std::collections::{HashMap, HashSet};

use node::{Node, quantization_of};

use super::split::outer_reads;
use super::{Model, label, proto, spec_of};
use crate::error::Result;
use crate::graph::{Builder, Edge, Form, Id, Label, Program, Refusable, Term, Value};
use crate::tensor::{DType, Quantization, TensorSpec};

/// They take quantized tensors as they are stored, and leave them so.
const KEEP_QUANTIZATION: [&str; 12] = [
    "DepthToSpace",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "MaxPool",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
];

struct Reader<'m> {
    model: &'m Model,
    program: Program,
    ids: HashMap<&'m str, Id>,
    /// For each value, the nodes that read it. An output counts as read by one past the last.
    readers: HashMap<String, Vec<usize>>,
    /// For what a `DequantizeLinear` makes, the quantized edge and the node.
    dequantized: HashMap<Id, (Id, Label)>,
    /// Integers that a node has made or used as they are, so they can get no quantization.
    plain: HashSet<Id>,
    /// The sums of an integer product, until they are scaled down.
    unscaled: HashSet<Id>,
    /// For what a softmax makes along the last axis, what it reads.
    scores: HashMap<Id, Id>,
    /// For what an `Add` makes, what it reads.
    addends: HashMap<Id, Vec<Id>>,
    is_half: bool,
}

impl Model {
    /// `is_half` tells whether the device computes in float16.
    pub fn program(&self, is_half: bool) -> Result<Program> {
        let constants = self.constants()?;
        let mut reader = Reader {
            model: self,
            program: Program::default(),
            ids: HashMap::new(),
            readers: HashMap::new(),
            dequantized: HashMap::new(),
            plain: HashSet::new(),
            unscaled: HashSet::new(),
            scores: HashMap::new(),
            addends: HashMap::new(),
            is_half,
        };
        for (name, value) in &constants {
            reader.add_edge(name, value.clone().map(|value| (Form::Fixed, value)));
        }
        let graph = &self.graph;
        for info in graph.input.iter().chain(&graph.output).chain(&graph.value_info) {
            let typed = |spec: TensorSpec| match spec.fixed_shape() {
                Some(shape) => (Form::Fixed, Value::plain(spec.dtype, &shape)),
                None => (Form::Varying, Value::plain(spec.dtype, &[])),
            };
            reader.add_edge(&info.name, spec_of(info).map(typed));
        }
        let mut reads = Vec::new();
        for (index, node) in self.nodes.iter().enumerate() {
            node.output.iter().for_each(|name| reader.add_edge(name, None));
            let names = outer_reads(std::slice::from_ref(node))?;
            reads.push(names.iter().filter_map(|name| reader.ids.get(&**name).copied()).collect());
            names.into_iter().for_each(|name| reader.readers.entry(name).or_default().push(index));
        }
        for name in self.output_names() {
            reader.readers.entry(name.into()).or_default().push(self.nodes.len());
        }
        let mut absorbed = HashSet::new();
        for (index, reads) in reads.into_iter().enumerate() {
            if !absorbed.contains(&index) {
                absorbed.extend(reader.read(index, reads));
            }
        }
        let Reader { mut program, ids, .. } = reader;
        program.inputs = self.input_names()?.into_iter().map(|name| ids[name]).collect();
        program.outputs = self.output_names().map(|name| ids[name]).collect();
        program.prune();
        Ok(program)
    }
}

impl<'m> Reader<'m> {
    fn add_edge(&mut self, name: &'m str, typed: Option<(Form, Value)>) {
        if !name.is_empty() && !self.ids.contains_key(name) {
            let (form, value) = typed.unwrap_or((Form::Foreign, Value::plain(DType::U8, &[])));
            self.ids.insert(name, self.program.add_edge(Edge { name: name.into(), form }, value));
        }
    }

    fn id(&self, name: Option<&String>) -> Option<Id> {
        self.ids.get(name?.as_str()).copied()
    }

    fn is_output(&self, name: &str) -> bool {
        self.readers.get(name).is_some_and(|readers| readers.contains(&self.model.nodes.len()))
    }

    /// What the scale and zero point at `slot` and behind it say of the tensor `of`.
    fn quantization(&self, node: &proto::Node, of: Id, slot: usize) -> Option<Quantization> {
        let operand = |slot| self.id(node.input.get(slot)).map(|id| self.program.value(id));
        quantization_of(node, &self.program.value(of), &operand(slot)?, operand(slot + 1).as_ref())
    }

    /// Has the edge `id` stored so, unless it is known to be otherwise.
    fn adopt(&mut self, id: Id, quantization: Quantization) -> bool {
        let value = self.program.value(id);
        let is_free = value.is_plain_integer() && !self.plain.contains(&id);
        if is_free && quantization.axis.is_none() && value.dtype.size() <= 2 && value.data.is_none()
        {
            self.program.quantize(id, quantization);
            return true;
        }
        value.quantization == Some(quantization)
    }

    /// Adds the step of a node, and returns the later nodes that are part of it.
    fn read(&mut self, index: usize, reads: Vec<Id>) -> Vec<usize> {
        let (model, node) = (self.model, &self.model.nodes[index]);
        if node.op_type == "DequantizeLinear" && self.dequantize(node).is_some() {
            return Vec::new();
        }
        if self.read_guarded_softmax(node, &reads).is_some() {
            return Vec::new();
        }
        let sources = reads.iter().filter_map(|id| self.dequantized.get(id));
        let mut labels: Vec<Label> = sources.map(|(_, label)| label.clone()).collect();
        let tail = if labels.is_empty() { Vec::new() } else { self.quantizing_tail(node) };
        let chain: Vec<&proto::Node> =
            [index].iter().chain(&tail).map(|&i| &model.nodes[i]).collect();
        labels.extend(chain.iter().copied().map(label));

        let last = chain[chain.len() - 1];
        let is_read = |name: &&String| self.readers.contains_key(*name);
        let makes: Vec<Id> =
            last.output.iter().filter(is_read).map(|name| self.ids[&**name]).collect();
        let storage = self
            .check_scaled(node, &reads, &makes)
            .and_then(|()| self.settle_storage(node, last, &makes));
        let source = |id: Id| self.dequantized.get(&id).map_or(id, |(source, _)| *source);
        let mut reads: Vec<Id> = reads.iter().copied().map(source).collect();
        let bounds = tail.iter().flat_map(|&i| &model.nodes[i].input[1..]);
        reads.extend(bounds.filter_map(|name| self.id(Some(name))).map(source));

        let (ids, readers) = (&self.ids, &self.readers);
        let opset = model
            .header
            .opset_import
            .iter()
            .find(|opset| ["", "ai.onnx"].contains(&&*opset.domain));
        let opset = opset.map_or(0, |opset| opset.version);
        self.program.add_step(labels, &reads, makes, |builder: &Builder| {
            storage?;
            let mut results: Vec<Term> = Vec::new();
            for proto in chain {
                let term = |name: &String| ids.get(&**name).map(|&id| builder.term(source(id)));
                let mut inputs: Vec<Option<Term>> = proto.input.iter().map(term).collect();
                if let Some(&previous) = results.first() {
                    inputs[0] = Some(previous);
                }
                let outputs = proto.output.iter().map(|name| ids.get(&**name));
                let outputs = outputs.map(|id| id.map(|&id| builder.term(id).value())).collect();
                results = Node { proto, opset, inputs, outputs }.translate()?;
            }
            let wanted =
                last.output.iter().zip(results).filter(|(name, _)| readers.contains_key(*name));
            Ok(wanted.map(|(_, term)| term).collect())
        });
        let step = self.program.steps.last().filter(|step| step.refusal().is_none());
        self.plain.extend(step.iter().flat_map(|step| step.reads.iter().chain(&step.makes)));
        tail
    }

    /// PyTorch asks whether a softmax is NaN, to zero the rows that a mask hides wholly. On a device
    /// it may never be, so the question goes to the scores. This notes the sums and softmaxes that
    /// it may come to, and gives `Some` if the node was that question.
    fn read_guarded_softmax(&mut self, node: &proto::Node, reads: &[Id]) -> Option<()> {
        let made = self.id(node.output.first())?;
        if node.op_type == "Add"
            && !self.is_half
            && !reads.iter().any(|id| self.dequantized.contains_key(id))
        {
            self.addends.insert(made, reads.into());
        }
        let &[input] = reads else { return None };
        let last = self.program.value(input).shape.len() as i64 - 1;
        let is_last = |axis: &proto::Attribute| [-1, last].contains(&axis.int);
        if node.op_type == "Softmax"
            && node.attribute_named("axis").is_some_and(is_last)
            && !self.dequantized.contains_key(&input)
        {
            self.scores.insert(made, input);
        }
        let scores = *self.scores.get(&input).filter(|_| node.op_type == "IsNaN")?;
        let (addends, shape) = (
            self.addends.get(&scores).cloned().unwrap_or(vec![scores]),
            self.program.value(scores).shape,
        );
        self.program.add_step(vec![label(node)], &addends, vec![made], |builder| {
            let terms: Vec<Term> = addends.iter().map(|&id| builder.term(id)).collect();
            Ok(vec![if self.is_half {
                terms[0].hidden_rows()
            } else {
                Term::infinite_rows(&terms, &shape)
            }])
        });
        Some(())
    }

    /// Keeps the product of a dynamically quantized model together on the CPU.
    fn check_scaled(&mut self, node: &proto::Node, reads: &[Id], makes: &[Id]) -> Refusable<()> {
        let reads_sums = reads.iter().any(|id| self.unscaled.contains(id));
        if node.op_type.ends_with("Integer") || (reads_sums && node.op_type != "Mul") {
            self.unscaled.extend(makes);
        }
        match reads_sums {
            true => Err("it reads the sums of an integer product, which overflow float16".into()),
            false => Ok(()),
        }
    }

    /// Has readers of the node's output read its input instead, if that can carry the quantization.
    fn dequantize(&mut self, node: &proto::Node) -> Option<()> {
        let (input, output) = (self.id(node.input.first())?, self.id(node.output.first())?);
        let (value, quantization) = (self.program.value(input), self.quantization(node, input, 1)?);
        if value.data.is_some() {
            let stored = Value { quantization: Some(quantization), ..value };
            let real = self
                .is_output(&node.output[0])
                .then(|| stored.converted(&self.program.value(output)));
            self.program.set_value(output, real.flatten().unwrap_or(stored));
            return Some(());
        }
        self.adopt(input, quantization).then_some(())?;
        (!self.is_output(&node.output[0]))
            .then(|| _ = self.dequantized.insert(output, (input, label(node))))
    }

    /// The `QuantizeLinear` that alone reads the node's output, with any activation between them.
    fn quantizing_tail(&self, node: &proto::Node) -> Vec<usize> {
        let next = |node: &proto::Node| {
            let ([output], nodes) = (&node.output[..], &self.model.nodes) else { return None };
            let &[index] = &self.readers.get(output)?[..] else { return None };
            let is_constant =
                |name| self.id(Some(name)).is_none_or(|id| self.program.value(id).data.is_some());
            let reader = nodes.get(index).filter(|reader| reader.input.first() == Some(output))?;
            reader.input[1..].iter().all(is_constant).then_some((index, reader))
        };
        let (mut tail, mut node) = (Vec::new(), node);
        while let Some((index, reader)) = next(node) {
            tail.push(index);
            match &*reader.op_type {
                "QuantizeLinear" => return tail,
                "Relu" | "Clip" | "LeakyRelu" => node = reader,
                _ => break,
            }
        }
        Vec::new()
    }

    /// Gives quantization to the edges that a step reads or makes as quantized, and refuses one
    /// that takes quantized values for plain integers.
    fn settle_storage(
        &mut self,
        first: &proto::Node,
        last: &proto::Node,
        makes: &[Id],
    ) -> Refusable<()> {
        let unfit =
            || "its quantization is not constant, or not of a kind that devices have".to_owned();
        // The slots of the operands that each have a scale and a zero point behind them.
        let (operands, output): (&[usize], _) = match &*last.op_type {
            "QuantizeLinear" => (&[], Some(1)),
            "QLinearConv" | "QLinearMatMul" | "QLinearAdd" | "QLinearMul" => (&[0, 3], Some(6)),
            "QLinearGlobalAveragePool" | "QLinearSigmoid" | "QLinearLeakyRelu" => (&[0], Some(3)),
            _ => (&[], None),
        };
        // Its caller gets them without a scale, so a step of rounding is a wrong number.
        if last.op_type == "QLinearMatMul" && last.output.iter().any(|name| self.is_output(name)) {
            return Err("its integers are an output, and the device may round otherwise".into());
        }
        for &slot in operands {
            let id = self.id(first.input.get(slot)).ok_or_else(unfit)?;
            let quantization = self.quantization(first, id, slot + 1);
            if self.program.value(id).data.is_none()
                && !quantization.is_some_and(|it| self.adopt(id, it))
            {
                return Err(unfit());
            }
        }
        if let (Some(slot), &[made]) = (output, makes) {
            let quantization = self.quantization(last, made, slot);
            if !quantization.is_some_and(|quantization| self.adopt(made, quantization)) {
                return Err(unfit());
            }
        }
        let stored = |name| self.id(Some(name)).filter(|&id| self.program.value(id).data.is_none());
        let mut raw = first.input.iter().filter_map(stored).map(|id| self.program.value(id));
        match raw.find_map(|value| value.quantization) {
            Some(kept) if KEEP_QUANTIZATION.contains(&&*first.op_type) => {
                let dtype = self.id(first.input.first()).map(|id| self.program.value(id));
                dtype.filter(Value::is_quantized).ok_or_else(unfit)?;
                makes.iter().for_each(|&id| self.program.quantize(id, kept.clone()));
                Ok(())
            }
            Some(_) if operands.is_empty() && first.op_type != "DequantizeLinear" => {
                Err("it computes on the stored integers of a quantized tensor".into())
            }
            _ => Ok(()),
        }
    }
}
