//! From a file or bytes to a plan, by what they hold.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::compile::target::Target;
use super::devices::Wanted;
use super::files::Stamped;
use super::model::content::{Content, ExternalData};
use super::model::portable::{Format, Portable};
use super::placement::{Placement, Status};
use super::precompiled::Loader;
use super::run::variants::Variants;
use super::store::cache::CacheState;
use super::store::recipe::Export;
use super::{CPU, Libraries, Options, Origin, Plan, Signature};
use crate::backends::{Accelerator, qnn};
use crate::error::{Error, Result};
use crate::formats::sealed::{EXPORT, unseal};
use crate::formats::{Kind, nnapi, tflite};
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
        opening.identify(match source {
            Source::Bytes(bytes) => Content::Bytes(bytes),
            Source::Nnapi(parts) => Content::Bytes(parts.assemble()?.seal().into()),
            Source::File(path) => Content::File(Stamped::new(&path)?),
        })
    }
}

/// What the `graph` option can name in a file.
pub fn graphs(path: &Path, libraries: &Libraries) -> Result<Vec<String>> {
    let content = Content::File(Stamped::new(path)?);
    match content.kind() {
        Ok(Kind::Tflite) => tflite::signatures(&content.read()?),
        Ok(Kind::QnnContext) => {
            Ok(qnn::Context::load(&libraries.qnn, &content.read()?, None)?.graph_names())
        }
        _ => Ok(Vec::new()),
    }
}

impl Opening {
    fn identify(mut self, content: Content) -> Result<Plan> {
        let whole = ExternalData::default();
        match content.kind()? {
            Kind::Export if self.export.is_none() => {
                let export: Export = unseal(EXPORT, &content.read()?)?;
                self.options.complete_from(&export);
                let exported_axes = export.axes.clone();
                let model = Content::Bytes(self.export.insert(export).model.clone());
                self.identify(model).map(|plan| Plan { exported_axes, ..plan })
            }
            Kind::Export => Err(Error::Model("the export holds another export".into())),
            Kind::QnnContext => self.loader()?.open_binary(content),
            Kind::NnapiBlob => {
                let model =
                    nnapi::Parts { blob: content.read()?, ..Default::default() }.assemble()?;
                self.portable(
                    Format::Nnapi,
                    Content::Bytes(model.seal().into()),
                    whole,
                    model.labels(),
                )
            }
            Kind::Nnapi => {
                let labels = nnapi::Model::unseal(&content.read()?)?.labels();
                self.portable(Format::Nnapi, content, whole, labels)
            }
            Kind::Tflite => {
                let graph = self.options.graph.as_deref();
                let labels = tflite::Model::parse(&content.read()?, graph)?.labels()?;
                self.portable(Format::Tflite, content, whole, labels)
            }
            kind @ (Kind::Onnx | Kind::PerhapsOnnx) => {
                let outline = content.outline().map_err(|error| kind.explain(error))?;
                let data = content.external_data(&outline)?;
                match outline.is_precompiled() {
                    true => self.loader()?.open_onnx(content, data),
                    false => self.portable(Format::Onnx, content, data, outline.labels),
                }
            }
        }
    }

    fn loader(self) -> Result<Loader> {
        Ok(Loader {
            unit: self.wanted.qnn_unit()?,
            options: self.options,
            libraries: self.libraries,
        })
    }

    fn portable(
        self,
        format: Format,
        content: Content,
        data: ExternalData,
        labels: Vec<Label>,
    ) -> Result<Plan> {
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
            data,
            copy: OnceLock::new(),
        };
        let accelerator = match accelerator {
            Ok(accelerator) => accelerator,
            Err(reason) => match model.load() {
                Ok(executable) => {
                    let placement = Placement::on_cpu(&model.labels, &reason);
                    let status = Status::new(CPU, placement, CacheState::Off);
                    let plan = Plan::new(executable, status, options, Origin::Cpu(model.into()));
                    return plan.options.listed_shapes(&plan.signature()).map(|_| plan);
                }
                Err(error) if wanted.is_named() => return Err(error),
                Err(error) => last_resort(&model, &options).ok_or(error)?,
            },
        };
        let export = export.filter(|export| export.graph == options.graph);
        let (target, cache) = Target::open(model, accelerator, &options, export)?;
        let fixed = target.inputs.iter().map(|spec| spec.fixed_shape()).collect::<Option<Vec<_>>>();
        let listed = options.listed_shapes(&Signature::new(&target.inputs, &target.outputs))?;
        let listed = fixed.map_or(listed, |shapes| vec![shapes]);
        let status = Status::new(target.id(), Placement::default(), cache);
        let variants = Arc::new(Variants::new(target, status.clone(), listed, wanted.is_named()));
        Ok(Plan::new(variants.clone(), status, options, Origin::Device(variants)))
    }
}

/// Even a reference driver serves a model that runs nowhere else.
fn last_resort(model: &Portable, options: &Options) -> Option<Box<dyn Accelerator>> {
    let is_stranded =
        model.needs_no_engine() && (model.format == Format::Nnapi || !model.has_engine());
    let open = |any: &Wanted| any.accelerator(&model.libraries, options).ok()?.ok();
    is_stranded.then(|| [Wanted::Nnapi(None), Wanted::Nnrt(None)].iter().find_map(open))?
}
