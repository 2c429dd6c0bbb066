//! Asks the driver what it takes, and has it compile graphs to a context binary.

use std::cell::Cell;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use bytes::Bytes;

use super::driver::with_config;
use super::emulator::{Claim, EmulatedChip, turn};
use super::lower::lower;
use super::names::is_verdict;
use super::sys::{self, Handle};
use super::writer::{Tensor, with_operation};
use super::{BACKEND, Driver, call, operations};
use crate::backends::{self, Named, Part, Refusal, stdio};
use crate::error::{Error, Result};
use crate::graph::{Graph, Id, Node, Refusable, Value};
use crate::log;
use crate::sync::MutexGuard;
use crate::tensor::Memory;

pub struct Compiler {
    driver: &'static Driver,
    emulation: Option<(EmulatedChip, Arc<Claim>)>,
    /// Whether a question has failed for a cause that may pass.
    had_trouble: Cell<bool>,
    /// On a chip too, where compiling side by side is not known to be safe.
    _turn: MutexGuard<'static, ()>,
}

/// A context that graphs are being added to.
struct Draft(&'static Driver, Handle);

impl Compiler {
    pub fn open(driver: &'static Driver, soc_model: Option<u32>) -> Result<Self> {
        let (turn, chip) = (turn(), driver.chip(soc_model));
        let emulate =
            || Ok::<_, Error>((EmulatedChip::create(driver, chip, &turn)?, Claim::for_chip(chip)?));
        Ok(Self {
            driver,
            emulation: driver.is_emulator.then(emulate).transpose()?,
            had_trouble: false.into(),
            _turn: turn,
        })
    }

    /// Adding a node checks nothing, and finalizing a bad one can crash.
    fn validate(&self, values: &[Value], node: &Node) -> Refusable<()> {
        let ask = || {
            let tensor = |&id: &Id| Tensor::new(&values[id], &format!("value{id}"), sys::INTERNAL);
            let inputs: Vec<Tensor> = node.inputs.iter().map(tensor).collect::<Result<_>>()?;
            let raw: Vec<sys::Tensor> = inputs.iter().map(|input| input.raw).collect();
            let (api, backend) = (self.driver.api, self.driver.backend);
            // SAFETY: the operation and all that it points to outlive the call.
            let validate =
                |operation| unsafe { call!(api, backendValidateOpConfig(backend, operation)) };
            with_operation(
                (values, node),
                "node",
                (&raw, &tensor(&node.output)?.raw),
                |_| Ok(()),
                validate,
            )
        };
        log::asking(ask).map_err(|error| {
            self.had_trouble.set(self.had_trouble.get() || !is_verdict(&error));
            let describe = |&id: &Id| {
                let value = &values[id];
                let kind = if value.is_quantized() { "quantized " } else { "" };
                format!("{kind}{} {}", value.dtype, crate::tensor::show_shape(&value.shape))
            };
            let operands: Vec<String> = node.inputs.iter().take(3).map(describe).collect();
            let name = operations::describe(values, node).0.to_string_lossy();
            let cause = match &error {
                Error::Device(fault) => {
                    fault.call.map_or(String::new(), |call| format!("code {}", call.code))
                }
                other => other.to_string(),
            };
            format!("the driver refuses {name} of {} ({cause})", operands.join(", "))
        })
    }

    fn lower(&self, part: &Part) -> std::result::Result<Graph, (usize, String)> {
        let Part::Graph(graph) = part else { unreachable!("QNN replays no NNAPI model") };
        lower(graph, &|values, node| self.validate(values, node))
    }
}

impl backends::Compiler for Compiler {
    fn is_steady(&self) -> bool {
        !self.had_trouble.get()
    }

    fn accepts(&self, part: &Part) -> Refusable<()> {
        self.lower(part).map(drop).map_err(|(_, reason)| reason)
    }

    fn compile(&self, parts: &[Named], share_weights: bool) -> std::result::Result<Bytes, Refusal> {
        let nobody = |error| Refusal { part: None, step: None, error };
        let sharing = sys::HtpContextConfig { option: 1, value: [1, 0] };
        let (driver, mut handle) = (self.driver, null_mut());
        let device = self.emulation.as_ref().map_or(driver.device_handle, |(chip, _)| chip.handle);
        // SAFETY: the handles are live, and the configuration outlives the call.
        with_config(share_weights.then_some(sharing), |configs| unsafe {
            call!(driver.api, contextCreate(driver.backend, device, configs, &mut handle))
        })
        .map_err(nobody)?;
        let draft = Draft(driver, handle);
        stdio::capture(BACKEND, || {
            for (index, Named { name, part, steps }) in parts.iter().enumerate() {
                let blame = |step, error| Refusal { part: Some(index), step, error };
                let lowered = self.lower(part).map_err(|it| Refusal::of_step(index, it))?;
                draft
                    .add(name, &lowered, steps)
                    .map_err(|error| blame(culprit(&error, &lowered), error))?;
            }
            draft.serialize().map_err(nobody)
        })
    }
}

fn node_name(index: usize) -> String {
    format!("node{index}_")
}

/// A model's name for a node, which profiles show. The driver prints it, and it must not pass for
/// a `node_name`.
fn tamed(name: &str) -> String {
    let tame = |it: char| if it.is_ascii_alphanumeric() || "./-".contains(it) { it } else { '_' };
    name.chars().take(80).map(tame).collect::<String>().replace("node", "Node")
}

/// The step of the first node that the driver's complaints name.
fn culprit(error: &Error, graph: &Graph) -> Option<usize> {
    let Error::Device(fault) = error else { return None };
    let named =
        |line: &String| (0..graph.nodes.len()).find(|&index| line.contains(&node_name(index)));
    fault.log.iter().find_map(named).map(|index| graph.nodes[index].step)
}

impl Draft {
    fn add(&self, name: &str, graph: &Graph, steps: &[String]) -> Result<()> {
        let (api, mut handle) = (self.0.api, null_mut());
        let name = CString::new(name).expect("a graph's name is our own");
        // SAFETY: the context is live, and the name outlives the call.
        unsafe { call!(api, graphCreate(self.1, name.as_ptr(), null(), &mut handle)) }?;
        // SAFETY: the graph is live, and the driver copies what the tensor points to.
        let register =
            |raw: &mut sys::Tensor| unsafe { call!(api, tensorCreateGraphTensor(handle, raw)) };

        // Inputs and outputs have the model's names, which the others must avoid.
        let ports = || {
            graph
                .inputs
                .iter()
                .map(|port| (port, sys::INPUT))
                .chain(graph.outputs.iter().map(|port| (port, sys::OUTPUT)))
        };
        let taken: HashSet<&str> = ports().map(|(port, _)| &*port.name).collect();
        let mut prefix = String::from("_");
        while taken.iter().any(|name| name.starts_with(&prefix)) {
            prefix.push('_');
        }
        let mut tensors: HashMap<Id, Tensor> = HashMap::new();
        let mut tensor = |id: Id, name: &str, role: u32| -> Result<sys::Tensor> {
            if let Entry::Vacant(entry) = tensors.entry(id) {
                let mut tensor = Tensor::new(&graph.values[id], name, role)?;
                register(&mut tensor.raw)?;
                entry.insert(tensor);
            }
            Ok(tensors[&id].raw)
        };
        for (port, role) in ports() {
            tensor(port.id, &port.name, role)?;
        }
        for (index, node) in graph.nodes.iter().enumerate() {
            let mut inner = |&id: &Id| tensor(id, &format!("{prefix}{id}"), sys::INTERNAL);
            let inputs: Vec<sys::Tensor> =
                node.inputs.iter().map(&mut inner).collect::<Result<_>>()?;
            // SAFETY: the operation and all that it points to outlive the call.
            let add = |operation| unsafe { call!(api, graphAddNode(handle, operation)) };
            let name = prefix.clone() + &node_name(index) + &tamed(&steps[node.step]);
            with_operation(
                (&graph.values, node),
                &name,
                (&inputs, &inner(&node.output)?),
                register,
                add,
            )?;
        }
        // SAFETY: the graph is live.
        unsafe { call!(api, graphFinalize(handle, null_mut(), null_mut())) }
    }

    fn serialize(&self) -> Result<Bytes> {
        let (api, mut size, mut written) = (self.0.api, 0, 0);
        // SAFETY: the context is live, and the buffer has the size that is given with it.
        unsafe {
            call!(api, contextGetBinarySize(self.1, &mut size))?;
            let mut memory = Memory::allocate(size as usize)?;
            call!(api, contextGetBinary(self.1, memory.fill(0).as_mut_ptr(), size, &mut written))?;
            Ok(Bytes::from_owner(memory).slice(..written.min(size) as usize))
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // SAFETY: none of its graphs was given out. A failure is in the log.
        unsafe { call!(self.0.api, contextFree(self.1, null_mut())) }.ok();
    }
}
