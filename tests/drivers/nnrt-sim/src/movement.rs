//! What the operations that only pick and place elements mean.

use npuasync::graph::{Padding, Refusable, Term};
use npuasync::tensor::Shape;

use crate::builders::Call;
use crate::decode::{UNKNOWN, constants};

pub fn movement<'b>(call: Call, inputs: &[Term<'b>]) -> Refusable<Term<'b>> {
    let (x, mut shape) = (inputs[0], inputs[0].shape());
    let list = |slot: usize| {
        Ok::<Vec<i64>, String>(constants(inputs[slot])?.into_iter().map(|it| it as i64).collect())
    };
    let sizes =
        |numbers: Vec<i64>| numbers.into_iter().map(|number| number as usize).collect::<Vec<_>>();
    let number = |name, default| call.number(name, default) as i64;
    let widened = |x: Term<'b>, axis: i64| {
        let mut shape = x.shape();
        shape.insert(axis.rem_euclid(x.rank() as i64 + 1) as usize, 1);
        x.reshape(&shape)
    };
    Ok(match call.name() {
        "RESHAPE" => {
            let wanted = list(1)?;
            let rest = x.value().count() as i64
                / wanted.iter().filter(|&&size| size != -1).product::<i64>();
            shape = sizes(
                wanted.into_iter().map(|size| if size == -1 { rest } else { size }).collect(),
            )
            .into();
            (shape.iter().product::<usize>() == x.value().count())
                .then(|| x.reshape(&shape))
                .ok_or("its shape has another size")?
        }
        "FLATTEN" => {
            let (before, after) =
                shape.split_at(number("AXIS", 1.0).rem_euclid(x.rank() as i64 + 1) as usize);
            x.reshape(&[before.iter().product(), after.iter().product()])
        }
        "SQUEEZE" => {
            let axes: Option<Vec<usize>> = call
                .list("AXIS")
                .map(|axes| axes.into_iter().map(|it| x.axis(it as i64)).collect())
                .transpose()?;
            let stays = |&axis: &usize| {
                shape[axis] > 1 || axes.as_ref().is_some_and(|axes| !axes.contains(&axis))
            };
            x.reshape(&(0..x.rank()).filter(stays).map(|axis| shape[axis]).collect::<Shape>())
        }
        "EXPAND_DIMS" => widened(x, list(1)?[0]),
        "UNSQUEEZE" => widened(x, number("AXIS", 0.0)),
        "TRANSPOSE" => x.transpose(&sizes(list(1)?)),
        "CONCAT" => Term::concat(inputs, x.axis(number("AXIS", 0.0))?),
        "STACK" => {
            let parts: Vec<Term> =
                inputs.iter().map(|&part| widened(part, number("AXIS", 0.0))).collect();
            Term::concat(&parts, parts[0].axis(number("AXIS", 0.0))?)
        }
        "GATHER" => x.gather(x.axis(list(2)?[0])?, inputs[1]),
        "GATHER_ND" => x.gather_nd(inputs[1])?,
        // The multiples belong to the axes in DIMS.
        "TILE" => {
            for (axis, multiple) in call.list("DIMS").unwrap_or(vec![0.0]).into_iter().zip(list(1)?)
            {
                shape[axis as usize] *= multiple as usize;
            }
            x.tile(&shape)
        }
        "BROADCAST_TO" => x.tile(
            &call
                .list("SHAPE")
                .ok_or("it has no shape")?
                .into_iter()
                .map(|size| size as usize)
                .collect::<Shape>(),
        ),
        "SLICE" => {
            let spans =
                call.list("AXES").ok_or("it has no axes")?.into_iter().zip(list(1)?).zip(list(2)?);
            spans.fold(x, |x, ((axis, start), count)| {
                let count = if count < 0 { shape[axis as usize] as i64 - start } else { count };
                x.slice(axis as usize, start as usize, 1, count as usize)
            })
        }
        "STRIDED_SLICE"
            if ["ELLIPSIS_MASK", "NEW_AXIS_MASK", "SHRINK_AXIS_MASK"]
                .iter()
                .all(|mask| number(mask, 0.0) == 0) =>
        {
            let (starts, ends, strides) = (list(1)?, list(2)?, list(3)?);
            strides.iter().all(|&stride| stride > 0).then_some(()).ok_or(UNKNOWN)?;
            (0..starts.len()).fold(x, |x, axis| {
                let size = shape[axis] as i64;
                let place = |at: i64, mask, masked| match number(mask, 0.0) >> axis & 1 {
                    1 => masked,
                    _ => if at < 0 { at + size } else { at }.clamp(0, size),
                };
                let (start, end) =
                    (place(starts[axis], "BEGIN_MASK", 0), place(ends[axis], "END_MASK", size));
                x.slice(
                    axis,
                    start as usize,
                    strides[axis],
                    ((end - start) as usize).div_ceil(strides[axis] as usize),
                )
            })
        }
        "PAD" => {
            let amounts = sizes(list(1)?);
            match number("PADDING_MODE", 0.0) {
                0 => x.pad(
                    Padding::Constant(call.number("CONSTANT_VALUE", 0.0) as f32),
                    amounts.as_chunks().0,
                ),
                1 => x.pad_piecewise(Padding::Reflect, amounts.as_chunks().0),
                2 => x.pad_piecewise(Padding::Symmetric, amounts.as_chunks().0),
                _ => return Err(UNKNOWN.into()),
            }
        }
        "DEPTH_TO_SPACE" if call.list("MODE") == Some(vec![0.0]) => {
            x.depth_to_space(number("BLOCK_SIZE", 0.0) as usize)
        }
        "SPACE_TO_DEPTH" => x.space_to_depth(number("BLOCK_SIZE", 0.0) as usize),
        _ => return Err(UNKNOWN.into()),
    })
}
