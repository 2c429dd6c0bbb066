//! What a plan or a lane has to tell, as plain tuples and as warnings.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::plan::{Placement, Report, Status, Warning};
use crate::scheduler::{Lane, Times};
use crate::trace::Span;

/// ([(device, [(name, operator, reason)])], check)
pub fn placement(py: Python, placement: &Placement) -> PyResult<Py<PyAny>> {
    let partitions = placement.partitions.iter().map(|partition| {
        let nodes =
            partition.nodes.iter().map(|node| (&node.label.name, &node.label.op, &node.reason));
        (partition.device, nodes.collect::<Vec<_>>())
    });
    (partitions.collect::<Vec<_>>(), &placement.check).into_py_any(py)
}

/// (placement, precision, [(name, error, tolerance, largest difference, ok)], (name, operator))
pub fn report(py: Python, report: &Report) -> PyResult<Py<PyAny>> {
    let outputs =
        report.outputs.iter().map(|it| (&it.name, it.error, it.tolerance, it.largest, it.ok));
    let first = report.first_divergence.as_ref().map(|label| (&label.name, &label.op));
    (placement(py, &report.placement)?, report.precision, outputs.collect::<Vec<_>>(), first)
        .into_py_any(py)
}

/// The fields of `Stats`. Times are (count, total, p50, p90, p99, max).
pub fn stats(py: Python, lane: &Lane) -> PyResult<Py<PyAny>> {
    let ((queued, running), it) = (lane.depth(), lane.stats.snapshot());
    let times = |times: &Times| {
        let [p50, p90, p99, max] =
            [0.5, 0.9, 0.99, 1.0].map(|share| times.quantile(share).as_secs_f64());
        (times.count(), times.total.as_secs_f64(), p50, p90, p99, max)
    };
    let counts = (
        it.completed,
        it.failed,
        it.cancelled,
        it.timed_out,
        it.rejected,
        it.invalid,
        queued,
        running,
    );
    (counts, it.batch_sizes, times(&it.queue_time), times(&it.execute_time), it.bytes_copied)
        .into_py_any(py)
}

/// ([the fields of `Span`], how many were dropped)
pub fn spans(py: Python, (spans, dropped): (Vec<Span>, usize)) -> PyResult<Py<PyAny>> {
    let fields = spans.iter().map(|it| {
        let (start, duration) = (it.start.as_secs_f64(), it.duration.as_secs_f64());
        (it.kind, &it.name, start, duration, it.thread, &*it.requests, it.cycles)
    });
    (fields.collect::<Vec<_>>(), dropped).into_py_any(py)
}

pub fn forward_warnings(py: Python, status: &Status) -> PyResult<()> {
    for (kind, text) in status.take_warnings() {
        py.import("npuasync._errors")?.call_method1("warn", (text, kind != Warning::ManyShapes))?;
    }
    Ok(())
}
