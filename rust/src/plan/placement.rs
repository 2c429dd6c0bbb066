//! Where a session's nodes run, and what else its caller should learn from compiling.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::CPU;
use super::store::cache::CacheState;
use super::store::recipe::{ISLAND, Placed, Variant};
use crate::error::Error;
use crate::graph::Label;
use crate::sync::Mutex;

/// In a warning; the placement has them all.
const NODES_NAMED: usize = 3;

#[derive(Clone, Default)]
pub struct Placement {
    pub partitions: Vec<Partition>,
    /// The outcome of the check against the CPU, if there is a device to check.
    pub check: Option<String>,
}

#[derive(Clone)]
pub struct Partition {
    pub device: &'static str,
    pub nodes: Vec<Placed>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Warning {
    Fallback,
    /// A request fell back because of what its inputs held.
    Values,
    /// Or because the device was lost each time that it ran.
    LostTwice,
    /// The device was lost, and has not come back.
    Lost,
    ManyShapes,
}

/// It outlives the plan, so that a closed session can still tell.
pub struct Status {
    state: Mutex<State>,
    has_news: AtomicBool,
}

struct State {
    device: &'static str,
    placement: Arc<Placement>,
    cache: CacheState,
    /// Each kind is given once. The text is taken when it is passed on.
    warnings: Vec<(Warning, Option<String>)>,
}

impl Partition {
    pub fn new(device: &'static str, labels: &[Label], reason: Option<&str>) -> Self {
        let place = |label: &Label| Placed { label: label.clone(), reason: reason.map(Into::into) };
        Self { device, nodes: labels.iter().map(place).collect() }
    }
}

impl Placement {
    pub fn on_cpu(labels: &[Label], reason: &str) -> Self {
        Self { partitions: vec![Partition::new(CPU, labels, Some(reason))], check: None }
    }

    pub fn of(variant: &Variant, device: &'static str) -> Self {
        let partitions = variant.stages.iter().map(|stage| Partition {
            device: if stage.graph.is_some() { device } else { CPU },
            nodes: stage.nodes.clone(),
        });
        Self { partitions: partitions.collect(), check: None }
    }

    pub fn device(&self) -> &'static str {
        self.partitions.iter().map(|it| it.device).find(|&device| device != CPU).unwrap_or(CPU)
    }

    fn nodes(&self) -> impl Iterator<Item = &Placed> {
        self.partitions.iter().flat_map(|partition| &partition.nodes)
    }

    /// A line for each reason, with up to `most` of its nodes. Islands only follow from the others.
    fn causes(&self, most: usize) -> Vec<String> {
        let mut by_reason: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for Placed { label, reason } in self.nodes() {
            if let Some(reason) = reason.as_deref().filter(|&reason| reason != ISLAND) {
                by_reason.entry(reason).or_default().push(format!(
                    "{:?} ({})",
                    label.name,
                    label.op.escape_debug()
                ));
            }
        }
        let line = |(reason, nodes): (&str, Vec<String>)| match nodes
            .split_at(most.min(nodes.len()))
        {
            (named, []) => format!("\n  {}: {reason}", named.join(", ")),
            (named, rest) => format!("\n  {} and {} more: {reason}", named.join(", "), rest.len()),
        };
        by_reason.into_iter().map(line).collect()
    }

    /// For `fallback=False`.
    pub fn require_device(&self, device: &str) -> Result<(), Error> {
        match self.causes(usize::MAX).concat() {
            causes if causes.is_empty() => Ok(()),
            causes => Err(Error::Unsupported(format!(
                "{device} does not run the whole model, and fallback=False:{causes}"
            ))),
        }
    }

    pub fn fallback_warning(&self, device: &str) -> Option<String> {
        let (fallen, all) =
            (self.nodes().filter(|node| node.reason.is_some()).count(), self.nodes().count());
        let causes: String = self.causes(NODES_NAMED).into_iter().take(NODES_NAMED).collect();
        (fallen > 0).then(|| {
            format!("{fallen} of {all} nodes run on the CPU, not on {device}; print(session.placement) for all{causes}")
        })
    }
}

impl Status {
    pub fn new(device: &'static str, placement: Placement, cache: CacheState) -> Arc<Self> {
        let state = State { device, placement: placement.into(), cache, warnings: Vec::new() };
        Arc::new(Self { state: state.into(), has_news: false.into() })
    }

    pub fn update(&self, placement: Placement, cache: CacheState) {
        let mut state = self.state.lock();
        (state.device, state.placement, state.cache) =
            (placement.device(), placement.into(), cache);
    }

    pub fn device(&self) -> &'static str {
        self.state.lock().device
    }

    pub fn placement(&self) -> Arc<Placement> {
        self.state.lock().placement.clone()
    }

    pub fn is_split(&self) -> bool {
        self.state.lock().placement.partitions.len() > 1
    }

    pub fn cache(&self) -> CacheState {
        self.state.lock().cache
    }

    pub fn warn_once(&self, kind: Warning, text: String) {
        let warnings = &mut self.state.lock().warnings;
        if warnings.iter().all(|(given, _)| *given != kind) {
            warnings.push((kind, Some(text)));
            self.has_news.store(true, SeqCst);
        }
    }

    pub fn take_warnings(&self) -> Vec<(Warning, String)> {
        if !self.has_news.load(SeqCst) {
            return Vec::new();
        }
        let warnings = &mut self.state.lock().warnings;
        self.has_news.store(false, SeqCst);
        warnings.iter_mut().filter_map(|(kind, text)| Some((*kind, text.take()?))).collect()
    }
}
