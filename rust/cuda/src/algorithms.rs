//! The trials of cuBLASLt's own candidates for one problem, which `mode=max-autotune` asks for.

use lorasafe_core::tune::{Autotuner, Candidate, Candidates, Effort, Failure, Role, Sample, Trials};
use lorasafe_core::{Error, Result};

use crate::step::Problem;
use crate::trial::failure;

const EFFORT: Effort = Effort { seconds: 0.1, runs: 0.0, most_rounds: 3 };

/// Which of the heuristic's `count` candidates is fastest. `milliseconds` runs one.
/// The matmul's own check covers the winner.
pub fn fastest(
    autotuner: &Autotuner,
    problem: &Problem,
    count: usize,
    milliseconds: impl FnMut(usize) -> Result<f32>,
) -> Result<usize> {
    let Problem { x, weight, .. } = problem;
    let key = format!("{problem:?} {count}");
    let choice = match autotuner.recall(&key) {
        Some(choice) => choice,
        None => {
            let list = (0..count).map(|index| Candidate::new(&index, Role::Eligible)).collect();
            let candidates = Candidates { list, tolerance: 0.0, tokens: x.rows };
            let tried = autotuner
                .has_time()
                .then(|| autotuner.try_out(&candidates, EFFORT, &mut Timed(milliseconds)))
                .transpose()?;
            let subject = format!("cuBLASLt's algorithm for {}x{}x{} in {:?}", x.rows, x.width, weight.rows, x.element);
            autotuner.settle(&key, &subject, tried.unwrap_or_else(|| candidates.default_choice()))
        }
    };
    Ok(choice.winner.and_then(|name| name.parse().ok()).filter(|&index| index < count).unwrap_or(0))
}

struct Timed<F>(F);

impl<F: FnMut(usize) -> Result<f32>> Trials for Timed<F> {
    type Stop = Error;

    /// The first run loads the algorithm's kernel, and may find that it cannot run after all.
    fn sample(&mut self, name: &str) -> std::result::Result<Sample, Failure<Error>> {
        self.seconds(name).map(|_| Sample { values: Vec::new(), seconds: None })
    }

    fn seconds(&mut self, name: &str) -> std::result::Result<f64, Failure<Error>> {
        self.0(name.parse().unwrap_or(0)).map(|time| f64::from(time) / 1e3).map_err(failure)
    }
}
