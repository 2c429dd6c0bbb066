//! The rules that hold for a model whatever its operations are.

use std::collections::{BTreeSet, HashSet};

use super::blob::damaged;
use super::{Model, Operand, codes};
use crate::error::Result;
use crate::formats::MAX_RANK;
use crate::tensor::DType;

impl Operand {
    /// The error continues "operand N".
    pub fn check_type(&self) -> std::result::Result<(), String> {
        let Self { code, scale, zero_point, .. } = *self;
        let dtype = codes::dtype_of(code).ok_or_else(|| format!("has the unknown type {code}"))?;
        if self.dims.len() > if codes::is_scalar(code) { 0 } else { MAX_RANK } {
            return Err(format!("has the dimension count {}", self.dims.len()));
        }
        let size = self
            .dims
            .iter()
            .try_fold(dtype.size() as u32, |size, &dim| size.checked_mul(dim.max(1)));
        size.ok_or_else(|| {
            format!("has the dimensions {:?}, which take 4 GiB or more", self.dims)
        })?;
        let is_quantized =
            dtype.is_integer() && dtype.size() < 4 && code != codes::TENSOR_QUANT8_SYMM_PER_CHANNEL;
        let is_asymmetric =
            matches!(dtype, DType::U8 | DType::U16) || code == codes::TENSOR_QUANT8_ASYMM_SIGNED;
        let (least, most) = if is_asymmetric { dtype.range() } else { (0.0, 0.0) };
        let has_scale = scale > 0.0 && scale.is_finite();
        let may_have_scale = is_quantized || code == codes::TENSOR_INT32;
        if !((has_scale && may_have_scale) || (scale == 0.0 && !is_quantized)) {
            return Err(format!("has the scale {scale}"));
        }
        (least..=most)
            .contains(&zero_point.into())
            .then_some(())
            .ok_or_else(|| format!("has the zero point {zero_point}"))
    }

    /// `None` unless every size is known.
    pub fn byte_len(&self) -> Option<usize> {
        Some(self.shape()?.iter().product::<usize>() * self.dtype().size())
    }

    fn check(&self) -> std::result::Result<(), String> {
        self.check_type()?;
        let channels = self.dims.get(self.channel_axis as usize).map(|&size| size as usize);
        let wanted =
            if self.code == codes::TENSOR_QUANT8_SYMM_PER_CHANNEL { channels } else { Some(0) };
        if wanted != Some(self.channel_scales.len()) {
            return Err("lacks a scale for each channel".into());
        }
        match self
            .data
            .as_ref()
            .filter(|data| !data.is_empty() && Some(data.len()) != self.byte_len())
        {
            Some(data) => Err(format!(
                "has the dimensions {:?}, but a value of length {}",
                self.dims,
                data.len()
            )),
            None => Ok(()),
        }
    }
}

impl Model {
    /// Also puts the operations in run order.
    pub fn checked(mut self) -> Result<Self> {
        for (index, operand) in self.operands.iter().enumerate() {
            operand.check().map_err(|what| damaged(format_args!("operand {index} {what}")))?;
        }
        let count = self.operands.len();
        let in_range = |index: u32, owner: std::fmt::Arguments| match (index as usize) < count {
            true => Ok(index as usize),
            false => Err(damaged(format_args!(
                "{owner} has the operand index {}, of {count}",
                index as i32
            ))),
        };
        let mut is_set: Vec<bool> =
            self.operands.iter().map(|operand| operand.data.is_some()).collect();
        let mut set = |index: usize| match std::mem::replace(&mut is_set[index], true) {
            true => Err(damaged(format_args!("operand {index} is given its value twice"))),
            false => Ok(index),
        };
        for port in &self.inputs {
            set(in_range(port.operand, format_args!("the model's {}", port.name))?)?;
        }
        let mut makers = vec![None; count];
        for (index, operation) in self.operations.iter().enumerate() {
            if codes::operation_name(operation.code).is_none() {
                return Err(damaged(format_args!(
                    "operation {index} has the unknown type {}",
                    operation.code
                )));
            } else if operation.inputs.is_empty() || operation.outputs.is_empty() {
                return Err(damaged(format_args!(
                    "operation {index} has an input or output count of 0"
                )));
            }
            for &operand in &operation.inputs {
                in_range(operand, format_args!("an input of operation {index}"))?;
            }
            for &operand in &operation.outputs {
                makers[set(in_range(operand, format_args!("an output of operation {index}"))?)?] =
                    Some(index);
            }
        }
        let mut listed = HashSet::new();
        for port in &self.outputs {
            let operand = in_range(port.operand, format_args!("the model's {}", port.name))?;
            if makers[operand].is_none() || !listed.insert(operand) {
                return Err(damaged(format_args!(
                    "the model's {} is listed twice, or no operation writes it",
                    port.name
                )));
            }
        }
        let read = self.operations.iter().flat_map(|operation| &operation.inputs);
        if let Some(operand) = read.into_iter().find(|&&operand| !is_set[operand as usize]) {
            return Err(damaged(format_args!("operand {operand} is read, but never written")));
        } else if self.outputs.is_empty() {
            return Err(damaged("its output count is 0"));
        }
        self.operations = self
            .run_order(&makers)?
            .into_iter()
            .map(|index| self.operations[index].clone())
            .collect();
        Ok(self)
    }

    /// `makers` has the operation that writes each operand.
    fn run_order(&self, makers: &[Option<usize>]) -> Result<Vec<usize>> {
        let count = self.operations.len();
        let (mut waits, mut followers) = (vec![0; count], vec![Vec::new(); count]);
        for (index, operation) in self.operations.iter().enumerate() {
            for maker in operation.inputs.iter().filter_map(|&operand| makers[operand as usize]) {
                waits[index] += 1;
                followers[maker].push(index);
            }
        }
        let mut ready: BTreeSet<usize> = (0..count).filter(|&index| waits[index] == 0).collect();
        let mut order = Vec::new();
        while let Some(index) = ready.pop_first() {
            order.push(index);
            for &follower in &followers[index] {
                waits[follower] -= 1;
                ready.extend((waits[follower] == 0).then_some(follower));
            }
        }
        (order.len() == count)
            .then_some(order)
            .ok_or_else(|| damaged("its operations form a cycle"))
    }
}
