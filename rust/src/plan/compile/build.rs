//! Places each variant of a model, and compiles the device's parts of all into one binary.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128;

use super::partition::{Part, Reasons, partition};
use super::target::Target;
use crate::backends::{self, Accelerator, Compiler, Named, Refusal};
use crate::error::{Error, Result};
use crate::formats::nnapi;
use crate::graph::passes::{self, Arithmetic, Domain};
use crate::graph::{Graph, Id, Port, Step, Value};
use crate::plan::model::portable::Reading;
use crate::plan::store::cache::{self, Made};
use crate::plan::store::recipe::{Build, Constant, Placed, Spec, Stage, Variant};
use crate::tensor::{DType, Shapes, TensorSpec};

/// How often a compile that the driver fails is tried again without the node that it names.
const MOST_BLAMED_NODES: usize = 6;

#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Style {
    Plain,
    /// The variants store equal weights once.
    Shared,
    /// A device stage also gives the values of the steps from `first` up to `end`.
    Tapped {
        first: usize,
        end: usize,
    },
}

struct Placing {
    reading: Reading,
    reasons: Reasons,
    arithmetic: Arithmetic,
    device_replays: bool,
}

impl Target {
    pub fn build(&self, group: &[Shapes], style: Style) -> Result<Made<Build>> {
        let read = |shapes| self.read(shapes);
        let readings: Vec<Reading> = group.iter().map(read).collect::<Result<_>>()?;
        let compiler = self.accelerator.compiler()?;
        let mut placings: Vec<Placing> = readings
            .into_iter()
            .map(|reading| Placing::new(reading, &*self.accelerator, &*compiler))
            .collect();
        let (mut blamed, mut is_lasting) = (0, true);
        loop {
            let (mut graphs, mut owners, mut variants) = (Vec::new(), Vec::new(), Vec::new());
            for (index, placing) in placings.iter_mut().enumerate() {
                let parts = partition(&placing.reading.program, &mut placing.reasons);
                let name = |part: usize| match (group.len(), parts.len()) {
                    (1, 1) => "model".into(),
                    _ => format!("model_{index}_{part}"),
                };
                let label =
                    |step: &Step| step.principal().map(|it| it.name.clone()).unwrap_or_default();
                let steps: Arc<[String]> =
                    placing.reading.program.steps.iter().map(label).collect();
                let mut stages = Vec::new();
                for (number, part) in parts.iter().enumerate() {
                    let mut stage = placing.stage(part);
                    if part.on_device {
                        let graph = placing.for_device(part, style, &mut stage);
                        stage.graph = Some(name(number));
                        graphs.push(Named {
                            name: name(number),
                            part: graph,
                            steps: steps.clone(),
                        });
                        owners.push((index, part.steps.clone()));
                    } else if parts.len() > 1 {
                        stage.model = placing.reading.extract(&part.reads, &part.makes)?;
                    }
                    stages.push(stage);
                }
                variants.push(placing.variant(stages));
            }
            // Under `fallback=False` such a build is only refused, so its binary is not made.
            let falls_back =
                placings.iter().any(|placing| placing.reasons.iter().any(Option::is_some));
            let is_moot = falls_back && !self.fallback;
            is_lasting &= !is_moot && compiler.is_steady();
            let compiled = if graphs.is_empty() || is_moot {
                Ok(Default::default())
            } else {
                compiler.compile(&graphs, style == Style::Shared)
            };
            match compiled {
                Ok(binary) => {
                    let id = cache::key((xxh3_128(&binary), &self.digest));
                    return Ok(Made { value: Build { binary, variants, id }, is_lasting });
                }
                Err(Refusal { step: None, error: error @ Error::Device(_), .. })
                    if !error.is_lost() && compiler.ask_harder() =>
                {
                    placings.iter_mut().for_each(|placing| placing.ask(&*compiler));
                }
                Err(Refusal { part: Some(graph), step, error }) if !error.is_lost() => {
                    let (placing, steps) = &owners[graph];
                    blamed += 1;
                    // Without a culprit, the cause may be one that passes, such as a lack of memory.
                    let step = step.filter(|_| blamed <= MOST_BLAMED_NODES);
                    is_lasting &= step.is_some();
                    for &step in step.as_ref().map_or(&steps[..], std::slice::from_ref) {
                        placings[*placing].reasons[step] =
                            Some(format!("the driver failed to compile it: {error}"));
                    }
                }
                Err(Refusal { error, .. }) => return Err(error),
            }
        }
    }
}

impl Placing {
    fn new(reading: Reading, device: &dyn Accelerator, compiler: &dyn Compiler) -> Self {
        let (arithmetic, device_replays) = (device.arithmetic(), device.replays_nnapi());
        let mut placing = Self { reading, reasons: Vec::new(), arithmetic, device_replays };
        placing.ask(compiler);
        placing
    }

    fn ask(&mut self, compiler: &dyn Compiler) {
        let (program, arithmetic) = (&self.reading.program, self.arithmetic);
        let reason = |(index, step): (usize, &Step)| {
            let part = match (self.replayed(), step.refusal()) {
                (Some(model), _) => {
                    backends::Part::Nnapi(model.extract(program, &step.reads, &step.makes))
                }
                (None, None) => backends::Part::Graph(passes::quantize_early(
                    program.subgraph(&[index], &step.makes),
                    arithmetic,
                )),
                (None, refusal) => return refusal.cloned(),
            };
            compiler.accepts(&part).err()
        };
        self.reasons = program.steps.iter().enumerate().map(reason).collect();
    }

    /// The model, if the device takes its operations as they are.
    fn replayed(&self) -> Option<&nnapi::Model> {
        self.reading.nnapi().filter(|_| self.device_replays)
    }

    fn specs(&self, ids: impl IntoIterator<Item = Id>) -> Vec<Spec> {
        ids.into_iter().map(|id| Spec::new(&self.reading.spec(id))).collect()
    }

    fn stage(&self, part: &Part) -> Stage {
        let (mut nodes, mut listed) = (Vec::new(), HashSet::new());
        for &step in &part.steps {
            // Several steps may share a node that dequantizes.
            let labels = self.reading.program.steps[step]
                .labels
                .iter()
                .filter(|&label| listed.insert(label));
            nodes.extend(
                labels.map(|label| Placed {
                    label: label.clone(),
                    reason: self.reasons[step].clone(),
                }),
            );
        }
        Stage {
            reads: self.specs(part.reads.clone()),
            makes: self.specs(part.makes.clone()),
            nodes,
            ..Stage::default()
        }
    }

    /// Also sets what `stage` reads and makes to what the device does.
    fn for_device(&self, part: &Part, style: Style, stage: &mut Stage) -> backends::Part {
        let program = &self.reading.program;
        let mut edges = part.makes.clone();
        if let Style::Tapped { first, end } = style {
            let tapped = part.steps.iter().filter(|step| (first..end).contains(step));
            edges.extend(
                tapped
                    .flat_map(|&step| &program.steps[step].makes)
                    .filter(|id| !part.makes.contains(id)),
            );
        }
        let Some(model) = self.replayed() else {
            return backends::Part::Graph(self.graph(part, edges, stage));
        };
        stage.makes = self.specs(edges.clone());
        stage.reads.iter_mut().chain(&mut stage.makes).for_each(|spec| spec.domain.is_exact = true);
        let has_halves = model.operands.iter().any(|operand| operand.dtype() == DType::F16);
        stage.is_float32 = !(self.arithmetic.is_half || model.is_relaxed || has_halves);
        backends::Part::Nnapi(model.extract(program, &part.reads, &edges))
    }

    fn graph(&self, part: &Part, edges: Vec<Id>, stage: &mut Stage) -> Graph {
        let program = &self.reading.program;
        let mut graph = program.subgraph(&part.steps, &edges);
        // Tapped only after fusing, which a tap would prevent.
        let ports: Vec<_> = edges.into_iter().zip(std::mem::take(&mut graph.outputs)).collect();
        graph.outputs.extend(
            ports.iter().filter(|(id, _)| part.makes.contains(id)).map(|(_, port)| port.clone()),
        );
        let mut graph = passes::fuse(passes::quantize_early(graph, self.arithmetic));
        let made: HashSet<Id> = graph.nodes.iter().map(|node| node.output).collect();
        let is_kept = |(id, port): &(Id, Port)| {
            made.contains(&port.id) && graph.values[port.id].is_stored_like(&program.value(*id))
        };
        let (edges, ports): (Vec<Id>, _) = ports.into_iter().filter(is_kept).unzip();
        (stage.makes, graph.outputs) = (self.specs(edges), ports);

        let (inputs, outputs) = passes::domains(&graph, self.arithmetic);
        stage.is_float32 = outputs.is_exact;
        let read = |(port, domain): (&Port, Domain)| {
            let spec = stage.reads.iter().find(|spec| spec.name == port.name);
            Spec { domain, ..spec.expect("the part reads it").clone() }
        };
        stage.reads = graph.inputs.iter().zip(inputs).map(read).collect();
        // A caller would take a saturated mask for the model's own number.
        let is_inner = |spec: &&mut Spec| {
            program.outputs.iter().all(|&id| program.edges[id].name != spec.name)
        };
        stage.makes.iter_mut().for_each(|spec| spec.domain.is_exact = outputs.is_exact);
        stage.makes.iter_mut().filter(is_inner).for_each(|spec| spec.domain = outputs);
        self.expose_indices(&mut graph, stage);
        passes::cancel_transposes(&graph)
    }

    /// An index that the device computes can be checked only if the device gives it back.
    fn expose_indices(&self, graph: &mut Graph, stage: &mut Stage) {
        let program = &self.reading.program;
        let taken: LazyCell<HashSet<&String>, _> =
            LazyCell::new(|| program.edges.iter().map(|it| &it.name).collect());
        for (number, (node, domain)) in passes::computed_indices(graph).into_iter().enumerate() {
            let maker = program.steps[node.step].principal().map_or("", |label| &label.name);
            let mut name = format!("{maker}/indices{number}");
            while taken.contains(&name) {
                name.push('_');
            }
            let Value { dtype, shape, .. } = &graph.values[node.output];
            let spec = Spec::new(&TensorSpec::fixed(name.clone(), *dtype, shape));
            stage.makes.push(Spec { domain, ..spec });
            graph.outputs.push(Port { name, id: node.output });
        }
    }

    fn variant(&self, stages: Vec<Stage>) -> Variant {
        let program = &self.reading.program;
        let constant = |&id: &Id| {
            Some(Constant {
                data: program.value(id).data?,
                spec: Spec::new(&self.reading.spec(id)),
            })
        };
        Variant {
            inputs: self.specs(program.inputs.clone()),
            outputs: program.outputs.iter().map(|&id| program.edges[id].name.clone()).collect(),
            constants: program.outputs.iter().filter_map(constant).collect(),
            is_quantized: (0..program.edges.len()).any(|id| program.value(id).is_quantized()),
            stages,
        }
    }
}
