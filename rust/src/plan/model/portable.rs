//! An ONNX, TFLite or NNAPI model, and what its engine does for us.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_128;

use super::content::{Content, ExternalData};
use crate::backends::{Executable, litert, onnxruntime};
use crate::error::{Error, Result};
use crate::formats::{nnapi, onnx, tflite};
use crate::graph::{Form, Id, Label, Program};
use crate::plan::Libraries;
use crate::plan::check::sample;
use crate::plan::files::Stamped;
use crate::plan::store::cache::{self, Cache, Kept};
use crate::tensor::{Shapes, TensorSpec};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Onnx,
    Tflite,
    Nnapi,
}

pub struct Portable {
    pub format: Format,
    pub content: Content,
    pub labels: Vec<Label>,
    /// The TFLite signature.
    pub graph: Option<String>,
    pub threads: Option<usize>,
    pub libraries: Libraries,
    pub data: ExternalData,
    /// For when its files have changed.
    pub copy: OnceLock<Kept>,
}

/// A model at fixed shapes.
pub struct Reading {
    pub program: Program,
    source: Source,
}

enum Source {
    Onnx(Box<onnx::Model>),
    Tflite(Bytes, Option<String>),
    Nnapi(nnapi::Model),
}

impl Portable {
    /// Of the model with its weights.
    pub fn digest(&self, cache: &Cache) -> Result<String> {
        let own = match &self.content {
            Content::File(file) => cache.digest(file)?,
            Content::Bytes(bytes) => cache::key(xxh3_128(bytes)),
        };
        let weights = self.data.files.iter().map(|file| cache.digest(file));
        Ok(cache::key((own, weights.collect::<Result<Vec<_>>>()?)))
    }

    fn files(&self) -> impl Iterator<Item = &Stamped> {
        let own = if let Content::File(file) = &self.content { Some(file) } else { None };
        own.into_iter().chain(&self.data.files)
    }

    fn len(&self) -> u64 {
        let own = match &self.content {
            Content::File(file) => file.len,
            Content::Bytes(bytes) => bytes.len() as u64,
        };
        own + self.data.files.iter().map(|file| file.len).sum::<u64>()
    }

    /// ONNX cannot hold more in one piece, and compiling takes several copies.
    fn check_len(&self, what: &str) -> Result<()> {
        let refusal = || Error::Unsupported(format!("a model of over 2 GiB cannot be {what}"));
        (self.len() <= onnx::MAX_BYTES).then_some(()).ok_or_else(refusal)
    }

    /// Makes it independent of what becomes of its files, unless that is left to `keep`.
    pub fn hold(&mut self, cache: &Cache) {
        if self.wants_a_copy()
            && !cache.suits(self.len())
            && let Ok(bytes) = self.bytes()
        {
            (self.content, self.data) = (Content::Bytes(bytes), ExternalData::default());
        }
    }

    /// A large model's copy lies in the cache, so that it takes no memory and a warm start need
    /// not read it.
    pub fn keep(&self, digest: &str, cache: &Cache) {
        if let Some(copy) = cache.keep(&cache::key(("model", digest)), || self.bytes()) {
            self.copy.get_or_init(|| copy);
        }
    }

    /// One that ONNX cannot hold in one piece will be on the CPU for good.
    pub fn wants_a_copy(&self) -> bool {
        self.needs_its_files() && self.len() <= onnx::MAX_BYTES
    }

    pub fn needs_its_files(&self) -> bool {
        self.copy.get().is_none() && self.files().next().is_some()
    }

    /// The model with all its weights inside.
    pub fn bytes(&self) -> Result<Bytes> {
        self.gather().or_else(|error| self.copy.get().and_then(Kept::read).ok_or(error))
    }

    fn gather(&self) -> Result<Bytes> {
        if self.data.files.is_empty() {
            return self.content.read();
        }
        self.check_len("put in one file")?;
        self.data.read(|weights| self.onnxruntime()?.embed_weights(&self.content.read()?, weights))
    }

    fn onnxruntime(&self) -> Result<&'static onnxruntime::Engine> {
        onnxruntime::Engine::open(&self.libraries.onnxruntime)
    }

    /// Whether it can be read for a device without its engine.
    pub fn needs_no_engine(&self) -> bool {
        self.format != Format::Onnx
    }

    pub fn has_engine(&self) -> bool {
        match self.format {
            Format::Tflite => litert::Engine::open(&self.libraries.litert).is_ok(),
            Format::Onnx | Format::Nnapi => self.onnxruntime().is_ok(),
        }
    }

    /// `fallen` tells which nodes need the CPU.
    pub fn check_cpu_can_help(&self, fallen: &str) -> Result<()> {
        let lacking =
            || Error::Unsupported(format!("the CPU engine for this model is absent, but {fallen}"));
        self.has_engine().then_some(()).ok_or_else(lacking)
    }

    /// Its inputs and outputs as the file has them, unless the engine is the one to ask.
    pub fn declared_specs(&self) -> Result<Option<[Vec<TensorSpec>; 2]>> {
        Ok(match self.format {
            Format::Nnapi => {
                let model = nnapi::Model::unseal(&self.content.read()?)?;
                Some([model.specs(&model.inputs), model.specs(&model.outputs)])
            }
            Format::Tflite if !self.has_engine() => {
                let tflite::Interface { inputs, outputs, .. } =
                    tflite::Model::parse(&self.content.read()?, self.graph.as_deref())?.interface;
                Some(
                    [inputs, outputs]
                        .map(|side| side.into_iter().map(|endpoint| endpoint.spec).collect()),
                )
            }
            _ => None,
        })
    }

    /// The whole model on the CPU, as it came.
    pub fn load(&self) -> Result<Arc<dyn Executable>> {
        match (&self.content, self.format) {
            (Content::File(file), Format::Onnx)
                if self.needs_its_files() || self.files().all(Stamped::is_in_place) =>
            {
                let (engine, source) = (self.onnxruntime()?, onnxruntime::Source::File(&file.path));
                let loaded = self
                    .data
                    .read(|weights| onnxruntime::Onnx::load(engine, source, weights, self.threads));
                file.check_unchanged()?;
                Ok(Arc::new(loaded?))
            }
            _ => self.load_bytes(self.bytes()?, self.graph.as_deref()),
        }
    }

    /// A model that `Reading::extract` made.
    pub fn load_part(&self, part: Bytes) -> Result<Arc<dyn Executable>> {
        self.load_bytes(part, None)
    }

    fn load_bytes(&self, bytes: Bytes, graph: Option<&str>) -> Result<Arc<dyn Executable>> {
        Ok(match self.format {
            Format::Onnx => {
                Arc::new(onnxruntime::Onnx::from_bytes(self.onnxruntime()?, &bytes, self.threads)?)
            }
            Format::Nnapi => Arc::new(onnxruntime::Translated::load(
                self.onnxruntime()?,
                nnapi::Model::unseal(&bytes)?,
                self.threads,
            )?),
            Format::Tflite => {
                let engine = litert::Engine::open(&self.libraries.litert)?;
                Arc::new(litert::Tflite::load(engine, bytes, graph, self.threads)?)
            }
        })
    }

    /// `is_half` tells whether the device computes in float16.
    pub fn read(&self, inputs: &[TensorSpec], shapes: &Shapes, is_half: bool) -> Result<Reading> {
        self.check_len("compiled for an NPU")?;
        let (bytes, pinned) = (self.bytes()?, sample::pinned(inputs, shapes));
        if self.format == Format::Onnx {
            let folded = self.onnxruntime()?.fold(onnx::Model::parse(bytes)?, &pinned)?;
            return Ok(Reading {
                program: folded.program(is_half)?,
                source: Source::Onnx(folded.into()),
            });
        } else if self.format == Format::Nnapi {
            let model = nnapi::Model::unseal(&bytes)?;
            return Ok(Reading { program: model.program(shapes)?, source: Source::Nnapi(model) });
        }
        let probe = |model: Vec<u8>| {
            let inputs = sample::generate(&pinned, |_| None)?;
            self.load_part(model.into())?.run_alone(&inputs)
        };
        let program =
            tflite::Model::parse(&bytes, self.graph.as_deref())?.program(shapes, probe)?;
        Ok(Reading { program, source: Source::Tflite(bytes, self.graph.clone()) })
    }
}

impl Reading {
    pub fn spec(&self, id: Id) -> TensorSpec {
        let (edge, value) = (&self.program.edges[id], self.program.value(id));
        let (name, quantization) = (edge.name.clone(), value.quantization);
        let mut spec = TensorSpec { name, dtype: value.dtype, shape: None, quantization };
        if edge.form == Form::Fixed {
            spec.set_shape(&value.shape);
        }
        spec
    }

    pub fn nnapi(&self) -> Option<&nnapi::Model> {
        if let Source::Nnapi(model) = &self.source { Some(model) } else { None }
    }

    /// A model for the CPU that computes some edges from others.
    pub fn extract(&self, inputs: &[Id], outputs: &[Id]) -> Result<Bytes> {
        let part =
            match &self.source {
                Source::Onnx(model) => {
                    let inputs: Vec<TensorSpec> = inputs.iter().map(|&id| self.spec(id)).collect();
                    model.extract(
                        &inputs,
                        &outputs.iter().map(|&id| self.spec(id).name).collect::<Vec<_>>(),
                    )
                }
                Source::Nnapi(model) => Ok(model.extract(&self.program, inputs, outputs).seal()),
                Source::Tflite(bytes, graph) => tflite::Model::parse(bytes, graph.as_deref())?
                    .extract(&self.program, inputs, outputs),
            };
        part.map(Into::into)
    }
}
