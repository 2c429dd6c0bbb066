//! Spans of time, for a profile. They are recorded only on a thread that has been given a recorder.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::sync::Mutex;

/// Later ones are only counted.
const MOST_SPANS: usize = 1_000_000;

pub struct Span {
    pub kind: &'static str,
    pub name: String,
    /// From when recording began.
    pub start: Duration,
    pub duration: Duration,
    /// `None` for a wait.
    pub thread: Option<usize>,
    pub requests: Arc<[u64]>,
    pub cycles: Option<u64>,
}

pub struct Recorder {
    began: Instant,
    /// With the count of those that found no room.
    spans: Mutex<(Vec<Span>, usize)>,
}

/// A recorder, and the requests that work is being done for.
#[derive(Clone)]
pub struct Context(pub Arc<Recorder>, pub Arc<[u64]>);

static THREADS: AtomicUsize = AtomicUsize::new(1);

thread_local! {
    static CURRENT: RefCell<Option<Context>> = const { RefCell::new(None) };
    static THREAD: usize = THREADS.fetch_add(1, Relaxed);
}

impl Recorder {
    pub fn start() -> Arc<Self> {
        Arc::new(Self { began: Instant::now(), spans: Mutex::default() })
    }

    pub fn take(&self) -> (Vec<Span>, usize) {
        std::mem::take(&mut self.spans.lock())
    }
}

impl Context {
    pub fn record(
        &self,
        kind: &'static str,
        name: String,
        (start, end): (Instant, Instant),
        cycles: Option<u64>,
    ) {
        let Self(recorder, requests) = self;
        let start = start.max(recorder.began);
        let (start, duration) = (start - recorder.began, end.saturating_duration_since(start));
        let (thread, requests) =
            ((kind != "queue").then(|| THREAD.with(|it| *it)), requests.clone());
        let (spans, dropped) = &mut *recorder.spans.lock();
        match spans.len() < MOST_SPANS {
            true => spans.push(Span { kind, name, start, duration, thread, requests, cycles }),
            false => *dropped += 1,
        }
    }

    /// Records `work` as a span, and the spans inside it.
    pub fn around<T>(self, kind: &'static str, name: String, work: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(Some(self));
        let result = span(kind, || name, work);
        CURRENT.set(outer);
        result
    }
}

pub fn current() -> Option<Context> {
    CURRENT.with_borrow(Clone::clone)
}

#[inline]
pub fn span<T>(kind: &'static str, name: impl FnOnce() -> String, work: impl FnOnce() -> T) -> T {
    let began = current().map(|context| (context, Instant::now()));
    let result = work();
    if let Some((context, start)) = began {
        context.record(kind, name(), (start, Instant::now()), None);
    }
    result
}

pub fn copy<T>(what: &'static str, work: impl FnOnce() -> T) -> T {
    span("copy", || what.into(), work)
}
