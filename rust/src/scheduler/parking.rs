//! Requests whose shapes are not compiled yet wait aside, so that a compile holds up no worker.

use super::line::Pieces;
use super::queue::{LaneId, Queue};
use super::{Request, background};
use crate::error::{Error, Result, contain_panic};
use crate::tensor::Shapes;

impl Queue {
    /// Has `shapes` compiled, unless the lane is compiling others. `pieces` run again after that.
    pub(super) fn compile_for(&'static self, id: LaneId, shapes: Shapes, pieces: Pieces) {
        let requests: Vec<_> = pieces.iter().map(|piece| piece.request.clone()).collect();
        let model = self.update(&mut self.state.lock(), id, |lane| {
            for mut piece in pieces {
                piece.is_ripe = true;
                lane.parked.insert((piece.request.turn, piece.rows.start), (piece, shapes.clone()));
            }
            (!std::mem::replace(&mut lane.is_compiling, true)).then(|| lane.model.clone())
        });
        // Some may have been given up on their way aside.
        let given_up =
            requests.into_iter().filter(|it| it.promise.signal().is_settled() && self.withdraw(it));
        Request::end_all(given_up.map(|request| (request, Err(Error::Cancelled))));
        let Some(model) = model.flatten() else { return };
        let wanted = shapes.clone();
        let started = background::start(move || {
            self.unpark(id, &wanted, contain_panic(|| model.plan().prepare(&wanted)));
            Ok(())
        });
        if let Some(Err(no_thread)) = started.take() {
            self.unpark(id, &shapes, Err(no_thread));
        }
    }

    /// Those that wait for other shapes are parked again, and so start the next compile.
    fn unpark(&'static self, id: LaneId, compiled: &Shapes, outcome: Result<()>) {
        let mut state = self.state.lock();
        self.fit_workers(&mut state, id);
        let failed = self.update(&mut state, id, |lane| {
            lane.is_compiling = false;
            let parked = std::mem::take(&mut lane.parked).into_iter();
            let (failed, rest): (Vec<_>, Vec<_>) =
                parked.partition(|(_, (_, shapes))| outcome.is_err() && shapes == compiled);
            rest.into_iter().for_each(|(_, (piece, _))| lane.line.insert(piece));
            failed
        });
        // It fails only for a device without a worker, and the one that parked these is still there.
        self.summon(state).ok();
        let failed = failed.into_iter().flatten().map(|(_, (piece, _))| piece.request);
        Request::end_all(
            failed.map(|request| (request, outcome.clone().map(|()| Default::default()))),
        );
    }
}
