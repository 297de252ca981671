//! What the compile node's inputs ask of the Rust engine.

use super::description::{Device, Engine, MatmulInput, Mode, Settings, Weight};
use crate::backend::Capture;
use crate::leaf::Matmul;
use crate::program::Role;
use crate::{Error, Result};

impl Settings {
    pub(super) fn autotunes(&self) -> bool {
        self.mode == Mode::MaxAutotune
    }

    /// Whether a leaf in this role is to be run by us, whether or not it has a LoRA.
    pub(super) fn targets(&self, role: Role) -> bool {
        let inferred = self.allow_flux_inferred_targets && !self.graphs;
        match role {
            Role::Qkv | Role::Attention => true,
            Role::Mlp => !self.compile_transformer_only || inferred,
        }
    }

    pub(super) fn capture(&self, role: Role, device: &Device) -> Capture {
        match (role == Role::Qkv && device.cuda && self.graphs, self.skip_dynamic_cudagraphs) {
            (false, _) => Capture::Never,
            (true, true) => Capture::WhenStable,
            (true, false) => Capture::Always,
        }
    }

    pub(super) fn forbids_fallback(&self) -> bool {
        self.fullgraph || self.engine == Engine::Rust
    }

    pub(super) fn check_matmul(&self, device: &Device) -> Result<()> {
        let lossy = [(MatmulInput::Fp8, Matmul::Fp8, "fp8"), (MatmulInput::Int8, Matmul::Int8, "int8")];
        let (present, absent): (Vec<_>, Vec<_>) = lossy.into_iter().partition(|(_, it, _)| device.matmuls.contains(it));
        let Some((_, _, asked)) = absent.into_iter().find(|(input, ..)| *input == self.matmul) else { return Ok(()) };
        let others: String = present.iter().map(|(_, _, name)| format!(" or {name}")).collect();
        Err(Error::Input(format!("matmul: {} cannot run {asked}. Pick as_loaded{others}.", device.name)))
    }
}

/// The precision of a native leaf's matmul, given the `matmul` input.
pub(super) fn matmul(chosen: MatmulInput, weight: &Weight, device: &Device) -> Matmul {
    match chosen {
        _ if weight.storage.is_int8() => Matmul::Int8,
        MatmulInput::Fp8 => Matmul::Fp8,
        MatmulInput::Int8 => Matmul::Int8,
        MatmulInput::AsLoaded if weight.comfy_fp8 && device.matmuls.contains(&Matmul::Fp8) => Matmul::Fp8,
        MatmulInput::AsLoaded => Matmul::Widened,
    }
}
