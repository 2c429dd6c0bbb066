//! Tells a plain ONNX file without reading its weights, which ONNX Runtime will read anyway.

use std::io::{BufReader, ErrorKind, Read, Result, Seek};

use prost::Message;

use super::proto;
use super::split::is_context;
use crate::graph::Label;

const MODEL_GRAPH: u64 = 7;
const GRAPH_NODE: u64 = 1;

/// The nodes, if these `len` bytes are a whole model with no precompiled part. Any doubt is a no,
/// and leaves the file to the full parser.
pub fn plain_labels(file: impl Read + Seek, len: u64) -> Option<Vec<Label>> {
    let (mut labels, mut plain) = (Vec::new(), true);
    let skimmed = each_field(&mut BufReader::new(file), len, MODEL_GRAPH, &mut |file, len| {
        each_field(file, len, GRAPH_NODE, &mut |file, len| {
            let mut encoded = Vec::new();
            file.take(len).read_to_end(&mut encoded)?;
            let node = proto::Node::decode(bytes::Bytes::from(encoded))?;
            plain &= !is_context(&node);
            labels.push(super::label(&node));
            Ok(())
        })
    });
    (skimmed.is_ok() && !labels.is_empty() && plain).then_some(labels)
}

/// Has `read` consume each field `wanted` of the message in the next `left` bytes.
fn each_field<R: Read + Seek>(
    file: &mut BufReader<R>,
    mut left: u64,
    wanted: u64,
    read: &mut dyn FnMut(&mut BufReader<R>, u64) -> Result<()>,
) -> Result<()> {
    while left > 0 {
        let (key, value) = (varint(file, &mut left)?, varint(file, &mut left)?);
        match (key >> 3, key & 7) {
            (1.., 0) => continue,
            (1.., 2) if value <= left => left -= value,
            _ => return Err(ErrorKind::InvalidData.into()),
        }
        if key >> 3 == wanted { read(file, value)? } else { file.seek_relative(value as i64)? }
    }
    Ok(())
}

fn varint(file: &mut impl Read, left: &mut u64) -> Result<u64> {
    let (mut value, mut byte) = (0, [0]);
    for shift in (0..64).step_by(7) {
        *left = left.checked_sub(1).ok_or(ErrorKind::UnexpectedEof)?;
        file.read_exact(&mut byte)?;
        value |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Ok(value);
        }
    }
    Err(ErrorKind::InvalidData.into())
}
