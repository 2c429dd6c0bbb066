//! A TFLite file is read, rewritten for LiteRT, translated and cut.

#![no_main]

use bytes::Bytes;
use npuasync::error::Result;
use npuasync::formats::tflite::Model;

libfuzzer_sys::fuzz_target!(|data: &[u8]| drop(read(&Bytes::copy_from_slice(data))));

fn read(bytes: &Bytes) -> Result<()> {
    let model = Model::parse(bytes, None)?;
    model.labels()?;
    model.has_varying_sizes()?;
    model.rewrite()?;
    let shapes: Vec<_> = model.interface.inputs.iter().map(|it| it.initial_shape.clone()).collect();
    let program = model.program(&shapes, |_| Ok(Default::default()))?;
    model.extract(&program, &program.inputs, &program.outputs).map(drop)
}
