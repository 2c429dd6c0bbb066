//! Holds our declarations against layouts measured from Qualcomm's headers.

use std::mem::offset_of;

use super::*;
use crate::backends::measured::measured;
use crate::backends::qnn::names::{chip_name, error_name};

/// Compares fields of a Rust struct with members of a C struct that starts `base` bytes into it.
macro_rules! same_layout {
    ($abi:ident, $ours:ty, $theirs:literal + $base:expr; $($($field:ident).+ = $member:literal),+) => {
        $(assert_eq!(
            $abi["structs"][$theirs]["fields"][$member]["offset"],
            offset_of!($ours, $($field).+) - $base,
            "{}.{}", $theirs, $member
        );)+
    };
}

#[test]
fn structs_match_the_headers() {
    let Some(abi) = measured("qnn_abi") else { return };
    same_layout!(abi, Provider, "QnnInterface_t" + 0;
        backend_id = "backendId", core_version = "apiVersion", functions = "v2_32");
    same_layout!(abi, SystemProvider, "QnnSystemInterface_t" + 0;
        version = "systemApiVersion", functions = "v1_7");
    same_layout!(abi, ProfileEvent, "QnnProfile_EventData_t" + 0;
        kind = "type", unit = "unit", value = "value", name = "identifier");
    same_layout!(abi, Config, "QnnDevice_Config_t" + 0; custom = "customConfig");
    same_layout!(abi, HtpDeviceConfig, "QnnHtpDevice_CustomConfig_t" + 0; soc_model = "socModel");
    same_layout!(abi, PlatformInfo, "QnnDevice_PlatformInfo_t" + 0; body = "v1");
    same_layout!(abi, Platform, "QnnDevice_PlatformInfoV1_t" + 0; devices = "hwDevices");
    same_layout!(abi, HardwareDevice, "QnnDevice_HardwareDeviceInfoV1_t" + 0;
        extension = "deviceInfoExtension");
    same_layout!(abi, HtpDeviceInfo, "QnnHtpDevice_OnChipDeviceInfoExtension_t" + 8;
        soc_model = "socModel", architecture = "arch");
    same_layout!(abi, BinaryV1, "QnnSystemContext_BinaryInfoV1_t" + 0;
        header.build_id = "buildId", header.soc_version = "socVersion",
        contents.graph_count = "numGraphs", contents.graphs = "graphs");
    same_layout!(abi, BinaryV2, "QnnSystemContext_BinaryInfoV2_t" + 0;
        v1.contents.graphs = "graphs", platform = "platformInfo");
    same_layout!(abi, BinaryV3, "QnnSystemContext_BinaryInfoV3_t" + 0;
        header.build_id = "buildId", contents.graph_count = "numGraphs",
        contents.graphs = "graphs", platform = "platformInfo",
        metadata_size = "contextMetadataSize", metadata = "contextMetadata",
        soc_model = "socModel");
    same_layout!(abi, GraphInfo, "QnnSystemContext_GraphInfoV3_t" + 0;
        input_count = "numGraphInputs", inputs = "graphInputs",
        output_count = "numGraphOutputs", outputs = "graphOutputs");
    same_layout!(abi, Tensor, "Qnn_TensorV2_t" + 8;
        id = "id", name = "name", tensor_type = "type", data_format = "dataFormat",
        data_type = "dataType", quantization = "quantizeParams", rank = "rank",
        dimensions = "dimensions", memory_type = "memType", data = "clientBuf",
        dynamic_dimensions = "isDynamicDimensions");
    same_layout!(abi, AxisScaleOffset, "Qnn_AxisScaleOffset_t" + 0;
        count = "numScaleOffsets", pairs = "scaleOffset");
    same_layout!(abi, NarrowScaleOffset, "Qnn_BwScaleOffset_t" + 0;
        pair.scale = "scale", pair.offset = "offset");
    same_layout!(abi, NarrowAxisScaleOffset, "Qnn_BwAxisScaleOffset_t" + 0;
        axis = "axis", count = "numElements", scales = "scales", offsets = "offsets");
    same_layout!(abi, Operation, "Qnn_OpConfigV1_t" + 0;
        package = "packageName", type_name = "typeName", parameter_count = "numOfParams",
        parameters = "params", input_count = "numOfInputs", inputs = "inputTensors",
        output_count = "numOfOutputs", outputs = "outputTensors");
    same_layout!(abi, Parameter, "Qnn_Param_t" + 0; name = "name", value = "tensorParam");
    same_layout!(abi, Scalar, "Qnn_Scalar_t" + 0; bits = "uint64Value");
    same_layout!(abi, HtpContextConfig, "QnnHtpContext_CustomConfig_t" + 0;
        value = "weightSharingEnabled");
    same_layout!(abi, Infrastructure, "QnnHtpDevice_PerfInfrastructure_t" + 8;
        createPowerConfigId = "createPowerConfigId", destroyPowerConfigId = "destroyPowerConfigId",
        setPowerConfig = "setPowerConfig");
    same_layout!(abi, PowerConfig, "QnnHtpPerfInfrastructure_DcvsV3_t" + 4;
        id = "contextId", scaling = "setDcvsEnable", mode = "powerMode",
        sleep_latency = "setSleepLatency", sleep_disabled = "setSleepDisable",
        bus = "setBusParams", core = "setCoreParams");
    same_layout!(abi, MemoryDescriptor, "Qnn_MemDescriptor_t" + 0;
        data_type = "dataType", memory_type = "memType", custom = "customInfo");
    same_layout!(abi, HtpMemory, "QnnMemHtp_Descriptor_t" + 0; size = "size", fd = "sharedBufferConfig");
    same_layout!(abi, HtpMemory, "QnnHtpMem_SharedBufferConfig_t" + 16; offset = "offset");
    for (name, size) in [
        ("Qnn_MemDescriptor_t", size_of::<MemoryDescriptor>()),
        ("QnnMemHtp_Descriptor_t", size_of::<HtpMemory>()),
        ("Qnn_OpConfig_t", size_of::<OpConfig>()),
        ("Qnn_Param_t", size_of::<Parameter>()),
        ("QnnHtpContext_CustomConfig_t", size_of::<HtpContextConfig>()),
        ("QnnHtpPerfInfrastructure_PowerConfig_t", size_of::<PowerConfig>()),
        ("Qnn_Tensor_t", size_of::<Tensor>()),
        ("QnnSystemContext_GraphInfo_t", size_of::<Versioned<GraphInfo>>()),
        ("QnnDevice_HardwareDeviceInfo_t", size_of::<Versioned<HardwareDevice>>()),
        ("QnnHtpDevice_CustomConfig_t", size_of::<HtpDeviceConfig>()),
    ] {
        assert_eq!(abi["structs"][name]["size"], size, "{name}");
    }
}

#[test]
fn function_slots_match_the_headers() {
    let Some(abi) = measured("qnn_abi") else { return };
    macro_rules! same_slots {
        ($ours:ty, $theirs:literal; $($name:ident),+) => {
            $(assert_eq!(abi["function_tables"][$theirs][stringify!($name)], offset_of!($ours, $name) / 8);)+
        };
    }
    same_slots!(Functions, "QnnInterface"; backendCreate, backendGetBuildId, backendFree,
        contextCreateFromBinary, contextFree, graphRetrieve, graphExecute, logCreate, logFree,
        deviceGetPlatformInfo, deviceFreePlatformInfo, deviceCreate, deviceFree,
        deviceGetInfrastructure, backendValidateOpConfig, contextCreate, contextGetBinarySize,
        contextGetBinary, graphCreate, graphAddNode, graphFinalize, tensorCreateGraphTensor,
        memRegister, memDeRegister, profileCreate, profileGetEvents, profileGetSubEvents,
        profileGetEventData, profileFree);
    same_slots!(SystemFunctions, "QnnSystemInterface"; systemContextCreate,
        systemContextGetBinaryInfo, systemContextFree);
}

#[test]
fn constants_match_the_headers() {
    let Some(abi) = measured("qnn_abi") else { return };
    let members = |name: &str| {
        let members = abi["enums"][name].as_object().unwrap();
        members
            .iter()
            .map(|(name, value)| (name.clone(), value.as_u64().unwrap() as u32))
            .collect::<Vec<_>>()
    };
    for (name, value) in members("Qnn_DataType_t") {
        let numpy_name = (name.trim_start_matches("QNN_DATATYPE_").to_lowercase())
            .replace("sfixed_point", "int")
            .replace("ufixed_point", "uint")
            .replace("bool_8", "bool")
            .replace('_', "");
        assert_eq!(
            dtype_of(value),
            DType::all().find(|dtype| dtype.name() == numpy_name),
            "{name}"
        );
        assert_eq!(is_fixed_point(value), name.contains("FIXED_POINT"), "{name}");
        if let Some(dtype) = dtype_of(value) {
            assert_eq!(data_type_of(dtype, is_fixed_point(value)), value, "{name}");
        }
    }
    for (name, value) in
        members("Qnn_SocModel_t").into_iter().filter(|row| (30..88).contains(&row.1))
    {
        assert_eq!(chip_name(value), name.strip_prefix("QNN_SOC_MODEL_"));
    }
    for (table, code) in [("QnnCommon_Error_t", DEVICE_LOST[0]), ("QnnGraph_Error_t", 6004)] {
        assert_eq!(abi["enums"][table][error_name(code)], code);
    }
}
