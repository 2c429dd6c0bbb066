//! A QNN context binary, or an ONNX model whose `EPContext` nodes run on QNN and whose other nodes
//! run on the CPU.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use super::model::content::{Content, ExternalData};
use super::placement::{Partition, Placement, Status};
use super::run::chain::Chain;
use super::run::recovery::{Revivable, despite_restarts, try_out};
use super::store::cache::CacheState;
use super::{CPU, Libraries, Options, Origin, Plan};
use crate::backends::qnn::{Compiled, Context, Driver, Unit, Voter};
use crate::backends::{Executable, Load, onnxruntime};
use crate::error::{Error, Result};
use crate::formats::onnx::{ContextNode, ContextSource, Model, Stage};
use crate::formats::{not_numeric, select_graph};
use crate::graph::Label;
use crate::sync::Mutex;
use crate::tensor::{TensorRef, TensorSpec, Tensors};

pub struct Precompiled {
    loaded: Revivable<Box<dyn Executable>>,
    load: Box<dyn Fn() -> Result<Assembly> + Send + Sync>,
    inputs: Vec<TensorSpec>,
    outputs: Vec<TensorSpec>,
    pub voter: Voter,
}

struct Assembly {
    driver: &'static Driver,
    executable: Box<dyn Executable>,
    partitions: Vec<Partition>,
}

/// What loading needs besides the model.
pub struct Loader {
    pub unit: Option<Unit>,
    pub options: Options,
    pub libraries: Libraries,
}

struct Files {
    model: Content,
    data: ExternalData,
    /// By the names that the model has for them.
    binaries: HashMap<String, Content>,
    /// By stage. They outlast a lost device, and so their weights are read once.
    cpu_parts: Mutex<HashMap<usize, Arc<onnxruntime::Onnx>>>,
}

/// A QNN graph with its inputs and outputs as the ONNX model knows them.
struct Bound {
    graph: Compiled,
    reads: Vec<TensorSpec>,
    makes: Vec<TensorSpec>,
}

impl Loader {
    pub fn open_binary(self, binary: Content) -> Result<Plan> {
        let binary = binary.held()?;
        self.open(move |Self { unit, options, libraries }| {
            let context = Context::load(&libraries.qnn, &binary.read()?, *unit)?;
            let (names, driver) = (context.graph_names(), context.driver);
            let index = select_graph(&names, options.graph.as_deref(), "graph")?;
            let label = Label { name: names[index].clone(), op: "QNN graph".into() };
            let partitions = vec![Partition::new(driver.device.id, &[label], None)];
            Ok(Assembly {
                driver,
                executable: Box::new(Compiled::retrieve(&context, index)?),
                partitions,
            })
        })
    }

    pub fn open_onnx(self, model: Content, data: ExternalData) -> Result<Plan> {
        let held = model.clone().held()?;
        let hold = |name: String| Ok((name.clone(), Content::File(model.beside(&name)?).held()?));
        let names = Model::parse(held.read()?)?.context_files()?;
        let binaries = names.into_iter().map(hold).collect::<Result<_>>()?;
        let files = Files { model: held, data, binaries, cpu_parts: Mutex::default() };
        self.open(move |loader| assemble(&files, loader))
    }

    fn open(
        self,
        load: impl Fn(&Self) -> Result<Assembly> + Send + Sync + 'static,
    ) -> Result<Plan> {
        let (options, load) = (self.options.clone(), Box::new(move || load(&self)));
        let Assembly { driver, executable, partitions } = despite_restarts(true, &load)?;
        let check = Some("not checked: a precompiled model has no form that the CPU runs".into());
        let (device, placement) = (driver.device.id, Placement { partitions, check });
        if !options.falls_back() {
            placement.require_device(device)?;
        }
        let model = Arc::new(Precompiled {
            inputs: executable.inputs().into(),
            outputs: executable.outputs().into(),
            loaded: Revivable::new(Ok(executable)),
            load,
            voter: Voter::new(driver, options.performance()),
        });
        let status = Status::new(device, placement, CacheState::Off);
        let plan = Plan::new(model.clone(), status, options, Origin::Precompiled(model));
        let plan = Plan { allocator: Some(driver), ..plan };
        plan.options.listed_shapes(&plan.signature()).map(|_| plan)
    }
}

impl Executable for Precompiled {
    fn inputs(&self) -> &[TensorSpec] {
        &self.inputs
    }

    fn outputs(&self) -> &[TensorSpec] {
        &self.outputs
    }

    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let reload = || {
            let executable = (self.load)()?.executable;
            self.voter.vote(None);
            try_out(&*executable).map(|()| executable)
        };
        self.loaded.run(load, |executable| executable.execute(inputs, load), reload)
    }

    fn rest(&self) {
        self.loaded.get().iter().for_each(|executable| executable.rest());
    }
}

fn assemble(files: &Files, Loader { unit, options, libraries }: &Loader) -> Result<Assembly> {
    let model = &Model::parse(files.model.read()?)?;
    let stages = model.stages()?;
    let nodes = stages.iter().filter_map(|stage| match stage {
        Stage::Context(node) => Some(node),
        Stage::Cpu(_) => None,
    });
    let load = |source: &ContextSource| {
        let binary = match source {
            ContextSource::Embedded(binary) => binary.clone(),
            ContextSource::File(name) => files.binaries[name].read()?,
        };
        Context::load(&libraries.qnn, &binary, *unit)
    };
    let own: Vec<Option<Arc<Context>>> = nodes
        .clone()
        .map(|node| node.source.as_ref().map(load).transpose())
        .collect::<Result<_>>()?;
    let bound: Vec<Bound> = (nodes.zip(&own))
        .map(|(node, context)| {
            bind(model, node, find_graph(node, context.as_ref(), &own, options)?)
        })
        .collect::<Result<_>>()?;
    let driver = own.iter().flatten().next().expect("a graph was found").driver;

    // Where a graph reads an input directly, its spec is the richer one: it has the quantization.
    let input = |name: &str| {
        let read = bound.iter().flat_map(|bound| &bound.reads).find(|spec| spec.name == name);
        let spec = read.cloned().or_else(|| model.declared(name));
        spec.ok_or_else(|| not_numeric("input", name, "of another type"))
    };
    let mut chain =
        Chain::new(model.input_names()?.into_iter().map(input).collect::<Result<_>>()?, driver);
    let (mut bound, mut partitions) = (bound.into_iter(), Vec::new());
    for (index, stage) in stages.iter().enumerate() {
        if let Stage::Cpu(nodes) = stage {
            let reason = Some("it was left out when the model was precompiled");
            partitions.extend(
                (!nodes.labels.is_empty()).then(|| Partition::new(CPU, &nodes.labels, reason)),
            );
            let part = match files.cpu_parts.lock().entry(index) {
                Entry::Occupied(part) => part.get().clone(),
                Entry::Vacant(place) => {
                    let known: Vec<TensorSpec> =
                        nodes.reads.iter().filter_map(|name| chain.value(name).cloned()).collect();
                    let source =
                        onnxruntime::Source::Bytes(&model.extract(&known, &nodes.outputs)?);
                    let engine = onnxruntime::Engine::open(&libraries.onnxruntime)?;
                    let part = files.data.read(|weights| {
                        onnxruntime::Onnx::load(engine, source, weights, options.threads)
                    })?;
                    place.insert(Arc::new(part)).clone()
                }
            };
            let (reads, makes) = (part.inputs().to_vec(), part.outputs().to_vec());
            chain.push((!nodes.labels.is_empty()).then_some(CPU), part, &reads, makes)?;
        } else if let (Stage::Context(node), Some(Bound { graph, reads, makes })) =
            (stage, bound.next())
        {
            let label = Label { name: node.graph_name.clone(), op: "EPContext".into() };
            partitions.push(Partition::new(driver.device.id, &[label], None));
            chain.push(Some(driver.device.id), Arc::new(graph), &reads, makes)?;
        }
    }
    model.output_names().try_for_each(|name| chain.expose(name))?;
    Ok(Assembly { driver, executable: Box::new(chain), partitions })
}

/// A node names its graph, except that scripts which wrap a one-graph binary name it freely.
fn find_graph(
    node: &ContextNode,
    own: Option<&Arc<Context>>,
    all: &[Option<Arc<Context>>],
    options: &Options,
) -> Result<Compiled> {
    if let Some(wanted) = options.graph.as_deref() {
        let [Some(context)] = all else {
            return Err(Error::Model(
                "the model's EPContext nodes choose their graphs; leave out `graph`".into(),
            ));
        };
        return Compiled::retrieve(
            context,
            select_graph(&context.graph_names(), Some(wanted), "graph")?,
        );
    }
    if let Some(context) = own.filter(|context| context.graph_names().len() == 1) {
        return Compiled::retrieve(context, 0);
    }
    for context in own.into_iter().chain(all.iter().flatten()) {
        if let Some(index) = context.graph_names().iter().position(|name| *name == node.graph_name)
        {
            return Compiled::retrieve(context, index);
        }
    }
    Err(Error::Model(format!("no context binary of the model has the graph {:?}", node.graph_name)))
}

fn bind(model: &Model, node: &ContextNode, graph: Compiled) -> Result<Bound> {
    let rename = |theirs: &TensorSpec, names: &[String]| {
        let aliased = names.iter().find(|name| node.aliases.get(*name) == Some(&theirs.name));
        let name = aliased.or_else(|| names.iter().find(|name| **name == theirs.name));
        let mut spec = TensorSpec { name: name?.clone(), ..theirs.clone() };
        // QNN has no scalars, so the model may give the same elements another shape.
        let count = |spec: &TensorSpec| {
            spec.fixed_shape()?.iter().try_fold(1usize, |count, &size| count.checked_mul(size))
        };
        if let Some(declared) =
            model.declared(&spec.name).filter(|declared| count(declared) == count(theirs))
        {
            spec.shape = declared.shape;
        }
        Some(spec)
    };
    let rename_all = |specs: &[TensorSpec], names| -> Result<Vec<TensorSpec>> {
        let unknown = |spec: &TensorSpec| {
            let (graph, name) = (&node.graph_name, &spec.name);
            Error::Model(format!(
                "the binary of node {graph:?} has a tensor {name:?} that the node lacks"
            ))
        };
        specs.iter().map(|spec| rename(spec, names).ok_or_else(|| unknown(spec))).collect()
    };
    let (reads, makes) =
        (rename_all(graph.inputs(), &node.inputs)?, rename_all(graph.outputs(), &node.outputs)?);
    Ok(Bound { graph, reads, makes })
}
