//! Chooses and compiles the PTX that runs a test on this card.

use std::collections::HashMap;

use gpu_health::{Facts, Test, facts::TensorPath};

use super::Stop;
use crate::{
    card::Card,
    driver::{self, Module},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Ptx {
    Scalar,
    Functions,
    OnChip,
    MmaTuring,
    Mma,
    MmaFp8,
    Wgmma,
}

impl Ptx {
    fn text(self) -> &'static str {
        match self {
            Self::Scalar => include_str!("../../kernels/scalar.ptx"),
            Self::Functions => include_str!("../../kernels/functions.ptx"),
            Self::OnChip => include_str!("../../kernels/on_chip.ptx"),
            Self::MmaTuring => include_str!("../../kernels/mma_turing.ptx"),
            Self::Mma => include_str!("../../kernels/mma.ptx"),
            Self::MmaFp8 => include_str!("../../kernels/mma_fp8.ptx"),
            Self::Wgmma => include_str!("../../kernels/wgmma.ptx"),
        }
    }
}

/// The PTX that has been compiled, or that the driver would not take.
#[derive(Default)]
pub struct Modules(HashMap<Ptx, driver::Result<Module>>);

impl Modules {
    pub(super) fn choose(&mut self, card: &Card, test: Test) -> Result<Module, Stop> {
        let capability = card.attributes.compute_capability;
        let (portable, (major, minor)) = match test {
            Test::Fp32 | Test::Fp64 => (Ptx::Scalar, (5, 0)),
            Test::Functions => (Ptx::Functions, (5, 0)),
            Test::OnChip => (Ptx::OnChip, (5, 0)),
            Test::Fp16 if capability < (8, 0) => (Ptx::MmaTuring, (7, 5)),
            Test::Fp8 => (Ptx::MmaFp8, (8, 9)),
            _ => (Ptx::Mma, (8, 0)),
        };
        // Other cards take the instruction, and run it on their few fp64 lanes.
        if test == Test::Fp64Tensor && card.attributes.fp32_to_fp64_ratio > 2 {
            return Err(Stop::Skipped("the card has no fp64 tensor cores".into()));
        }
        if capability < (major, minor) {
            return Err(Stop::Skipped(format!("it needs compute capability {major}.{minor}")));
        }
        let mut compile = |ptx: Ptx| {
            let compile = || card.context.compile(ptx.text());
            card.attempt(|| Ok(self.0.entry(ptx).or_insert_with(compile).clone()))
        };
        if test.has_tensor_paths() {
            if capability == (9, 0)
                && let Ok(module) = compile(Ptx::Wgmma)?
            {
                card.state(Facts { tensor_path: Some(TensorPath::Wgmma), ..Default::default() });
                return Ok(module);
            }
            card.state(Facts { tensor_path: Some(TensorPath::Mma), ..Default::default() });
        }
        let module = compile(portable)?;
        // A card that has failed makes every call fail, and that is no reason to skip.
        card.attempt(|| card.context.memory())?;
        module.map_err(|error| Stop::Skipped(format!("the driver cannot compile it: {error}")))
    }
}
