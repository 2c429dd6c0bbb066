//! The field slots and codes of TFLite's schema that we use.

use crate::tensor::DType;

pub mod model {
    pub const VERSION: usize = 0;
    pub const OPERATOR_CODES: usize = 1;
    pub const SUBGRAPHS: usize = 2;
    pub const BUFFERS: usize = 4;
    pub const SIGNATURES: usize = 7;
    /// Description, buffers, metadata and external buffers.
    pub const OTHER_OBJECTS: [usize; 6] = [3, 4, 5, 6, 8, 9];
}

pub mod subgraph {
    pub const TENSORS: usize = 0;
    pub const INPUTS: usize = 1;
    pub const OUTPUTS: usize = 2;
    pub const OPERATORS: usize = 3;
    pub const NAME: usize = 4;
}

pub mod tensor {
    pub const SHAPE: usize = 0;
    pub const TYPE: usize = 1;
    pub const NAME: usize = 3;
    pub const QUANTIZATION: usize = 4;
    pub const IS_VARIABLE: usize = 5;
    pub const SHAPE_SIGNATURE: usize = 7;
}

pub mod quantization {
    pub const SCALE: usize = 2;
    pub const ZERO_POINT: usize = 3;
    pub const AXIS: usize = 6;
}

pub mod operator {
    pub const CODE_INDEX: usize = 0;
    pub const INPUTS: usize = 1;
    pub const OUTPUTS: usize = 2;
    pub const OPTIONS: usize = 4;
    pub const INTERMEDIATES: usize = 8;
    pub const LARGE_OPTIONS_OFFSET: usize = 9;
}

pub mod operator_code {
    pub const NARROW_CODE: usize = 0;
    pub const CODE: usize = 3;
}

pub mod call_once {
    pub const SUBGRAPH: usize = 0;
}

pub mod buffer {
    pub const OFFSET: usize = 1;
    pub const SIZE: usize = 2;
}

pub mod signature {
    pub const INPUTS: usize = 0;
    pub const OUTPUTS: usize = 1;
    pub const KEY: usize = 2;
    pub const SUBGRAPH: usize = 4;
}

pub mod tensor_map {
    pub const NAME: usize = 0;
    pub const TENSOR: usize = 1;
}

pub mod builtin {
    pub const CAST: u32 = 53;
    pub const CALL_ONCE: u32 = 129;
    pub const ASSIGN_VARIABLE: u32 = 144;
    pub const BITCAST: u32 = 159;
}

/// The dtype for a `TensorType`, or a description of why it has none.
pub fn dtype_of(tensor_type: u8) -> Result<DType, &'static str> {
    Ok(match tensor_type {
        0 => DType::F32,
        1 => DType::F16,
        2 => DType::I32,
        3 => DType::U8,
        4 => DType::I64,
        6 => DType::Bool,
        7 => DType::I16,
        8 => DType::C64,
        9 => DType::I8,
        10 => DType::F64,
        11 => DType::C128,
        12 => DType::U64,
        15 => DType::U32,
        16 => DType::U16,
        5 => return Err("a string tensor"),
        13 | 14 => return Err("a resource or variant"),
        _ => return Err("a bfloat16, float8 or sub-byte tensor"),
    })
}
