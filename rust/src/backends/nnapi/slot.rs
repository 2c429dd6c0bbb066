//! What one run at a time needs: memory for its inputs and outputs, an execution and a burst.

use super::call;
use super::handles::Compilation;
use super::memory::{self, Place, Preference};
use crate::backends::library::Owned;
use crate::error::Result;
use crate::formats::nnapi::Operand;
use crate::tensor::{DType, Memory, Region, Registry, Shape};

/// For an output whose size is known only after a run.
const FIRST_GUESS: usize = 4096;

/// A reusable execution stays bound to the slot's own buffers.
pub struct Slot {
    pub execution: Option<Owned>,
    pub burst: Option<Owned>,
    pub inputs: Vec<Buffer>,
    pub outputs: Vec<Buffer>,
}

pub struct Buffer {
    pub dtype: DType,
    /// `None` if it is known only in a run.
    pub shape: Option<Shape>,
    pub memory: Memory,
    /// `None` for plain memory.
    pub place: Option<Place>,
    pub padding: usize,
}

// SAFETY: the handles of its places are only passed to NNAPI.
unsafe impl Send for Slot {}

impl Slot {
    pub fn new(compilation: &Compilation, memories: &Registry<Owned>) -> Result<Box<Self>> {
        let (api, source) = (compilation.model.driver.api, &compilation.model.source);
        let (mut layout, mut size) = (Vec::new(), 0usize);
        for (is_output, ports) in [(false, &source.inputs), (true, &source.outputs)] {
            for (index, operand) in (0..).zip(ports.iter().map(|port| source.operand(port.operand)))
            {
                let Preference { alignment, padding } = compilation.preference(is_output, index);
                let start = size.next_multiple_of(alignment);
                size = start + operand.byte_len().unwrap_or(0).next_multiple_of(padding);
                layout.push((operand, start, padding));
            }
        }
        // All in one memory object, so that a slot takes one descriptor.
        let arena = Region::shared(size)?;
        let whole = memory::place(api, memories, &arena);
        let buffer = |(operand, start, padding): (&Operand, usize, usize)| {
            let (memory, place) = match operand.byte_len().filter(|&len| len > 0) {
                Some(len) => (
                    // SAFETY: this part of the arena is the buffer's alone.
                    unsafe { Memory::adopt(arena.start.add(start), len, Box::new(arena.clone())) },
                    whole.map(|it| Place { offset: start, room: it.room - start, ..it }),
                ),
                None => (Memory::allocate(operand.byte_len().unwrap_or(FIRST_GUESS))?, None),
            };
            Ok(Buffer { dtype: operand.dtype(), shape: operand.shape(), memory, place, padding })
        };
        let mut inputs: Vec<Buffer> = layout.into_iter().map(buffer).collect::<Result<_>>()?;
        // SAFETY: the compilation outlives its slots. Without a burst, runs are only slower.
        let burst = unsafe {
            Owned::create(api.Burst_free, |made| {
                call!(api, Burst_create(compilation.handle.raw, made))
            })
        };
        Ok(Box::new(Self {
            execution: None,
            burst: burst.ok(),
            outputs: inputs.split_off(source.inputs.len()),
            inputs,
        }))
    }
}
