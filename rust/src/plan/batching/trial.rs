//! Runs rows alone, together and padded, and compares their answers.

use std::sync::Arc;

use super::axes::{Role, Size};
use super::draw::{RANGES, Row};
use super::study::Study;
use super::{Axes, Batcher, Extent, Merged};
use crate::backends::{Executable, Load};
use crate::error::Result;
use crate::graph::Refusable;
use crate::log;
use crate::plan::check::difference::Difference;
use crate::plan::check::sample;
use crate::tensor::{DType, Shapes, Tensor, TensorSpec, Tensors, shapes_of};

/// They stay within the 77 positions of the shortest usual text model.
const LENGTHS: [usize; 4] = [2, 5, 23, 70];
/// For free dimensions, in the order in which they are tried. Images need the second.
const SIZES: [usize; 2] = [7, sample::USUAL_SIZE];
const ADVICE: &str = "if real inputs would pass, give some as `sample`";

pub struct Trial<'a> {
    study: &'a Study<'a>,
    executable: Arc<dyn Executable>,
    batcher: Batcher,
    /// Of one row, at which the model runs.
    shapes: Shapes,
    /// For each length, the values at which it runs.
    ladders: Vec<Vec<usize>>,
}

impl<'a> Trial<'a> {
    pub fn new(study: &'a Study<'a>, axes: Axes) -> Refusable<Self> {
        let executable = study.plan.reference().map_err(|error| error.to_string())?;
        let batcher = Batcher::new(axes, study.plan.signature(), None, &study.plan.options.pad);
        let mut trial =
            Self { study, executable, batcher, shapes: Vec::new(), ladders: Vec::new() };
        let mut fault = None;
        for shapes in trial.starting_shapes() {
            trial.shapes = shapes;
            match trial.run_one(&trial.extent(), 0) {
                Ok(_) => return Ok(trial),
                Err(error) => fault = fault.or(Some(error)),
            }
        }
        let fault =
            fault.map_or("its inputs disagree in rows or lengths".into(), |it| it.to_string());
        Err(format!("a trial run failed ({fault}); {ADVICE}"))
    }

    fn starting_shapes(&self) -> Vec<Shapes> {
        let Study { inputs, sample, listed, .. } = self.study;
        let shown = sample.map(|all| shapes_of(all.iter().map(Tensor::view)));
        let has_images = inputs.iter().any(|spec| spec.shape.iter().flatten().count() > 3);
        let guess = |&size: &usize| {
            let of = |spec: &TensorSpec| {
                spec.shape.iter().flatten().map(|dim| dim.size().unwrap_or(size)).collect()
            };
            inputs.iter().map(of).collect()
        };
        let guesses = SIZES[has_images.into()..].iter().map(guess);
        let one_row = |shapes: Shapes| {
            let (_, extent) = self.batcher.axes.measure(|index| &shapes[index])?;
            Some(self.reshaped(&shapes, &extent.with_rows(1)))
        };
        shown
            .into_iter()
            .chain(guesses)
            .chain(listed.first().cloned())
            .filter_map(one_row)
            .collect()
    }

    fn reshaped(&self, shapes: &Shapes, extent: &Extent) -> Shapes {
        let roles = self.batcher.axes.inputs.iter();
        roles.zip(shapes).map(|(role, shape)| role.shape_at(shape, extent)).collect()
    }

    fn extent(&self) -> Extent {
        self.batcher.axes.measure(|index| &self.shapes[index]).expect("they were measured").1
    }

    fn stretched(&self, length: usize, value: usize) -> Extent {
        let mut extent = self.extent();
        extent.lengths[length] = value;
        extent
    }

    pub fn shapes_with(&self, rows: usize) -> Shapes {
        self.reshaped(&self.shapes, &self.extent().with_rows(rows))
    }

    pub fn set_output_axes(&mut self, axes: Vec<usize>) {
        let roles = self.batcher.axes.outputs.iter_mut();
        roles.zip(axes).for_each(|(role, axis)| role.batch_axis = Some(axis as u32));
    }

    /// Rows of the extent `own` in one run, padded to the lengths of `padded`.
    fn run(&self, rows: &[&Row], own: &Extent, padded: &Extent) -> Result<Vec<Tensors>> {
        let frame = self
            .batcher
            .frame(&Default::default(), &padded.with_rows(rows.len()))
            .expect("any is taken");
        let mut merged = Merged::new(&self.batcher, frame);
        for row in rows {
            merged.push(&row.iter().map(Tensor::view).collect::<Vec<_>>(), own, 0..1)?;
        }
        let inputs = merged.finish()?;
        let outputs = log::asking(|| self.executable.execute(&inputs, Load::ALONE))?;
        merged.check(&outputs)?;
        let hand_out = |at| {
            let mut own_outputs = Tensors::new();
            merged.hand_out(&outputs, at, (own, 0..1), &mut own_outputs).map(|()| own_outputs)
        };
        (0..rows.len()).map(hand_out).collect()
    }

    fn run_one(&self, extent: &Extent, number: usize) -> Result<(Row, Tensors)> {
        let row = self.study.draw(&self.batcher, &self.reshaped(&self.shapes, extent), number)?;
        let outputs = self.run(&[&row], extent, extent)?.remove(0);
        Ok((row, outputs))
    }

    /// Each row that runs, with its answer.
    fn run_each(&self, extent: &Extent) -> Vec<(Row, Tensors)> {
        (0..RANGES.len()).filter_map(|number| self.run_one(extent, number).ok()).collect()
    }

    /// With `is_same_run`, the same kernels ran on the same shapes. Otherwise they may round otherwise.
    fn compare(&self, found: &Tensors, expected: &Tensors, is_same_run: bool) -> Refusable<()> {
        let specs = self.executable.outputs();
        for (spec, (found, expected)) in specs.iter().zip(found.iter().zip(expected)) {
            let difference =
                Difference::between(found.view(), expected.view(), spec.quantization.as_ref());
            let plan = self.study.plan;
            let is_float32 = spec.dtype != DType::F16 && plan.portable().is_some();
            let allowed = if is_same_run {
                1e-6
            } else {
                difference.tolerance(plan.is_quantized(), is_float32)
            };
            if difference.error() > allowed {
                let (name, percent) = (&spec.name, difference.error() * 100.0);
                return Err(format!("its output {name:?} by {percent:.2}%"));
            }
        }
        Ok(())
    }

    /// A row gives the same alone and among others, and exactly the same among any others.
    pub fn mix_rows(&self) -> Refusable<()> {
        let extent = self.extent();
        let alone = self.run_each(&extent);
        let rows: Vec<&Row> = alone.iter().map(|(row, _)| row).collect();
        let most = self.batcher.axes.fixed_rows().unwrap_or(usize::MAX);
        let run = |rows: &[&Row]| {
            let failed = |error| format!("a trial run of several rows failed ({error})");
            self.run(rows, &extent, &extent).map_err(failed)
        };
        let changed = |what| format!("in a trial run, other rows changed {what}");
        for (index, (row, expected)) in alone.iter().enumerate() {
            let batch: Vec<&Row> = rows
                .iter()
                .cycle()
                .skip(index + 1)
                .take(most.min(3) - 1)
                .copied()
                .chain([row])
                .collect();
            let (mixed, repeated) = (run(&batch)?, run(&vec![row; batch.len()])?);
            let last = batch.len() - 1;
            self.compare(&mixed[last], expected, false).map_err(changed)?;
            self.compare(&mixed[last], &repeated[last], true).map_err(changed)?;
        }
        Ok(())
    }

    /// Finds how the outputs' sizes follow one length.
    pub fn stretch(&mut self, length: usize) -> Refusable<()> {
        let (base, lengths) = (self.extent().lengths[length], self.batcher.axes.lengths as usize);
        let shapes_at = |&value: &usize| {
            let (_, outputs) = self.run_one(&self.stretched(length, value), 0).ok()?;
            Some((value, shapes_of(outputs.iter().map(Tensor::view))))
        };
        // A sample is not cut if that can be helped, as its last token may matter.
        let mut ladders =
            [LENGTHS.to_vec(), vec![base, base + 1, base + 7, 2 * base + 8], vec![base, 2 * base]];
        if self.study.sample.is_some() {
            ladders.rotate_left(1);
        }
        let mut tried =
            ladders.iter().map(|ladder| ladder.iter().filter_map(shapes_at).collect::<Vec<_>>());
        let points = tried.find(|points| points.len() > 1);
        let points =
            points.ok_or_else(|| format!("trial runs at other lengths failed; {ADVICE}"))?;
        let (_, at_base) = shapes_at(&base).ok_or("a trial run failed the second time")?;
        let mut outputs = self.batcher.axes.outputs.clone();
        for (index, role) in outputs.iter_mut().enumerate() {
            role.sizes.resize(at_base[index].len(), Size { offset: None, times: vec![0; lengths] });
            for (axis, size) in role.sizes.iter_mut().enumerate() {
                let slope = |(value, shapes): &(usize, Shapes)| {
                    let rise = *shapes[index].get(axis)? as i64 - at_base[index][axis] as i64;
                    let run = *value as i64 - base as i64;
                    (rise % run == 0 && rise / run >= 0).then(|| rise / run)
                };
                let mut slopes = points.iter().filter(|point| point.0 != base).map(slope);
                let times =
                    slopes.next().flatten().filter(|&times| slopes.all(|it| it == Some(times)));
                size.times[length] = times.ok_or_else(|| {
                    let name = &self.executable.outputs()[index].name;
                    format!("the size of its output {name:?} does not grow in step with the inputs")
                })?;
            }
        }
        self.ladders.push(points.into_iter().map(|(value, _)| value).collect());
        if self.ladders.len() == lengths {
            self.anchor(&mut outputs, &at_base);
        }
        self.batcher.axes.outputs = outputs;
        Ok(())
    }

    /// A size that seems not to follow the lengths is held to that, unless it may follow others.
    fn anchor(&self, outputs: &mut [Role], shapes: &Shapes) {
        let (others, extent) =
            self.batcher.axes.measure(|index| &self.shapes[index]).expect("measured");
        for (size, &found) in outputs
            .iter_mut()
            .zip(shapes)
            .flat_map(|(role, shape)| role.sizes.iter_mut().zip(shape))
        {
            let part = Size { offset: Some(0), ..size.clone() }.at(&extent.lengths).unwrap_or(0);
            size.offset = (part > 0 || others.is_empty()).then_some(found as i64 - part as i64);
        }
    }

    /// A row gives the same however far it is padded.
    pub fn pad(self) -> Refusable<Axes> {
        for (length, ladder) in self.ladders.iter().enumerate() {
            let own = self.stretched(length, ladder[0]);
            let rows = self.run_each(&own);
            let is_number = |it: &Tensor| it.view().reals(None).iter().any(|x| x.is_finite());
            if !rows.iter().any(|(_, outputs)| outputs.iter().all(is_number)) {
                return Err(format!("its trial runs gave no finite results; {ADVICE}"));
            }
            for (row, expected) in rows {
                for value in [ladder[1], ladder[ladder.len() - 1]] {
                    let padded = self.run(&[&row], &own, &self.stretched(length, value));
                    let padded =
                        padded.map_err(|error| format!("a padded trial run failed ({error})"))?;
                    self.compare(&padded[0], &expected, false).map_err(|what| {
                        format!("in a trial run, padding changed {what}; {ADVICE}")
                    })?;
                }
            }
        }
        self.executable.rest();
        Ok(self.batcher.axes)
    }
}
