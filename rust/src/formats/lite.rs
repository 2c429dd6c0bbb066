//! What TFLite and NNAPI have in common, by the same names and numbers.

use super::UNFIT;
use crate::graph::{Binary, Op, Refusable, Sampling, Term, Unary};

pub fn activated(x: Term, fused_activation: i64) -> Refusable<Term> {
    match fused_activation {
        0 => Ok(x),
        1 => Ok(x.relu()),
        2 => Ok(x.clip(-1.0, 1.0)),
        3 => Ok(x.clip(0.0, 6.0)),
        other => Err(format!("its fused activation {other} has no translation")),
    }
}

pub fn sampling(align_corners: bool, half_pixel_centers: bool) -> Refusable<Sampling> {
    match (align_corners, half_pixel_centers) {
        (false, false) => Ok(Sampling::Asymmetric),
        (true, false) => Ok(Sampling::AlignCorners),
        (false, true) => Ok(Sampling::HalfPixel),
        (true, true) => Err(UNFIT.into()),
    }
}

pub fn softmax(x: Term, beta: f64, axis: usize, op: Op) -> Term {
    if beta == 1.0 { x } else { x * beta }.softmax(axis, op)
}

pub fn unary_of(op: &str) -> Option<Unary> {
    Some(match op {
        "ABS" => Unary::Abs,
        "CEIL" => Unary::Ceil,
        "COS" => Unary::Cos,
        "ELU" => Unary::Elu(1.0),
        "EXP" => Unary::Exp,
        "FLOOR" => Unary::Floor,
        "GELU" => Unary::Gelu,
        "HARD_SWISH" => Unary::HardSwish,
        "LOG" => Unary::Log,
        "LOGICAL_NOT" => Unary::Not,
        "LOGISTIC" => Unary::Sigmoid,
        "NEG" => Unary::Neg,
        "ROUND" => Unary::Round,
        "RSQRT" => Unary::Rsqrt,
        "SIGN" => Unary::Sign,
        "SIN" => Unary::Sin,
        "SQRT" => Unary::Sqrt,
        "TANH" => Unary::Tanh,
        _ => return None,
    })
}

pub fn binary_of(op: &str) -> Option<Binary> {
    Some(match op {
        "ADD" | "ADD_N" => Binary::Add,
        "SUB" => Binary::Sub,
        "MUL" => Binary::Mul,
        "DIV" => Binary::Div,
        "MINIMUM" => Binary::Min,
        "MAXIMUM" => Binary::Max,
        "PRELU" => Binary::Prelu,
        "LOGICAL_AND" => Binary::And,
        "LOGICAL_OR" => Binary::Or,
        "EQUAL" => Binary::Equal,
        "NOT_EQUAL" => Binary::NotEqual,
        "LESS" => Binary::Less,
        "LESS_EQUAL" => Binary::LessEqual,
        "GREATER" => Binary::Greater,
        "GREATER_EQUAL" => Binary::GreaterEqual,
        _ => return None,
    })
}
