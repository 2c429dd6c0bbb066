//! Any number of a flatbuffer's objects may refer to one long list, so a small file could take any
//! time and memory to read. What it stands for is measured first.

use super::flatbuffer::Table;
use super::schema::{
    model, operator, operator_code, quantization, signature, subgraph, tensor, tensor_map,
};
use crate::error::{Error, Result};
use crate::formats::MAX_RANK;

/// Over all subgraphs.
const MAX_OBJECTS: usize = 1 << 22;
/// Beside a few times the file's own size.
const MAX_SHARED_BYTES: usize = 256 << 20;
/// About what is kept for each use of a tensor.
const USE_BYTES: usize = 16;

pub fn check(root: Table, file_len: usize) -> Result<()> {
    let over = |what: String| Error::Model(format!("the TFLite model has over {what}"));
    let (mut objects, mut bytes) = (0, 0);
    let mut spend = |cost: usize| {
        bytes += cost;
        let limit = MAX_SHARED_BYTES >> 20;
        (bytes <= MAX_SHARED_BYTES + 4 * file_len)
            .then_some(())
            .ok_or_else(|| over(format!("{limit} MiB of repeated names, shapes and operands")))
    };
    let codes = root.tables(model::OPERATOR_CODES)?;
    let names: Vec<usize> =
        codes.iter().map(|it| len::<1>(*it, operator_code::CUSTOM_NAME)).collect::<Result<_>>()?;
    for table in root.tables(model::SUBGRAPHS)? {
        objects +=
            (len::<4>(table, subgraph::TENSORS)? + len::<4>(table, subgraph::OPERATORS)?) / 4;
        if objects > MAX_OBJECTS {
            return Err(over(format!("{MAX_OBJECTS} tensors and operators")));
        }
        let mut costs = Vec::new();
        for table in table.tables(subgraph::TENSORS)? {
            let shape =
                len::<4>(table, tensor::SHAPE)?.max(len::<4>(table, tensor::SHAPE_SIGNATURE)?);
            if shape > 4 * MAX_RANK {
                return Err(over(format!("{MAX_RANK} axes in a tensor")));
            }
            let mut cost = len::<1>(table, tensor::NAME)? + shape;
            if let Some(stored) = table.table(tensor::QUANTIZATION)? {
                cost += len::<4>(stored, quantization::SCALE)?;
                cost += len::<8>(stored, quantization::ZERO_POINT)?;
            }
            costs.push(cost);
        }
        spend(costs.iter().sum())?;
        let uses = |table: Table, slots: &[usize]| -> Result<usize> {
            let lists = slots.iter().map(|&slot| table.ints(slot)).collect::<Result<Vec<_>>>()?;
            let cost = |&index: &i32| USE_BYTES + costs.get(index as usize).unwrap_or(&0);
            Ok(lists.iter().flatten().map(cost).sum())
        };
        spend(uses(table, &[subgraph::INPUTS, subgraph::OUTPUTS])?)?;
        for op in table.tables(subgraph::OPERATORS)? {
            spend(uses(op, &[operator::INPUTS, operator::OUTPUTS, operator::INTERMEDIATES])?)?;
            spend(names.get(op.index(operator::CODE_INDEX)?).copied().unwrap_or(0))?;
        }
    }
    for table in root.tables(model::SIGNATURES)? {
        spend(len::<1>(table, signature::KEY)?)?;
        for entry in [table.tables(signature::INPUTS)?, table.tables(signature::OUTPUTS)?].concat()
        {
            spend(USE_BYTES + len::<1>(entry, tensor_map::NAME)?)?;
        }
    }
    Ok(())
}

/// In bytes, of a vector of `N`-byte values.
fn len<const N: usize>(table: Table, slot: usize) -> Result<usize> {
    Ok(N * table.vector::<N>(slot)?.len())
}
