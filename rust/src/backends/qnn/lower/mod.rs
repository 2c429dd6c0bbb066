//! Rewrites a graph until each node is one operator of QNN that the driver validates.

mod borders;
mod floats;
mod quirks;

use super::accelerator::ARITHMETIC;
use crate::backends::lowering::{self, Dialect, storage};
use crate::graph::passes::Arithmetic;
use crate::graph::{Graph, Node, Op, Refusable, Term, Value};

type Validate<'a> = &'a dyn Fn(&[Value], &Node) -> Refusable<()>;

struct Htp<'a>(Validate<'a>);

/// The error has the step of the node that has no lowering.
pub fn lower(graph: &Graph, validate: Validate) -> Result<Graph, (usize, String)> {
    Ok(quirks::keep_rounding(lowering::lower(graph, &Htp(validate))?, validate))
}

impl Dialect for Htp<'_> {
    fn arithmetic(&self) -> Arithmetic {
        ARITHMETIC
    }

    /// Only windows over volumes and transposes see five axes: elsewhere the driver validates them,
    /// and then often crashes or fails.
    fn max_rank(&self) -> usize {
        5
    }

    /// Inputs and outputs keep the model's types, and are converted on the device.
    fn port(&self, value: &Value) -> Refusable<Value> {
        Ok(storage::outer(value))
    }

    fn emit<'b>(&self, op: &Op, inputs: &[Term<'b>], output: &Value) -> Refusable<Term<'b>> {
        quirks::emit(op, inputs, output)
    }

    /// The quirks have all that is known to work.
    fn substitute<'b>(&self, _: &Op, _: &[Term<'b>], _: &Value) -> Option<Refusable<Term<'b>>> {
        None
    }

    fn validate(&self, values: &[Value], node: &Node) -> Refusable<()> {
        self.0(values, node)
    }
}

/// For elementwise work. A short last axis is padded to 32 elements, which would all be computed.
fn widely<'b>(x: Term<'b>, act: impl FnOnce(Term<'b>) -> Term<'b>) -> Term<'b> {
    let shape = x.shape();
    let is_narrow = shape[shape.len() - 1] < 16;
    act(if is_narrow { x.reshape(&[x.value().count()]) } else { x }).reshape(&shape)
}
