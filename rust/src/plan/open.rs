//! From a file or bytes to a plan, by what they hold.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::cache::CacheState;
use super::devices::Wanted;
use super::files::Stamped;
use super::placement::{Partition, Placement, Status};
use super::portable::{Content, Format, Portable};
use super::recipe::Export;
use super::target::Target;
use super::variants::Variants;
use super::{CPU, Libraries, Options, Origin, Plan, Signature, precompiled};
use crate::backends::qnn;
use crate::error::{Error, Result};
use crate::formats::sealed::{EXPORT, unseal};
use crate::formats::{Model, nnapi, onnx, select_graph, tflite};
use crate::graph::Label;

pub enum Source {
    File(PathBuf),
    Bytes(Bytes),
    Nnapi(nnapi::Parts),
}

struct Opening {
    wanted: Wanted,
    options: Options,
    libraries: Libraries,
    export: Option<Export>,
}

impl Plan {
    /// A plan for a device still needs `start`.
    pub fn open(source: Source, options: Options, libraries: Libraries) -> Result<Self> {
        let opening =
            Opening { wanted: Wanted::parse(&options.device)?, options, libraries, export: None };
        let file = match source {
            Source::Bytes(bytes) => return opening.identify(bytes, None),
            Source::Nnapi(parts) => return opening.identify(parts.assemble()?.seal().into(), None),
            Source::File(path) => Stamped::new(&path)?,
        };
        match onnx::plain_labels(file.open()?, file.len) {
            Some(labels) => opening.portable(Format::Onnx, Content::File(file), labels),
            None => opening.identify(file.read()?, Some(file)),
        }
    }
}

impl Opening {
    fn identify(mut self, bytes: Bytes, file: Option<Stamped>) -> Result<Plan> {
        let content = |bytes| file.clone().map_or(Content::Bytes(bytes), Content::File);
        match Model::identify(bytes)? {
            Model::Export(bytes) if self.export.is_none() => {
                let export: Export = unseal(EXPORT, &bytes)?;
                self.options.complete_from(&export);
                let exported_axes = export.axes.clone();
                let model = self.export.insert(export).model.clone();
                self.identify(model, None).map(|plan| Plan { exported_axes, ..plan })
            }
            Model::Export(_) => Err(Error::Model("the export holds another export".into())),
            Model::QnnContext(binary) => {
                let context =
                    qnn::Context::load(&self.libraries.qnn, &binary, self.wanted.qnn_unit()?)?;
                let names = context.graph_names();
                let index = select_graph(&names, self.options.graph.as_deref(), "graph")?;
                let graph = Arc::new(qnn::Graph::retrieve(&context, index)?);
                let label = Label { name: names[index].clone(), op: "QNN graph".into() };
                let partitions = vec![Partition::new(context.driver.device.id, &[label], None)];
                Plan::precompiled(context.driver, graph, partitions, self.options)
            }
            Model::Nnapi(sealed) => {
                let labels = nnapi::Model::unseal(&sealed)?.labels();
                self.portable(Format::Nnapi, Content::Bytes(sealed), labels)
            }
            Model::Tflite(bytes) => {
                let labels =
                    tflite::Model::parse(&bytes, self.options.graph.as_deref())?.labels()?;
                self.portable(Format::Tflite, content(bytes), labels)
            }
            Model::Onnx(model) if file.is_none() && !model.external_files()?.is_empty() => {
                Err(Error::Model(
                    "the model keeps its weights in other files; pass its path, not its bytes"
                        .into(),
                ))
            }
            Model::Onnx(model) if model.is_precompiled() => {
                let folder = file.as_ref().and_then(|file| file.path.parent());
                precompiled::assemble(
                    &model,
                    folder,
                    self.wanted.qnn_unit()?,
                    self.options,
                    &self.libraries,
                )
            }
            Model::Onnx(model) => {
                self.portable(Format::Onnx, content(model.bytes.clone()), model.labels())
            }
        }
    }

    fn portable(self, format: Format, content: Content, labels: Vec<Label>) -> Result<Plan> {
        let Self { wanted, options, libraries, export } = self;
        let (graph, threads) = (options.graph.clone(), options.threads);
        if format != Format::Tflite && graph.is_some() {
            return Err(Error::Model(
                "the `graph` option is for context binaries and TFLite signatures, not ONNX or NNAPI".into(),
            ));
        }
        let accelerator = wanted.accelerator(&libraries, &options)?;
        let model = Portable {
            format,
            content,
            labels,
            graph,
            threads,
            libraries,
            weights: OnceLock::new(),
        };
        let accelerator = match accelerator.map_err(|reason| (model.load(), reason)) {
            Ok(accelerator) => accelerator,
            Err((Ok(executable), reason)) => {
                let status =
                    Status::new(CPU, Placement::on_cpu(&model.labels, &reason), CacheState::Off);
                let plan = Plan::new(executable, status, options, Origin::Cpu(model.into()));
                return plan.options.listed_shapes(&plan.signature()).map(|_| plan);
            }
            // A reference driver serves a model that runs nowhere else.
            Err((Err(error), _)) => {
                let is_stranded = !wanted.is_named()
                    && model.needs_no_engine()
                    && (format == Format::Nnapi || !model.has_engine());
                let found = is_stranded.then(|| {
                    [Wanted::Nnapi(None), Wanted::Nnrt(None)]
                        .iter()
                        .find_map(|any| any.accelerator(&model.libraries, &options).ok()?.ok())
                });
                found.flatten().ok_or(error)?
            }
        };
        let export = export.filter(|export| export.graph == options.graph);
        let (target, cache) = Target::open(model, accelerator, &options, export)?;
        let fixed = target.inputs.iter().map(|spec| spec.fixed_shape()).collect::<Option<Vec<_>>>();
        let listed = options.listed_shapes(&Signature::new(&target.inputs, &target.outputs))?;
        let declared = fixed.map_or(listed, |shapes| vec![shapes]);
        let status = Status::new(target.id(), Placement::default(), cache);
        let variants = Arc::new(Variants::new(target, status.clone(), declared, wanted.is_named()));
        Ok(Plan::new(variants.clone(), status, options, Origin::Device(variants)))
    }
}
