//! Follows the rows of a batch through a program, to prove that no row affects another.

use std::collections::HashMap;

use super::{Form, Id, Label, Node, Op, Program, Refusable, Step, Value};

/// Operators without a translation that combine the same elements whatever these hold, so that a
/// trial run shows whether they keep rows apart. In lower case, without underscores.
const PREDICTABLE: &str = "\
    acos acosh add asin asinh atan2 atanh attention averagepool averagepool2d batchmatmul \
    batchtospacend biasgelu bitshift bitwiseand bitwisenot bitwiseor bitwisexor cast col2im \
    concat concatenation conv conv2d conv3d conv3dtranspose convinteger convtranspose \
    deformconv depthwiseconv2d dequantize dequantizelinear dft div einsum embedlayernormalization \
    equal fastgelu fullyconnected fusedconv fusedgemm fusedmatmul gridsample groupnorm gru isinf \
    isnan l2pool2d linearclassifier linearregressor localresponsenormalization lppool lrn lstm \
    matmul matmulinteger matmulnbits maxpool maxpool2d meanvariancenormalization mod mul \
    multiheadattention normalizer pad pow qlinearconv qlinearmatmul quantize quantizelinear \
    reducemean reduceprod resize rfft2d rnn rotaryembedding scaler skiplayernormalization \
    skipsimplifiedlayernormalization spacetobatchnd stft sub tan topk topkv2 \
    treeensembleclassifier treeensembleregressor where";

/// Where a tensor has the rows: index `i` of `axis` belongs to row `i / run % count`.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    axis: usize,
    run: usize,
}

struct Tracker<'p> {
    values: &'p [Value],
    count: usize,
    /// For each value that depends on the rows, how many elements of one row lie together. Unlike
    /// a place, that outlives any reshape.
    strides: HashMap<Id, usize>,
}

impl Program {
    /// The batch axis of each output, given those of the inputs, which have `count` rows.
    pub fn follow_rows(&self, axes: &[Option<usize>], count: usize) -> Refusable<Vec<usize>> {
        let (values, nodes) = (self.builder.values.borrow(), self.builder.nodes.borrow());
        let mut tracker = Tracker { values: &values, count, strides: HashMap::new() };
        for (&id, &axis) in self.inputs.iter().zip(axes) {
            axis.into_iter().for_each(|axis| tracker.put(id, Place { axis, run: 1 }));
        }
        for step in &self.steps {
            let followed = match &step.nodes {
                _ if !step.reads.iter().any(|id| tracker.strides.contains_key(id)) => Ok(()),
                Ok(range) => (nodes[range.clone()].iter().try_for_each(|node| tracker.node(node)))
                    .ok_or("lets the rows of a batch affect each other"),
                Err(_) => self.follow_opaque(step, &mut tracker),
            };
            if let (Err(why), Some(Label { name, op })) = (followed, step.principal()) {
                return Err(format!("its node {name:?} ({}) {why}", op.escape_debug()));
            }
        }
        let axis = |&id: &Id| {
            let place = tracker.place(id).filter(|place| values[id].shape[place.axis] == count);
            let name = &self.edges[id].name;
            place.map(|it| it.axis).ok_or_else(|| format!("its output {name:?} has no batch axis"))
        };
        self.outputs.iter().map(axis).collect()
    }

    fn follow_opaque(&self, step: &Step, tracker: &mut Tracker) -> Result<(), &'static str> {
        let op = step.principal().map_or("", |label| &label.op).to_lowercase().replace('_', "");
        if op.starts_with("dynamicquantize") {
            return Err("scales each row by the largest value of the whole batch");
        } else if step.reads.iter().chain(&step.makes).any(|&id| self.edges[id].form != Form::Fixed)
        {
            return Err("has state, or a result whose shape depends on the data");
        } else if !PREDICTABLE.split(' ').any(|known| known == op) {
            return Err("is not known to keep the rows of a batch apart");
        }
        let mixes = "lets the rows of a batch affect each other";
        let read = *step.reads.iter().find(|id| tracker.strides.contains_key(id)).ok_or(mixes)?;
        let place = tracker.place(read).ok_or(mixes)?;
        let size = tracker.values[read].shape[place.axis];
        for &id in &step.makes {
            let shape = &tracker.values[id].shape;
            let mut axes = [place.axis].into_iter().chain(0..shape.len());
            let axis = axes.find(|&axis| shape.get(axis) == Some(&size)).ok_or(mixes)?;
            tracker.put(id, Place { axis, ..place });
        }
        Ok(())
    }
}

impl Tracker<'_> {
    fn put(&mut self, id: Id, Place { axis, run }: Place) {
        self.strides.insert(id, run * self.values[id].shape[axis + 1..].iter().product::<usize>());
    }

    /// `None` if no one axis has the rows.
    fn place(&self, id: Id) -> Option<Place> {
        let (stride, mut inner) = (*self.strides.get(&id)?, 1);
        for (axis, &size) in self.values[id].shape.iter().enumerate().rev() {
            if stride.is_multiple_of(inner) && size.is_multiple_of(stride / inner * self.count) {
                return Some(Place { axis, run: stride / inner });
            }
            inner *= size;
        }
        None
    }

    /// `None` if the node mixes rows.
    fn node(&mut self, node: &Node) -> Option<()> {
        let has_rows = |slot: &usize| self.strides.contains_key(&node.inputs[*slot]);
        let slots: Vec<usize> = (0..node.inputs.len()).filter(has_rows).collect();
        let Some(&slot) = slots.first() else { return Some(()) };
        if matches!(node.op, Op::Reshape | Op::Unary(_) | Op::Clip { .. } | Op::Convert) {
            self.strides.insert(node.output, self.strides[&node.inputs[0]]);
            return Some(());
        }
        let place = self.place(node.inputs[slot])?;
        slots.iter().all(|&other| self.place(node.inputs[other]) == Some(place)).then_some(())?;
        let rank = |slot: usize| self.values[node.inputs[slot]].shape.len();
        let (axis, period, is_data) = (place.axis, place.run * self.count, slots == [0]);
        let kept_if = |holds: bool| holds.then_some(axis);
        let axis = match &node.op {
            Op::Reshape | Op::Unary(_) | Op::Clip { .. } | Op::Convert => unreachable!("see above"),
            Op::Binary(_) | Op::Select | Op::Tile => axis,
            Op::Conv { .. }
            | Op::TransposeConv(_)
            | Op::Pool(..)
            | Op::InstanceNorm { .. }
            | Op::Resize { .. }
            | Op::DepthToSpace
            | Op::SpaceToDepth => kept_if(is_data && axis == 0)?,
            Op::FullyConnected
            | Op::Softmax
            | Op::LogSoftmax
            | Op::LayerNorm { .. }
            | Op::RmsNorm { .. } => kept_if(is_data && axis + 1 < rank(0))?,
            // The left operand is summed along its last axis, and the right along the one before.
            Op::MatMul => kept_if(slots.iter().all(|slot| axis + 1 + slot != rank(0)))?,
            Op::Reduce(_, axes) => kept_if(!axes.contains(&axis))?,
            Op::CumSum { axis: along, .. } => kept_if(*along != axis)?,
            Op::Transpose(order) => order.iter().position(|&old| old == axis)?,
            Op::Concat { axis: along } => {
                kept_if(*along != axis || slots.len() == node.inputs.len())?
            }
            Op::Slice(spans) => {
                kept_if(spans[axis].stride == 1 && spans[axis].start.is_multiple_of(period))?
            }
            Op::Pad(_, amounts) => kept_if(amounts[axis] == [0, 0])?,
            Op::GatherElements { axis: along } => kept_if(slot == 1 || *along != axis)?,
            Op::Gather { axis: along } if slots == [1] => along + axis,
            Op::Gather { axis: along } => match kept_if(is_data && *along != axis)? {
                axis if axis > *along => axis + rank(1) - 1,
                axis => axis,
            },
        };
        self.values[node.output].shape[axis].is_multiple_of(period).then_some(())?;
        self.put(node.output, Place { axis, ..place });
        Some(())
    }
}
