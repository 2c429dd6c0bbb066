//! Where a model's bytes are: with the caller, or in a file and perhaps others beside it.

use std::io::{Cursor, Read};
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;

use crate::backends::onnxruntime::Weights;
use crate::error::{Error, Result};
use crate::formats::Kind;
use crate::formats::onnx::{self, Outline};
use crate::plan::files::Stamped;

#[derive(Clone)]
pub enum Content {
    /// Read only when needed, which a warm start does not.
    File(Stamped),
    Bytes(Bytes),
}

/// The files with an ONNX model's external data.
#[derive(Default)]
pub struct ExternalData {
    pub files: Vec<Stamped>,
    folder: Option<PathBuf>,
}

/// Larger files are read again rather than kept in memory.
const MOST_HELD: u64 = 64 << 20;
/// Marks the folder in which the Hugging Face cache keeps the large files of all its models.
const SHARED_BLOBS: &str = ".huggingface-shared-blobs";

impl Content {
    pub fn kind(&self) -> Result<Kind> {
        let mut head = Vec::new();
        match self {
            Self::Bytes(bytes) => head.extend(bytes.iter().take(Kind::HEAD)),
            Self::File(file) => {
                let read = file.open()?.take(Kind::HEAD as u64).read_to_end(&mut head);
                read.map_err(|error| Error::file(&file.path, &error))?;
            }
        }
        Kind::identify(&head)
    }

    pub fn outline(&self) -> Result<Outline> {
        match self {
            Self::File(file) => Outline::read(file.open()?, file.len),
            Self::Bytes(bytes) => Outline::read(Cursor::new(bytes), bytes.len() as u64),
        }
    }

    pub fn read(&self) -> Result<Bytes> {
        match self {
            Self::File(file) => file.read(),
            Self::Bytes(bytes) => Ok(bytes.clone()),
        }
    }

    /// In memory, unless it is large.
    pub fn held(self) -> Result<Self> {
        match &self {
            Self::File(file) if file.len <= MOST_HELD => file.read().map(Self::Bytes),
            _ => Ok(self),
        }
    }

    fn folder(&self) -> Option<&Path> {
        if let Self::File(file) = self { file.path.parent() } else { None }
    }

    /// A file that the model names. It must lie in the model's folder. If the model is a link, as
    /// in the Hugging Face cache, it may also be a link to one of that cache's blobs.
    pub fn beside(&self, name: &str) -> Result<Stamped> {
        let refuse = |why: &str| Error::Model(format!("the model needs the file {name:?}, {why}"));
        let outside = || refuse("which lies outside the model's folder");
        let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(name).components().all(is_inside) {
            return Err(outside());
        }
        let (Self::File(model), Some(folder)) = (self, self.folder()) else {
            return Err(refuse("so pass its path, not its bytes"));
        };
        let path = folder.join(name);
        let real = path.canonicalize().map_err(|error| refuse(&format!("beside it: {error}")))?;
        let blobs = model.path.read_link().map(|to| folder.join(to).with_file_name(""));
        let homes = [folder].into_iter().chain(blobs.as_deref()).flat_map(Path::canonicalize);
        let is_shared = real.ancestors().nth(2).is_some_and(|it| it.join(SHARED_BLOBS).exists());
        match { homes }.any(|home| real.starts_with(home)) || (blobs.is_ok() && is_shared) {
            true => Stamped::new(&path),
            false => Err(outside()),
        }
    }

    pub fn external_data(&self, outline: &Outline) -> Result<ExternalData> {
        let files = outline.external_files.iter().map(|name| self.beside(name));
        let files: Vec<_> = files.collect::<Result<_>>()?;
        let folder = self.folder().filter(|_| !files.is_empty()).map(Into::into);
        Ok(ExternalData { files, folder })
    }
}

/// The other files that a model needs, by their names in its folder.
pub fn files_beside(path: &Path) -> Result<Vec<String>> {
    let model = Content::File(Stamped::new(path)?);
    let Ok(kind @ (Kind::Onnx | Kind::PerhapsOnnx)) = model.kind() else { return Ok(Vec::new()) };
    let mut outline = model.outline().map_err(|error| kind.explain(error))?;
    if outline.is_precompiled() {
        outline.external_files.extend(onnx::Model::parse(model.read()?)?.context_files()?);
    }
    outline.external_files.into_iter().map(|name| model.beside(&name).map(|_| name)).collect()
}

impl ExternalData {
    /// Has the engine `read` the files, which must be as they were.
    pub fn read<T>(&self, read: impl FnOnce(&Weights) -> Result<T>) -> Result<T> {
        let check = || self.files.iter().try_for_each(Stamped::check_unchanged);
        check()?;
        let paths: Vec<&Path> = self.files.iter().map(|file| &*file.path).collect();
        let outcome = read(&Weights::new(self.folder.as_deref(), &paths)?);
        check().and(outcome)
    }
}
