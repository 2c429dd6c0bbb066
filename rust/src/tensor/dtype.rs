//! The element types that cross the API: those that numpy has.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    F32,
    F64,
    C64,
    C128,
}

/// The values are numpy's kind characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    Bool = b'b',
    Signed = b'i',
    Unsigned = b'u',
    Float = b'f',
    Complex = b'c',
}

/// In the order of the enum.
const TYPES: [(DType, &str, Kind, usize); 14] = [
    (DType::Bool, "bool", Kind::Bool, 1),
    (DType::I8, "int8", Kind::Signed, 1),
    (DType::I16, "int16", Kind::Signed, 2),
    (DType::I32, "int32", Kind::Signed, 4),
    (DType::I64, "int64", Kind::Signed, 8),
    (DType::U8, "uint8", Kind::Unsigned, 1),
    (DType::U16, "uint16", Kind::Unsigned, 2),
    (DType::U32, "uint32", Kind::Unsigned, 4),
    (DType::U64, "uint64", Kind::Unsigned, 8),
    (DType::F16, "float16", Kind::Float, 2),
    (DType::F32, "float32", Kind::Float, 4),
    (DType::F64, "float64", Kind::Float, 8),
    (DType::C64, "complex64", Kind::Complex, 8),
    (DType::C128, "complex128", Kind::Complex, 16),
];

impl DType {
    pub fn all() -> impl Iterator<Item = Self> {
        TYPES.iter().map(|row| row.0)
    }

    pub fn name(self) -> &'static str {
        TYPES[self as usize].1
    }

    pub fn kind(self) -> Kind {
        TYPES[self as usize].2
    }

    pub fn size(self) -> usize {
        TYPES[self as usize].3
    }

    pub fn is_integer(self) -> bool {
        matches!(self.kind(), Kind::Signed | Kind::Unsigned)
    }

    pub fn is_float(self) -> bool {
        self.kind() == Kind::Float
    }

    /// The least and the greatest value of an integer type.
    pub fn range(self) -> (f64, f64) {
        let count = 256f64.powi(self.size() as i32);
        let least = if self.kind() == Kind::Signed { -count / 2.0 } else { 0.0 };
        (least, least + count - 1.0)
    }

    /// Whether some integer of this type does not fit `target`.
    pub fn may_overflow(self, target: Self) -> bool {
        match (self.kind(), target.kind()) {
            (Kind::Signed, Kind::Unsigned) => true,
            (Kind::Unsigned, Kind::Signed) => self.size() >= target.size(),
            _ => self.is_integer() && self.size() > target.size(),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
