//! A plan's batcher: from its export, from the cache, or by a study of the model.

use std::sync::Arc;

use super::study::Study;
use super::{Axes, Batcher, Frames};
use crate::backends::Executable;
use crate::error::Result;
use crate::graph::Label;
use crate::plan::check::sample;
use crate::plan::store::cache::{self, Made};
use crate::plan::{Origin, Plan};
use crate::tensor::Tensor;

impl Plan {
    /// `None` if requests run as they come.
    pub(in crate::plan) fn find_batcher(
        &self,
        sample: Option<&[Tensor]>,
    ) -> Result<Option<Batcher>> {
        let (batching, pad) = (self.options.batching.as_ref(), &self.options.pad);
        if batching.is_none() && pad.is_empty() {
            return Ok(None);
        }
        let fills: Vec<_> = pad.iter().map(|fill| (&fill.name, fill.value.to_bits())).collect();
        let listed = self.options.listed_shapes(&self.signature())?;
        let key = cache::key((batching.map(|it| &it.axes), fills, &listed, &self.options.graph));
        let study = || {
            let axes = Study::new(self, sample, listed.clone())?.conclude()?;
            Ok(Made { value: Axes { key: key.clone(), ..axes }, is_lasting: true })
        };
        let axes =
            match (self.exported_axes.as_ref().filter(|axes| axes.key == key), self.digest()?) {
                (Some(exported), _) => exported.clone(),
                (None, Some(digest)) => {
                    let entry = cache::key(("axes", digest, &key, sample.map(sample::digests)));
                    self.options.cache.get_or_make(&entry, study)?.0
                }
                (None, None) => study()?.value,
            };
        let mut batcher = Batcher::new(axes, self.signature(), batching, pad);
        match &self.origin {
            Origin::Device(variants) if variants.listed.is_empty() => {
                batcher.frames = Frames::Doubling
            }
            Origin::Device(variants) => batcher.restrict_to(&variants.listed),
            _ => {}
        }
        Ok(Some(batcher))
    }

    /// Of the model with its weights, unless it is precompiled or nothing is cached.
    fn digest(&self) -> Result<Option<String>> {
        let cache = &self.options.cache;
        Ok(match &self.origin {
            Origin::Device(variants) => Some(variants.target.digest.clone()),
            Origin::Cpu(model) if cache.limit > 0 => Some(model.digest(cache)?),
            _ => None,
        })
    }

    /// What gives the right answers at any shapes: the CPU, if the model runs there.
    pub(super) fn reference(&self) -> Result<Arc<dyn Executable>> {
        match &self.origin {
            Origin::Device(variants) if variants.target.model.has_engine() => variants.target.cpu(),
            _ => Ok(self.executable.clone()),
        }
    }

    /// Whether it rounds its values to integers on the way.
    pub(super) fn is_quantized(&self) -> bool {
        let rounds = |label: &Label| {
            let op = label.op.to_lowercase();
            op.starts_with("qlinear") || op.replace("dequantize", "").contains("quantize")
        };
        self.inputs().iter().any(|spec| spec.quantization.is_some())
            || self.portable().is_some_and(|model| model.labels.iter().any(rounds))
    }
}
