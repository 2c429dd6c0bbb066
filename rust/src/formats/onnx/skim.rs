//! A first pass over an ONNX file, which reads no weights and keeps little. Every model takes it
//! before it is decoded here or by ONNX Runtime, so the limits are held here.

use std::collections::BTreeSet;
use std::io::{BufReader, Read, Seek};

use super::{damaged, label, proto};
use crate::error::{Error, Result};
use crate::graph::Label;

/// Protobuf's own.
pub const MAX_BYTES: u64 = i32::MAX as u64;
/// Of `If` and `Loop` bodies.
const MAX_NESTING: usize = 64;
/// Each takes a hundred times more memory than it may take of the file.
const MAX_OBJECTS: usize = 1 << 23;

#[derive(Default)]
pub struct Outline {
    /// The nodes of the main graph.
    pub labels: Vec<Label>,
    /// The files that hold its weights, as it names them.
    pub external_files: BTreeSet<String>,
    /// Whether any `DequantizeLinear` does.
    pub omits_a_zero_point: bool,
}

/// The messages of `onnx.proto`.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Sparse,
    Tensor,
    Entry,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    /// It is only counted.
    Leaf,
}

impl Kind {
    /// What its field `tag` holds, if that is of interest.
    fn child(self, tag: u64) -> Option<Self> {
        use Kind::*;
        Some(match (self, tag) {
            (Model, 7) | (Attribute, 6 | 11) => Graph,
            (Model, 25) => Function,
            (Graph, 1) | (Function, 7) => Node,
            (Node, 5) | (Function, 11) => Attribute,
            (Graph, 15) | (Attribute, 22 | 23) => Sparse,
            (Graph, 5) | (Attribute, 5 | 10) | (Sparse, 1 | 2) => Tensor,
            (Tensor, 13) => Entry,
            (Graph, 11..=13) => ValueInfo,
            (ValueInfo, 2) => Type,
            (Type, 1) => TensorType,
            (TensorType, 2) => Shape,
            (Model, 8) | (Node, 1..=4) | (Entry, 1 | 2) | (Shape, 1) => Leaf,
            _ => return None,
        })
    }
}

struct Skimmer<R> {
    file: BufReader<R>,
    outline: Outline,
    objects: usize,
    has_graph: bool,
}

impl Outline {
    /// Of the `len` bytes of `file`.
    pub fn read(file: impl Read + Seek, len: u64) -> Result<Self> {
        if len > MAX_BYTES {
            let advice = "an ONNX file may have up to 2 GiB; save its weights as external data";
            return Err(Error::Model(advice.into()));
        }
        let (file, outline) = (BufReader::new(file), Self::default());
        let mut skimmer = Skimmer { file, outline, objects: 0, has_graph: false };
        skimmer.message(Kind::Model, len, 0)?;
        skimmer.has_graph.then_some(skimmer.outline).ok_or_else(|| damaged("it has no graph"))
    }

    pub fn is_precompiled(&self) -> bool {
        self.labels.iter().any(|label| label.op == super::split::CONTEXT)
    }
}

impl<R: Read + Seek> Skimmer<R> {
    /// Consumes the next `left` bytes, which lie in `depth` graphs. Of an entry, it returns the
    /// file that this names.
    fn message(&mut self, kind: Kind, mut left: u64, depth: usize) -> Result<Option<String>> {
        if depth > MAX_NESTING {
            return Err(Error::Model(format!(
                "the ONNX model nests over {MAX_NESTING} graphs deep"
            )));
        }
        let keeps_texts = matches!(kind, Kind::Entry | Kind::Node);
        let mut operands = 0;
        let (mut texts, mut files, mut is_external) = (<[_; 5]>::default(), Vec::new(), false);
        while left > 0 {
            let key = self.varint(&mut left)?;
            let (tag, len) = match (key >> 3, key & 7) {
                (tag @ 1.., 0) => {
                    let value = self.varint(&mut left)?;
                    is_external |= (kind, tag) == (Kind::Tensor, 14) && value as i32 == 1;
                    continue;
                }
                (1.., 1) => (0, 8),
                (1.., 5) => (0, 4),
                (tag @ 1.., 2) => (tag, self.varint(&mut left)?),
                _ => return Err(damaged("a field is of no known kind")),
            };
            left = left.checked_sub(len).ok_or_else(|| damaged("a field runs past its end"))?;
            let child = kind.child(tag);
            self.objects += usize::from(child.is_some());
            operands += usize::from((kind, tag) == (Kind::Node, 1) && len > 0);
            match child {
                _ if self.objects > MAX_OBJECTS => {
                    let what = "nodes, operands, attributes and dimensions";
                    return Err(Error::Model(format!(
                        "the ONNX model has over {MAX_OBJECTS} {what}"
                    )));
                }
                // A node's first output counts, and of other repeated fields the last.
                Some(Kind::Leaf) if keeps_texts => {
                    let (text, kept): (_, &mut Option<_>) =
                        (self.text(len)?, &mut texts[tag as usize]);
                    *kept = kept.take().filter(|_| (kind, tag) == (Kind::Node, 2)).or(Some(text));
                }
                None | Some(Kind::Leaf) => self.file.seek_relative(len as i64).map_err(unread)?,
                Some(child) => {
                    self.has_graph |= child == Kind::Graph && kind == Kind::Model;
                    let levels = match child {
                        Kind::Graph => 1,
                        Kind::Function => 2,
                        _ => 0,
                    };
                    files.extend(self.message(child, len, depth + levels)?);
                }
            }
        }
        self.outline.external_files.extend(files.into_iter().filter(|_| is_external));
        let [_, first, second, name, op] = texts;
        self.outline.omits_a_zero_point |=
            operands < 3 && op.as_deref() == Some("DequantizeLinear");
        if kind == Kind::Node && depth == 1 {
            let (name, op_type) = (name.unwrap_or_default().into(), op.unwrap_or_default());
            let output = second.into_iter().collect();
            self.outline.labels.push(label(&proto::Node {
                name,
                op_type,
                output,
                ..Default::default()
            }));
            return Ok(None);
        }
        Ok(second.filter(|_| kind == Kind::Entry && first.is_some_and(|key| key == "location")))
    }

    fn text(&mut self, len: u64) -> Result<String> {
        let mut bytes = Vec::new();
        self.file.by_ref().take(len).read_to_end(&mut bytes).map_err(unread)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn varint(&mut self, left: &mut u64) -> Result<u64> {
        let (mut value, mut byte) = (0, [0]);
        for shift in (0..64).step_by(7) {
            *left = left.checked_sub(1).ok_or_else(|| damaged("a number runs past its end"))?;
            self.file.read_exact(&mut byte).map_err(unread)?;
            value |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(value);
            }
        }
        Err(damaged("a number is too long"))
    }
}

fn unread(error: std::io::Error) -> Error {
    damaged(&error.to_string())
}
