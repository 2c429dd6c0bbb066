//! Holds our declarations against what was measured from Android's headers.

use std::mem::offset_of;

use super::*;
use crate::backends::measured::{measured, plain_type};
use crate::formats::nnapi::codes;

#[test]
fn functions_match_the_headers() {
    let Some(abi) = measured("nnapi_abi") else { return };
    for (name, arguments, is_optional) in DECLARED {
        let theirs = &abi["functions"][name];
        let types = theirs["params"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| plain_type(it["type"].as_str().unwrap()));
        assert!(types.eq(arguments.iter().map(|it| plain_type(it))), "{name}");
        assert_eq!(*is_optional, theirs["api_level"].as_i64().unwrap() > LEVEL_3, "{name}");
    }
}

#[test]
#[cfg(target_pointer_width = "64")]
fn structs_match_the_headers() {
    let Some(abi) = measured("nnapi_abi") else { return };
    let layout = |name: &str| abi["structs"][format!("ANeuralNetworks{name}")]["64bit"].clone();
    let (operand, scales) = (layout("OperandType"), layout("SymmPerChannelQuantParams"));
    assert_eq!(operand["size"], size_of::<OperandType>());
    assert_eq!(operand["offsets"]["dimensions"], offset_of!(OperandType, dimensions));
    assert_eq!(operand["offsets"]["scale"], offset_of!(OperandType, scale));
    assert_eq!(operand["offsets"]["zeroPoint"], offset_of!(OperandType, zero_point));
    assert_eq!(scales["size"], size_of::<ChannelScales>());
    assert_eq!(scales["offsets"]["scaleCount"], offset_of!(ChannelScales, count));
}

#[test]
fn codes_match_the_headers() {
    let Some(abi) = measured("nnapi_abi") else { return };
    let code =
        |kind: &str, name: &str| abi["enums"][kind][format!("ANEURALNETWORKS_{name}")].as_i64();
    for (name, theirs) in abi["enums"]["OperationCode"].as_object().unwrap() {
        assert_eq!(
            codes::operation_name(theirs.as_i64().unwrap() as i32),
            name.strip_prefix("ANEURALNETWORKS_")
        );
    }
    for (ours, name) in (0..).zip(RESULTS) {
        assert_eq!(code("ResultCode", name), Some(ours));
    }
    for (kind, name, ours) in [
        ("FeatureLevelCode", "FEATURE_LEVEL_3", LEVEL_3),
        ("FeatureLevelCode", "FEATURE_LEVEL_6", LEVEL_6),
        ("DeviceTypeCode", "DEVICE_CPU", DEVICE_CPU.into()),
        ("DeviceTypeCode", "DEVICE_GPU", DEVICE_GPU.into()),
        ("DeviceTypeCode", "DEVICE_ACCELERATOR", DEVICE_ACCELERATOR.into()),
        ("PreferenceCode", "PREFER_LOW_POWER", PREFER_LOW_POWER.into()),
        ("PreferenceCode", "PREFER_FAST_SINGLE_ANSWER", PREFER_FAST_SINGLE_ANSWER.into()),
        ("PreferenceCode", "PREFER_SUSTAINED_SPEED", PREFER_SUSTAINED_SPEED.into()),
    ] {
        assert_eq!(code(kind, name), Some(ours), "{name}");
    }
}
