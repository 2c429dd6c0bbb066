//! All that is done to an ONNX file before ONNX Runtime has checked it.

#![no_main]

use std::io::Cursor;

use bytes::Bytes;
use npuasync::error::Result;
use npuasync::formats::onnx::{Model, Outline, Stage};

libfuzzer_sys::fuzz_target!(|data: &[u8]| drop(read(data)));

fn read(data: &[u8]) -> Result<()> {
    Outline::read(Cursor::new(data), data.len() as u64)?;
    let mut model = Model::parse(Bytes::copy_from_slice(data))?;
    let inputs: Vec<_> =
        model.input_names()?.into_iter().filter_map(|name| model.declared(name)).collect();
    let bulk = model.take_bulk()?;
    model.restore_bulk(bulk);
    Model::parse(model.pinned(&inputs).into()).expect("it reads what it wrote");
    for stage in model.stages()? {
        if let Stage::Cpu(nodes) = stage {
            model.extract(&inputs, &nodes.outputs)?;
        }
    }
    Ok(())
}
