//! Driver log lines, held until a Python thread forwards them: workers never touch Python.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::process::PerProcess;
use crate::sync::Mutex;

const LINES_KEPT: usize = 1024;
const LINES_PER_ERROR: usize = 12;

/// The values are those of Python's `logging`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Level {
    Debug = 10,
    Info = 20,
    Warning = 30,
    Error = 40,
}

#[derive(Clone)]
pub struct Line {
    pub backend: &'static str,
    pub level: Level,
    pub text: String,
    position: u64,
    /// From a call whose failure is an answer rather than a fault.
    is_expected: bool,
}

static RECENT: PerProcess<Mutex<VecDeque<Line>>> = PerProcess::new();
static WRITTEN: AtomicU64 = AtomicU64::new(0);
static FORWARDED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static IS_ASKING: Cell<bool> = const { Cell::new(false) };
}

/// Runs calls that may well fail. Their complaints go into their errors, but are logged as debug.
pub fn asking<T>(calls: impl FnOnce() -> T) -> T {
    let before = IS_ASKING.replace(true);
    let result = calls();
    IS_ASKING.set(before);
    result
}

pub fn write(backend: &'static str, level: Level, message: &str) {
    let mut recent = RECENT.get().lock();
    for line in message.lines().map(str::trim).filter(|line| !line.is_empty()) {
        if recent.len() == LINES_KEPT {
            recent.pop_front();
        }
        // Drivers quote names from the model, which must not steer a terminal.
        let text = line.replace(char::is_control, " ");
        let (position, is_expected) = (WRITTEN.fetch_add(1, Relaxed), IS_ASKING.get());
        recent.push_back(Line { backend, level, text, position, is_expected });
    }
}

/// Where the next line will go. Taken before a driver call, for `complaints_since`.
pub fn position() -> u64 {
    WRITTEN.load(Relaxed)
}

/// The gravest and first lines of `backend` from `position` on; they hold the cause.
pub fn complaints_since(position: u64, backend: &str) -> Vec<String> {
    let recent = RECENT.get().lock();
    let lines = recent.iter().filter(|line| line.position >= position && line.backend == backend);
    let of = |level| lines.clone().filter(move |line| line.level == level);
    let lines = [Level::Error, Level::Warning, Level::Info].into_iter().flat_map(of);
    lines.take(LINES_PER_ERROR).map(|line| line.text.clone()).collect()
}

pub fn take_unforwarded() -> Vec<Line> {
    if FORWARDED.load(Relaxed) == position() {
        return Vec::new();
    }
    let recent = RECENT.get().lock();
    let start = FORWARDED.swap(position(), Relaxed);
    let level = |line: &Line| if line.is_expected { Level::Debug } else { line.level };
    let lines = recent.iter().filter(|line| line.position >= start);
    lines.map(|line| Line { level: level(line), ..line.clone() }).collect()
}
