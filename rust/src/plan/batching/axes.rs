//! The options, and what each axis of a model's inputs and outputs stands for.
//!
//! These messages are part of exports.

use prost::Message;

use super::Extent;
use crate::tensor::Shape;

#[derive(Clone, Message)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Batching {
    #[prost(uint32, tag = "1")]
    pub max_size: u32,
    #[prost(double, tag = "2")]
    pub max_wait: f64,
    /// Those that the caller has named.
    #[prost(message, repeated, tag = "3")]
    pub axes: Vec<NamedAxis>,
}

#[derive(Clone, Hash, Message)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject), pyo3(from_item_all))]
pub struct NamedAxis {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint32, tag = "2")]
    pub axis: u32,
}

/// One entry of the `pad` option.
#[derive(Clone, Message)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject), pyo3(from_item_all))]
pub struct Fill {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(double, tag = "2")]
    pub value: f64,
}

/// What a study of the model has found.
#[derive(Clone, Message)]
pub struct Axes {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<Role>,
    #[prost(message, repeated, tag = "2")]
    pub outputs: Vec<Role>,
    /// How many lengths a request has.
    #[prost(uint32, tag = "3")]
    pub lengths: u32,
    /// If the model takes only this many rows.
    #[prost(uint32, optional, tag = "4")]
    pub only_rows: Option<u32>,
    /// Covers the options that it was found for.
    #[prost(string, tag = "5")]
    pub key: String,
}

#[derive(Clone, Message)]
pub struct Role {
    #[prost(uint32, optional, tag = "1")]
    pub batch_axis: Option<u32>,
    /// One for each axis. An output has none if nothing is padded.
    #[prost(message, repeated, tag = "2")]
    pub sizes: Vec<Size>,
}

/// The size of an axis: `offset`, and so many `times` each length.
#[derive(Clone, Message)]
pub struct Size {
    /// `None` if the size depends on something else.
    #[prost(sint64, optional, tag = "1")]
    pub offset: Option<i64>,
    #[prost(sint64, repeated, tag = "2")]
    pub times: Vec<i64>,
}

impl Size {
    pub fn at(&self, lengths: &[usize]) -> Option<usize> {
        let terms = self.times.iter().zip(lengths).map(|(times, &length)| times * length as i64);
        Some((self.offset? + terms.sum::<i64>()).max(0) as usize)
    }

    /// For an input: which length it is, if any.
    fn length(&self) -> Option<usize> {
        self.times.iter().position(|&times| times != 0)
    }
}

impl Role {
    pub fn batch(&self) -> Option<usize> {
        self.batch_axis.map(|axis| axis as usize)
    }

    /// The shape that a tensor of the shape `like` has at another extent.
    pub(super) fn shape_at(&self, like: &[usize], extent: &Extent) -> Shape {
        let size = |(axis, &size): (usize, &usize)| match self.batch() == Some(axis) {
            true => extent.rows,
            false => self.sizes.get(axis).and_then(|it| it.at(&extent.lengths)).unwrap_or(size),
        };
        like.iter().enumerate().map(size).collect()
    }
}

impl Axes {
    pub fn fixed_rows(&self) -> Option<usize> {
        self.only_rows.map(|rows| rows as usize)
    }

    /// The sizes that are neither rows nor lengths, and the extent. `None` if the inputs disagree.
    pub(super) fn measure<'a>(
        &self,
        shape_of: impl Fn(usize) -> &'a [usize],
    ) -> Option<(Shape, Extent)> {
        const UNSEEN: usize = usize::MAX;
        let lengths = std::iter::repeat_n(UNSEEN, self.lengths as usize).collect();
        let (mut others, mut extent) = (Shape::new(), Extent { rows: UNSEEN, lengths });
        for (index, role) in self.inputs.iter().enumerate() {
            let shape = Some(shape_of(index)).filter(|shape| shape.len() == role.sizes.len())?;
            for (axis, (&size, known)) in shape.iter().zip(&role.sizes).enumerate() {
                let seen = match known.length() {
                    _ if role.batch() == Some(axis) => &mut extent.rows,
                    Some(length) => &mut extent.lengths[length],
                    None => {
                        others.extend(known.offset.is_none().then_some(size));
                        continue;
                    }
                };
                [UNSEEN, size].contains(&std::mem::replace(seen, size)).then_some(())?;
            }
        }
        Some((others, if extent.rows == UNSEEN { extent.with_rows(1) } else { extent }))
    }
}
