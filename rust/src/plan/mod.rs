//! A model and its options become something that runs on a device.

mod chain;
mod devices;
mod precompiled;
mod validate;
mod zero_rows;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use bytes::Bytes;
pub use devices::{Absence, CPU, Libraries, discover};
pub use validate::Signature;

use crate::backends::{Executable, Load, litert, onnxruntime, qnn};
use crate::error::{Error, Result};
use crate::formats::{Model, onnx, select_graph};
use crate::tensor::{Memory, TensorRef, TensorSpec, Tensors};
use devices::Wanted;

pub enum Source {
    File(PathBuf),
    Bytes(Bytes),
}

pub struct Options {
    pub device: String,
    pub graph: Option<String>,
    pub threads: Option<usize>,
}

pub struct Plan {
    /// The id of the device that runs it.
    pub device: &'static str,
    executable: Box<dyn Executable>,
}

impl Plan {
    pub fn new(device: &'static str, executable: impl Executable + 'static) -> Self {
        Self { device, executable: Box::new(executable) }
    }

    pub fn compile(source: Source, options: &Options, libraries: &Libraries) -> Result<Self> {
        let wanted = Wanted::parse(&options.device)?;
        let graph = options.graph.as_deref();
        let load_onnx = |source: onnxruntime::Source| {
            wanted.require_cpu(libraries)?;
            let engine = onnxruntime::Engine::open(&libraries.onnxruntime)?;
            Ok(Self::new(CPU, onnxruntime::Onnx::load(engine, source, options.threads)?))
        };
        let (bytes, path) = match source {
            Source::Bytes(bytes) => (bytes, None),
            Source::File(path) => {
                let (file, len) = open_file(&path)?;
                if graph.is_none() && onnx::is_plain(file, len) {
                    return load_onnx(onnxruntime::Source::File(&path));
                }
                (read_file(&path)?, Some(path))
            }
        };
        let folder = path.as_deref().and_then(Path::parent);
        match Model::identify(bytes)? {
            Model::QnnContext(binary) => {
                let context = qnn::Context::load(&libraries.qnn, &binary, wanted.qnn_unit()?)?;
                let index = select_graph(&context.graph_names(), graph, "graph")?;
                let graph = qnn::Graph::retrieve(&context, index)?;
                Ok(Self::new(context.driver.device.id, graph))
            }
            Model::Tflite(bytes) => {
                wanted.require_cpu(libraries)?;
                let engine = litert::Engine::open(&libraries.litert)?;
                Ok(Self::new(CPU, litert::Tflite::load(engine, bytes, graph, options.threads)?))
            }
            Model::Onnx(model) if path.is_none() && model.has_external_data()? => {
                Err(Error::Model(
                    "the model keeps its weights in other files; pass its path, not its bytes"
                        .into(),
                ))
            }
            Model::Onnx(model) if model.is_precompiled() => {
                precompiled::assemble(&model, folder, wanted.qnn_unit()?, options, libraries)
            }
            Model::Onnx(_) if graph.is_some() => Err(Error::Model(
                "the `graph` option is for context binaries and TFLite signatures, not ONNX".into(),
            )),
            Model::Onnx(model) => {
                load_onnx(onnxruntime::Source::Bytes { model: &model.bytes, folder })
            }
        }
    }

    pub fn inputs(&self) -> &[TensorSpec] {
        self.executable.inputs()
    }

    pub fn signature(&self) -> Signature {
        Signature::new(self.inputs(), self.executable.outputs())
    }

    /// The inputs must have passed the signature's checks.
    pub fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let outputs = self.executable.execute(inputs, load);
        outputs.or_else(|error| zero_rows::answer(&*self.executable, inputs, load).ok_or(error))
    }

    pub fn rest(&self) {
        self.executable.rest();
    }
}

fn open_file(path: &Path) -> Result<(File, u64)> {
    let failed = |error| Error::file(path, &error);
    let metadata = path.metadata().map_err(failed)?;
    if !metadata.is_file() {
        return Err(Error::Model(format!(
            "{path:?} is a folder, pipe or device, not a model file"
        )));
    }
    Ok((File::open(path).map_err(failed)?, metadata.len()))
}

/// Read rather than mapped: a mapped file that someone truncates kills the process.
fn read_file(path: &Path) -> Result<Bytes> {
    let (mut file, len) = open_file(path)?;
    let mut memory = Memory::allocate(len as usize)?;
    file.read_exact(memory.fill(0)).map_err(|error| Error::file(path, &error))?;
    Ok(Bytes::from_owner(memory))
}
