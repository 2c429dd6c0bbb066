//! PyTorch's serialized format: lists of little-endian 32-bit words.

use bytes::Bytes;

use super::{Model, Operand, Operation, Port};
use crate::error::{Error, Result};

const VERSION: i32 = 1;
/// PyTorch's own loader has the same limit.
const COUNT_LIMIT: usize = 1 << 24;
const IMMEDIATE: i32 = 0;
const NUMBERED_BUFFER: i32 = 2;
const NUMBERED_MEMORY: i32 = 3;

/// The format has no mark but its version.
pub fn is_blob(bytes: &[u8]) -> bool {
    bytes.starts_with(&VERSION.to_le_bytes())
}

pub(super) fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::Model(format!("the NNAPI model is invalid: {cause}"))
}

fn count(word: i32, field: impl std::fmt::Display) -> Result<usize> {
    let fitting = usize::try_from(word).ok().filter(|&count| count < COUNT_LIMIT);
    fitting.ok_or_else(|| damaged(format_args!("{field} is {word}, not from 0 to 2^24 - 1")))
}

/// What is left of a blob.
struct Words(Bytes);

impl Words {
    fn bytes(&mut self, len: usize, field: impl std::fmt::Display) -> Result<Bytes> {
        match len.checked_next_multiple_of(4).filter(|&padded| padded <= self.0.len()) {
            Some(padded) => Ok(self.0.split_to(padded).slice(..len)),
            None => Err(damaged(format_args!("it is truncated in {field}"))),
        }
    }

    /// Nothing is allocated for rows that the blob does not hold.
    fn rows<const N: usize>(
        &mut self,
        count: usize,
        field: impl std::fmt::Display,
    ) -> Result<Vec<[i32; N]>> {
        let bytes = self.bytes(count * N * 4, field)?;
        let rows = bytes.as_chunks::<4>().0.as_chunks::<N>().0;
        Ok(rows.iter().map(|row| row.map(i32::from_le_bytes)).collect())
    }

    fn list(&mut self, count: usize, field: impl std::fmt::Display) -> Result<Vec<u32>> {
        Ok(self.rows(count, field)?.into_iter().map(|[word]| word as u32).collect())
    }
}

/// A blob with all that PyTorch keeps beside it.
#[derive(Default)]
pub struct Parts {
    pub blob: Bytes,
    pub buffers: Vec<Bytes>,
    pub memories: Vec<Bytes>,
    /// The inputs, and the outputs, that have their channels last in the blob alone.
    pub channels_last: [Vec<usize>; 2],
    pub is_relaxed: bool,
    pub preference: Option<i32>,
}

impl Parts {
    pub fn assemble(self) -> Result<Model> {
        let Self {
            blob,
            buffers,
            memories,
            channels_last: [inputs, outputs],
            is_relaxed,
            preference,
        } = self;
        let mut model = Model { is_relaxed, preference, ..parse(blob, &buffers, &memories)? };
        inputs.into_iter().for_each(|position| model.with_channels_first(true, position));
        outputs.into_iter().for_each(|position| model.with_channels_first(false, position));
        Ok(model)
    }
}

fn parse(blob: Bytes, buffers: &[Bytes], memories: &[Bytes]) -> Result<Model> {
    let mut words = Words(blob);
    let [version, operands, values, operations, inputs, outputs] = words.rows(1, "the header")?[0];
    if version != VERSION {
        return Err(damaged(format_args!("its version is {version}, not {VERSION}")));
    }
    let (operands, values) =
        (count(operands, "the operand count")?, count(values, "the value count")?);
    let operations = count(operations, "the operation count")?;
    let (inputs, outputs) =
        (count(inputs, "the input count")?, count(outputs, "the output count")?);
    let operands = words.rows(operands, "the operands")?;
    let values = words.rows(values, "the values")?;
    let operations = words.rows(operations, "the operations")?;

    let mut model = Model::default();
    for (index, [code, rank, scale, zero_point]) in operands.into_iter().enumerate() {
        let rank = count(rank, format_args!("the dimension count of operand {index}"))?;
        let dims = words.list(rank, format_args!("the dimensions of operand {index}"))?;
        let scale = f32::from_bits(scale as u32);
        model.operands.push(Operand { code, dims, scale, zero_point, ..Operand::default() });
    }
    for (index, [operand, source, len]) in values.into_iter().enumerate() {
        let wrong = |what: String| damaged(format_args!("value {index} {what}"));
        let len = usize::try_from(len).map_err(|_| wrong(format!("has the length {len}")))?;
        let stored = words.bytes(len, format_args!("the data of value {index}"))?;
        let data = match source {
            IMMEDIATE => stored,
            NUMBERED_BUFFER => range_of(buffers, "buffer", stored).map_err(wrong)?,
            NUMBERED_MEMORY => range_of(memories, "memory", stored).map_err(wrong)?,
            other => return Err(wrong(format!("has the unknown source type {other}"))),
        };
        let target = model.operands.get_mut(operand as u32 as usize);
        target.ok_or_else(|| wrong(format!("has the operand index {operand}")))?.data = Some(data);
    }
    for (index, [code, inputs, outputs]) in operations.into_iter().enumerate() {
        let mut arguments = |word, side| {
            let count = count(word, format_args!("the {side} count of operation {index}"))?;
            words.list(count, format_args!("the arguments of operation {index}"))
        };
        let (inputs, outputs) = (arguments(inputs, "input")?, arguments(outputs, "output")?);
        model.operations.push(Operation { code, inputs, outputs });
    }
    let mut ports = |count, side| -> Result<Vec<Port>> {
        let listed =
            words.list(count, format_args!("the model's {side}s"))?.into_iter().enumerate();
        Ok(listed.map(|(index, operand)| Port::new(operand, format!("{side}_{index}"))).collect())
    };
    (model.inputs, model.outputs) = (ports(inputs, "input")?, ports(outputs, "output")?);
    match words.0.len() {
        0 => model.checked(),
        left => Err(damaged(format_args!("{left} bytes follow the model's outputs"))),
    }
}

fn range_of(sources: &[Bytes], noun: &str, stored: Bytes) -> std::result::Result<Bytes, String> {
    let &[number, offset, len] = stored.as_chunks::<4>().0 else {
        return Err(format!("has the length {}, not the 12 of a {noun}", stored.len()));
    };
    let [number, offset, len] = [number, offset, len].map(|word| u32::from_le_bytes(word) as usize);
    let source = sources.get(number).ok_or_else(|| {
        format!(
            "lies in {noun} {number}, but {} were given; pass them in an NnapiModel",
            sources.len()
        )
    })?;
    match offset.checked_add(len).filter(|&end| end <= source.len()) {
        Some(end) => Ok(source.slice(offset..end)),
        None => Err(format!(
            "has offset {offset} and length {len}, outside {noun} {number} of {} bytes",
            source.len()
        )),
    }
}
