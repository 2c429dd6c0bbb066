//! Functions that have no operator of their own, written in the graph's operators.

use super::{Binary, Op, Padding, Pooling, Reduction, Refusable, Term, Unary, Window};
use crate::tensor::{DType, LARGEST_HALF};

/// The matrix for a longer running sum would take more than 8 MB.
const LONGEST_SUM: usize = 2048;
/// The least normal float16.
const SMALLEST_DIVISOR: f32 = 6.103_515_6e-5;

impl<'b> Term<'b> {
    pub fn square(self) -> Self {
        self * self
    }

    pub fn pow(self, exponent: Self) -> Self {
        match exponent.value().scalar().filter(|_| exponent.rank() <= self.rank()) {
            Some(0.5) => self.unary(Unary::Sqrt),
            Some(-0.5) => self.unary(Unary::Rsqrt),
            Some(1.0) => self,
            Some(2.0) => self.square(),
            Some(3.0) => self.square() * self,
            _ => self.binary(Binary::Pow, exponent.cast(self.value().real_dtype())),
        }
    }

    /// In a form that does not overflow.
    pub fn softplus(self) -> Self {
        self.relu() + ((-self.unary(Unary::Abs)).unary(Unary::Exp) + 1.0).unary(Unary::Log)
    }

    pub fn leaky_relu(self, slope: f32) -> Self {
        self.binary(Binary::Prelu, self.number(slope.into()))
    }

    /// The HTP miscomputes a softmax over an axis of size 1.
    pub fn softmax(self, axis: usize, op: Op) -> Self {
        match self.shape()[axis] {
            1 => self * 0.0 + f64::from(op == Op::Softmax),
            _ => self.along(axis, |x| x.compute(op, &[], &x.shape())),
        }
    }

    pub fn floor_div(self, other: Self) -> Self {
        if !self.value().is_plain_integer() {
            return (self / other).unary(Unary::Floor);
        }
        let (quotient, zero) = (self / other, self.number(0.0));
        let remainder = self - quotient * other;
        let negative = |x: Self| x.binary(Binary::Less, zero);
        let rounded_up = (remainder.binary(Binary::NotEqual, zero))
            .binary(Binary::And, negative(remainder).xor(negative(other)));
        rounded_up.select(quotient - 1.0, quotient)
    }

    /// With the sign of `divisor` if `floored`, else with its own.
    pub fn remainder(self, divisor: Self, floored: bool) -> Refusable<Self> {
        if !self.value().is_plain_integer() {
            return Err("float16 is too coarse for a remainder".into());
        }
        Ok(self - divisor * if floored { self.floor_div(divisor) } else { self / divisor })
    }

    /// A filler or a bound for this term, as operators hold it.
    pub fn narrowed(self, number: f64) -> Refusable<f32> {
        match self.value().is_plain_integer() && f64::from(number as f32) != number {
            true => Err(format!("its constant {number} is too large")),
            false => Ok(number as f32),
        }
    }

    /// Where a softmax of these scores is NaN, as a mask hides their whole row. In float16 a
    /// mask is finite.
    pub fn hidden_rows(self) -> Self {
        let largest = self.reduce(Reduction::Max, &[self.rank() - 1]);
        (self * 0.0 + largest).binary(Binary::Less, self.number(-LARGEST_HALF / 2.0))
    }

    /// The same in full precision, for scores of `shape` that are the sum of `addends`. Android's
    /// sums saturate, so an infinity shows only before them.
    pub fn infinite_rows(addends: &[Self], shape: &[usize]) -> Self {
        let is_infinite = |x: &Self| {
            let lowest =
                if x.value().dtype == DType::F16 { -LARGEST_HALF } else { f32::MIN.into() };
            x.binary(Binary::Less, x.number(lowest))
        };
        let either = addends.iter().map(is_infinite).reduce(|a, b| a.binary(Binary::Or, b));
        either.expect("a sum has an addend").reduce(Reduction::Min, &[shape.len() - 1]).tile(shape)
    }

    pub fn xor(self, other: Self) -> Self {
        let both = self.binary(Binary::And, other);
        self.binary(Binary::Or, other).binary(Binary::And, both.unary(Unary::Not))
    }

    /// Over the axes from `first` on, which `scale` and `bias` broadcast against.
    pub fn normalize(self, op: Op, first: usize, scale: Option<Self>, bias: Option<Self>) -> Self {
        let shape = self.shape();
        let size: usize = shape[first..].iter().product();
        // The operator takes a constant for each element; anything else is applied after it.
        let fits = |term: &Self| {
            let own = term.with_rank(shape.len()).shape();
            term.is_constant() && own[first..] == shape[first..] && term.value().count() == size
        };
        let inner_scale = scale.filter(fits);
        let has_bias = matches!(op, Op::LayerNorm { .. });
        let inner_bias =
            bias.filter(|bias| has_bias && fits(bias) && scale.is_none_or(|it| fits(&it)));
        let flat = |term: Option<Self>, default: f64| {
            term.map_or_else(
                || self.numbers(&[size], vec![default; size]),
                |it| it.reshape(&[size]),
            )
        };
        let mut others = vec![flat(inner_scale, 1.0)];
        others.extend(has_bias.then(|| flat(inner_bias, 0.0)));
        let rows = self.reshape(&[&shape[..first], &[size]].concat());
        let normal = rows.compute(op, &others, &rows.shape()).reshape(&shape);
        let scaled = scale.filter(|_| inner_scale.is_none()).map_or(normal, |scale| normal * scale);
        bias.filter(|_| inner_bias.is_none()).map_or(scaled, |bias| scaled + bias)
    }

    /// Over the root of its mean square along `axes`.
    pub fn over_deviation(self, axes: &[usize], epsilon: f64) -> Self {
        self * (self.square().reduce(Reduction::Mean, axes) + epsilon).unary(Unary::Rsqrt)
    }

    /// As a matrix product.
    pub fn running_sum(self, axis: usize, exclusive: bool, reverse: bool) -> Refusable<Self> {
        let (size, x) = (self.shape()[axis], self.cast(self.value().real_dtype()));
        if size > LONGEST_SUM {
            return Err(format!("it sums more than {LONGEST_SUM} floats"));
        }
        let counts = |at: usize| {
            let (to, from) = if reverse { (at % size, at / size) } else { (at / size, at % size) };
            f64::from(from + usize::from(exclusive) <= to)
        };
        let triangle = x.numbers(&[size, size], (0..size * size).map(counts));
        Ok(x.along(axis, |x| {
            x.reshape(&[x.value().count() / size, size]).dense(triangle, None).reshape(&x.shape())
        }))
    }

    /// With mean 0 and variance 1 along `axes`.
    pub fn standardized(self, axes: &[usize], epsilon: f64) -> Self {
        (self - self.reduce(Reduction::Mean, axes)).over_deviation(axes, epsilon)
    }

    /// Of each element and those within `reach` before and after it, with zeros past the ends.
    pub fn mean_of_neighbours(self, axis: usize, reach: [usize; 2]) -> Refusable<Self> {
        let shape = self.shape();
        let rows = self.reshape(&[
            shape[..axis].iter().product(),
            shape[axis],
            shape[axis + 1..].iter().product(),
        ]);
        let window = Window { size: vec![reach[0] + 1 + reach[1]], ..Window::point(1) };
        Ok(rows
            .pad(Padding::Constant(0.0), &[[0, 0], reach, [0, 0]])
            .pool(Pooling::Average, window)?
            .reshape(&shape))
    }

    /// Its largest magnitude along `axes`, and itself over that. Unscaled squares would overflow.
    fn scaled_down(self, axes: &[usize]) -> (Self, Self) {
        let largest = self.unary(Unary::Abs).reduce(Reduction::Max, axes);
        let largest = largest.clip(SMALLEST_DIVISOR, f32::INFINITY);
        (largest, self / largest)
    }

    /// The Euclidean norm.
    pub fn norm(self, axes: &[usize]) -> Self {
        let (largest, scaled) = self.scaled_down(axes);
        scaled.square().reduce(Reduction::Sum, axes).unary(Unary::Sqrt) * largest
    }

    /// Over its Euclidean norm, or else over the sum of its magnitudes. Zeros stay zeros.
    pub fn unit(self, axes: &[usize], is_euclidean: bool) -> Self {
        let (_, scaled) = self.scaled_down(axes);
        let norm = match is_euclidean {
            true => scaled.square().reduce(Reduction::Sum, axes).unary(Unary::Sqrt),
            false => scaled.unary(Unary::Abs).reduce(Reduction::Sum, axes),
        };
        scaled / norm.clip(SMALLEST_DIVISOR, f32::INFINITY)
    }

    /// Of integers that lie in `0..depth`, with the new axis at `axis`.
    pub fn one_hot(self, axis: usize, depth: usize) -> Self {
        let (mut shape, mut range) = (self.shape(), vec![1; self.rank() + 1]);
        shape.insert(axis, 1);
        range[axis] = depth;
        self.reshape(&shape)
            .binary(Binary::Equal, self.numbers(&range, (0..depth).map(|i| i as f64)))
    }
}
