//! A plan for people: as text, with a row and a bar per device, and as the figures for a picture.

use std::fmt;

use serde::Serialize;

use super::budget::gib;
use super::{DeviceMap, Share};

const BAR_WIDTH: u128 = 40;
/// What PCIe 4.0 x16 carries in practice, from pinned memory.
const BUS_BYTES_PER_SECOND: f64 = 25e9;

/// A plan's figures. Sizes are in bytes.
#[derive(Debug, Serialize)]
pub struct Figures {
    pub devices: Vec<Bar>,
    /// What crosses the bus in each call of the model.
    pub streamed_bytes: u64,
    /// How long that takes on PCIe 4.0 x16: an estimate, and the most that it adds, since blocks run meanwhile.
    pub streaming_seconds: f64,
    pub chunk_tokens: Option<u64>,
    /// One sentence on what streams and what that costs.
    pub summary: String,
}

/// One device. `weights`, `buffers`, `activations` and `free` add up to `budget`.
#[derive(Debug, Serialize)]
pub struct Bar {
    pub name: String,
    pub budget: u64,
    pub weights: u64,
    pub buffers: u64,
    pub activations: u64,
    pub free: u64,
    pub resident_blocks: usize,
    pub streamed_blocks: usize,
    pub streamed_bytes: u64,
}

impl DeviceMap {
    pub fn figures(&self) -> Figures {
        let devices: Vec<Bar> = self.devices.iter().map(Share::figures).collect();
        let streamed_bytes = devices.iter().map(|bar| bar.streamed_bytes).sum();
        let streaming_seconds = streamed_bytes as f64 / BUS_BYTES_PER_SECOND;
        let streamed: usize = devices.iter().map(|bar| bar.streamed_blocks).sum();
        let blocks = streamed + devices.iter().map(|bar| bar.resident_blocks).sum::<usize>();
        let summary = match streamed {
            0 => "Everything fits, so nothing streams.".into(),
            _ => format!(
                "{streamed} of {blocks} blocks ({}) stream from RAM, which adds up to about {streaming_seconds:.2} s \
                 to each call of the model on PCIe 4.0 x16.",
                gib(streamed_bytes)
            ),
        };
        Figures { devices, streamed_bytes, streaming_seconds, chunk_tokens: self.chunk_tokens, summary }
    }
}

impl Share {
    fn figures(&self) -> Bar {
        Bar {
            name: self.device.name.clone(),
            budget: self.device.budget,
            weights: self.weight_bytes,
            buffers: self.buffer_bytes,
            activations: self.working_bytes,
            free: self.device.budget - self.peak_bytes,
            resident_blocks: self.resident.len(),
            streamed_blocks: self.streamed.len(),
            streamed_bytes: self.streamed_bytes,
        }
    }

    fn bar(&self) -> String {
        let cells = |bytes: u64| (u128::from(bytes) * BAR_WIDTH).div_ceil(u128::from(self.device.budget.max(1)));
        let ends = [(self.weight_bytes, '#'), (self.weight_bytes + self.buffer_bytes, '~'), (self.peak_bytes, '=')];
        let mark = |cell| ends.iter().find(|(end, _)| cell < cells(*end)).map_or('.', |(_, mark)| *mark);
        (0..BAR_WIDTH).map(mark).collect()
    }

    fn row(&self) -> [String; 8] {
        [
            self.device.name.clone(),
            gib(self.device.budget),
            gib(self.peak_bytes),
            gib(self.weight_bytes),
            gib(self.buffer_bytes),
            gib(self.working_bytes),
            self.resident.len().to_string(),
            format!("{} ({})", self.streamed.len(), gib(self.streamed_bytes)),
        ]
    }
}

impl fmt::Display for DeviceMap {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let head = ["device", "budget", "peak", "weights", "buffers", "working", "resident", "streamed"];
        let rows: Vec<_> = [head.map(String::from)].into_iter().chain(self.devices.iter().map(Share::row)).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        for row in &rows {
            write!(out, "{:<1$}", row[0], width(0))?;
            for (column, cell) in row.iter().enumerate().skip(1) {
                write!(out, "  {cell:>0$}", width(column))?;
            }
            writeln!(out)?;
        }
        writeln!(out)?;
        for share in &self.devices {
            writeln!(out, "{:<2$}  [{}]", share.device.name, share.bar(), width(0))?;
        }
        write!(out, "{:1$}  # weights  ~ buffers  = working  . free", "", width(0))?;
        if let Some(tokens) = self.chunk_tokens {
            write!(out, "\nThe activations do not fit whole: token-wise regions run {tokens} tokens at a time.")?;
        }
        Ok(())
    }
}
