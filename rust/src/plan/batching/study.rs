//! Finds the batch axes and lengths of a model, and refuses one whose answers would change.

use std::collections::BTreeMap;

use super::axes::{NamedAxis, Role, Size};
use super::trial::Trial;
use super::{Axes, Fill};
use crate::error::{Error, Result};
use crate::graph::Refusable;
use crate::plan::Plan;
use crate::plan::validate::{input_named, tying_name};
use crate::tensor::{Dim, Shapes, Tensor, TensorSpec};

/// Few other axes have this size, so a batch of so many rows is easy to follow.
const FOLLOWED_ROWS: usize = 5;
const BATCH_NAMES: [&str; 4] = ["b", "bs", "n", "rows"];

/// For each input, its batch axis.
type Choice = Vec<Option<usize>>;
/// The inputs and axes that have one free dimension.
type Places = Vec<(usize, usize)>;

pub struct Study<'a> {
    pub plan: &'a Plan,
    /// Each with a rank.
    pub inputs: Vec<TensorSpec>,
    pub sample: Option<&'a [Tensor]>,
    pub listed: Vec<Shapes>,
    dimensions: Vec<Places>,
}

impl<'a> Study<'a> {
    pub fn new(plan: &'a Plan, sample: Option<&'a [Tensor]>, listed: Vec<Shapes>) -> Result<Self> {
        let mut inputs = plan.inputs().to_vec();
        for (index, spec) in inputs.iter_mut().enumerate().filter(|(_, spec)| spec.shape.is_none())
        {
            let shown = sample.map(|sample| sample[index].view().shape);
            let shape =
                shown.or(listed.first().map(|shapes| &shapes[index][..])).ok_or_else(|| {
                    let name = &spec.name;
                    Error::Unsupported(format!(
                        "input {name:?} has no rank, so `batching` and `pad` need a `sample`"
                    ))
                })?;
            spec.shape = Some(vec![Dim::Free; shape.len()]);
        }
        let study = Self { plan, dimensions: dimensions(&inputs), inputs, sample, listed };
        plan.options.pad.iter().try_for_each(|fill| study.check_fill(fill))?;
        Ok(study)
    }

    fn dims(&self, input: usize) -> &[Dim] {
        self.inputs[input].shape.as_deref().unwrap_or_default()
    }

    fn check_fill(&self, Fill { name, value }: &Fill) -> Result<()> {
        let index = input_named(&self.inputs, name);
        let spec =
            &self.inputs[index.map_err(|error| Error::Input(format!("in `pad`: {error}")))?];
        let (least, most) = if spec.dtype.is_integer() { spec.dtype.range() } else { (0.0, 1.0) };
        match spec.dtype.is_float() || (value.fract() == 0.0 && (least..=most).contains(value)) {
            true => Ok(()),
            false => Err(Error::Input(format!(
                "in `pad`: input {name:?} takes {}, which cannot hold {value}",
                spec.dtype
            ))),
        }
    }

    /// The first choice of batch axes that passes. Otherwise the likeliest one's fault is told.
    pub fn conclude(&self) -> Result<Axes> {
        let (choices, what) = match &self.plan.options.batching {
            Some(batching) => (self.choices(&batching.axes)?, "batched"),
            None => (vec![vec![None; self.inputs.len()]], "padded"),
        };
        let mut faults = Vec::new();
        for choice in choices {
            match self.examine(&choice) {
                Ok(axes) => return Ok(axes),
                Err(fault) => faults.push(fault),
            }
        }
        let fault = faults.first().map_or("no input has a batch axis", String::as_str);
        Err(Error::Unsupported(format!("the model cannot be {what}: {fault}")))
    }

    fn choices(&self, named: &[NamedAxis]) -> Result<Vec<Choice>> {
        let count = self.inputs.len();
        let of = |places: &[(usize, usize)]| -> Choice {
            let axis = |input| places.iter().find(|place| place.0 == input).map(|place| place.1);
            (0..count).map(axis).collect()
        };
        let given = self.named_places(named)?;
        let is_named_so = |&(input, axis): &(usize, usize)| match &self.dims(input)[axis] {
            Dim::Named(name) => {
                let name = name.to_lowercase();
                name.contains("batch") || BATCH_NAMES.contains(&&*name)
            }
            _ => false,
        };
        let sure: Places = match given.is_empty() {
            true => self.dimensions.iter().flatten().copied().filter(is_named_so).collect(),
            false => {
                let is_given = |places: &&Places| places.iter().any(|place| given.contains(place));
                let tied = self.dimensions.iter().filter(is_given).flatten();
                given.iter().chain(tied).copied().collect()
            }
        };
        if !sure.is_empty() {
            return Ok(vec![of(&sure)]);
        }
        let first_where = |is_it: &dyn Fn(&Dim) -> bool| -> Choice {
            (0..count).map(|input| self.dims(input).iter().position(is_it)).collect()
        };
        let mut choices = vec![first_where(&|dim| dim.size().is_none())];
        choices.extend(self.dimensions.iter().map(|places| of(places)));
        if let Some(&Dim::Fixed(rows)) = (0..count).find_map(|input| self.dims(input).first()) {
            let at = if rows == 1 { 0 } else { choices.len() };
            choices.insert(at, first_where(&|dim| dim.size() == Some(rows)));
        }
        choices.retain(|choice| choice.iter().any(Option::is_some));
        choices.dedup();
        Ok(choices)
    }

    /// Of those that are inputs.
    fn named_places(&self, named: &[NamedAxis]) -> Result<Places> {
        let mut places = Places::new();
        for NamedAxis { name, axis } in named {
            let axis = *axis as usize;
            let all = self.inputs.iter().chain(self.plan.outputs()).enumerate();
            let has_it = |(_, spec): &(usize, &TensorSpec)| {
                spec.name == *name && spec.shape.as_ref().is_none_or(|dims| axis < dims.len())
            };
            let (index, _) = { all }.find(has_it).ok_or_else(|| {
                Error::Input(format!("in `axes`: no input or output {name:?} has an axis {axis}"))
            })?;
            places.extend((index < self.inputs.len()).then_some((index, axis)));
        }
        Ok(places)
    }

    fn examine(&self, choice: &Choice) -> Refusable<Axes> {
        let mut batch_dims = choice
            .iter()
            .enumerate()
            .filter_map(|(input, axis)| Some(self.dims(input)[(*axis)?].size()));
        let fixed_rows = batch_dims.next().flatten();
        if fixed_rows == Some(0) || batch_dims.any(|size| size != fixed_rows) {
            return Err("its inputs take different numbers of rows".into());
        }
        let lengths = self.lengths(choice)?;
        let role = |(input, batch): (usize, &Option<usize>)| {
            let size = |(axis, dim): (usize, &Dim)| {
                let times: Vec<i64> =
                    lengths.iter().map(|it| it.contains(&(input, axis)).into()).collect();
                let offset = if times.contains(&1) { Some(0) } else { dim.size() };
                Size { offset: offset.map(|size| size as i64), times }
            };
            let sizes = self.dims(input).iter().enumerate().map(size).collect();
            Role { batch_axis: batch.map(|axis| axis as u32), sizes }
        };
        let mut axes = Axes {
            inputs: choice.iter().enumerate().map(role).collect(),
            outputs: vec![Role::default(); self.plan.outputs().len()],
            lengths: lengths.len() as u32,
            only_rows: fixed_rows.map(|rows| rows as u32),
            key: String::new(),
        };
        let is_batched = choice.iter().any(Option::is_some);
        if is_batched && (fixed_rows == Some(1) || self.plan.portable().is_none()) {
            self.set_declared_axes(&mut axes)?;
        }
        // Rows that never meet need no trial.
        if fixed_rows == Some(1) && lengths.is_empty() {
            return Ok(axes);
        }
        let mut trial = Trial::new(self, axes)?;
        if is_batched && fixed_rows != Some(1) {
            if let Some(model) = self.plan.portable() {
                let rows = fixed_rows.unwrap_or(FOLLOWED_ROWS);
                let reading = model.read(&self.inputs, &trial.shapes_with(rows), false);
                let reading = reading
                    .map_err(|error| format!("its operators cannot be followed: {error}"))?;
                trial.set_output_axes(reading.program.follow_rows(choice, rows)?);
            }
            trial.mix_rows()?;
        }
        (0..lengths.len()).try_for_each(|length| trial.stretch(length))?;
        trial.pad()
    }

    /// The free dimensions that only inputs with a fill value have.
    fn lengths(&self, choice: &Choice) -> Refusable<Vec<Places>> {
        let pad = &self.plan.options.pad;
        let is_padded = |input: usize| pad.iter().any(|fill| fill.name == self.inputs[input].name);
        let can_grow = |&(input, axis): &(usize, usize)| {
            let is_one = |shapes: &Shapes| shapes[input][axis] == 1;
            choice[input] != Some(axis)
                && (self.listed.is_empty() || !self.listed.iter().all(is_one))
        };
        let mut free = self.dimensions.clone();
        free.iter_mut().for_each(|places| places.retain(can_grow));
        let (lengths, others): (Vec<_>, Vec<_>) = (free.into_iter().filter(|it| !it.is_empty()))
            .partition(|places| places.iter().all(|place| is_padded(place.0)));
        let has = |places: &Places, input| places.iter().any(|place| place.0 == input);
        let idle = |input: &usize| is_padded(*input) && !lengths.iter().any(|it| has(it, *input));
        let Some(input) = (0..self.inputs.len()).find(idle) else { return Ok(lengths) };
        let mut sharers = others.iter().filter(|places| has(places, input)).flatten();
        let name = &self.inputs[input].name;
        Err(match sharers.find(|place| !is_padded(place.0)) {
            Some(&(other, _)) => {
                let other = &self.inputs[other].name;
                format!("input {other:?} is as long as {name:?}, so it needs a value in `pad` too")
            }
            None => {
                format!("input {name:?} is in `pad`, but has no free dimension besides its rows")
            }
        })
    }

    /// Where operators cannot or need not be followed: the axis that is named, or has the rows' size.
    fn set_declared_axes(&self, axes: &mut Axes) -> Refusable<()> {
        let named = self.plan.options.batching.iter().flat_map(|batching| &batching.axes);
        let rows = axes.fixed_rows();
        for (role, spec) in axes.outputs.iter_mut().zip(self.plan.outputs()) {
            let given = named.clone().find(|it| it.name == spec.name).map(|it| it.axis);
            let position = |dims: &Vec<Dim>| {
                let fixed = dims.iter().position(|dim| dim.size() == rows);
                fixed.or(dims.first().filter(|dim| dim.size().is_none()).map(|_| 0))
            };
            role.batch_axis =
                given.or(spec.shape.as_ref().map_or(Some(0), position).map(|it| it as u32));
            role.batch_axis
                .ok_or_else(|| format!("its output {:?} has no batch axis", spec.name))?;
        }
        Ok(())
    }
}

/// Free dimensions are one if they have one name, or none that means anything and the same axis.
fn dimensions(inputs: &[TensorSpec]) -> Vec<Places> {
    let mut all = BTreeMap::<_, Places>::new();
    for (input, dims) in
        inputs.iter().map(|spec| spec.shape.as_deref().unwrap_or_default()).enumerate()
    {
        for (axis, dim) in dims.iter().enumerate().filter(|(_, dim)| dim.size().is_none()) {
            let name = tying_name(dims, dim).filter(|name| !is_generated(name)).ok_or(axis);
            all.entry(name).or_default().push((input, axis));
        }
    }
    let mut dimensions: Vec<Places> = all.into_values().collect();
    dimensions.sort();
    dimensions
}

/// By tf2onnx and by PyTorch.
fn is_generated(name: &str) -> bool {
    name.starts_with("unk__") || name.contains("_dynamic_axes_")
}
