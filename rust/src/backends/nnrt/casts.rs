//! Tries a device's casts on known numbers. Their types reach the driver as numbers that NNRt does
//! not translate, and where no CPU engine is installed nothing else would notice a misreading.

use super::Nnrt;
use super::executable::Compiled;
use super::writer::Writer;
use crate::backends::{Executable, Load};
use crate::error::{Error, Result};
use crate::graph::{Builder, Port, Term, Value};
use crate::tensor::{DType, Quantization};

const NUMBERS: [f64; 4] = [-3.0, 0.0, 1.0, 40.0];

/// Whether floats survive the way through int8, or else through int32.
pub fn are_right(device: &Nnrt, is_quantized: bool) -> Result<bool> {
    let (builder, floats) =
        (Builder::default(), Value::constant(DType::F32, &[1, 1, 1, 4], NUMBERS));
    let quantization = is_quantized.then(|| Quantization::whole(0.5, 120));
    let stored = Value {
        quantization,
        ..Value::plain(if is_quantized { DType::U8 } else { DType::I32 }, &[])
    };
    let x = builder.add(floats.shaped(&floats.shape));
    let port = |name: &str, term: Term| vec![Port { name: name.into(), id: term.id }];
    let (inputs, outputs) = (port("x", x), port("y", x.convert(&stored).convert(&floats)));
    let graph = builder.finish(inputs, outputs);
    let model = Writer::whole(&graph, &graph).map_err(|(_, reason)| Error::Unsupported(reason))?;
    let (compiled, given) = (
        Compiled::new(device.driver, device.build(&model, None)?, &model)?,
        floats.tensor().expect("it is a constant"),
    );
    Ok(compiled.execute(&[given], Load::ALONE)?[0].view().bytes == given.bytes)
}
