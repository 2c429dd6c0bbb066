//! The system interface, which can describe a binary as older SDKs do.

use driver_control::numbers;

use crate::{Pointer, Provider, Status, count_handle, intercept, member, real_backend};

const HEADER_WORDS: usize = 4;
const SLOTS: usize = 16;
const GRAPH_INFO_BYTES: usize = 88;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn QnnSystemInterface_getProviders(
    list: *mut *const *const usize,
    count: *mut u32,
) -> Status {
    let library = real_backend().with_file_name("libQnnSystem.so");
    let provider =
        Provider::copy(&library, "QnnSystemInterface_getProviders", HEADER_WORDS + SLOTS);
    intercept!(provider[HEADER_WORDS] = systemContextCreate(out: Pointer)
        |forward| count_handle("system", 1, forward()));
    intercept!(provider[HEADER_WORDS + 1] = systemContextGetBinaryInfo(
        context: Pointer, binary: Pointer, size: u64, info: *mut Pointer, info_size: Pointer
    ) |forward| {
        let status = forward();
        if status == 0 {
            *info = restate(*info);
        }
        status
    });
    intercept!(provider[HEADER_WORDS + 3] = systemContextFree(context: Pointer)
        |forward| count_handle("system", -1, forward()));
    // SAFETY: by the contract of `getProviders`.
    unsafe { provider.offer(list, count) }
}

/// Version 3 info as `info_version` and `per_axis` ask for it. The copies are leaked.
unsafe fn restate(v3: Pointer) -> Pointer {
    let version = numbers().get("info_version") as u32;
    let encoding = numbers().get("per_axis") as u32;
    if version == 0 {
        return v3;
    }
    // SAFETY: every offset lies within the struct that the comment beside it names.
    unsafe {
        let (graph_count, graphs) = (*member::<u32>(v3, 8 + 88), *member::<Pointer>(v3, 8 + 96));
        let graphs = duplicate(graphs, graph_count as usize * GRAPH_INFO_BYTES);
        for index in 0..graph_count as usize {
            let graph: Pointer = member(graphs, index * GRAPH_INFO_BYTES);
            *member(graph, 0) = version;
            // QnnSystemContext_GraphInfoV1_t ends at 40 bytes and V2 at 56.
            let end = if version == 1 { 40 } else { 56 };
            member::<u8>(graph, 8 + end).write_bytes(0xAA, GRAPH_INFO_BYTES - 8 - end);
            if encoding != 0 {
                let inputs = member::<Pointer>(graph, 8 + 16);
                *inputs = duplicate(*inputs, 144 * *member::<u32>(graph, 8 + 8) as usize);
                quantize_per_axis(*inputs, encoding);
            }
        }
        // QnnSystemContext_BinaryInfoV1_t and V2, which share V3's first 48 bytes.
        let info = duplicate(v3, 144);
        member::<u8>(info, 8 + 48).write_bytes(0, 144 - 8 - 48);
        *member(info, 0) = version;
        *member(info, 8 + 112) = graph_count;
        *member(info, 8 + 120) = graphs;
        *member(info, 8 + 128) = if version == 1 { usize::MAX } else { *member(v3, 8 + 104) };
        info
    }
}

/// Along axis 1: scales 0.5 and 0.25, offsets -1 and -2.
unsafe fn quantize_per_axis(tensor: Pointer, encoding: u32) {
    static SCALES: [f32; 2] = [0.5, 0.25];
    static OFFSETS: [i32; 2] = [-1, -2];
    static PAIRS: [u32; 4] =
        [SCALES[0].to_bits(), OFFSETS[0] as u32, SCALES[1].to_bits(), OFFSETS[1] as u32];
    let parameters: Pointer = member(tensor, 8 + 32);
    // SAFETY: Qnn_QuantizeParams_t, with Qnn_AxisScaleOffset_t or Qnn_BwAxisScaleOffset_t at 8.
    unsafe {
        *member(parameters, 4) = encoding;
        if encoding == 1 {
            *member(parameters, 8) = [1u32, 2];
            *member(parameters, 16) = PAIRS.as_ptr();
        } else {
            *member(parameters, 8) = [8u32, 1, 2];
            *member(parameters, 24) = SCALES.as_ptr();
            *member(parameters, 32) = OFFSETS.as_ptr();
        }
    }
}

unsafe fn duplicate(source: Pointer, bytes: usize) -> Pointer {
    // SAFETY: the caller's `source` holds `bytes` bytes, aligned to 8.
    let words = unsafe { std::slice::from_raw_parts(source.cast::<u64>(), bytes / 8) };
    words.to_vec().leak().as_mut_ptr().cast()
}
