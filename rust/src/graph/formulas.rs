//! Functions that several formats have, written in the graph's operators.

use super::movement::wrap;
use super::{Binary, Op, Reduction, Refusable, Term, Unary, Value};
use crate::tensor::DType;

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

    /// The HTP gets one over a single element wrong.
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

    pub fn xor(self, other: Self) -> Self {
        let both = self.binary(Binary::And, other);
        self.binary(Binary::Or, other).binary(Binary::And, both.unary(Unary::Not))
    }

    /// Whether any element along `axes` is true, or with `Min` all.
    pub fn reduce_truth(self, reduction: Reduction, axes: &[usize]) -> Self {
        self.cast(DType::F32).reduce(reduction, axes).cast(DType::Bool)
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

    /// The Euclidean norm. Scaled first, as the squares would overflow float16.
    pub fn norm(self, axes: &[usize]) -> Self {
        let largest = self.unary(Unary::Abs).reduce(Reduction::Max, axes);
        let largest = largest.clip(SMALLEST_DIVISOR, f32::INFINITY);
        (self / largest).square().reduce(Reduction::Sum, axes).unary(Unary::Sqrt) * largest
    }

    /// A norm of zero gives zeros.
    pub fn divide_by_norm(self, norm: Self) -> Self {
        self / norm.clip(SMALLEST_DIVISOR, f32::INFINITY)
    }

    /// Of integers that lie in `0..depth`, with the new axis at `axis`.
    pub fn one_hot(self, axis: usize, depth: usize) -> Self {
        let (mut shape, mut range) = (self.shape(), vec![1; self.rank() + 1]);
        shape.insert(axis, 1);
        range[axis] = depth;
        self.reshape(&shape)
            .binary(Binary::Equal, self.numbers(&range, (0..depth).map(|i| i as f64)))
    }

    /// The last axis of `indices` holds an index for each of this term's first axes.
    pub fn gather_nd(self, indices: Self) -> Refusable<Self> {
        let (shape, places) = (self.shape(), indices.shape());
        let (&depth, leading) = places.split_last().ok_or("its indices are a scalar")?;
        let (sizes, rest) = shape.split_at(depth);
        let indices = match indices.value().reals() {
            _ if depth == 1 => indices.reshape(leading).as_indices(sizes[0])?,
            Some(numbers) => {
                let flat = |place: &[f64]| {
                    let within =
                        |flat, (&index, &size)| Ok(flat * size as f64 + wrap(index, size)?);
                    place.iter().zip(sizes).try_fold(0.0, within)
                };
                let flat: Vec<f64> = numbers.chunks(depth).map(flat).collect::<Refusable<_>>()?;
                self.builder.add(Value::constant(DType::I32, leading, flat))
            }
            None => return Err("its indices vary over several axes, and cannot be checked".into()),
        };
        Ok(self.reshape(&[&[sizes.iter().product()], rest].concat()).gather(0, indices))
    }

    /// On a channels-last image.
    pub fn depth_to_space(self, block: usize) -> Self {
        let shape = self.shape();
        let output = [shape[0], shape[1] * block, shape[2] * block, shape[3] / (block * block)];
        self.moved(Op::DepthToSpace, &[], &output)
    }

    pub fn space_to_depth(self, block: usize) -> Self {
        let shape = self.shape();
        let output = [shape[0], shape[1] / block, shape[2] / block, shape[3] * block * block];
        self.moved(Op::SpaceToDepth, &[], &output)
    }
}
