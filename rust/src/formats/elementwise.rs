//! Elementwise operators by their TFLite names, which NNAPI has too.

use crate::graph::{Binary, Unary};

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
