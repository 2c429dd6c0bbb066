//! An ONNX model whose `EPContext` nodes run on QNN, and whose other nodes run on the CPU.

use std::path::{Component, Path};
use std::sync::Arc;

use bytes::Bytes;

use super::chain::Chain;
use super::files::Stamped;
use super::placement::Partition;
use super::{CPU, Libraries, Options, Plan};
use crate::backends::qnn::{Context, Graph, Unit};
use crate::backends::{Executable, onnxruntime};
use crate::error::{Error, Result};
use crate::formats::onnx::{ContextNode, ContextSource, Model, Stage};
use crate::formats::{not_numeric, select_graph};
use crate::graph::Label;
use crate::tensor::TensorSpec;

/// A QNN graph with its inputs and outputs as the ONNX model knows them.
struct Bound {
    graph: Graph,
    reads: Vec<TensorSpec>,
    makes: Vec<TensorSpec>,
}

pub fn assemble(
    model: &Model,
    folder: Option<&Path>,
    unit: Option<Unit>,
    options: Options,
    libraries: &Libraries,
) -> Result<Plan> {
    let stages = model.stages()?;
    let nodes = stages.iter().filter_map(|stage| match stage {
        Stage::Context(node) => Some(node),
        Stage::Cpu(_) => None,
    });
    let load = |source| Context::load(&libraries.qnn, &read_binary(source, folder)?, unit);
    let own: Vec<Option<Arc<Context>>> = nodes
        .clone()
        .map(|node| node.source.as_ref().map(load).transpose())
        .collect::<Result<_>>()?;
    let bound: Vec<Bound> = (nodes.zip(&own))
        .map(|(node, context)| {
            bind(model, node, find_graph(node, context.as_ref(), &own, &options)?)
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
    for stage in &stages {
        if let Stage::Cpu(nodes) = stage {
            let reason = Some("it was left out when the model was precompiled");
            partitions.extend(
                (!nodes.labels.is_empty()).then(|| Partition::new(CPU, &nodes.labels, reason)),
            );
            let known: Vec<TensorSpec> =
                nodes.reads.iter().filter_map(|name| chain.value(name).cloned()).collect();
            let source = onnxruntime::Source::Bytes {
                model: &model.extract(&known, &nodes.outputs)?,
                folder,
            };
            let engine = onnxruntime::Engine::open(&libraries.onnxruntime)?;
            let part = onnxruntime::Onnx::load(engine, source, options.threads)?;
            let (reads, makes) = (part.inputs().to_vec(), part.outputs().to_vec());
            chain.push(Arc::new(part), &reads, makes)?;
        } else if let (Stage::Context(node), Some(Bound { graph, reads, makes })) =
            (stage, bound.next())
        {
            let label = Label { name: node.graph_name.clone(), op: "EPContext".into() };
            partitions.push(Partition::new(driver.device.id, &[label], None));
            chain.push(Arc::new(graph), &reads, makes)?;
        }
    }
    model.output_names().try_for_each(|name| chain.expose(name))?;
    Plan::precompiled(driver, Arc::new(chain), partitions, options)
}

fn read_binary(source: &ContextSource, folder: Option<&Path>) -> Result<Bytes> {
    let name = match source {
        ContextSource::Embedded(binary) => return Ok(binary.clone()),
        ContextSource::File(name) => name,
    };
    let inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    let refuse = |why: &str| Error::Model(format!("the model's context binary {name:?} {why}"));
    if !Path::new(name).components().all(inside) {
        return Err(refuse("lies outside the model's folder"));
    }
    let folder = folder.ok_or_else(|| refuse("is a file; pass the model's path, not its bytes"))?;
    Stamped::new(&folder.join(name))?.read()
}

/// A node names its graph, except that scripts which wrap a one-graph binary name it freely.
fn find_graph(
    node: &ContextNode,
    own: Option<&Arc<Context>>,
    all: &[Option<Arc<Context>>],
    options: &Options,
) -> Result<Graph> {
    if let Some(wanted) = options.graph.as_deref() {
        let [Some(context)] = all else {
            return Err(Error::Model(
                "the model's EPContext nodes choose their graphs; leave out `graph`".into(),
            ));
        };
        return Graph::retrieve(
            context,
            select_graph(&context.graph_names(), Some(wanted), "graph")?,
        );
    }
    if let Some(context) = own.filter(|context| context.graph_names().len() == 1) {
        return Graph::retrieve(context, 0);
    }
    for context in own.into_iter().chain(all.iter().flatten()) {
        if let Some(index) = context.graph_names().iter().position(|name| *name == node.graph_name)
        {
            return Graph::retrieve(context, index);
        }
    }
    Err(Error::Model(format!("no context binary of the model has the graph {:?}", node.graph_name)))
}

fn bind(model: &Model, node: &ContextNode, graph: Graph) -> Result<Bound> {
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
