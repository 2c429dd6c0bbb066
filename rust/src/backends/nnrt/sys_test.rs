//! Holds our declarations against what was measured from OpenHarmony's headers and builders.

use super::*;
use crate::backends::measured::{measured, plain_type};
use crate::backends::nnrt::codes;

#[test]
fn functions_match_the_headers() {
    let Some(abi) = measured("nnrt_abi") else { return };
    for (name, arguments, _) in DECLARED {
        let theirs = abi["functions"][name]["params"].as_array().unwrap();
        let types = theirs.iter().map(|it| plain_type(it["type"].as_str().unwrap()));
        assert!(types.eq(arguments.iter().map(|it| plain_type(it))), "{name}");
    }
    let layout = &abi["structs"]["OH_NN_UInt32Array"]
        [if size_of::<usize>() == 8 { "lp64" } else { "ilp32" }];
    assert_eq!(layout["size"], size_of::<Indices>());
    assert_eq!(layout["offsets"]["size"], std::mem::offset_of!(Indices, size));
}

#[test]
fn codes_match_the_headers() {
    let Some(abi) = measured("nnrt_abi") else { return };
    let code = |kind: &str, name: &str| {
        &abi["enums"][format!("OH_NN_{kind}")]["values"][format!("OH_NN_{name}")]
    };
    for (ours, name) in (0..).zip(RESULTS) {
        assert_eq!(code("ReturnCode", name), ours);
    }
    for (kind, name, ours) in [
        ("DeviceType", "CPU", DEVICE_CPU),
        ("DeviceType", "GPU", DEVICE_GPU),
        ("DeviceType", "ACCELERATOR", DEVICE_ACCELERATOR),
        ("PerformanceMode", "PERFORMANCE_LOW", PERFORMANCE_LOW),
        ("PerformanceMode", "PERFORMANCE_HIGH", PERFORMANCE_HIGH),
        ("PerformanceMode", "PERFORMANCE_EXTREME", PERFORMANCE_EXTREME),
    ] {
        assert_eq!(code(kind, name), ours, "{name}");
    }
    for (ours, dtype) in (1..).zip(codes::DATA_TYPES) {
        assert_eq!(code("DataType", &dtype.name().to_uppercase()), ours);
    }
}

#[test]
fn operations_match_the_builders() {
    let Some(builders) = measured("nnrt_ops") else { return };
    assert_eq!(builders["hdi_data_types"]["INT8"], codes::DRIVER_INT8);
    assert_eq!(builders["hdi_data_types"]["FLOAT32"], codes::DRIVER_FLOAT32);
    for (name, code, parameters) in codes::OPERATIONS {
        let theirs = &builders["ops"][format!("OH_NN_OPS_{name}")];
        assert_eq!(theirs["value"], *code, "{name}");
        for (suffix, kind, dtype) in *parameters {
            let theirs = &theirs["params"][format!("OH_NN_{name}_{suffix}")];
            assert_eq!(theirs["value"], *kind, "{name} {suffix}");
            assert_eq!(
                theirs["dtype"],
                format!("OH_NN_{}", dtype.name().to_uppercase()),
                "{name} {suffix}"
            );
        }
    }
}
