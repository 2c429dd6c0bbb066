//! The whole model on the device beside the whole model on the CPU, and where they first part.

use super::difference::Difference;
use super::{Reference, compare_stages, generate};
use crate::backends::Executable;
use crate::error::{Error, Result};
use crate::graph::Label;
use crate::plan::compile::build::Style;
use crate::plan::compile::target::Target;
use crate::plan::placement::Placement;
use crate::plan::run::stages::Guards;
use crate::plan::store::recipe::Variant;
use crate::tensor::{Shapes, Tensor};

pub struct Report {
    pub placement: Placement,
    /// What the device computes in.
    pub precision: &'static str,
    pub outputs: Vec<Output>,
    pub first_divergence: Option<Label>,
}

pub struct Output {
    pub name: String,
    pub error: f64,
    pub tolerance: f64,
    pub largest: f64,
    pub ok: bool,
}

impl Output {
    fn new(name: &str, found: &Difference, variant: &Variant) -> Self {
        let tolerance = found.tolerance(variant.is_quantized, variant.is_float32());
        let (error, largest) = (found.error(), found.largest);
        Self {
            name: name.into(),
            error,
            tolerance,
            largest,
            ok: error <= tolerance && !found.is_blank,
        }
    }
}

impl Target {
    pub fn verify(&self, shapes: &Shapes, given: Option<Vec<Tensor>>) -> Result<Report> {
        let build = self.build(std::slice::from_ref(shapes), Style::Plain)?.value;
        let (variant, binary) = (&build.variants[0], self.load_binary(&build)?);
        let placement = Placement::of(variant, self.id());
        if !variant.uses_device() {
            let why = placement.fallback_warning(self.id()).unwrap_or_default();
            return Err(Error::Unsupported(format!("there is nothing to compare: {why}")));
        }
        let inputs = given.map_or_else(|| generate(variant), Ok)?;
        let expected = self.cpu()?.run_alone(&inputs)?;
        let chain = self.chain(variant, binary.as_deref(), Guards::IntegerInputs)?;
        let (made, specs) = (chain.run_alone(&inputs)?, chain.outputs());
        let compare = |(index, expected): (usize, &Tensor)| {
            let made = &made[index];
            let found = Difference::between(
                made.view(),
                expected.view(),
                specs[index].quantization.as_ref(),
            );
            Output::new(&self.outputs[index].name, &found, variant)
        };
        let outputs: Vec<Output> = expected.iter().enumerate().map(compare).collect();
        let first_divergence = match outputs.iter().position(|output| !output.ok) {
            Some(bad) => self.first_divergence(shapes, &inputs, &variant.outputs[bad])?,
            None => None,
        };
        let precision = if variant.is_quantized {
            "quantized"
        } else if variant.is_float32() {
            "float32"
        } else {
            "float16"
        };
        Ok(Report { placement, precision, outputs, first_divergence })
    }

    /// Compiles again with every value as an output, as many at a time as the device allows. If
    /// each of the device's is close enough, the errors add up only in the node that makes
    /// `bad_output`.
    fn first_divergence(
        &self,
        shapes: &Shapes,
        inputs: &[Tensor],
        bad_output: &str,
    ) -> Result<Option<Label>> {
        let (program, count) = (self.read(shapes)?.program, self.accelerator.most_taps());
        for (page, steps) in program.steps.chunks(count).enumerate() {
            let style = Style::Tapped { first: page * count, end: page * count + steps.len() };
            let build = self.build(std::slice::from_ref(shapes), style)?.value;
            let (variant, binary) = (&build.variants[0], self.load_binary(&build)?);
            let expected = Reference::new(self, variant)?.run(inputs)?;
            let mut differences =
                compare_stages(variant, binary.as_deref(), &expected, Guards::IntegerInputs)?;
            differences.retain(|(spec, found)| !Output::new(&spec.name, found, variant).ok);
            let is_bad = |name: &String| {
                name == bad_output || differences.iter().any(|(spec, _)| spec.name == *name)
            };
            if let Some(step) = steps
                .iter()
                .find(|step| step.makes.iter().any(|&id| is_bad(&program.edges[id].name)))
            {
                return Ok(step.principal().cloned());
            }
        }
        Ok(None)
    }
}
