//! Answers a batch of zero rows, which LiteRT refuses and many ONNX operators fail on.
//!
//! Two trial runs, of one row and of two, show which axis of each output counts the rows.

use crate::backends::{Executable, Load};
use crate::tensor::{Shape, Tensor, TensorRef, TensorSpec, Tensors};

pub fn has_none(specs: &[TensorSpec], inputs: &[TensorRef]) -> bool {
    specs.iter().zip(inputs).any(|(spec, input)| is_empty_batch(spec, input))
}

fn is_empty_batch(spec: &TensorSpec, input: &TensorRef) -> bool {
    input.shape.first() == Some(&0)
        && spec.shape.as_ref().is_none_or(|dims| dims[0].size().is_none())
}

/// For inputs that have no rows. `None` where some output would not be empty.
pub fn answer(executable: &dyn Executable, inputs: &[TensorRef], load: Load) -> Option<Tensors> {
    let load = Load { out: &[], variables: None, ..load };
    let pairs = || executable.inputs().iter().zip(inputs);
    let trial = |rows: usize| {
        let filler = |(spec, input): (&TensorSpec, &TensorRef)| match is_empty_batch(spec, input) {
            true => Tensor::zeros(input.dtype, &[&[rows], &input.shape[1..]].concat()).ok(),
            false => input.to_tensor().ok(),
        };
        let tensors: Vec<Tensor> = pairs().map(filler).collect::<Option<_>>()?;
        executable.execute(&tensors.iter().map(Tensor::view).collect::<Vec<_>>(), load).ok()
    };
    let empty = |(one, two): (&Tensor, &Tensor)| {
        let (one, two) = (one.view(), two.view());
        let extrapolate = |(&one, &two): (&usize, &usize)| (2 * one).checked_sub(two);
        let shape: Shape =
            one.shape.iter().zip(two.shape).map(extrapolate).collect::<Option<_>>()?;
        let counts_rows =
            one.shape.len() == two.shape.len() && !one.bytes.is_empty() && shape.contains(&0);
        counts_rows.then(|| Tensor::zeros(one.dtype, &shape).ok())?
    };
    trial(1)?.iter().zip(&trial(2)?).map(empty).collect()
}
