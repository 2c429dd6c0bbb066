//! What a model declares about one of its inputs or outputs.

use std::fmt::{self, Display};

use super::{DType, Shape};

#[derive(Clone, Debug, PartialEq)]
pub enum Dim {
    Fixed(usize),
    Named(String),
    Free,
}

/// real = (stored - zero_point) * scale, with one pair in all or one for each index of `axis`.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantization {
    pub scales: Vec<f32>,
    pub zero_points: Vec<i64>,
    pub axis: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TensorSpec {
    pub name: String,
    pub dtype: DType,
    /// `None` where the model leaves even the rank open.
    pub shape: Option<Vec<Dim>>,
    pub quantization: Option<Quantization>,
}

impl Quantization {
    pub fn whole(scale: f32, zero_point: i64) -> Self {
        Self { scales: vec![scale], zero_points: vec![zero_point], axis: None }
    }
}

impl Dim {
    /// From the convention of ONNX and TFLite: a negative size is free.
    pub fn new(size: i64, name: &str) -> Self {
        match usize::try_from(size) {
            Ok(size) => Self::Fixed(size),
            Err(_) if name.is_empty() => Self::Free,
            Err(_) => Self::Named(name.into()),
        }
    }

    pub fn size(&self) -> Option<usize> {
        match *self {
            Self::Fixed(size) => Some(size),
            _ => None,
        }
    }
}

impl TensorSpec {
    pub fn fixed(name: String, dtype: DType, shape: &[usize]) -> Self {
        let shape = Some(shape.iter().copied().map(Dim::Fixed).collect());
        Self { name, dtype, shape, quantization: None }
    }

    pub fn fixed_shape(&self) -> Option<Shape> {
        self.shape.as_ref()?.iter().map(Dim::size).collect()
    }

    pub fn set_shape(&mut self, shape: &[usize]) {
        self.shape = Some(shape.iter().copied().map(Dim::Fixed).collect());
    }
}

impl Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Named(name) => write!(f, "{name:?}"),
            Self::Free => f.write_str("None"),
        }
    }
}

/// As Python prints a tuple.
pub fn show_shape(dims: &[impl Display]) -> String {
    let dims: Vec<String> = dims.iter().map(ToString::to_string).collect();
    format!("({}{})", dims.join(", "), if dims.len() == 1 { "," } else { "" })
}
