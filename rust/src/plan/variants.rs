//! A model on a device that needs fixed shapes: one variant for each set of input shapes.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::cache::CacheState;
use super::placement::{Placement, Status, Warning};
use super::recipe::{Build, Shapes, Verdict};
use super::target::{Group, Ready, Target};
use super::validate::unlisted;
use super::zero_rows::is_empty_batch;
use crate::backends::{Executable, Load};
use crate::error::{Error, Result};
use crate::tensor::{Tensor, TensorRef, TensorSpec, Tensors};

/// How many shapes that were compiled on first use are kept.
const MOST_KEPT: usize = 8;

pub struct Variants {
    pub target: Target,
    status: Arc<Status>,
    /// The only shapes that it takes. Empty if it takes any.
    pub declared: Vec<Shapes>,
    /// Whether the CPU answers while a shape compiles.
    pub answers_meanwhile: bool,
    sample: OnceLock<Vec<Tensor>>,
    /// The one that was used last comes last.
    groups: Mutex<Vec<Arc<Group>>>,
}

pub fn shapes_of(inputs: &[TensorRef]) -> Shapes {
    inputs.iter().map(|input| input.shape.into()).collect()
}

impl Variants {
    pub fn new(target: Target, status: Arc<Status>, declared: Vec<Shapes>, is_named: bool) -> Self {
        let answers_meanwhile = !is_named
            && target.fallback
            && declared.is_empty()
            && (!target.model.needs_no_engine() || target.cpu().is_ok());
        Self {
            target,
            status,
            declared,
            answers_meanwhile,
            sample: OnceLock::new(),
            groups: Mutex::default(),
        }
    }

    /// Compiles the shapes that are known ahead.
    pub fn start(&self, sample: Option<Vec<Tensor>>) -> Result<()> {
        let sample = sample.map(|sample| self.sample.get_or_init(|| sample));
        let exported = self.target.exported_groups();
        let is_wanted =
            |group: &&Vec<Shapes>| group.iter().any(|shapes| self.declared.contains(shapes));
        if !self.declared.is_empty() {
            let is_exported =
                self.declared.iter().all(|shapes| exported.iter().flatten().any(|it| it == shapes));
            return match is_exported {
                true => exported.iter().filter(is_wanted).try_for_each(|group| self.prepare(group)),
                false => self.prepare(&self.declared),
            };
        }
        if self.answers_meanwhile {
            self.target.cpu()?;
            let reason = format!("{} compiles each shape once it is used", self.target.id());
            self.status
                .update(Placement::on_cpu(&self.target.model.labels, &reason), self.status.cache());
        }
        exported.iter().try_for_each(|group| self.prepare(group))?;
        let views: Option<Vec<TensorRef>> =
            sample.map(|sample| sample.iter().map(Tensor::view).collect());
        match views.and_then(|views| self.lacks(&views)) {
            Some(shapes) => self.prepare(&[shapes]),
            None => {
                self.release_cpu();
                Ok(())
            }
        }
    }

    pub fn release_cpu(&self) {
        if !self.answers_meanwhile {
            self.target.release_cpu();
        }
    }

    pub fn prepare(&self, shapes: &[Shapes]) -> Result<()> {
        let has = |group: &Arc<Group>| group.variants.iter().map(|ready| &ready.shapes).eq(shapes);
        if self.groups.lock().iter().any(has) {
            return Ok(());
        }
        let group = self.target.prepare(shapes, self.sample.get().map(|sample| &sample[..]));
        self.release_cpu();
        let group = group?;
        // The shapes of one request may be at fault, which it learns from the CPU.
        if !(group.has_failed && self.declared.is_empty()) {
            group.variants.iter().for_each(|ready| self.publish(ready, group.cache));
        }
        let mut groups = self.groups.lock();
        groups.push(group.into());
        let evicted = (groups.len() > MOST_KEPT).then(|| groups.remove(0));
        drop(groups);
        if evicted.is_some() {
            let text = format!(
                "{} compiles the model for each new input shape, and has seen more than the {MOST_KEPT} \
                 that it keeps; list a few in `shapes`, and give `pad` to reach those",
                self.target.id()
            );
            self.status.warn_once(Warning::ManyShapes, text);
        }
        Ok(())
    }

    fn publish(&self, ready: &Ready, cache: CacheState) {
        self.status.update(ready.placement.clone(), cache);
        if let Some(text) = ready.placement.fallback_warning(self.target.id()) {
            self.status.warn_once(Warning::Fallback, text);
        }
    }

    /// A group, and the position of the variant in it.
    fn find(&self, inputs: &[TensorRef]) -> Option<(Arc<Group>, usize)> {
        let mut groups = self.groups.lock();
        let fits = |ready: &Ready| {
            ready.shapes.iter().zip(inputs).all(|(shape, input)| **shape == *input.shape)
        };
        let search = |(position, group): (usize, &Arc<Group>)| {
            Some((position, group.variants.iter().position(fits)?))
        };
        let (position, variant) = groups.iter().enumerate().rev().find_map(search)?;
        groups[position..].rotate_left(1);
        Some((groups.last()?.clone(), variant))
    }

    /// The shapes to compile for these inputs, if any.
    pub fn lacks(&self, inputs: &[TensorRef]) -> Option<Shapes> {
        let is_new =
            self.declared.is_empty() && !self.is_emptied(inputs) && self.find(inputs).is_none();
        is_new.then(|| shapes_of(inputs))
    }

    /// Zero rows leave nothing to compute.
    fn is_emptied(&self, inputs: &[TensorRef]) -> bool {
        inputs.iter().zip(&self.target.inputs).any(|(input, spec)| is_empty_batch(spec, input))
    }

    /// Whether every request that it will ever take runs on the CPU.
    pub fn is_all_cpu(&self) -> bool {
        let is_cpu = |group: &Arc<Group>| {
            group.variants.iter().all(|ready| ready.placement.device() == super::CPU)
        };
        !self.declared.is_empty() && self.groups.lock().iter().all(is_cpu)
    }

    /// What is compiled now.
    pub fn builds(&self) -> Result<(Vec<Build>, Vec<Verdict>)> {
        let groups = self.groups.lock().clone();
        let compiled = groups
            .iter()
            .filter(|group| group.variants.iter().any(|ready| ready.verdict.is_some()));
        let builds = compiled.map(|group| self.target.deployable(group)).collect::<Result<_>>()?;
        let variants = groups.iter().flat_map(|group| &group.variants);
        Ok((builds, variants.filter_map(|ready| ready.verdict.clone()).collect()))
    }
}

impl Executable for Variants {
    fn inputs(&self) -> &[TensorSpec] {
        &self.target.inputs
    }

    fn outputs(&self) -> &[TensorSpec] {
        &self.target.outputs
    }

    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let on_cpu = || {
            load.variables.inspect(|variables| variables.rewind());
            self.target.cpu()?.execute(inputs, load)
        };
        loop {
            return match self.find(inputs) {
                Some((group, variant)) if group.has_failed && self.declared.is_empty() => {
                    on_cpu().inspect(|_| self.publish(&group.variants[variant], group.cache))
                }
                Some((group, variant)) => {
                    match group.variants[variant].executable.execute(inputs, load) {
                        // One request must not take the others of its batch along.
                        Err(Error::Input(why)) if self.target.fallback && !load.is_merged => {
                            on_cpu().inspect(|_| {
                                let text = format!(
                                    "a request ran on the CPU, as will others like it: {why}"
                                );
                                self.status.warn_once(Warning::Values, text);
                            })
                        }
                        outcome => outcome,
                    }
                }
                None if self.answers_meanwhile || self.is_emptied(inputs) => on_cpu(),
                None if !self.declared.is_empty() => {
                    Err(unlisted(&self.target.inputs, &shapes_of(inputs), &self.declared))
                }
                // It was evicted since the scheduler asked.
                None => match self.prepare(&[shapes_of(inputs)]) {
                    Ok(()) => continue,
                    Err(error) => Err(error),
                },
            };
        }
    }

    fn rest(&self) {
        let latest = self.groups.lock().last().cloned();
        latest.iter().flat_map(|group| &group.variants).for_each(|ready| ready.executable.rest());
        self.target.rest();
    }
}
