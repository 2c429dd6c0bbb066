//! What a worker does with a batch: merge it, run it, and part the outputs.

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use super::line::{Piece, Pieces};
use super::pace::Run;
use super::{Input, Operands, Request};
use crate::backends::Load;
use crate::error::{Error, Result, contain_panic};
use crate::plan::{Extent, Lack, Merged, Plan, deliver};
use crate::tensor::{Shapes, TensorRef, Tensors, bytes_copied};
use crate::trace;

/// For each piece, its request's outcome, unless other pieces of that are still to run.
type Outcomes = SmallVec<Option<Result<Tensors>>, 1>;

pub struct Runner<'a> {
    plan: &'a Plan,
    load: Load<'a>,
    /// The requests that have an outcome, which their callers have not heard yet.
    pub ended: SmallVec<(Arc<Request>, Result<Tensors>), 1>,
    /// Shapes that should be compiled, each with the pieces that wait for that.
    pub lacking: Vec<(Shapes, Pieces)>,
}

impl<'a> Runner<'a> {
    pub fn new(plan: &'a Plan, load: Load<'a>) -> Self {
        Self { plan, load, ended: SmallVec::new(), lacking: Vec::new() }
    }

    /// A batch that fails is halved until the request at fault stands alone. Tells what the run
    /// took, if it went well at once.
    pub fn run(&mut self, mut pieces: Pieces) -> Option<Run> {
        let (started, copied) = (Instant::now(), bytes_copied());
        let is_over = |piece: &Piece| piece.request.is_over(started);
        if pieces.iter().any(is_over) {
            let over: Pieces;
            (over, pieces) = pieces.into_iter().partition(is_over);
            self.ended.extend(over.into_iter().map(|piece| (piece.request, Err(Error::Timeout))));
        }
        let first = &pieces.first()?.request;
        let mut run = || {
            contain_panic(|| match self.frame(&pieces) {
                Some(frame) => self.run_merged(&pieces, frame),
                None => self.run_whole(first),
            })
        };
        let outcomes = match first.stats.trace(pieces.iter().map(|piece| piece.request.turn)) {
            Some(context) => {
                note_waits(&pieces, started);
                context.around("run", format!("run of {}", pieces.len()), run)
            }
            None => run(),
        };
        let (is_sound, time) = (outcomes.is_ok(), started.elapsed());
        let outcomes = match outcomes {
            Ok(Some(outcomes)) => outcomes,
            Ok(None) => {
                self.lacking.last_mut().expect("they wait for shapes").1 = pieces;
                return None;
            }
            Err(_) if pieces.len() > 1 => {
                let rest = pieces.drain(pieces.len() / 2..).collect();
                self.run(pieces);
                self.run(rest);
                return None;
            }
            Err(error) => [Some(Err(error))].into(),
        };
        let beginning = pieces.iter().filter(|piece| piece.rows.start == 0);
        let waits = beginning.map(|piece| started.duration_since(piece.request.submitted));
        let rows = pieces.iter().map(|piece| piece.rows.len()).sum();
        first.stats.record_run(rows, waits, time, bytes_copied() - copied);
        let elements = pieces.iter().map(Piece::elements).sum();
        let ended = pieces.into_iter().zip(outcomes);
        self.ended.extend(ended.filter_map(|(piece, outcome)| Some((piece.request, outcome?))));
        is_sound.then_some(Run { time, elements })
    }

    /// `None` for a lone request that runs as it is.
    fn frame(&self, pieces: &[Piece]) -> Option<Extent> {
        let (batcher, fit) = (self.plan.batcher.as_ref()?, pieces[0].request.fit.as_ref()?);
        let mut needed = fit.extent.with_rows(0);
        pieces.iter().for_each(|piece| needed.join(piece.request.extent(), piece.rows.len()));
        let frame = batcher.frame(&fit.kind, &needed).expect("a part of a batch fits as all does");
        (pieces.len() > 1 || frame != fit.extent || needed != frame).then_some(frame)
    }

    /// `None` if the inputs have to wait for their shapes to be compiled.
    fn execute(&mut self, inputs: &[TensorRef], load: Load) -> Result<Option<Tensors>> {
        if let Some(Lack { shapes, must_wait }) = self.plan.lacks(inputs) {
            self.lacking.push((shapes, Pieces::new()));
            if must_wait {
                return Ok(None);
            }
        }
        trace::span("execute", || "execute".into(), || self.plan.execute(inputs, load)).map(Some)
    }

    fn run_whole(&mut self, request: &Request) -> Result<Option<Outcomes>> {
        let mut operands = request.take_operands();
        let out: Vec<_> =
            operands.out.iter().map(|it| Some(it.as_ref()?.buffer().clone())).collect();
        let load = Load { variables: request.variables.as_deref(), out: &out, ..self.load };
        let inputs = trace::copy("pack", || pack(self.plan, &mut operands.inputs))?;
        let outputs = self.execute(&inputs, load)?;
        drop(inputs);
        let Some(outputs) = outputs else {
            *request.operands.lock() = operands;
            return Ok(None);
        };
        Ok(Some([Some(self.deliver(outputs, &operands))].into()))
    }

    fn deliver(&self, mut outputs: Tensors, operands: &Operands) -> Result<Tensors> {
        for ((claim, output), spec) in
            operands.out.iter().zip(&mut outputs).zip(self.plan.outputs())
        {
            claim.iter().try_for_each(|claim| {
                trace::copy("to buffer", || deliver(spec, output, claim.buffer()))
            })?;
        }
        Ok(outputs)
    }

    fn run_merged(&mut self, pieces: &[Piece], frame: Extent) -> Result<Option<Outcomes>> {
        let batcher = self.plan.batcher.as_ref().expect("it gave the frame");
        let (mut merged, mut starts) =
            (Merged::new(batcher, frame), Vec::with_capacity(pieces.len()));
        let merge = |Piece { request, rows, .. }: &Piece| {
            // A split request may have been given up meanwhile.
            let mut operands = Some(request.operands.lock())
                .filter(|it| !it.inputs.is_empty())
                .ok_or(Error::Cancelled)?;
            let inputs = pack(self.plan, &mut operands.inputs)?;
            merged.push(&inputs, request.extent(), rows.clone()).map(|start| starts.push(start))
        };
        trace::copy("merge", || pieces.iter().try_for_each(merge))?;
        let load = Load { is_merged: pieces.len() > 1, ..self.load };
        let Some(outputs) = self.execute(&merged.finish()?, load)? else { return Ok(None) };
        merged.check(&outputs)?;
        let hand_out = |(Piece { request, rows, .. }, at): (&Piece, usize)| {
            let write = |own: &mut Tensors| {
                merged.hand_out(&outputs, at, (request.extent(), rows.clone()), own)
            };
            let collected = request.collect(rows.len(), write)?;
            Some(collected.and_then(|outputs| self.deliver(outputs, &request.operands.lock())))
        };
        Ok(Some(trace::copy("part", || pieces.iter().zip(starts).map(hand_out).collect())))
    }
}

fn note_waits(pieces: &[Piece], started: Instant) {
    for Piece { request, .. } in pieces.iter().filter(|piece| piece.rows.start == 0) {
        if let Some(context) = request.stats.trace([request.turn]) {
            context.record("queue", "queue".into(), (request.submitted, started), None);
        }
    }
}

fn pack<'i>(plan: &Plan, inputs: &'i mut [Input]) -> Result<SmallVec<TensorRef<'i>, 4>> {
    let named = inputs.iter_mut().zip(plan.inputs());
    let mut tensors = SmallVec::new();
    for (input, spec) in named {
        tensors.push(input.pack().map_err(|error| error.in_input(&spec.name))?);
    }
    Ok(tensors)
}
