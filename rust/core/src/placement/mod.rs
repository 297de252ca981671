//! Where a model's blocks go: a pure function from tensors, a workload and a budget per device to a plan.
//!
//! [`model`] groups tensors into blocks, [`diffusion`] and [`encoder`] count what running them takes, and
//! [`solve`] divides the blocks. Another device comes before streaming, and streaming before chunking.

mod activations;
pub mod budget;
pub mod checkpoint;
pub mod diffusion;
pub mod encoder;
pub mod model;
pub mod quantise;
mod solve;
mod table;
pub mod workload;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};
use budget::{gib, in_typed_unit};
use solve::Demand;

const MAX_DEVICES: usize = 16;

/// A device and the most that may be allocated on it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub budget: u64,
    /// The most that the budget could be raised to, where that is known.
    pub available: Option<u64>,
    /// The budget as the user wrote it, for messages.
    pub typed: Option<String>,
}

impl Device {
    fn could_have(&self, budget: u64) -> bool {
        self.available.is_none_or(|available| budget <= available)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct DeviceMap {
    /// One per device, in order. The first also holds everything outside the blocks.
    pub devices: Vec<Share>,
    /// The most tokens that a token-wise region may take at a time, where not all of them fit.
    pub chunk_tokens: Option<u64>,
    /// Modules that run in RAM, whatever the budget.
    pub in_ram: Vec<String>,
}

/// One device's part of a plan: a contiguous run of blocks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Share {
    pub device: Device,
    pub resident: Vec<String>,
    pub streamed: Vec<String>,
    /// What crosses the bus on every pass.
    pub streamed_bytes: u64,
    /// Resident blocks, and modules outside the blocks.
    pub weight_bytes: u64,
    /// The two buffers that streamed blocks pass through.
    pub buffer_bytes: u64,
    /// Activations, workspaces, LoRA factors and caches.
    pub working_bytes: u64,
    /// The sum of the last three.
    pub peak_bytes: u64,
}

fn check_devices(devices: &[Device]) -> Result<()> {
    if devices.is_empty() || devices.len() > MAX_DEVICES {
        return Err(Error::Input(format!("a plan takes 1 to {MAX_DEVICES} devices, not {}", devices.len())));
    }
    Ok(())
}

/// The refusal of `devices`, with the least budget on one of them that would serve `demand`.
fn refusal(what: &str, demand: &Demand, devices: &[Device], remedy: &str) -> Error {
    let (index, least) = solve::least_budget(demand, devices);
    let device @ Device { name, budget, available, typed } = &devices[index];
    let (budget, enough) = in_typed_unit(typed.as_deref(), *budget, least);
    let (limit, step) = match available {
        Some(available) if !device.could_have(least) => {
            (format!("only {} free after the reserve", gib(*available)), "Close other programs that use it")
        }
        _ => (format!("a budget of {budget}"), "Raise the budget"),
    };
    Error::Input(format!(
        "{what} does not fit: {name} has {limit}, and the least that would work is {enough}. {step}, or {remedy}."
    ))
}
