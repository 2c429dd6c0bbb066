//! The checks that inputs pass before they are queued: the only ones, since drivers make none.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::tensor::{Buffer, DType, Dim, Kind, Shapes, Tensor, TensorSpec, show_shape};

/// Names that exporters give to dimensions that have nothing to do with each other.
const PLACEHOLDERS: [&str; 7] = ["?", "*", "-1", "none", "unk", "unknown", "dynamic"];

#[derive(Clone)]
pub struct Signature {
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
    /// For each dimension name that several inputs have, its (input, axis) places.
    shared_dims: Vec<(String, Vec<(usize, usize)>)>,
}

/// The name by which one of an input's dimensions has the size of those in other inputs. One that
/// the input has twice, as for height and width, is a placeholder as well.
pub fn tying_name<'d>(dims: &[Dim], dim: &'d Dim) -> Option<&'d str> {
    let Dim::Named(name) = dim else { return None };
    let is_unique = dims.iter().filter(|other| *other == dim).count() == 1;
    (is_unique && !PLACEHOLDERS.contains(&name.to_lowercase().as_str())).then_some(name)
}

pub fn input_named(inputs: &[TensorSpec], name: &str) -> Result<usize> {
    inputs.iter().position(|spec| spec.name == name).ok_or_else(|| {
        let names: Vec<&str> = inputs.iter().map(|spec| spec.name.as_str()).collect();
        Error::Input(format!("input {name:?} is unknown; the model's inputs are {names:?}"))
    })
}

fn fits(dims: &[Dim], shape: &[usize]) -> bool {
    let is_allowed = |(dim, &size): (&Dim, &usize)| dim.size().is_none_or(|fixed| fixed == size);
    dims.len() == shape.len() && dims.iter().zip(shape).all(is_allowed)
}

/// For inputs that fit no variant.
pub fn unlisted(inputs: &[TensorSpec], given: &Shapes, listed: &[Shapes]) -> Error {
    let show = |shapes: &Shapes| {
        let named = inputs
            .iter()
            .zip(shapes)
            .map(|(spec, shape)| format!("{:?}: {}", spec.name, show_shape(shape)));
        format!("{{{}}}", named.collect::<Vec<_>>().join(", "))
    };
    let listed: Vec<String> = listed.iter().map(show).collect();
    Error::Input(format!(
        "the inputs have shapes {}, but `shapes` has only {}",
        show(given),
        listed.join(", ")
    ))
}

fn misfit(TensorSpec { name, dtype, .. }: &TensorSpec, shape: &str, buffer: &Buffer) -> Error {
    let (theirs, their_shape) = (buffer.dtype, show_shape(&buffer.shape));
    Error::Input(format!(
        "output {name:?} is {dtype} {shape}, but its buffer is {theirs} {their_shape}"
    ))
}

/// Puts an output in its buffer, unless the run has.
pub fn deliver(spec: &TensorSpec, output: &mut Tensor, buffer: &Buffer) -> Result<()> {
    let made = output.view();
    if *made.shape != *buffer.shape {
        return Err(misfit(spec, &show_shape(made.shape), buffer));
    }
    if output.region().is_none_or(|region| region.address() != buffer.region.address()) {
        let mut placed = buffer.tensor(made.shape)?;
        placed.write_block(None, made, None, made.shape);
        *output = placed;
    }
    Ok(())
}

impl Signature {
    pub fn new(inputs: &[TensorSpec], outputs: &[TensorSpec]) -> Self {
        let mut places: BTreeMap<String, Vec<(usize, usize)>> = BTreeMap::new();
        for (input, spec) in inputs.iter().enumerate() {
            let dims = spec.shape.as_deref().unwrap_or_default();
            for (axis, dim) in dims.iter().enumerate() {
                if let Some(name) = tying_name(dims, dim) {
                    places.entry(name.into()).or_default().push((input, axis));
                }
            }
        }
        places.retain(|_, places| places.len() > 1);
        let shared_dims = places.into_iter().collect();
        Self { inputs: inputs.to_vec(), outputs: outputs.to_vec(), shared_dims }
    }

    /// Floats convert to floats, and integers to integers that are not quantized.
    pub fn check_dtype(&self, input: usize, given: DType) -> Result<()> {
        let TensorSpec { name, dtype, quantization, .. } = &self.inputs[input];
        let floats = given.kind() == Kind::Float && dtype.kind() == Kind::Float;
        let integers = given.is_integer() && dtype.is_integer() && quantization.is_none();
        if given == *dtype || floats || integers {
            return Ok(());
        }
        Err(Error::Input(match quantization {
            Some(_) => format!(
                "input {name:?} takes quantized {dtype}, not {given}; convert real values with \
                 session.inputs[{input}].quantize(x), or raw ones with x.astype(\"{dtype}\")"
            ),
            None => format!(
                "input {name:?} takes {dtype}, not {given}; scale it as the model expects and \
                 convert it with x.astype(\"{dtype}\")"
            ),
        }))
    }

    pub fn check_shape(&self, input: usize, given: &[usize]) -> Result<()> {
        let TensorSpec { name, shape: Some(dims), .. } = &self.inputs[input] else { return Ok(()) };
        let fits = |dims: &[Dim]| fits(dims, given);
        if fits(dims) {
            return Ok(());
        }
        let lacks_batch = dims
            .split_first()
            .is_some_and(|(batch, rest)| batch.size().unwrap_or(1) == 1 && fits(rest));
        let has_other_rows = dims.len() == given.len()
            && fits(&[&[Dim::Free], dims.get(1..).unwrap_or_default()].concat());
        let advice = match (lacks_batch, has_other_rows && dims.len() > 1) {
            (true, _) => "; add the batch axis with x[None]",
            (_, true) => "; compile with batching=Batching() to pass any number of rows",
            _ => "",
        };
        let (dims, given) = (show_shape(dims), show_shape(given));
        Err(Error::Input(format!("input {name:?} takes shape {dims}, not {given}{advice}")))
    }

    /// The sizes that the model leaves free are checked once it has run.
    pub fn check_out(&self, output: usize, buffer: &Buffer) -> Result<()> {
        let TensorSpec { dtype, shape, .. } = &self.outputs[output];
        let dims = shape.as_deref();
        if *dtype == buffer.dtype && dims.is_none_or(|dims| fits(dims, &buffer.shape)) {
            return Ok(());
        }
        Err(misfit(&self.outputs[output], &dims.map(show_shape).unwrap_or_default(), buffer))
    }

    /// Dimensions of one name have one size. Each shape must have passed `check_shape`.
    pub fn check_agreement<'a>(&self, shape_of: impl Fn(usize) -> &'a [usize]) -> Result<()> {
        let size = |&(input, axis): &(usize, usize)| shape_of(input)[axis];
        for (name, places) in &self.shared_dims {
            if let Some(other) = places.iter().find(|place| size(place) != size(&places[0])) {
                let describe =
                    |place| format!("{} in input {:?}", size(place), self.inputs[place.0].name);
                let (first, other) = (describe(&places[0]), describe(other));
                return Err(Error::Input(format!(
                    "dimension {name:?} is {first} but {other}; the model declares them equal"
                )));
            }
        }
        Ok(())
    }
}
