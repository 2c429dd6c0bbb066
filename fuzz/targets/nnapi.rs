//! A blob of PyTorch's is read, translated, cut and written as ONNX for the CPU.

#![no_main]

use bytes::Bytes;
use npuasync::error::Result;
use npuasync::formats::{nnapi, onnx};
use npuasync::plan::sample;

libfuzzer_sys::fuzz_target!(|data: &[u8]| drop(read(Bytes::copy_from_slice(data))));

fn read(blob: Bytes) -> Result<()> {
    let parts = nnapi::Parts {
        buffers: vec![blob.clone()],
        channels_last: [vec![blob.len() % 8], vec![blob.len() % 12]],
        blob,
        ..Default::default()
    };
    let model = nnapi::Model::unseal(&parts.assemble()?.seal().into())?;
    let inputs = model.specs(&model.inputs);
    let program = model.program(&sample::guess(&inputs, &vec![None; inputs.len()]))?;
    model.extract(&program, &program.inputs, &program.outputs);
    if let Ok(graph) = program.graph() {
        onnx::write(&graph).ok();
    }
    Ok(())
}
