//! Requests whose shapes are not compiled yet wait aside, so that a compile holds up no worker.

use std::sync::Arc;

use super::queue::{LaneId, Queue};
use super::{Request, background};
use crate::error::{Result, contain_panic};
use crate::plan::Shapes;

impl Queue {
    /// Has `shapes` compiled, unless the lane is compiling others. `request` runs again after that.
    pub(super) fn compile_for(
        &'static self,
        id: LaneId,
        shapes: Shapes,
        request: Option<&Arc<Request>>,
    ) {
        let model = self.update(&mut self.state.lock(), id, |lane| {
            let waiting = request.filter(|request| !request.promise.signal().is_settled());
            if let Some((request, (place, _))) =
                waiting.and_then(|it| Some((it, it.admission.get()?)))
            {
                lane.parked.insert(place.turn, (request.clone(), shapes.clone()));
            }
            (!std::mem::replace(&mut lane.is_compiling, true)).then(|| lane.model.clone())
        });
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
        let failed = self.update(&mut state, id, |lane| {
            lane.is_compiling = false;
            let parked = std::mem::take(&mut lane.parked).into_iter();
            let (failed, rest): (Vec<_>, Vec<_>) =
                parked.partition(|(_, (_, shapes))| outcome.is_err() && shapes == compiled);
            lane.requests.extend(rest.into_iter().map(|(turn, (request, _))| (turn, request)));
            failed
        });
        // It fails only for a device without a worker, and the one that parked these is still there.
        self.summon(state).ok();
        for (_, (request, _)) in failed.into_iter().flatten() {
            request.take_inputs();
            request.promise.settle(outcome.clone().map(|()| Default::default()));
        }
    }
}
