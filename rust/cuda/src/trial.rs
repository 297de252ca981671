//! The trials of a shape's candidates, on the device.

use half::{bf16, f16};
use lorasafe_core::tune::{Candidate, Candidates, Failure, Fault, Role, Sample, TRIAL_TOKENS, Trials};
use lorasafe_core::{Error, Result};

use crate::candidate::MatmulCandidate;
use crate::driver::Current;
use crate::launcher::Launcher;
use crate::library::Raw;
use crate::lower::{Trial, lower, lower_trial};
use crate::matrix::Element;
use crate::shape::{Addresses, Shape};
use crate::variant::Arch;

const SAMPLED_ROWS: usize = 16;
/// Short of memory, trials halve their tokens down to this.
const LEAST_TOKENS: usize = 64;
/// The relative L2 distance between two right candidates. The widest is that of cuBLASLt's f16 sums, at about half this.
const AGREEMENT: f64 = 0.03;

/// Every candidate of a shape on its first tokens. `plain.cuh` is a reference, as is cuBLASLt where not eligible.
pub struct MatmulTrials {
    pub all: Candidates,
    /// Those that there is memory for.
    trials: Vec<(MatmulCandidate, Trial)>,
}

impl MatmulTrials {
    /// With `spare_bytes`, no trial and no eligible candidate needs more than that beyond the default's workspace.
    pub fn new(shape: &Shape, arch: Arch, candidates: &[MatmulCandidate], spare_bytes: Option<usize>) -> Result<Self> {
        let needs = |candidate| lower(shape, arch, candidate).map(|lowered| lowered.workspace_bytes);
        let on_first = |tokens, candidate| lower_trial(&shape.first_tokens(tokens), arch, candidate);
        let limit = match spare_bytes {
            Some(spare) => {
                spare + on_first(LEAST_TOKENS, candidates[0])?.lowered.workspace_bytes.max(needs(candidates[0])?)
            }
            None => usize::MAX,
        };
        let mut roles = Vec::new();
        for &candidate in candidates {
            roles.push((candidate, if needs(candidate)? <= limit { Role::Eligible } else { Role::Reference }));
        }
        roles.extend(
            (!candidates.contains(&MatmulCandidate::Library)).then_some((MatmulCandidate::Library, Role::Reference)),
        );
        roles.push((MatmulCandidate::Plain, Role::SlowReference));

        let mut tokens = TRIAL_TOKENS;
        let trials = loop {
            let mut trials = Vec::new();
            let mut crowded = false;
            for &(candidate, role) in &roles {
                let trial = Some(on_first(tokens, candidate)?).filter(|it| it.lowered.workspace_bytes <= limit);
                crowded |= trial.is_none() && role == Role::Eligible;
                trials.extend(trial.map(|trial| (candidate, trial)));
            }
            if !crowded || tokens <= LEAST_TOKENS {
                break trials;
            }
            tokens /= 2;
        };
        let list = roles.iter().map(|(candidate, role)| Candidate::new(candidate, *role)).collect();
        let all = Candidates { list, tolerance: AGREEMENT, tokens: shape.first_tokens(tokens).tokens() };
        Ok(Self { all, trials })
    }

    pub fn workspace_bytes(&self) -> usize {
        self.trials.iter().map(|(_, trial)| trial.lowered.workspace_bytes).max().unwrap_or(0)
    }

    /// With `search`, cuBLASLt's own candidates are timed first.
    ///
    /// # Safety
    ///
    /// While the result lives, `addresses` are those of a region of this shape, with a workspace of
    /// [`Self::workspace_bytes`], all valid in the order of `stream`.
    pub unsafe fn on<'a>(
        &'a self,
        current: &'a Current,
        launcher: &'a mut Launcher,
        addresses: &'a Addresses,
        stream: Raw,
        search: bool,
    ) -> impl Trials<Stop = Error> {
        OnDevice { prepared: self, current, launcher, addresses, stream, search }
    }

    fn get(&self, name: &str) -> Result<&Trial> {
        let found = self.trials.iter().find(|(candidate, _)| candidate.to_string() == name);
        found.map(|(_, trial)| trial).ok_or_else(|| Error::OutOfMemory(name.into()))
    }
}

/// A refusal or a lack of memory drops one candidate. Any other error ends the trials.
pub fn failure(error: Error) -> Failure<Error> {
    match error {
        Error::Unavailable(cause) => Failure::Skip(Fault::Refused(cause)),
        Error::OutOfMemory(_) => Failure::Skip(Fault::Memory),
        other => Failure::Stop(other),
    }
}

struct OnDevice<'a, 'context> {
    prepared: &'a MatmulTrials,
    current: &'a Current<'context>,
    launcher: &'a mut Launcher,
    addresses: &'a Addresses,
    stream: Raw,
    search: bool,
}

impl OnDevice<'_, '_> {
    fn rows(&mut self, name: &str) -> Result<Vec<f32>> {
        let Trial { lowered, out } = self.prepared.get(name)?;
        let (steps, tokens) = (lowered.bind(self.addresses), out.batch * out.rows);
        let count = tokens.min(SAMPLED_ROWS);
        let mut bytes = vec![0; count * out.row_bytes()];
        // SAFETY: the promise made to `MatmulTrials::on`, and each row lies in `out`.
        unsafe {
            self.launcher.prepare(self.current, &steps, self.search.then_some(self.stream))?;
            self.launcher.launch(self.current, &steps, self.stream)?;
            for (index, row) in bytes.chunks_mut(out.row_bytes()).enumerate() {
                let token = index * (tokens - 1) / (count - 1).max(1);
                let offset = token / out.rows * out.at.batch_stride + token % out.rows * out.at.row_stride;
                self.current.read(self.addresses.real(out.at.address) + offset, row, self.stream)?;
            }
        }
        let widen = |value: &[u8]| match (out.element, value) {
            (Element::F16, &[a, b]) => f16::from_le_bytes([a, b]).into(),
            (_, &[a, b]) => bf16::from_le_bytes([a, b]).into(),
            _ => value.try_into().map_or(f32::NAN, f32::from_le_bytes),
        };
        Ok(bytes.chunks(out.element.size()).map(widen).collect())
    }

    fn milliseconds(&mut self, name: &str) -> Result<f32> {
        let steps = self.prepared.get(name)?.lowered.bind(self.addresses);
        // SAFETY: the promise made to `MatmulTrials::on`. The first step only clears the output.
        unsafe {
            self.launcher.prepare(self.current, &steps, self.search.then_some(self.stream))?;
            self.current.time(self.stream, || self.launcher.launch(self.current, &steps[1..], self.stream))
        }
    }
}

impl Trials for OnDevice<'_, '_> {
    type Stop = Error;

    fn sample(&mut self, name: &str) -> std::result::Result<Sample, Failure<Error>> {
        self.rows(name).map(|values| Sample { values, seconds: None }).map_err(failure)
    }

    fn seconds(&mut self, name: &str) -> std::result::Result<f64, Failure<Error>> {
        self.milliseconds(name).map(|time| f64::from(time) / 1e3).map_err(failure)
    }
}
