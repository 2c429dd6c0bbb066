//! Finds out what a device takes.
//!
//! Its own word is quick but weak: some answer by an operation's type alone, and some with nothing.
//! Only a build is sure. So its word counts, and silence as a yes, until a build fails. From then
//! on each operation is built alone.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;

use super::accelerator::Models;
use super::model::{Model, Operation};
use super::{Nnrt, casts, codes, handles, lower, sys};
use crate::backends::{self, Named, Part, Refusal};
use crate::error::Error;
use crate::graph::Refusable;
use crate::tensor::{DType, show_shape};

/// The kind of a tensor that is no parameter.
const OPERAND: i32 = 0;

pub struct Compiler<'d> {
    pub device: &'d Nnrt,
    asking: Cell<Asking>,
    /// Whether a question has failed for a cause that may pass.
    had_trouble: Cell<bool>,
    /// By the question without its weights, as layers repeat.
    answers: RefCell<HashMap<Vec<u8>, Refusable<()>>>,
    /// For plain casts, and for quantizing ones.
    casts: [OnceCell<Refusable<()>>; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Asking {
    ByWord,
    ByBuilding { has_built: bool },
}

impl<'d> Compiler<'d> {
    pub fn new(device: &'d Nnrt) -> Self {
        Self {
            device,
            asking: Asking::ByWord.into(),
            had_trouble: false.into(),
            answers: RefCell::default(),
            casts: Default::default(),
        }
    }

    pub fn supports(&self, model: &Model) -> Refusable<()> {
        let mut outline = model.clone();
        let weights =
            outline.tensors.iter_mut().filter(|it| it.kind == OPERAND && it.shape.len() > 1);
        weights.for_each(|tensor| tensor.data = tensor.data.as_ref().map(|_| Bytes::new()));
        self.answers
            .borrow_mut()
            .entry(outline.encode_to_vec())
            .or_insert_with(|| self.ask(model))
            .clone()
    }

    pub fn check_casts(&self, is_quantized: bool) -> Refusable<()> {
        let name = if is_quantized { "QUANT_DTYPE_CAST" } else { "CAST" };
        let check = || match casts::are_right(self.device, is_quantized) {
            Ok(true) => Ok(()),
            Ok(false) => Err(format!("the device's {name} gives wrong numbers")),
            Err(error) => {
                self.had_trouble.set(self.had_trouble.get() || error.code() != Some(sys::FAILED));
                Err(format!("the device's {name} does not work ({error})"))
            }
        };
        self.casts[usize::from(is_quantized)].get_or_init(check).clone()
    }

    fn ask(&self, model: &Model) -> Refusable<()> {
        let describe = |operation: &Operation| {
            let first = &model.tensors[operation.inputs[0] as usize];
            let dtype = codes::dtype(first.data_type).map_or("unknown", DType::name);
            format!("{} of {dtype} {}", codes::name(operation.code), show_shape(&first.shape))
        };
        let failed = |usual: i64| {
            move |error: Error| {
                self.had_trouble.set(self.had_trouble.get() || error.code() != Some(usual));
                let described: Vec<String> = model.operations.iter().map(describe).collect();
                format!("the device refuses {} ({error})", described.join(", "))
            }
        };
        let driver = self.device.driver;
        let made =
            handles::Model::new(driver.api, model).map_err(failed(sys::INVALID_PARAMETER))?;
        if let Some(index) =
            made.availability(driver.number).and_then(|flags| flags.iter().position(|is| !is))
        {
            return Err(format!(
                "the device does not support {}",
                describe(&model.operations[index])
            ));
        }
        if self.asking.get() != Asking::ByWord {
            self.device.build(model, None).map_err(failed(sys::FAILED))?;
            self.asking.set(Asking::ByBuilding { has_built: true });
        }
        Ok(())
    }

    fn lower(&self, part: &Part) -> Result<Model, (usize, String)> {
        let Part::Graph(graph) = part else { unreachable!("it replays no NNAPI models") };
        lower::lower(graph, self)
    }
}

impl backends::Compiler for Compiler<'_> {
    fn accepts(&self, part: &Part) -> Refusable<()> {
        self.lower(part).map(drop).map_err(|(_, reason)| reason)
    }

    /// A device that builds nothing at all may be out of order.
    fn is_steady(&self) -> bool {
        !self.had_trouble.get() && self.asking.get() != (Asking::ByBuilding { has_built: false })
    }

    fn ask_harder(&self) -> bool {
        let is_new = self.asking.get() == Asking::ByWord;
        if is_new {
            self.asking.set(Asking::ByBuilding { has_built: false });
            self.answers.take();
        }
        is_new
    }

    fn compile(&self, parts: &[Named], _: bool) -> Result<Bytes, Refusal> {
        let (mut models, mut built) = (Models::default(), HashMap::new());
        for (index, Named { name, part, .. }) in parts.iter().enumerate() {
            let model = self.lower(part).map_err(|it| Refusal::of_step(index, it))?;
            let refusal = |error| Refusal { part: Some(index), step: None, error };
            if model.inputs.len().max(model.outputs.len()) > sys::MOST_OPERANDS {
                let why = format!(
                    "NNRt takes at most {} inputs, and as many outputs",
                    sys::MOST_OPERANDS
                );
                return Err(refusal(Error::Unsupported(why)));
            }
            let encoded = model.encode_to_vec();
            let key = self.device.key(&encoded);
            built.insert(key.clone(), self.device.build_cached(&model, &key).map_err(refusal)?);
            models.encoded.insert(name.clone(), encoded.into());
        }
        *self.device.built.lock() = built;
        Ok(models.encode_to_vec().into())
    }
}
