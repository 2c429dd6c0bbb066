//! What a context binary holds, read by `libQnnSystem` and copied out of its memory.

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};

use super::driver::Chip;
use super::{BACKEND, Unit, call, providers, sys};
use crate::backends::Location;
use crate::backends::library::{Library, Started, c_slice, c_text};
use crate::error::{Error, Result};
use crate::formats::not_numeric;
use crate::tensor::{Quantization, Shape, TensorSpec, byte_len};

pub struct System(&'static sys::SystemFunctions);

// SAFETY: the table is constant, and each call has a context of its own.
unsafe impl Sync for System {}

pub struct BinaryInfo {
    pub backend_id: u32,
    pub build_id: String,
    pub chip: Chip,
    /// The chip as older binaries name it, if they do.
    pub soc_version: String,
    pub graphs: Vec<GraphInfo>,
}

pub struct GraphInfo {
    pub name: CString,
    /// The inputs and outputs. One graph that cannot be used must not block the others.
    pub tensors: Result<(Vec<TensorInfo>, Vec<TensorInfo>)>,
}

#[derive(Clone)]
pub struct TensorInfo {
    pub spec: TensorSpec,
    pub shape: Shape,
    pub byte_len: usize,
    /// The driver's description, with its pointers cleared.
    template: sys::Tensor,
    name: CString,
    dimensions: Vec<u32>,
}

// SAFETY: the template's pointers are never followed.
unsafe impl Send for TensorInfo {}
// SAFETY: as above.
unsafe impl Sync for TensorInfo {}

impl System {
    pub fn open(location: &Location) -> Result<&'static Self> {
        static STARTED: Started<System> = Started::drivers();
        STARTED.get_or_start(BACKEND, location, |library: Library| {
            // SAFETY: this is the entry point of the system library.
            let offered = unsafe {
                providers::<sys::SystemProvider>(&library, "QnnSystemInterface_getProviders")
            }?;
            let provider = offered.into_iter().find(|provider| provider.version.major == 1);
            Ok(Self(&provider.ok_or_else(|| library.unusable("has no system API 1.x"))?.functions))
        })
    }

    pub fn describe(&self, binary: &[u8]) -> Result<BinaryInfo> {
        let (mut context, mut info, mut size) = (null_mut(), null(), 0);
        // SAFETY: the info belongs to the context, and is copied before that is freed.
        crate::backends::stdio::capture(BACKEND, || unsafe {
            call!(self.0, systemContextCreate(&mut context))?;
            let (start, len) = (binary.as_ptr(), binary.len() as u64);
            let described = call!(
                self.0,
                systemContextGetBinaryInfo(context, start, len, &mut info, &mut size)
            )
            .and_then(|()| read_binary(info));
            call!(self.0, systemContextFree(context)).ok();
            described
        })
    }
}

fn unknown_version(what: &str, version: u32) -> Error {
    Error::Unsupported(format!("its {what} has version {version}, which npuasync does not know"))
}

/// # Safety
/// `info` must be null or what the system library returned, still live.
unsafe fn read_binary(info: *const sys::BinaryInfo) -> Result<BinaryInfo> {
    // SAFETY: by the contract above; the body is read as the struct that its version names.
    unsafe {
        let version = info.as_ref().map_or(0, |info| info.version);
        if !(1..=3).contains(&version) {
            return Err(unknown_version("binary info", version));
        }
        let body = &raw const (*info).body;
        let header = &*body;
        let on_htp = header.backend_id == Unit::Htp as u32;
        let platform_chip = |platform| Chip::of_platform(if on_htp { platform } else { null() });
        let (contents, chip) = match version {
            1 => (&(*body.cast::<sys::BinaryV1>()).contents, Chip::default()),
            2 => {
                let v2 = &*body.cast::<sys::BinaryV2>();
                (&v2.v1.contents, platform_chip(v2.platform))
            }
            _ => {
                let v3 = &*body.cast::<sys::BinaryV3>();
                let has_metadata = on_htp && v3.metadata_size >= 8 && !v3.metadata.is_null();
                let architecture = match has_metadata.then(|| v3.metadata.read_unaligned()) {
                    Some([1, architecture]) => architecture,
                    _ => platform_chip(v3.platform).architecture,
                };
                (&v3.contents, Chip { soc_model: v3.soc_model, architecture })
            }
        };
        let graphs = c_slice(contents.graphs, contents.graph_count as usize);
        Ok(BinaryInfo {
            backend_id: header.backend_id,
            build_id: c_text(header.build_id),
            chip,
            soc_version: c_text(header.soc_version),
            graphs: graphs.iter().map(|graph| read_graph(graph)).collect::<Result<_>>()?,
        })
    }
}

/// # Safety
/// The graph's pointers must be live.
unsafe fn read_graph(graph: &sys::Versioned<sys::GraphInfo>) -> Result<GraphInfo> {
    if !(1..=3).contains(&graph.version) {
        return Err(unknown_version("graph info", graph.version));
    }
    let graph = &graph.body;
    // SAFETY: by the contract above.
    unsafe {
        let read = |role, start, count: u32| -> Result<Vec<TensorInfo>> {
            c_slice(start, count as usize)
                .iter()
                .map(|tensor| TensorInfo::read(role, tensor))
                .collect()
        };
        let tensors = read("input", graph.inputs, graph.input_count)
            .and_then(|inputs| Ok((inputs, read("output", graph.outputs, graph.output_count)?)));
        Ok(GraphInfo { name: c_name(graph.name), tensors })
    }
}

/// # Safety
/// `name` must be null or a live C string.
unsafe fn c_name(name: *const std::ffi::c_char) -> CString {
    // SAFETY: by the contract above.
    if name.is_null() { CString::default() } else { unsafe { CStr::from_ptr(name) }.into() }
}

impl TensorInfo {
    /// # Safety
    /// The tensor's pointers must be live.
    unsafe fn read(role: &str, tensor: &sys::Tensor) -> Result<Self> {
        if !(1..=2).contains(&tensor.version) {
            return Err(unknown_version("tensor info", tensor.version));
        }
        let rank = tensor.rank as usize;
        let flags = if tensor.version == 2 { tensor.dynamic_dimensions } else { null() };
        // SAFETY: by the contract above.
        let (c_name, dimensions, dynamic, quantization) = unsafe {
            (
                c_name(tensor.name),
                c_slice(tensor.dimensions, rank),
                c_slice(flags, rank),
                read_quantization(tensor),
            )
        };
        let name = c_name.to_string_lossy().into_owned();
        let dtype = sys::dtype_of(tensor.data_type)
            .ok_or_else(|| not_numeric(role, &name, "a string, bfloat16 or sub-byte tensor"))?;
        let shape: Shape = dimensions.iter().map(|&size| size as usize).collect();
        let refuse = |why: &str| Error::Unsupported(format!("{role} {name:?} {why}"));
        if dynamic.iter().any(|&flag| flag != 0) || tensor.data_format != 0 {
            return Err(refuse(
                "has dynamic dimensions or a packed layout; compile it dense and fixed",
            ));
        }
        let byte_len = byte_len(dtype, &shape).ok().filter(|&len| u32::try_from(len).is_ok());
        let byte_len =
            byte_len.ok_or_else(|| refuse("is larger than the 4 GiB of a QNN buffer"))?;

        let mut template = *tensor;
        (template.version, template.memory_type) = (1, 0);
        if ![sys::SCALE_OFFSET, sys::BW_SCALE_OFFSET].contains(&template.quantization.encoding) {
            // The other encodings hold pointers. Execution binds by id and does not read them.
            (template.quantization.definition, template.quantization.encoding) =
                (sys::UNDEFINED, sys::UNDEFINED);
        }
        let spec = TensorSpec { quantization, ..TensorSpec::fixed(name, dtype, &shape) };
        Ok(Self { spec, shape, byte_len, template, name: c_name, dimensions: dimensions.to_vec() })
    }

    /// The description that `graphExecute` takes. It points into `self`.
    pub fn bind(&self, data: *mut u8) -> sys::Tensor {
        let mut tensor = self.template;
        (tensor.name, tensor.dimensions) = (self.name.as_ptr(), self.dimensions.as_ptr());
        (tensor.data, tensor.data_size) = (data, self.byte_len as u32);
        tensor
    }
}

/// # Safety
/// The tensor's pointers must be live.
unsafe fn read_quantization(tensor: &sys::Tensor) -> Option<Quantization> {
    let sys::QuantizeParams { definition, encoding, values } = tensor.quantization;
    if definition != sys::ENCODING_DEFINED || !sys::is_fixed_point(tensor.data_type) {
        return None;
    }
    // SAFETY: the encoding names the member of the union.
    let (pairs, axis): (Vec<sys::ScaleOffset>, _) = unsafe {
        match encoding {
            sys::SCALE_OFFSET => (vec![values.whole], None),
            sys::BW_SCALE_OFFSET => (vec![values.narrow.pair], None),
            sys::AXIS_SCALE_OFFSET => {
                let sys::AxisScaleOffset { axis, count, pairs } = values.per_axis;
                (c_slice(pairs, count as usize).to_vec(), Some(axis))
            }
            sys::BW_AXIS_SCALE_OFFSET => {
                let sys::NarrowAxisScaleOffset { axis, count, scales, offsets, .. } =
                    values.narrow_per_axis;
                let offsets = c_slice(offsets, count as usize).iter().chain(std::iter::repeat(&0));
                let pairs = c_slice(scales, count as usize).iter().zip(offsets);
                (
                    pairs.map(|(&scale, &offset)| sys::ScaleOffset { scale, offset }).collect(),
                    Some(axis),
                )
            }
            _ => return None,
        }
    };
    Some(Quantization {
        scales: pairs.iter().map(|pair| pair.scale).collect(),
        zero_points: pairs.iter().map(|pair| -i64::from(pair.offset)).collect(),
        axis: axis.map(|axis| axis.rem_euclid(tensor.rank.max(1) as i32) as usize),
    })
}
