//! Operators that act on each element alone.

use super::node::{Node, Translation};
use crate::graph::{Binary, Refusable, Term, Unary};

fn unary_of(op: &str) -> Option<Unary> {
    Some(match op {
        "Abs" => Unary::Abs,
        "Atan" => Unary::Atan,
        "Ceil" => Unary::Ceil,
        "Cos" => Unary::Cos,
        "Erf" => Unary::Erf,
        "Exp" => Unary::Exp,
        "Floor" => Unary::Floor,
        "Gelu" => Unary::Gelu,
        "HardSwish" => Unary::HardSwish,
        "Log" => Unary::Log,
        "Neg" => Unary::Neg,
        "Not" => Unary::Not,
        "Round" => Unary::Round,
        "Sigmoid" => Unary::Sigmoid,
        "Sign" => Unary::Sign,
        "Sin" => Unary::Sin,
        "Sqrt" => Unary::Sqrt,
        "Tanh" => Unary::Tanh,
        _ => return None,
    })
}

/// Folded over any number of operands.
fn binary_of(op: &str) -> Option<Binary> {
    Some(match op {
        "Add" | "Sum" => Binary::Add,
        "Sub" => Binary::Sub,
        "Mul" => Binary::Mul,
        "Div" => Binary::Div,
        "Min" => Binary::Min,
        "Max" => Binary::Max,
        "PRelu" => Binary::Prelu,
        "And" => Binary::And,
        "Or" => Binary::Or,
        "Equal" => Binary::Equal,
        "Less" => Binary::Less,
        "LessOrEqual" => Binary::LessEqual,
        "Greater" => Binary::Greater,
        "GreaterOrEqual" => Binary::GreaterEqual,
        _ => return None,
    })
}

impl<'b> Node<'_, 'b> {
    fn fold(&self, binary: Binary) -> Refusable<Term<'b>> {
        (1..self.inputs.len())
            .try_fold(self.x()?, |x, slot| Ok(x.binary(binary, self.input(slot)?)))
    }

    pub fn elementwise(&self) -> Translation<'b> {
        let x = self.x()?;
        let real = |name, default| self.real(name, default);
        let above = |limit: f64| x.binary(Binary::Greater, x.number(limit));
        let exp = |x: Term<'b>| x.unary(Unary::Exp);
        let sigmoid = |x: Term<'b>| x.unary(Unary::Sigmoid);
        if let Some(unary) = unary_of(self.op()) {
            return Ok(Some(vec![x.unary(unary)]));
        } else if let Some(binary) = binary_of(self.op()) {
            return Ok(Some(vec![self.fold(binary)?]));
        }
        let result = match self.op() {
            "Mean" => self.fold(Binary::Add)? / self.inputs.len() as f64,
            "Pow" if !x.value().is_plain_integer() => x.pow(self.input(1)?),
            "Xor" => x.xor(self.input(1)?),
            "Where" => x.select(self.input(1)?, self.input(2)?),
            "Mod" => x.remainder(self.input(1)?, !self.flag("fmod"))?,
            "Identity" | "QuantizeLinear" => x,
            "Dropout" if self.constant(2)?.is_none_or(|training| training == [0.0]) => x,
            "Cast" | "CastLike" => x.cast(self.output()?.dtype),
            "DequantizeLinear" => self.quantized(0)?,
            "QLinearAdd" => self.quantized(0)? + self.quantized(3)?,
            "QLinearMul" => self.quantized(0)? * self.quantized(3)?,
            "QLinearSigmoid" => sigmoid(self.quantized(0)?),
            "QLinearLeakyRelu" => self.quantized(0)?.leaky_relu(self.float("alpha", 0.01)),
            "Relu" => x.relu(),
            "Clip" => {
                let bound = |name, slot, default: f32| -> Refusable<f32> {
                    let bound = self.constant(slot)?.map_or(self.real(name, default), |it| it[0]);
                    // Exporters give the ends of the dtype for no bound.
                    let is_open =
                        bound.abs() >= i64::MAX as f64 && (bound > 0.0) == (default > 0.0);
                    if is_open { Ok(default) } else { x.narrowed(bound) }
                };
                let max = bound("max", 2, f32::INFINITY)?;
                x.clip(bound("min", 1, f32::NEG_INFINITY)?.min(max), max)
            }
            "LeakyRelu" => x.leaky_relu(self.float("alpha", 0.01)),
            "Elu" => x.unary(Unary::Elu(self.float("alpha", 1.0))),
            "Selu" => {
                x.unary(Unary::Elu(self.float("alpha", 1.673_263_2))) * real("gamma", 1.050_701)
            }
            "Celu" => (x / real("alpha", 1.0)).unary(Unary::Elu(1.0)) * real("alpha", 1.0),
            "HardSigmoid" => (x * real("alpha", 0.2) + real("beta", 0.5)).clip(0.0, 1.0),
            "ThresholdedRelu" => above(real("alpha", 1.0)).select(x, x.number(0.0)),
            "Shrink" if !x.value().is_plain_integer() => {
                let is_large =
                    x.unary(Unary::Abs).binary(Binary::Greater, x.number(real("lambd", 0.5)));
                is_large.select(x - x.unary(Unary::Sign) * real("bias", 0.0), x.number(0.0))
            }
            "Softsign" => x / (x.unary(Unary::Abs) + 1.0),
            "Softplus" => x.softplus(),
            "Mish" => x * x.softplus().unary(Unary::Tanh),
            "Swish" => x * sigmoid(x * real("alpha", 1.0)),
            "QuickGelu" => x * sigmoid(x * real("alpha", 1.702)),
            "BiasGelu" | "FastGelu" => {
                self.optional(1).map_or(x, |bias| x + bias).unary(Unary::Gelu)
            }
            "Reciprocal" => 1.0 / x,
            "Sinh" => (exp(x) - exp(-x)) * 0.5,
            "Cosh" => (exp(x) + exp(-x)) * 0.5,
            _ => return Ok(None),
        };
        Ok(Some(vec![result]))
    }
}
