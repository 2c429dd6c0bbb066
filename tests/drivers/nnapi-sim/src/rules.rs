//! What NNAPI's specification says of each operation's operands.

use npuasync::formats::nnapi::{Model, Operand, Operation, codes};

/// A letter for each operand type, in the order of their numbers.
const LETTERS: &[u8] = b"fiuFIQbWHBhCVSZ";

/// Operations, the types that `T` may be, and their inputs, `>` and outputs. What follows a `|`
/// may be left out. `s` is a float as wide as `T`, `K` a filter, `J` a bias, and `P` a filler.
const SIGNATURES: [(&str, &str, &str); 40] = [
    ("ABS NEG", "FHI", "T>T"),
    ("EXP FLOOR LOG SIN SQRT RSQRT", "FH", "T>T"),
    ("LOGISTIC TANH HARD_SWISH RELU RELU1 RELU6", "FHQZ", "T>T"),
    ("ELU", "FH", "Ts>T"),
    ("LOGICAL_NOT", "B", "T>T"),
    ("LOGICAL_AND LOGICAL_OR", "B", "TT>T"),
    ("ADD SUB MUL", "FHIQZ", "TTi>T"),
    ("DIV", "FHI", "TTi>T"),
    ("POW", "FH", "TT>T"),
    ("PRELU", "FHQZ", "TT>T"),
    ("MINIMUM MAXIMUM", "FHIQZ", "TT>T"),
    ("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", "BFHIQZ", "TT>B"),
    ("SELECT", "FHIQZ", "BTT>T"),
    ("CAST", "FHIQ", "T>F T>H T>I T>Q B>B V>V W>W Z>Z S>S"),
    ("QUANTIZE", "FH", "T>Q T>Z"),
    ("DEQUANTIZE", "QZSC", "T>F T>H"),
    ("CONV_2D", "FHQZ", "TKJiiii|b|ii>T TKJiiiiiii|b|ii>T"),
    ("DEPTHWISE_CONV_2D", "FHQZ", "TKJiiiii|b|ii>T TKJiiiiiiii|b|ii>T"),
    ("GROUPED_CONV_2D", "FHQZ", "TKJiiiiib>T TKJiiiiiiiib>T"),
    ("TRANSPOSE_CONV_2D", "FHQZ", "TKJIiiiib>T TKJiiiiiiib>T"),
    ("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D", "FHQZ", "Tiiiiii|b>T Tiiiiiiiii|b>T"),
    ("FULLY_CONNECTED", "FHQZ", "TTJi>T"),
    ("BATCH_MATMUL", "FHIZ", "TTbb>T"),
    ("SOFTMAX", "FHQZ", "Ts|i>T"),
    ("LOG_SOFTMAX", "FH", "Tsi>T"),
    ("MEAN", "FHQZ", "TIi>T"),
    ("REDUCE_SUM REDUCE_PROD", "FH", "TIb>T"),
    ("REDUCE_MIN REDUCE_MAX", "FHQZ", "TIb>T"),
    ("REDUCE_ALL REDUCE_ANY", "B", "TIb>T"),
    ("ARGMIN ARGMAX", "FHIQZ", "Ti>I"),
    ("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", "FHQZ", "Tii|b|b|b>T Tss|b|b|b>T"),
    ("RESHAPE TILE", "FHIQZ", "TI>T"),
    ("TRANSPOSE SQUEEZE PAD", "FHQZ", "TI>T"),
    ("PAD_V2", "FHQZ", "TIP>T"),
    ("EXPAND_DIMS", "FHIQZ", "Ti>T"),
    ("CONCATENATION", "FHQZ", "Ti>T"),
    ("SLICE", "FHIQZ", "TII>T"),
    ("STRIDED_SLICE", "FHQZ", "TIIIiii>T"),
    ("GATHER", "FHIQZ", "TiI>T"),
    ("DEPTH_TO_SPACE SPACE_TO_DEPTH", "FHQZ", "Ti|b>T"),
];

const UP_TO_RANK_4: &str = "ADD SUB MUL DIV RELU RELU1 RELU6 LOGISTIC TANH FLOOR SOFTMAX FULLY_CONNECTED BATCH_MATMUL MEAN \
    REDUCE_SUM REDUCE_MIN REDUCE_MAX RESHAPE TRANSPOSE PAD PAD_V2 CONCATENATION STRIDED_SLICE DEQUANTIZE";
const KEEPING_SCALES: &str = "RELU RELU1 RELU6 AVERAGE_POOL_2D MAX_POOL_2D MEAN REDUCE_MIN REDUCE_MAX RESIZE_BILINEAR \
    RESIZE_NEAREST_NEIGHBOR RESHAPE TRANSPOSE PAD PAD_V2 STRIDED_SLICE TILE GATHER DEPTH_TO_SPACE SPACE_TO_DEPTH";

fn is_among(operation: &Operation, names: &str) -> bool {
    names.split(' ').any(|name| name == operation.name())
}

fn letters(model: &Model, operands: &[u32]) -> Vec<u8> {
    operands.iter().map(|&operand| LETTERS[model.operand(operand).code as usize]).collect()
}

/// An operation that is not listed takes anything.
pub fn fits_signature(model: &Model, operation: &Operation) -> bool {
    let Some((_, types, forms)) = SIGNATURES.iter().find(|(names, ..)| is_among(operation, names))
    else {
        return true;
    };
    let (mut inputs, outputs) =
        (letters(model, &operation.inputs), letters(model, &operation.outputs));
    if operation.name() == "CONCATENATION" {
        inputs.dedup();
    }
    let given = [&inputs[..], b">", &outputs].concat();
    let fits = |main: u8, form: &str| {
        let is_quantized = b"QZ".contains(&main);
        let matches = |(wanted, &given): (u8, &u8)| match wanted {
            b'K' if is_quantized && given == b'C' => true,
            b'J' if is_quantized => given == b'I',
            b'P' if is_quantized => given == b'i',
            b'T' | b'K' | b'J' => given == main,
            b's' | b'P' => given == if main == b'H' { b'h' } else { b'f' },
            _ => given == wanted,
        };
        let (reads, makes) = form.split_once('>').unwrap();
        let parts: Vec<&str> = reads.split('|').collect();
        let mut spellings =
            (1..=parts.len()).map(|count| format!("{}>{makes}", parts[..count].concat()));
        spellings
            .any(|wanted| wanted.len() == given.len() && wanted.bytes().zip(&given).all(matches))
    };
    types.bytes().any(|main| forms.split(' ').any(|form| fits(main, form)))
}

/// The feature level that a device needs for it, from level 3 on.
pub fn first_level(model: &Model, operation: &Operation) -> i64 {
    let types = letters(model, &[&operation.inputs[..], &operation.outputs].concat());
    match operation.name() {
        "MIRROR_PAD" | "REVERSE" => 1_000_007,
        "BATCH_MATMUL" | "PACK" => 1_000_006,
        "RESHAPE" if types[0] == b'I' => 1_000_006,
        "ELU" | "HARD_SWISH" | "FILL" | "RANK" => 30,
        "ADD" | "SUB" | "MUL" | "DIV" | "ABS" if types[0] == b'I' => 30,
        "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" if operation.inputs.len() > 4 => 30,
        _ if types.contains(&b'Z') => 30,
        _ => 29,
    }
}

/// The error continues the operation's name.
pub fn check_operands(model: &Model, operation: &Operation) -> Result<(), &'static str> {
    let inputs: Vec<&Operand> = operation.inputs.iter().map(|&it| model.operand(it)).collect();
    let (input, output) = (inputs[0], model.operand(operation.outputs[0]));
    let require = |holds: bool, rule| holds.then_some(()).ok_or(rule);
    let int = |slot: usize| inputs[slot].value().scalar().unwrap_or_default() as u32;
    require(
        !is_among(operation, UP_TO_RANK_4) || input.dims.len().max(output.dims.len()) <= 4,
        "has at most 4 axes",
    )?;
    if is_among(operation, "ADD SUB MUL DIV") && input.code == codes::TENSOR_INT32 {
        require(int(2) == 0, "has no activation on integers")?;
    }
    let has_pads =
        inputs.iter().skip(3).take_while(|operand| operand.code == codes::INT32).count() >= 7;
    if is_among(operation, "CONV_2D DEPTHWISE_CONV_2D")
        && has_pads
        && inputs.len() <= 12
        && inputs[1].shape().is_some()
    {
        require(
            int(3).max(int(4)) < inputs[1].dims[2] && int(5).max(int(6)) < inputs[1].dims[1],
            "has pads narrower than its filter",
        )?;
    }
    let middle = match input.code {
        codes::TENSOR_QUANT8_ASYMM => 128,
        codes::TENSOR_QUANT8_ASYMM_SIGNED => 0,
        _ => return Ok(()),
    };
    let stored = (output.scale, output.zero_point);
    match operation.name() {
        "SOFTMAX" | "LOGISTIC" => {
            require(stored == (1.0 / 256.0, middle - 128), "has the output scale 1/256")
        }
        "TANH" | "L2_NORMALIZATION" => {
            require(stored == (1.0 / 128.0, middle), "has the output scale 1/128")
        }
        "MUL" => require(
            output.scale > input.scale * inputs[1].scale,
            "has an output scale above the inputs' product",
        ),
        name if name.ends_with("CONV_2D") || name == "FULLY_CONNECTED" => {
            let (product, channels) =
                (input.scale * inputs[1].scale, if name.starts_with("DEPTHWISE") { 3 } else { 0 });
            require(
                inputs[1].channel_scales.is_empty() || inputs[1].channel_axis == channels,
                "has scales for its output channels",
            )?;
            require(
                (inputs[2].scale - product).abs() <= 1e-6 * product && inputs[2].zero_point == 0,
                "has the product of the scales in its bias",
            )
        }
        _ => require(
            !is_among(operation, KEEPING_SCALES) || stored == (input.scale, input.zero_point),
            "keeps its input's scale",
        ),
    }
}
