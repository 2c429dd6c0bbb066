//! NNRt's numbers for data types, and for the operations and parameters that we write.

use crate::tensor::DType::{self, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};

/// In the order of their numbers, from 1.
pub const DATA_TYPES: [DType; 12] = [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64];

/// `QUANT_DTYPE_CAST` passes its types on untranslated, and the sample driver has other numbers.
pub const DRIVER_INT8: i32 = 32;
pub const DRIVER_FLOAT32: i32 = 43;

/// The end of its name, its tensor type, and the data type that the builder demands. That is often
/// not the one in the header.
pub type Parameter = (&'static str, i32, DType);

/// An activation is listed only where it works. NNRt loses that of `ADD` on the way to the driver,
/// and MindSpore Lite ignores those of `SUB` and `DIV`.
pub const OPERATIONS: &[(&str, i32, &[Parameter])] = &[
    ("ABS", 58, &[]),
    ("ADD", 1, &[]),
    ("ARG_MAX", 54, &[("AXIS", 75, I64), ("KEEPDIMS", 76, Bool)]),
    (
        "AVG_POOL",
        2,
        &[("KERNEL_SIZE", 2, I64), ("STRIDE", 3, I64), ("PAD", 5, I64), ("ACTIVATION_TYPE", 6, I8)],
    ),
    ("CAST", 6, &[]),
    ("CEIL", 90, &[]),
    ("CLIP", 76, &[("MIN", 104, F32), ("MAX", 103, F32)]),
    ("CONCAT", 7, &[("AXIS", 10, I64)]),
    (
        "CONV2D",
        8,
        &[
            ("STRIDES", 11, I64),
            ("DILATION", 13, I64),
            ("PAD", 12, I64),
            ("GROUP", 16, I64),
            ("ACTIVATION_TYPE", 15, I8),
        ],
    ),
    ("COS", 79, &[]),
    (
        "DEPTHWISE_CONV2D_NATIVE",
        10,
        &[
            ("STRIDES", 24, I64),
            ("DILATION", 26, I64),
            ("PAD", 25, I64),
            ("ACTIVATION_TYPE", 28, I8),
        ],
    ),
    ("DIV", 11, &[]),
    ("EQUAL", 70, &[]),
    ("ERF", 59, &[]),
    ("EXP", 60, &[]),
    ("FLOOR", 93, &[]),
    ("FULL_CONNECTION", 15, &[("HAS_BIAS", 111, Bool), ("ACTIVATIONTYPE", 32, I8)]),
    ("GATHER", 16, &[]),
    ("GELU", 56, &[]),
    ("GREATER", 71, &[]),
    ("GREATER_EQUAL", 73, &[]),
    ("HSWISH", 17, &[]),
    (
        "LAYER_NORM",
        49,
        &[("BEGIN_NORM_AXIS", 66, I64), ("BEGIN_PARAM_AXIS", 68, I64), ("EPSILON", 67, F32)],
    ),
    ("LEAKY_RELU", 74, &[("NEGATIVE_SLOPE", 92, F32)]),
    ("LESS", 61, &[]),
    ("LESS_EQUAL", 18, &[]),
    ("LOG", 80, &[]),
    ("LOGICAL_AND", 81, &[]),
    ("LOGICAL_NOT", 82, &[]),
    ("LOGICAL_OR", 89, &[]),
    ("LOG_SOFTMAX", 95, &[("AXIS", 144, I64)]),
    ("MATMUL", 19, &[("ACTIVATION_TYPE", 35, I8)]),
    ("MAXIMUM", 20, &[]),
    (
        "MAX_POOL",
        21,
        &[
            ("KERNEL_SIZE", 36, I64),
            ("STRIDE", 37, I64),
            ("PAD", 39, I64),
            ("ACTIVATION_TYPE", 40, I8),
        ],
    ),
    ("MINIMUM", 97, &[]),
    ("MUL", 22, &[("ACTIVATION_TYPE", 41, I8)]),
    ("NEG", 84, &[]),
    ("NOT_EQUAL", 72, &[]),
    ("PAD", 24, &[("CONSTANT_VALUE", 43, F32), ("PADDING_MODE", 116, I32)]),
    ("POW", 25, &[]),
    ("PRELU", 46, &[]),
    ("QUANT_DTYPE_CAST", 52, &[("SRC_T", 72, I64), ("DST_T", 73, I64)]),
    ("REDUCE_MAX", 99, &[("KEEP_DIMS", 151, Bool)]),
    ("REDUCE_MEAN", 42, &[("KEEP_DIMS", 60, Bool)]),
    ("REDUCE_MIN", 100, &[("KEEP_DIMS", 154, Bool)]),
    ("REDUCE_SUM", 101, &[("KEEP_DIMS", 157, Bool)]),
    ("RELU", 47, &[]),
    ("RELU6", 48, &[]),
    ("RESHAPE", 45, &[]),
    (
        "RESIZE_BILINEAR",
        43,
        &[("NEW_HEIGHT", 61, I64), ("NEW_WIDTH", 62, I64), ("COORDINATE_TRANSFORM_MODE", 64, I8)],
    ),
    ("RSQRT", 44, &[]),
    ("SIGMOID", 28, &[]),
    ("SIN", 86, &[]),
    ("SOFTMAX", 30, &[("AXIS", 46, I64)]),
    ("SQRT", 33, &[]),
    ("STRIDED_SLICE", 37, &[]),
    ("SUB", 38, &[]),
    ("TANH", 39, &[]),
    ("TILE", 40, &[("DIMS", 128, I64)]),
    ("TRANSPOSE", 41, &[]),
    ("WHERE", 87, &[]),
];

/// 0 if NNRt has no such type.
pub fn data_type(dtype: DType) -> i32 {
    (1..).zip(DATA_TYPES).find(|(_, other)| *other == dtype).map_or(0, |(code, _)| code)
}

pub fn dtype(data_type: i32) -> Option<DType> {
    (1..).zip(DATA_TYPES).find(|(code, _)| *code == data_type).map(|(_, dtype)| dtype)
}

pub fn named(name: &str) -> (i32, &'static [Parameter]) {
    let row = OPERATIONS.iter().find(|row| row.0 == name).expect("it is in the table");
    (row.1, row.2)
}

pub fn name(code: i32) -> &'static str {
    OPERATIONS.iter().find(|row| row.1 == code).map_or("unknown", |row| row.0)
}
