//! Resizing, from the exact weights that a format prescribes for each axis.
//!
//! Formats have many conventions and devices few. Where the weights are those of a convention that
//! the graph has, the device's own resize runs; otherwise gathers and sums.

use super::{Op, Sampling, Term};

/// For each output index, the input indices that it mixes and their weights.
#[derive(Clone)]
pub struct Taps(Vec<Vec<(usize, f32)>>);

#[derive(Clone, Copy)]
pub enum Interpolation {
    /// With the function that rounds a position.
    Nearest(fn(f32) -> f32),
    Linear,
    /// Keys' kernel. Taps outside the input go to its edge, or are left out.
    Cubic {
        coefficient: f32,
        exclude_outside: bool,
    },
}

impl Sampling {
    /// Where output `index` lies in an input of size `from`, resized to `to`.
    pub fn position(self, index: usize, from: usize, to: usize) -> f32 {
        let (index, from, to) = (index as f32, from as f32, to as f32);
        match self {
            Self::Asymmetric => index * from / to,
            Self::HalfPixel => (index + 0.5) * from / to - 0.5,
            Self::AlignCorners => index * (from - 1.0) / (to - 1.0).max(1.0),
        }
    }

    /// The taps of `Op::Resize`.
    pub fn taps(self, linear: bool, from: usize, to: usize) -> Taps {
        let interpolation = match self {
            _ if linear => Interpolation::Linear,
            Self::Asymmetric => Interpolation::Nearest(f32::floor),
            _ => Interpolation::Nearest(|position| (position + 0.5).floor()),
        };
        Taps::new(interpolation, from, (0..to).map(|index| self.position(index, from, to)))
    }
}

impl Taps {
    pub fn new(how: Interpolation, size: usize, positions: impl Iterator<Item = f32>) -> Self {
        let last = (size - 1) as f32;
        let row = |position: f32| {
            let near = |reach: i32| (1 - reach..=reach).map(move |i| position.floor() + i as f32);
            let taps: Vec<(f32, f32)> = match how {
                Interpolation::Nearest(round) => vec![(round(position), 1.0)],
                Interpolation::Linear => {
                    near(1).map(|at| (at, 1.0 - (at - position).abs())).collect()
                }
                Interpolation::Cubic { coefficient, exclude_outside } => near(2)
                    .filter(|at| !exclude_outside || (0.0..=last).contains(at))
                    .map(|at| (at, keys(coefficient, (at - position).abs())))
                    .collect(),
            };
            let total: f32 = taps.iter().map(|tap| tap.1).sum();
            let taps = taps.into_iter().filter(|tap| tap.1 != 0.0);
            taps.map(|(at, weight)| (at.clamp(0.0, last) as usize, weight / total)).collect()
        };
        Self(positions.map(row).collect())
    }

    fn weight(&self, output: usize, input: usize) -> f32 {
        self.0[output].iter().filter(|tap| tap.0 == input).map(|tap| tap.1).sum()
    }

    fn is_close_to(&self, other: &Self) -> bool {
        let same =
            |output, input| (self.weight(output, input) - other.weight(output, input)).abs() < 1e-3;
        let mut rows = self.0.iter().zip(&other.0).enumerate();
        self.0.len() == other.0.len()
            && rows.all(|(i, (ours, theirs))| ours.iter().chain(theirs).all(|tap| same(i, tap.0)))
    }

    fn keeps(&self, size: usize) -> bool {
        self.is_close_to(&Sampling::Asymmetric.taps(false, size, size))
    }
}

fn keys(a: f32, distance: f32) -> f32 {
    match distance {
        ..=1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
        _ => ((distance - 5.0) * distance + 8.0) * distance * a - 4.0 * a,
    }
}

impl Term<'_> {
    /// `taps` pairs axes with how they are resized.
    pub fn resize(self, taps: &[(usize, Taps)]) -> Self {
        let shape = self.shape();
        let changed = taps.iter().filter(|(axis, taps)| !taps.keeps(shape[*axis]));
        let image = [(3, [1, 2]), (1, [2, 3])].into_iter().find(|(_, spatial)| {
            shape.len() == 4 && changed.clone().all(|(axis, _)| spatial.contains(axis))
        });
        let samplings = [Sampling::Asymmetric, Sampling::HalfPixel, Sampling::AlignCorners];
        let mut conventions =
            [false, true].into_iter().flat_map(|linear| samplings.map(|it| (linear, it)));
        let native = conventions.find(|&(linear, sampling)| {
            let fits = |(axis, taps): &(usize, Taps)| {
                taps.is_close_to(&sampling.taps(linear, shape[*axis], taps.0.len()))
            };
            changed.clone().all(fits)
        });
        match (image, native) {
            (Some((channels, _)), Some((linear, sampling))) if changed.clone().next().is_some() => {
                let mut output = shape.clone();
                changed.for_each(|(axis, taps)| output[*axis] = taps.0.len());
                let count = output.remove(channels);
                output.push(count);
                self.along(channels, |image| image.apply(Op::Resize { linear, sampling }, &output))
            }
            _ => changed.fold(self, |x, (axis, taps)| x.resample(*axis, taps)),
        }
    }

    /// A weighted sum of gathers, one for each tap.
    pub fn resample(self, axis: usize, Taps(rows): &Taps) -> Self {
        let width = rows.iter().map(Vec::len).max().unwrap_or(1);
        let mut shape = vec![1; self.rank()];
        shape[axis] = rows.len();
        let part = |nth: usize| {
            let taps = rows.iter().map(|row| row.get(nth).copied().unwrap_or((row[0].0, 0.0)));
            let taken = self.take(axis, taps.clone().map(|tap| tap.0));
            if width == 1 {
                taken
            } else {
                taken * self.numbers(&shape, taps.map(|tap| tap.1.into()))
            }
        };
        (1..width).map(part).fold(part(0), |sum, part| sum + part)
    }
}
