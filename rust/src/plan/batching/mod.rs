//! Which requests may share a run, and at which shapes.
//!
//! A request has rows, along each tensor's batch axis, and lengths, along the axes that `pad`
//! allows to grow. In all else, the requests of a batch are of one kind.

mod axes;
mod draw;
mod find;
mod merge;
mod study;
mod trial;

use std::sync::Arc;
use std::time::Duration;

pub use axes::{Axes, Batching, Fill};
pub use merge::Merged;
use smallvec::SmallVec;

use super::Signature;
use super::validate::unlisted;
use crate::error::Result;
use crate::tensor::{Dim, Shape, Shapes, TensorSpec, encode};

/// A batch may hold this many padded positions, and one more for each of so many real ones.
const SPARE_CELLS: usize = 8;
const CELLS_PER_SPARE: usize = 32;

pub struct Batcher {
    pub axes: Axes,
    pub max_rows: usize,
    pub max_wait: Duration,
    /// For each input, the bytes of one element of padding.
    fills: Vec<Vec<u8>>,
    frames: Frames,
    /// What the model itself takes.
    declared: Signature,
}

/// The extents at which a model runs.
pub enum Frames {
    Any,
    /// Each is compiled on first use, so rows are rounded up to keep them few.
    Doubling,
    /// Each with its other sizes, and the smallest first.
    Listed(Vec<(Shape, Extent)>, Vec<Shapes>),
}

#[derive(Clone, PartialEq)]
pub struct Extent {
    pub rows: usize,
    lengths: SmallVec<usize, 2>,
}

/// What the requests of a batch have in common.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind(Option<Arc<(Shape, Vec<u8>)>>);

/// How a request goes into batches.
pub struct Fit {
    pub extent: Extent,
    /// The most rows that a run of its kind and lengths takes.
    pub limit: usize,
    pub kind: Kind,
    /// The positions that one row takes once it is padded. Requests are grouped by it.
    pub class: usize,
}

/// A batch that is being put together.
pub struct Tally<'a> {
    batcher: &'a Batcher,
    first: &'a Fit,
    extent: Extent,
    real_cells: usize,
}

impl Kind {
    /// From the sizes that are neither rows nor lengths, and the inputs that have no batch axis.
    fn new(sizes: Shape, content: Vec<u8>) -> Self {
        Self((!sizes.is_empty() || !content.is_empty()).then(|| Arc::new((sizes, content))))
    }

    fn has_sizes(&self, sizes: &Shape) -> bool {
        self.0.as_ref().is_none_or(|kind| kind.0 == *sizes)
    }
}

impl Extent {
    fn row_cells(&self) -> usize {
        self.lengths.iter().product()
    }

    fn cells(&self) -> usize {
        self.rows * self.row_cells()
    }

    fn holds(&self, other: &Self) -> bool {
        self.rows >= other.rows && self.lengths.iter().zip(&other.lengths).all(|(a, b)| a >= b)
    }

    pub fn with_rows(&self, rows: usize) -> Self {
        Self { rows, lengths: self.lengths.clone() }
    }

    pub fn join(&mut self, other: &Self, rows: usize) {
        self.rows += rows;
        self.lengths.iter_mut().zip(&other.lengths).for_each(|(a, &b)| *a = b.max(*a));
    }
}

impl Batcher {
    /// It takes any extent, until `frames` is set.
    fn new(axes: Axes, declared: Signature, batching: Option<&Batching>, pad: &[Fill]) -> Self {
        let fill = |spec: &TensorSpec| {
            let value = pad.iter().find(|fill| fill.name == spec.name).map_or(0.0, |it| it.value);
            encode(spec.dtype, [value, 0.0])[..spec.dtype.size()].to_vec()
        };
        Self {
            max_rows: batching.map_or(1, |it| it.max_size as usize),
            max_wait: Duration::from_secs_f64(batching.map_or(0.0, |it| it.max_wait)),
            fills: declared.inputs.iter().map(fill).collect(),
            frames: Frames::Any,
            axes,
            declared,
        }
    }

    fn restrict_to(&mut self, listed: &[Shapes]) {
        let measure = |shapes: &Shapes| self.axes.measure(|index| &shapes[index]);
        let mut frames: Vec<_> = listed.iter().filter_map(measure).collect();
        frames.sort_by_key(|(_, extent)| (extent.cells(), extent.row_cells()));
        self.frames = Frames::Listed(frames, listed.into());
    }

    /// What callers may pass: any number of rows, also to a model that has a fixed number.
    pub fn signature(&self) -> Signature {
        let mut signature = self.declared.clone();
        let specs = signature.inputs.iter_mut().chain(&mut signature.outputs);
        for (spec, role) in specs.zip(self.axes.inputs.iter().chain(&self.axes.outputs)) {
            if let (Some(dims), Some(axis), Some(_)) =
                (&mut spec.shape, role.batch(), self.axes.fixed_rows())
            {
                dims[axis] = Dim::Free;
            }
        }
        signature
    }

    /// For inputs that run alone and as they are.
    pub fn check_unbatched<'a>(&self, shape_of: impl Fn(usize) -> &'a [usize]) -> Result<()> {
        let mut inputs = 0..self.declared.inputs.len();
        inputs.try_for_each(|index| self.declared.check_shape(index, shape_of(index)))
    }

    /// `None` for inputs that run alone and as they are, as they disagree in rows or lengths.
    /// `content_of` may give `None` for an input that is too large to compare.
    pub fn fit<'a>(
        &self,
        shape_of: impl Fn(usize) -> &'a [usize] + Copy,
        content_of: impl Fn(usize) -> Option<&'a [u8]>,
    ) -> Result<Option<Fit>> {
        let Some((sizes, extent)) = self.axes.measure(shape_of) else {
            return self.check_unbatched(shape_of).map(|()| None);
        };
        let mut limit = self.max_rows.min(self.axes.fixed_rows().unwrap_or(usize::MAX));
        let mut class = extent.row_cells();
        if let Frames::Listed(frames, listed) = &self.frames {
            let row = extent.with_rows(1);
            let holding = frames.iter().filter(|frame| frame.0 == sizes && frame.1.holds(&row));
            let Some(most) = holding.clone().map(|(_, frame)| frame.rows).max() else {
                let given = (0..self.fills.len()).map(|index| shape_of(index).into()).collect();
                return Err(unlisted(&self.declared.inputs, &given, listed));
            };
            limit = limit.min(most);
            class = holding.map(|(_, frame)| frame.row_cells()).min().unwrap_or(class);
        }
        // A first byte keeps a count from passing for another request's content.
        let mut shared = Vec::new();
        for (index, role) in self.axes.inputs.iter().enumerate() {
            if role.batch_axis.is_none() && limit > 1 {
                match content_of(index) {
                    Some(content) => shared.extend([0].iter().chain(content)),
                    None => shared.extend([1].into_iter().chain(unique())),
                }
            }
        }
        Ok(Some(Fit { extent, limit, kind: Kind::new(sizes, shared), class }))
    }

    /// The smallest extent at which the model runs a batch of this kind that needs `extent`.
    pub fn frame(&self, kind: &Kind, extent: &Extent) -> Option<Extent> {
        let rows = extent.rows.max(1);
        Some(extent.with_rows(match (&self.frames, self.axes.fixed_rows()) {
            (Frames::Listed(frames, _), _) => {
                let holds = |(sizes, frame): &&(Shape, Extent)| {
                    kind.has_sizes(sizes) && frame.holds(extent) && frame.rows > 0
                };
                return frames.iter().find(holds).map(|(_, frame)| frame.clone());
            }
            (_, Some(fixed)) => fixed,
            (Frames::Doubling, _) => rows.next_power_of_two().min(self.max_rows).max(rows),
            (Frames::Any, _) => rows,
        }))
    }

    /// The most rows of any run.
    pub fn capacity(&self) -> usize {
        let listed = match &self.frames {
            Frames::Listed(frames, _) => frames.iter().map(|(_, frame)| frame.rows).max(),
            _ => None,
        };
        self.max_rows.min(listed.or(self.axes.fixed_rows()).unwrap_or(usize::MAX)).max(1)
    }

    pub fn begin<'a>(&'a self, first: &'a Fit, rows: usize) -> Tally<'a> {
        let extent = first.extent.with_rows(rows);
        Tally { batcher: self, first, real_cells: extent.cells(), extent }
    }
}

impl Tally<'_> {
    pub fn room(&self) -> usize {
        self.first.limit.saturating_sub(self.extent.rows)
    }

    /// Adds so many rows of a request of the batch's kind, unless that wastes too much.
    pub fn admit(&mut self, fit: &Fit, rows: usize) -> bool {
        let mut grown = self.extent.clone();
        grown.join(&fit.extent, rows);
        let real_cells = self.real_cells + rows * fit.extent.row_cells();
        let frame = |extent| self.batcher.frame(&fit.kind, extent);
        let pays = match self.batcher.frames {
            // A request of another class only takes a place that would stay empty.
            Frames::Listed(..) => frame(&grown).is_some_and(|needed| {
                fit.class == self.first.class || Some(needed) == frame(&self.extent)
            }),
            _ => grown.cells() <= real_cells + real_cells / CELLS_PER_SPARE + SPARE_CELLS,
        };
        let is_admitted = pays && rows <= self.room();
        if is_admitted {
            (self.extent, self.real_cells) = (grown, real_cells);
        }
        is_admitted
    }
}

/// Bytes that no other request has.
fn unique() -> [u8; 8] {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed).to_ne_bytes()
}
