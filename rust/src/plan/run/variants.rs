//! A model on a device that needs fixed shapes: one variant for each set of input shapes.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::group::{Group, Ready};
use super::zero_rows;
use crate::backends::{Executable, Load};
use crate::error::{Error, Result};
use crate::plan::Lack;
use crate::plan::compile::target::Target;
use crate::plan::placement::{Placement, Status, Warning};
use crate::plan::store::cache::CacheState;
use crate::plan::store::recipe::{Build, Verdict};
use crate::plan::validate::unlisted;
use crate::sync::Mutex;
use crate::tensor::{Shapes, Tensor, TensorRef, TensorSpec, Tensors, shapes_of};

/// How many shapes that were compiled on first use are kept.
const MOST_KEPT: usize = 8;

pub struct Variants {
    pub target: Target,
    status: Arc<Status>,
    /// The only shapes that it takes. Empty if it takes any.
    pub listed: Vec<Shapes>,
    /// Whether the CPU answers while a shape compiles.
    pub answers_meanwhile: bool,
    sample: OnceLock<Arc<[Tensor]>>,
    /// The one that was used last comes last.
    groups: Mutex<Vec<Arc<Group>>>,
}

impl Variants {
    pub fn new(target: Target, status: Arc<Status>, listed: Vec<Shapes>, is_named: bool) -> Self {
        let answers_meanwhile = !is_named
            && target.fallback
            && listed.is_empty()
            && (!target.model.needs_no_engine() || target.cpu().is_ok());
        Self {
            target,
            status,
            listed,
            answers_meanwhile,
            sample: OnceLock::new(),
            groups: Mutex::default(),
        }
    }

    /// Compiles the shapes that are known ahead.
    pub fn start(&self, sample: Option<Arc<[Tensor]>>) -> Result<()> {
        let sample = sample.map(|sample| self.sample.get_or_init(|| sample));
        let exported = self.target.exported_groups();
        let is_wanted =
            |group: &&Vec<Shapes>| group.iter().any(|shapes| self.listed.contains(shapes));
        if !self.listed.is_empty() {
            let is_exported =
                self.listed.iter().all(|shapes| exported.iter().flatten().any(|it| it == shapes));
            return match is_exported {
                true => exported.iter().filter(is_wanted).try_for_each(|group| self.prepare(group)),
                false => self.prepare(&self.listed),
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
            Some(lack) => self.prepare(&[lack.shapes]),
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

    fn sample(&self) -> Option<&[Tensor]> {
        self.sample.get().map(|sample| &sample[..])
    }

    pub fn prepare(&self, shapes: &[Shapes]) -> Result<()> {
        let has = |group: &&Arc<Group>| shapes.iter().all(|it| group.shapes.contains(it));
        let known = self.groups.lock().iter().find(has).cloned();
        if let Some(group) = known {
            if group.variants.retry_at().is_some() {
                // Requests have the CPU, and do not hear of a failure.
                group.variants.revive(None, || self.reload(&group)).ok();
            }
            return Ok(());
        }
        let group = self.target.prepare(shapes, self.sample());
        self.release_cpu();
        let group = group?;
        match group.variants.get() {
            // The shapes of one request may be at fault, which it learns from the CPU.
            Ok(_) if group.has_failed && self.listed.is_empty() => {}
            Ok(variants) => variants.iter().for_each(|ready| self.publish(ready, group.cache)),
            Err(loss) => self.publish_loss(&loss),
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

    fn reload(&self, group: &Group) -> Result<Vec<Ready>> {
        let variants = self.target.reload(group, self.sample())?;
        variants.iter().for_each(|ready| self.publish(ready, group.cache));
        self.release_cpu();
        Ok(variants)
    }

    fn publish_loss(&self, loss: &Error) {
        self.status.update(self.target.fallen(loss), self.status.cache());
        let text = format!("the model runs on the CPU until {} is back: {loss}", self.target.id());
        self.status.warn_once(Warning::Lost, text);
    }

    /// Whether the CPU answers for a device that stays lost.
    fn can_fall_back(&self) -> bool {
        self.target.fallback && self.target.cpu().is_ok()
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
        let fits = |shapes: &Shapes| {
            shapes.iter().zip(inputs).all(|(shape, input)| **shape == *input.shape)
        };
        let search = |(position, group): (usize, &Arc<Group>)| {
            Some((position, group.shapes.iter().position(fits)?))
        };
        let (position, variant) = groups.iter().enumerate().rev().find_map(search)?;
        groups[position..].rotate_left(1);
        Some((groups.last()?.clone(), variant))
    }

    /// What to `prepare` for these inputs, if anything.
    pub fn lacks(&self, inputs: &[TensorRef]) -> Option<Lack> {
        let must_wait = match self.find(inputs) {
            Some((group, _)) => {
                let is_due = group.variants.retry_at()? <= Instant::now();
                (is_due && self.can_fall_back()).then_some(false)?
            }
            None if self.listed.is_empty() && !self.is_emptied(inputs) => !self.answers_meanwhile,
            None => return None,
        };
        Some(Lack { shapes: shapes_of(inputs.iter().copied()), must_wait })
    }

    /// Zero rows leave nothing to compute.
    fn is_emptied(&self, inputs: &[TensorRef]) -> bool {
        zero_rows::has_none(&self.target.inputs, inputs)
    }

    /// Whether every request that it will ever take runs on the CPU.
    pub fn is_all_cpu(&self) -> bool {
        let is_cpu = |group: &Arc<Group>| {
            let is_cpu = |ready: &Ready| ready.placement.device() == crate::plan::CPU;
            group.variants.get().is_ok_and(|variants| variants.iter().all(is_cpu))
        };
        !self.listed.is_empty() && self.groups.lock().iter().all(is_cpu)
    }

    /// What is compiled now.
    pub fn builds(&self) -> Result<(Vec<Build>, Vec<Verdict>)> {
        let (groups, mut builds, mut verdicts) =
            (self.groups.lock().clone(), Vec::new(), Vec::new());
        for group in groups {
            let before = verdicts.len();
            let variants = group.variants.revive(None, || self.reload(&group))?;
            verdicts.extend(variants.iter().filter_map(|ready| ready.verdict.clone()));
            if verdicts.len() > before {
                builds.push(self.target.deployable(&group)?);
            }
        }
        Ok((builds, verdicts))
    }

    fn on_cpu(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        load.variables.inspect(|variables| variables.rewind());
        self.target.cpu()?.execute(inputs, load)
    }

    fn run(
        &self,
        group: &Group,
        variant: usize,
        inputs: &[TensorRef],
        load: Load,
    ) -> Result<Tensors> {
        if group.has_failed && self.listed.is_empty() {
            let ready = &group.variants.get()?[variant];
            let tell = || self.publish(ready, group.cache);
            return self.on_cpu(inputs, load).inspect(|_| group.told.call_once(tell));
        } else if group.variants.retry_at().is_some() && self.can_fall_back() {
            return self.on_cpu(inputs, load);
        }
        let run = |variants: &Vec<Ready>| variants[variant].executable.execute(inputs, load);
        let (kind, why) = match group.variants.run(load, run, || self.reload(group)) {
            // One request must not take the others of its batch along.
            Err(Error::Input(why)) if self.target.fallback && !load.is_merged => {
                (Warning::Values, why)
            }
            Err(loss) if loss.is_lost() && self.can_fall_back() => {
                match group.variants.retry_at() {
                    None => (Warning::LostTwice, loss.to_string()),
                    Some(_) => {
                        self.publish_loss(&loss);
                        return self.on_cpu(inputs, load);
                    }
                }
            }
            outcome => return outcome,
        };
        let text = || format!("a request ran on the CPU, as will others like it: {why}");
        self.on_cpu(inputs, load).inspect(|_| self.status.warn_once(kind, text()))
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
        loop {
            return match self.find(inputs) {
                Some((group, variant)) => self.run(&group, variant, inputs, load),
                None if self.answers_meanwhile || self.is_emptied(inputs) => {
                    self.on_cpu(inputs, load)
                }
                None if !self.listed.is_empty() => Err(unlisted(
                    &self.target.inputs,
                    &shapes_of(inputs.iter().copied()),
                    &self.listed,
                )),
                // It was evicted since the scheduler asked.
                None => match self.prepare(&[shapes_of(inputs.iter().copied())]) {
                    Ok(()) => continue,
                    Err(error) => Err(error),
                },
            };
        }
    }

    fn rest(&self) {
        let latest = self.groups.lock().last().and_then(|group| group.variants.get().ok());
        latest
            .iter()
            .flat_map(|variants| variants.iter())
            .for_each(|ready| ready.executable.rest());
        self.target.rest();
    }
}
