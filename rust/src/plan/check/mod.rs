//! Runs each device stage once beside the CPU, to find a device that is grossly wrong.
//!
//! Each stage gets the CPU's values as its inputs, so that the CPU nodes between stages, such as a
//! choice among boxes, cannot blow small differences up.

pub mod difference;
pub mod sample;
pub mod verify;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use difference::{Difference, Precision};

use crate::backends::{Binary, Executable, Load};
use crate::error::{Error, Result};
use crate::plan::compile::target::Target;
use crate::plan::run::stages::{DeviceStage, Guards};
use crate::plan::store::cache::{self, Made};
use crate::plan::store::recipe::{Build, Spec, Variant, Verdict, specs};
use crate::tensor::Tensor;

/// How often the CPU runs on shaken inputs, to see how much a value moves by itself.
const SHAKES: u64 = 4;

pub type Values = HashMap<String, Tensor>;

/// The CPU, as it gives the values that a variant's device stages read and make.
pub struct Reference {
    executable: Arc<dyn Executable>,
    inputs: Vec<String>,
    outputs: Vec<String>,
}

impl Reference {
    pub fn new(target: &Target, variant: &Variant) -> Result<Self> {
        let inputs: Vec<String> = variant.inputs.iter().map(|spec| spec.name.clone()).collect();
        let on_device = variant.stages.iter().filter(|stage| stage.graph.is_some());
        let names = on_device
            .flat_map(|stage| stage.reads.iter().chain(stage.makes.iter().filter(is_of_the_model)))
            .map(|spec| &spec.name);
        let wanted: BTreeSet<&String> = names.filter(|name| !inputs.contains(name)).collect();
        if wanted.iter().all(|name| variant.outputs.contains(name)) {
            return Ok(Self {
                executable: target.cpu()?,
                inputs,
                outputs: variant.outputs.clone(),
            });
        }
        let reading = target.read(&variant.shapes())?;
        let edges = reading
            .program
            .edges
            .iter()
            .enumerate()
            .filter(|(_, edge)| wanted.contains(&edge.name));
        let (ids, outputs): (Vec<_>, _) = edges.map(|(id, edge)| (id, edge.name.clone())).unzip();
        if ids.len() < wanted.len() {
            return Err(Error::Model(
                "the engine names its values otherwise than when it was compiled".into(),
            ));
        }
        let executable = target.model.load_part(reading.extract(&reading.program.inputs, &ids)?)?;
        Ok(Self { executable, inputs, outputs })
    }

    pub fn run(&self, inputs: &[Tensor]) -> Result<Values> {
        let mut values: Values =
            self.outputs.iter().cloned().zip(self.executable.run_alone(inputs)?).collect();
        self.executable.rest();
        for (name, input) in self.inputs.iter().zip(inputs) {
            values.insert(name.clone(), input.view().to_tensor()?);
        }
        Ok(values)
    }
}

/// Each value that a device stage makes, with how far it is from the CPU's.
pub fn compare_stages(
    variant: &Variant,
    binary: Option<&dyn Binary>,
    expected: &Values,
    guards: Guards,
) -> Result<Vec<(Spec, Difference)>> {
    let mut differences = Vec::new();
    for stage in &variant.stages {
        let Some(name) = &stage.graph else { continue };
        let loaded = DeviceStage::load(binary, name, stage, guards)?;
        let inputs: Vec<_> = loaded.reads.iter().map(|spec| expected[&spec.name].view()).collect();
        let made = loaded.makes.iter().zip(loaded.execute(&inputs, Load::ALONE)?);
        for (spec, made) in made.filter(|(spec, _)| is_of_the_model(spec)) {
            differences.push((spec.clone(), difference(spec, &made, expected)?));
        }
    }
    Ok(differences)
}

/// A stage also gives the indices that it computes, only for its guard.
fn is_of_the_model(made: &&Spec) -> bool {
    !made.domain.is_index
}

fn difference(spec: &Spec, made: &Tensor, expected: &Values) -> Result<Difference> {
    Ok(Difference::between(
        made.view(),
        expected[&spec.name].view(),
        spec.spec()?.quantization.as_ref(),
    ))
}

/// Integers may be far apart in few places, as indices, or a little in many, as rounded values.
fn gross_error(difference: &Difference) -> f64 {
    difference.relative.min(difference.error())
}

/// Generated inputs that are valid for the variant.
pub fn generate(variant: &Variant) -> Result<Vec<Tensor>> {
    let reads =
        || variant.stages.iter().flat_map(|stage| &stage.reads).filter(|spec| spec.domain.is_index);
    let limit = |input: usize| {
        reads()
            .filter(|spec| spec.name == variant.inputs[input].name)
            .filter_map(|spec| spec.domain.limit)
            .min()
    };
    sample::generate(&specs(&variant.inputs)?, limit)
}

impl Target {
    /// From the export, from the cache, or by a check.
    pub fn verdict(
        &self,
        build: &Build,
        variant: &Variant,
        binary: Option<&dyn Binary>,
        sample: Option<&[Tensor]>,
    ) -> Result<Verdict> {
        let (shapes, device) = (variant.shapes(), self.accelerator.device());
        let sample = sample.and_then(|sample| sample::refit(sample, &shapes));
        let digests = sample.as_deref().map(sample::digests);
        let built = cache::key((&build.id, &shapes));
        let checked = format!("{built}/{}", cache::key((&device.library, &device.name)));
        let key = format!("{checked}/{}", cache::key(digests));
        // An export does not hold its sample, so its verdict stands for any caller without one: a
        // pass on the same device, and a failure on any.
        let stands = |it: &&Verdict| {
            it.key == key
                || (sample.is_none()
                    && it.key.starts_with(if it.failed { &built } else { &checked }))
        };
        match self.export.iter().flat_map(|export| &export.verdicts).find(stands) {
            Some(verdict) => Ok(verdict.clone()),
            None => {
                // A binary may be the same for another driver, or for other settings.
                let entry = cache::key((&key, self.accelerator.target()));
                Ok(self.cache.get_or_make(&entry, || self.check(variant, binary, sample, &key))?.0)
            }
        }
    }

    /// A device that fails to run is an error; a CPU that does leaves the variant unchecked.
    fn check(
        &self,
        variant: &Variant,
        binary: Option<&dyn Binary>,
        sample: Option<Vec<Tensor>>,
        key: &str,
    ) -> Result<Made<Verdict>> {
        let origin = if sample.is_some() { "the sample" } else { "generated inputs" };
        let verdict = |failed, summary| {
            Ok(Made { value: Verdict { key: key.into(), failed, summary }, is_lasting: true })
        };
        let unchecked =
            |why: &dyn std::fmt::Display| verdict(false, format!("not checked on {origin}: {why}"));
        let inputs = sample.map_or_else(|| generate(variant), Ok)?;
        let reference = match Reference::new(self, variant) {
            Ok(reference) => reference,
            // The next process may have the engine.
            Err(error) => return unchecked(&error).map(|made| Made { is_lasting: false, ..made }),
        };
        let expected = match reference.run(&inputs) {
            Ok(expected) => expected,
            Err(error @ Error::OutOfMemory { .. }) => return Err(error),
            Err(error) => return unchecked(&error),
        };
        let differences = match compare_stages(variant, binary, &expected, Guards::Inputs) {
            Err(error @ Error::Input(_)) => return unchecked(&error),
            other => other?,
        };
        let mut shaken: Option<Vec<Values>> = None;
        for (spec, found) in &differences {
            let fail =
                |what: &str| verdict(true, format!("failed on {origin}: {:?} {what}", spec.name));
            if found.relative.is_infinite() {
                return fail("has NaN or infinite values that the CPU has not, or another size");
            } else if found.is_blank {
                return fail("is all zeros");
            }
            let is_loose =
                found.is_coarse(variant.is_quantized) || found.precision == Precision::Integer;
            let mut allowed = if is_loose { 0.25 } else { 0.1 };
            if gross_error(found) > allowed {
                // Behind a choice such as an argmax, the CPU's own result jumps with the least noise.
                let specs = specs(&variant.inputs)?;
                let shake = |seed| reference.run(&sample::shaken(&inputs, &specs, seed).ok()?).ok();
                for values in
                    shaken.get_or_insert_with(|| (0..SHAKES).filter_map(shake).collect()).iter()
                {
                    let own = gross_error(&difference(spec, &values[&spec.name], &expected)?);
                    allowed = allowed.max(2.0 * if own.is_finite() { own } else { 0.0 });
                }
            }
            if gross_error(found) > allowed {
                return fail(&format!(
                    "is {:.0}% off the CPU's result",
                    gross_error(found) * 100.0
                ));
            }
        }
        if differences.iter().all(|(_, found)| found.compared == 0) {
            return unchecked(&"the CPU's results are not finite");
        }
        let worst = differences.iter().map(|(_, found)| gross_error(found)).fold(0.0, f64::max);
        verdict(
            false,
            format!("passed on {origin}, at most {:.2}% off the CPU's results", worst * 100.0),
        )
    }
}
