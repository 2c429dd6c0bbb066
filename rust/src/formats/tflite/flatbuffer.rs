//! Reads a flatbuffer with every access checked, and writes new objects in front of one.
//!
//! The `flatbuffers` crate reads only through unsafe generated code, and cannot refer to the
//! objects of an existing buffer.

use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub struct Table<'a> {
    buffer: &'a [u8],
    pub position: usize,
}

pub fn damaged(cause: &str) -> Error {
    Error::Model(format!("the TFLite model is truncated or damaged ({cause})"))
}

fn out_of_bounds() -> Error {
    damaged("an offset points outside the file")
}

fn read<const N: usize>(buffer: &[u8], at: usize) -> Result<[u8; N]> {
    buffer.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or_else(out_of_bounds)
}

fn follow(buffer: &[u8], at: usize) -> Result<usize> {
    Ok(at.saturating_add(u32::from_le_bytes(read(buffer, at)?) as usize))
}

impl<'a> Table<'a> {
    pub fn root(buffer: &'a [u8]) -> Result<Self> {
        Ok(Self { buffer, position: follow(buffer, 0)? })
    }

    pub fn vtable(self) -> Result<usize> {
        let to_vtable = i32::from_le_bytes(read(self.buffer, self.position)?) as isize;
        self.position.checked_add_signed(-to_vtable).ok_or_else(out_of_bounds)
    }

    /// Where the field is stored, unless it has its default.
    pub fn field(self, slot: usize) -> Result<Option<usize>> {
        let vtable = self.vtable()?;
        let entry = |at: usize| read(self.buffer, vtable + at).map(u16::from_le_bytes);
        let offset = if 4 + 2 * slot < entry(0)?.into() { entry(4 + 2 * slot)? } else { 0 };
        Ok((offset != 0).then(|| self.position + usize::from(offset)))
    }

    /// The little-endian bytes of a scalar whose default is zero.
    pub fn scalar<const N: usize>(self, slot: usize) -> Result<[u8; N]> {
        self.field(slot)?.map_or(Ok([0; N]), |at| read(self.buffer, at))
    }

    pub fn index(self, slot: usize) -> Result<usize> {
        Ok(u32::from_le_bytes(self.scalar(slot)?) as usize)
    }

    /// Where the table, vector or string that the field refers to starts.
    pub fn target(self, slot: usize) -> Result<Option<usize>> {
        self.field(slot)?.map(|at| follow(self.buffer, at)).transpose()
    }

    pub fn table(self, slot: usize) -> Result<Option<Self>> {
        Ok(self.target(slot)?.map(|position| Self { position, ..self }))
    }

    /// The elements of a vector of `N`-byte values; none if the field is absent.
    pub fn vector<const N: usize>(self, slot: usize) -> Result<&'a [[u8; N]]> {
        let Some(start) = self.target(slot)? else { return Ok(&[]) };
        let count = u32::from_le_bytes(read(self.buffer, start)?) as usize;
        self.buffer[start + 4..].as_chunks().0.get(..count).ok_or_else(out_of_bounds)
    }

    pub fn ints(self, slot: usize) -> Result<Vec<i32>> {
        Ok(self.vector(slot)?.iter().copied().map(i32::from_le_bytes).collect())
    }

    pub fn text(self, slot: usize) -> Result<String> {
        Ok(String::from_utf8_lossy(self.vector::<1>(slot)?.as_flattened()).into_owned())
    }

    pub fn tables(self, slot: usize) -> Result<Vec<Self>> {
        let first = self.target(slot)?.unwrap_or(0).saturating_add(4);
        let table = |i| Ok(Self { position: follow(self.buffer, first + 4 * i)?, ..self });
        (0..self.vector::<4>(slot)?.len()).map(table).collect()
    }
}

/// A value to write. Offsets only point forward, so new objects go before the old ones.
pub enum Object {
    /// A scalar of up to four bytes; a narrower field reads its low bytes.
    Scalar(u32),
    /// The object at this position of the old buffer.
    Old(usize),
    Table(Vec<(usize, Object)>),
    Vector(Vec<Object>),
    Text(String),
    Bytes(Vec<u8>),
}

/// The bytes that, placed before the old buffer from `start` on, make `root` its root.
pub fn write_prefix(root: &Object, identifier: &[u8; 4], start: usize) -> Vec<u8> {
    let mut writer = Writer { bytes: [[0; 4], *identifier].concat(), old_targets: Vec::new() };
    writer.fill(0, root);
    // Weights keep the alignment that they had.
    let len = writer.bytes.len().next_multiple_of(64);
    writer.bytes.resize(len, 0);
    for (cell, position) in std::mem::take(&mut writer.old_targets) {
        writer.set(cell, len + position - start - cell);
    }
    writer.bytes
}

struct Writer {
    bytes: Vec<u8>,
    old_targets: Vec<(usize, usize)>,
}

impl Writer {
    fn set(&mut self, cell: usize, value: usize) {
        self.bytes[cell..cell + 4].copy_from_slice(&(value as u32).to_le_bytes());
    }

    /// Appends the word `head` and `len` zero bytes, and points `cell` at them.
    fn open(&mut self, cell: usize, head: usize, len: usize) -> usize {
        let start = self.bytes.len();
        self.bytes.resize(start + 4 + len.next_multiple_of(4), 0);
        self.set(start, head);
        self.set(cell, start - cell);
        start + 4
    }

    /// Stores `value`, or an offset to it, in the four bytes at `cell`.
    fn fill(&mut self, cell: usize, value: &Object) {
        match value {
            Object::Scalar(scalar) => self.set(cell, *scalar as usize),
            Object::Old(position) => self.old_targets.push((cell, *position)),
            Object::Text(text) => self.fill(cell, &Object::Bytes(text.clone().into())),
            Object::Bytes(bytes) => {
                // Aligned for any element, and ended as a string must be.
                self.bytes.resize((self.bytes.len() + 4).next_multiple_of(16) - 4, 0);
                let start = self.open(cell, bytes.len(), bytes.len() + 1);
                self.bytes[start..start + bytes.len()].copy_from_slice(bytes);
            }
            Object::Vector(items) => {
                let start = self.open(cell, items.len(), 4 * items.len());
                items.iter().enumerate().for_each(|(i, item)| self.fill(start + 4 * i, item));
            }
            Object::Table(fields) => {
                let slots = fields.iter().map(|field| field.0 + 1).max().unwrap_or(0);
                let mut vtable = vec![0; 2 + slots.next_multiple_of(2)];
                (vtable[0], vtable[1]) = (2 * vtable.len(), 4 + 4 * fields.len());
                fields.iter().enumerate().for_each(|(i, field)| vtable[2 + field.0] = 4 + 4 * i);
                self.bytes.extend(vtable.iter().flat_map(|&entry| (entry as u16).to_le_bytes()));
                let start = self.open(cell, vtable[0], 4 * fields.len());
                fields.iter().enumerate().for_each(|(i, field)| self.fill(start + 4 * i, &field.1));
            }
        }
    }
}
