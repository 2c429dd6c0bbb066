//! What NNRt's builders accept: `builders.txt`, and the checks that fit no table.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use npuasync::tensor::DType;

use crate::model::{Graph, Operand, Operation};
use crate::{Api, FAILED, INVALID_PARAMETER, Outcome, ensure, valid};

const LAST_OF_API_11: usize = 56;

pub struct Builder {
    pub name: String,
    inputs: RangeInclusive<usize>,
    outputs: RangeInclusive<usize>,
    most_parameters: usize,
    parameters: Vec<Parameter>,
}

#[derive(Clone)]
struct Parameter {
    kind: i32,
    name: &'static str,
    dtype: &'static str,
    count: Option<usize>,
    rank: Option<usize>,
    values: Option<RangeInclusive<usize>>,
    is_pad: bool,
}

static BUILDERS: LazyLock<Vec<Builder>> = LazyLock::new(|| {
    let number = |text: &str| text.parse::<usize>().unwrap();
    let range = |text: &str| {
        text.split_once("..").map(|(least, most)| number(least)..=number(most)).unwrap()
    };
    let mut builders: Vec<Builder> = Vec::new();
    for line in include_str!("builders.txt")
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
    {
        let words: Vec<&str> = line.split_whitespace().collect();
        let field = |name: &str| words.iter().find_map(|word| word.strip_prefix(name));
        match line.starts_with(' ') {
            true => builders.last_mut().unwrap().parameters.push(Parameter {
                kind: number(words[0]) as i32,
                name: words[1],
                dtype: words[2],
                count: field("count=").map(number),
                rank: field("rank=").map(number),
                values: field("values=").map(range),
                is_pad: words.contains(&"pad"),
            }),
            false => builders.push(Builder {
                name: words[1].into(),
                inputs: range(words[2]),
                outputs: range(words[3]),
                most_parameters: number(words[4]),
                parameters: Vec::new(),
            }),
        }
    }
    // The two pools accept each other's parameters.
    let is_pool = |builder: &Builder| builder.name.ends_with("_POOL");
    let shared: Vec<Parameter> =
        builders.iter().filter(|it| is_pool(it)).flat_map(|it| it.parameters.clone()).collect();
    builders
        .iter_mut()
        .filter(|it| is_pool(it))
        .for_each(|pool| pool.parameters.clone_from(&shared));
    if std::env::var("NNRT_SIM_API").is_ok_and(|level| level == "11") {
        builders.truncate(LAST_OF_API_11);
    }
    builders
});

pub fn of(code: i32) -> Option<&'static Builder> {
    BUILDERS.get(usize::try_from(code).ok()?.checked_sub(1)?)
}

/// An operation in its model.
#[derive(Clone, Copy)]
pub struct Call<'g> {
    pub graph: &'g Graph,
    pub operation: &'g Operation,
    builder: &'static Builder,
}

impl<'g> Call<'g> {
    pub fn new(graph: &'g Graph, operation: &'g Operation) -> Outcome<Self> {
        Ok(Self { graph, operation, builder: of(operation.code).ok_or(INVALID_PARAMETER)? })
    }

    pub fn name(self) -> &'static str {
        &self.builder.name
    }

    pub fn input(self, slot: usize) -> &'g Operand {
        &self.graph.tensors[self.operation.inputs[slot] as usize]
    }

    fn parameters(
        self,
    ) -> impl DoubleEndedIterator<Item = (Option<&'static Parameter>, &'g Operand)> {
        let operands =
            self.operation.parameters.iter().map(|&index| &self.graph.tensors[index as usize]);
        operands.map(|operand| {
            (self.builder.parameters.iter().find(|it| it.kind == operand.kind), operand)
        })
    }

    /// Of the last parameter of that name. A pad is a `PAD_MODE` or a `PAD` by its length.
    pub fn list(self, name: &str) -> Option<Vec<f64>> {
        let is_wanted = |(parameter, operand): &(Option<&Parameter>, &Operand)| match parameter {
            Some(Parameter { is_pad: true, .. }) => {
                name == if operand.count() == 1 { "PAD_MODE" } else { "PAD" }
            }
            known => known.is_some_and(|known| {
                known.name == name || (name == "ACTIVATION" && known.name.starts_with(name))
            }),
        };
        self.parameters().rfind(is_wanted)?.1.numbers()
    }

    pub fn number(self, name: &str, default: f64) -> f64 {
        self.list(name).map_or(default, |numbers| numbers[0])
    }
}

fn check_parameter(call: Call, parameter: &Parameter, operand: &Operand) -> Outcome {
    let (dtype, count, values) = match (parameter.is_pad, operand.count()) {
        (true, 1) => ("int8", Some(1), Some(0..=2)),
        (true, _) => ("int64", Some(4), None),
        _ => (parameter.dtype, parameter.count, parameter.values.clone()),
    };
    valid(operand.dtype().map(DType::name) == Some(dtype))?;
    valid(
        count.is_none_or(|count| count == operand.count())
            && parameter.rank.is_none_or(|rank| rank == operand.shape.len()),
    )?;
    if call.name() == "SPLIT" && parameter.name != "AXIS" {
        return Api::contract(
            operand.data.is_some() || operand.count() == 0,
            "a parameter of SPLIT has data",
        );
    }
    let numbers = operand.numbers().ok_or(INVALID_PARAMETER)?;
    Api::contract(parameter.name != "CROPS" || numbers.len() >= 4, "there are four crops")?;
    valid(values.is_none_or(|values| numbers[0] >= 0.0 && values.contains(&(numbers[0] as usize))))
}

pub fn check_added(graph: &Graph, operation: &Operation) -> Outcome {
    let call @ Call { builder, .. } = Call::new(graph, operation)?;
    valid(
        builder.inputs.contains(&operation.inputs.len())
            && builder.outputs.contains(&operation.outputs.len()),
    )?;
    valid(operation.parameters.len() <= builder.most_parameters)?;
    for (parameter, operand) in call.parameters() {
        check_parameter(call, parameter.ok_or(INVALID_PARAMETER)?, operand)?;
    }
    let rank = |slot: usize| call.input(slot).shape.len();
    valid(match call.name() {
        "CONV2D" | "CONV2D_TRANSPOSE" => rank(1) == 4,
        "DEPTHWISE_CONV2D_NATIVE" => rank(0) == 4 && rank(1) == 4,
        "FULL_CONNECTION" => call.list("AXIS").is_none() || call.number("USE_AXIS", 1.0) != 0.0,
        "CAST" => {
            let data = call.input(1).data.as_ref().ok_or(INVALID_PARAMETER)?;
            Api::contract(data.len() >= 4, "the type of a CAST has four bytes")?;
            (0..=12).contains(&i32::from_ne_bytes(*data.first_chunk().unwrap()))
        }
        "LAYER_NORM" => {
            let axis = call.number("BEGIN_NORM_AXIS", 1.0);
            (1.0..rank(0) as f64).contains(&axis)
                && (1..3).all(|slot| call.input(slot).shape == call.input(0).shape[axis as usize..])
        }
        _ => true,
    })
}

pub fn check_finished(graph: &Graph) -> Outcome {
    let operands = graph.operations.iter().flat_map(|it| it.inputs.iter().chain(&it.outputs));
    let mut operands = operands.chain(&graph.inputs).chain(&graph.outputs);
    Api::contract(
        operands.all(|&index| graph.tensors[index as usize].kind == 0),
        "no operand is a parameter too",
    )?;
    for operation in &graph.operations {
        let call = Call::new(graph, operation)?;
        let has = |name| call.list(name).is_some();
        Api::contract(call.name() != "SCALE" || has("AXIS"), "SCALE has an axis")?;
        ensure(call.name() != "QUANT_DTYPE_CAST" || (has("SRC_T") && has("DST_T")), FAILED)?;
    }
    Ok(())
}
