//! Groups a program's steps into as few parts as their dependencies allow.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};

use crate::graph::{Form, Graph, Id, Op, Program};
use crate::plan::store::recipe::ISLAND;

const TIED: &str = "it lies between CPU nodes that share a value which cannot leave their engine";
const TOO_MANY: &str = "the model falls into too many parts, and the device has the largest";

/// Each cut takes time and memory in proportion to the whole model, so their product is bounded.
const MOST_CUTS_TIMES_STEPS: usize = 1 << 19;
const FEWEST_CUTS: usize = 8;
/// Operations that a part must do for each element that it takes or gives.
const WORK_PER_TRANSFER: usize = 4;
/// And in all, unless it has a matrix product.
const LEAST_WORK: usize = 1 << 16;

/// For each step, why it is on the CPU.
pub type Reasons = Vec<Option<String>>;

pub struct Part {
    pub on_device: bool,
    pub steps: Vec<usize>,
    /// From the model's inputs and earlier parts.
    pub reads: Vec<Id>,
    /// For later parts and the model's outputs.
    pub makes: Vec<Id>,
}

/// Adds to `reasons` the steps that are better off on the CPU.
pub fn partition(program: &Program, reasons: &mut Reasons) -> Vec<Part> {
    loop {
        let alternatives =
            [false, true].map(|device_first| alternate(program, reasons, device_first));
        let cost =
            |parts: &Vec<Part>| (parts.len(), parts.iter().filter(|part| part.on_device).count());
        let parts = alternatives.into_iter().min_by_key(cost).expect("there are two");
        let mut moves = misplaced(program, &parts);
        if moves.is_empty() {
            let most = FEWEST_CUTS.max(MOST_CUTS_TIMES_STEPS / program.steps.len().max(1));
            let mut movable: Vec<&Part> = parts
                .iter()
                .filter(|part| part.on_device && is_translated(program, part))
                .collect();
            movable.sort_by_key(|part| Reverse(part.steps.len()));
            moves.extend(movable.into_iter().skip(most).map(|part| (part, TOO_MANY)));
        }
        if moves.is_empty() {
            return parts;
        }
        for (part, reason) in moves {
            part.steps.iter().for_each(|&step| reasons[step] = Some(reason.into()));
        }
    }
}

/// A replayed operation may have no translation, and so no other place to run.
fn is_translated(program: &Program, part: &Part) -> bool {
    part.steps.iter().all(|&step| program.steps[step].refusal().is_none())
}

/// The parts on the device that cannot be there, or do not pay.
fn misplaced<'p>(program: &Program, parts: &'p [Part]) -> Vec<(&'p Part, &'static str)> {
    let reads =
        parts.iter().enumerate().flat_map(|(at, it)| it.reads.iter().map(move |id| (id, at)));
    let last_reader: HashMap<&Id, usize> = reads.collect();
    let (mut moves, mut tied_until) = (Vec::new(), 0);
    for (index, part) in parts.iter().enumerate() {
        let foreign = part.makes.iter().filter(|&&id| program.edges[id].form == Form::Foreign);
        if !part.on_device {
            tied_until =
                foreign.filter_map(|id| last_reader.get(id)).fold(tied_until, |a, &b| a.max(b));
        } else if index < tied_until {
            moves.push((part, TIED));
        } else if parts.len() > 1
            && is_translated(program, part)
            && !pays(&program.subgraph(&part.steps, &part.makes))
        {
            moves.push((part, ISLAND));
        }
    }
    moves
}

/// Parts take turns, and each step joins the first of its side that has all that it reads.
fn alternate(program: &Program, reasons: &Reasons, device_first: bool) -> Vec<Part> {
    let (mut made_in, mut turns): (HashMap<Id, usize>, Vec<Vec<usize>>) = Default::default();
    let is_device_turn = |turn: usize| turn.is_multiple_of(2) == device_first;
    for (index, step) in program.steps.iter().enumerate() {
        let ready = step.reads.iter().filter_map(|id| made_in.get(id).copied()).max().unwrap_or(0);
        let turn = ready + usize::from(is_device_turn(ready) != reasons[index].is_none());
        turns.resize(turns.len().max(turn + 1), Vec::new());
        turns[turn].push(index);
        made_in.extend(step.makes.iter().map(|&id| (id, turn)));
    }
    let mut needed: HashSet<Id> = program.outputs.iter().copied().collect();
    let mut parts = Vec::new();
    for (turn, steps) in turns.into_iter().enumerate().rev().filter(|(_, steps)| !steps.is_empty())
    {
        let members = || steps.iter().map(|&step| &program.steps[step]);
        let is_outer =
            |id: &Id| made_in.get(id).map_or(program.inputs.contains(id), |&other| other != turn);
        let reads: BTreeSet<Id> =
            members().flat_map(|step| step.reads.clone()).filter(is_outer).collect();
        let makes = members()
            .flat_map(|step| step.makes.clone())
            .filter(|id| needed.contains(id))
            .collect();
        needed.extend(&reads);
        parts.push(Part {
            on_device: is_device_turn(turn),
            reads: reads.into_iter().collect(),
            makes,
            steps,
        });
    }
    parts.reverse();
    parts
}

fn pays(graph: &Graph) -> bool {
    let count = |id: Id| graph.values[id].count();
    let transfers: usize =
        graph.inputs.iter().chain(&graph.outputs).map(|port| count(port.id)).sum();
    let (mut work, mut least) = (0, LEAST_WORK);
    for node in graph.nodes.iter().filter(|node| !node.op.moves()) {
        let input = &graph.values[node.inputs[0]];
        work += match node.op {
            Op::Conv { .. } | Op::TransposeConv(_) => return true,
            Op::FullyConnected | Op::MatMul => {
                least = 0;
                count(node.output) * input.shape[input.shape.len() - 1]
            }
            _ => count(node.output).max(input.count()),
        };
    }
    work >= least.max(WORK_PER_TRANSFER * transfers)
}
