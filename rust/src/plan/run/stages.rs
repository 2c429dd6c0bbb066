//! The stages of a build as executables.

use std::sync::Arc;

use super::chain::Chain;
use crate::backends::{Binary, Executable, Load};
use crate::error::{Error, Result};
use crate::plan::compile::target::Target;
use crate::plan::store::recipe::{Constant, Spec, Stage, Variant, specs};
use crate::tensor::{Tensor, TensorRef, TensorSpec, Tensors, byte_len};

/// Which values a device stage refuses.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Guards {
    /// A bad index could crash it.
    IntegerInputs,
    Inputs,
    All,
}

/// A graph on the device, which refuses the values that it would get wrong.
pub struct DeviceStage {
    graph: Arc<dyn Executable>,
    guards: Guards,
    /// In the graph's order, like `makes`.
    pub reads: Vec<Spec>,
    pub makes: Vec<Spec>,
}

struct Constants(Vec<TensorSpec>, Vec<Constant>);

impl DeviceStage {
    pub fn load(
        binary: Option<&dyn Binary>,
        name: &str,
        stage: &Stage,
        guards: Guards,
    ) -> Result<Self> {
        let damaged = || {
            Error::Model(format!(
                "the compiled binary does not have the graph {name:?} as it was compiled"
            ))
        };
        let graph = binary.and_then(|binary| binary.part(name)).ok_or_else(damaged)??;
        let in_order = |theirs: &[TensorSpec], ours: &[Spec]| {
            let size = |spec: &TensorSpec| {
                (spec.dtype, spec.fixed_shape().and_then(|shape| byte_len(spec.dtype, &shape).ok()))
            };
            let find = |theirs: &TensorSpec| {
                let ours = ours.iter().find(|ours| ours.name == theirs.name)?;
                (size(&ours.spec().ok()?) == size(theirs)).then(|| ours.clone())
            };
            theirs.iter().map(find).collect::<Option<Vec<Spec>>>().ok_or_else(damaged)
        };
        let (reads, makes) =
            (in_order(graph.inputs(), &stage.reads)?, in_order(graph.outputs(), &stage.makes)?);
        Ok(Self { graph, guards, reads, makes })
    }
}

impl Executable for DeviceStage {
    fn inputs(&self) -> &[TensorSpec] {
        self.graph.inputs()
    }

    fn outputs(&self) -> &[TensorSpec] {
        self.graph.outputs()
    }

    fn execute(&self, inputs: &[TensorRef], load: Load) -> Result<Tensors> {
        let given = || self.reads.iter().zip(inputs.iter().copied());
        let centered: Vec<Option<Tensor>> =
            given().map(|(spec, input)| spec.center(input)).collect::<Result<_>>()?;
        let mut admitted = Vec::with_capacity(inputs.len());
        for ((spec, input), centered) in given().zip(&centered) {
            let input = centered.as_ref().map_or(input, Tensor::view);
            if self.guards >= Guards::Inputs || !input.dtype.is_float() {
                spec.admit(input)?;
            }
            admitted.push(input);
        }
        let outputs = self.graph.execute(&admitted, load)?;
        let mut made = self.makes.iter().zip(&outputs).filter(|_| self.guards == Guards::All);
        made.try_for_each(|(spec, output)| spec.admit(output.view()))?;
        Ok(outputs)
    }
}

impl Executable for Constants {
    fn inputs(&self) -> &[TensorSpec] {
        &[]
    }

    fn outputs(&self) -> &[TensorSpec] {
        &self.0
    }

    fn execute(&self, _: &[TensorRef], _: Load) -> Result<Tensors> {
        let copy = |(spec, constant): (&TensorSpec, &Constant)| {
            TensorRef { dtype: spec.dtype, shape: &constant.spec.shape(), bytes: &constant.data }
                .to_tensor()
        };
        self.0.iter().zip(&self.1).map(copy).collect()
    }
}

impl Target {
    pub fn chain(
        &self,
        variant: &Variant,
        binary: Option<&dyn Binary>,
        guards: Guards,
    ) -> Result<Chain> {
        let mut chain = Chain::new(specs(&variant.inputs)?, self.accelerator.allocator());
        if !variant.constants.is_empty() {
            let made: Vec<TensorSpec> =
                variant.constants.iter().map(|it| it.spec.spec()).collect::<Result<_>>()?;
            chain.push(
                None,
                Arc::new(Constants(made.clone(), variant.constants.clone())),
                &[],
                made,
            )?;
        }
        for stage in &variant.stages {
            if let Some(name) = &stage.graph {
                let loaded = DeviceStage::load(binary, name, stage, guards)?;
                let (reads, makes) = (specs(&loaded.reads)?, specs(&loaded.makes)?);
                chain.push(Some(self.id()), Arc::new(loaded), &reads, makes)?;
            } else {
                let loaded = self.model.load_part(stage.model.clone())?;
                // The engine's own shapes stand.
                let unshaped = |spec| TensorSpec { shape: None, ..spec };
                chain.push(
                    Some(crate::plan::CPU),
                    loaded,
                    &specs(&stage.reads)?,
                    specs(&stage.makes)?.into_iter().map(unshaped).collect(),
                )?;
            }
        }
        variant.outputs.iter().try_for_each(|name| chain.expose(name))?;
        match chain
            .outputs()
            .iter()
            .map(|spec| spec.dtype)
            .eq(self.outputs.iter().map(|spec| spec.dtype))
        {
            true => Ok(chain),
            false => {
                Err(Error::Unsupported("an output would have another dtype than on the CPU".into()))
            }
        }
    }
}
