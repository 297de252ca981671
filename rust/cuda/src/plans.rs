//! Each shape's candidate and steps, kept from call to call.
//!
//! A choice serves every near size, in every process. But a library may fail at one size alone, so each new shape has
//! its candidate checked once against another.

use std::collections::{BTreeSet, HashMap};
use std::mem::discriminant;
use std::sync::Arc;

use lorasafe_core::tune::{self, Autotuner, Choice, Dropped, Effort, Fault, Role, Trials};
use lorasafe_core::{Error, Result};

use crate::candidate::{MatmulCandidate, Policy, candidates};
use crate::lower::{Lowered, blas_workspace_bytes, lower};
use crate::shape::Shape;
use crate::trial::MatmulTrials;
use crate::variant::Arch;

/// Past this many shapes the cache starts afresh. A model has about twenty for each image size and prompt length.
const MOST_SHAPES: usize = 2048;
/// About how many choices share a run's budget.
const CHOICES_IN_A_RUN: f64 = 12.0;

/// What a sampling run asks of the autotuner.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Run {
    /// `mode=max-autotune`.
    pub thorough: bool,
    /// A placement has counted the memory of the default candidates, and no more.
    pub placed: bool,
}

pub struct LaunchSequence {
    pub lowered: Lowered,
    /// Absent where there is no main matmul.
    candidate: Option<MatmulCandidate>,
    dropped: Vec<Dropped>,
    /// Until they have run, `candidate` is unchecked.
    pub undecided: Option<MatmulTrials>,
    /// It was made after an allocation had failed, and lasts for one run.
    short_of_memory: bool,
}

impl LaunchSequence {
    pub fn workspace_bytes(&self) -> usize {
        self.undecided.as_ref().map_or(0, MatmulTrials::workspace_bytes).max(self.lowered.workspace_bytes)
    }
}

/// For the report. Each entry ends with the inputs and outputs of its leaf.
#[derive(Debug, Clone, Default)]
pub struct ChosenMatmuls {
    pub ran: BTreeSet<(MatmulCandidate, usize, usize)>,
    pub dropped: BTreeSet<(Dropped, usize, usize)>,
    /// How many shapes had to be lowered.
    pub lowered: usize,
}

pub struct Plans {
    arch: Arch,
    policy: Policy,
    run: Run,
    autotuner: Arc<Autotuner>,
    by_shape: HashMap<Shape, LaunchSequence>,
    pub chosen: ChosenMatmuls,
}

impl Plans {
    pub fn new(arch: Arch, autotuner: Arc<Autotuner>) -> Self {
        let (run, by_shape, chosen) = Default::default();
        Self { arch, policy: Policy::Default, run, autotuner, by_shape, chosen }
    }

    pub fn set_policy(&mut self, policy: Policy, autotuner: Arc<Autotuner>) {
        (self.policy, self.autotuner) = (policy, autotuner);
        self.by_shape.clear();
    }

    pub fn begin_run(&mut self, run: Run) {
        self.by_shape.retain(|_, plan| run == self.run && !plan.short_of_memory);
        self.run = run;
        self.autotuner.begin_run(tune::gpu_seconds(run.thorough));
    }

    pub fn get(&mut self, shape: &Shape) -> Result<&LaunchSequence> {
        if !self.by_shape.contains_key(shape) {
            if self.by_shape.len() >= MOST_SHAPES {
                self.by_shape.clear();
            }
            self.by_shape.insert(shape.clone(), self.plan(shape, false)?);
            self.chosen.lowered += 1;
        }
        Ok(&self.by_shape[shape])
    }

    /// Notes for the report that a shape's steps have been launched.
    pub fn has_run(&mut self, shape: &Shape) {
        if let (Some(plan), Some(leaf)) = (self.by_shape.get(shape), &shape.leaf) {
            let (inputs, outputs) = (leaf.weight.inputs(), leaf.weight.outputs());
            self.chosen.ran.extend(plan.candidate.map(|candidate| (candidate, inputs, outputs)));
            self.chosen.dropped.extend(plan.dropped.iter().map(|it| (it.clone(), inputs, outputs)));
        }
    }

    /// Takes out an undecided shape's plan, and what it is to be tried on. If the trials fail, it is planned afresh.
    pub fn take_undecided(&mut self, shape: &Shape) -> Option<(LaunchSequence, MatmulTrials)> {
        let mut plan = self.by_shape.remove(shape)?;
        plan.undecided.take().map(|prepared| (plan, prepared))
    }

    /// Runs the trials, unless a similar shape has had them or the budget is spent. Then it only checks the candidate.
    pub fn decide(
        &mut self,
        shape: &Shape,
        plan: LaunchSequence,
        prepared: &MatmulTrials,
        trials: &mut impl Trials<Stop = Error>,
    ) -> Result<()> {
        let (all, (key, subject)) = (&prepared.all, self.key(shape));
        let (mut own, mut stored) = (None, self.autotuner.recall(&key));
        if stored.is_none() {
            let seconds = tune::gpu_seconds(self.run.thorough) / CHOICES_IN_A_RUN;
            let effort = Effort { seconds, runs: 0.0, most_rounds: if self.run.thorough { 9 } else { 3 } };
            own = self.autotuner.has_time().then(|| self.autotuner.try_out(all, effort, trials)).transpose()?;
            stored = Some(self.autotuner.settle(&key, &subject, own.clone().unwrap_or_else(|| all.default_choice())));
        }
        let choice = match own.filter(|own| Some(own) == stored.as_ref()) {
            Some(own) => own,
            None => all.confirm(&favourite(stored, prepared), trials)?,
        };
        let candidate = choice.winner.and_then(|name| name.parse().ok()).unwrap_or(MatmulCandidate::Plain);
        self.put(shape, candidate, LaunchSequence { dropped: choice.dropped, ..plan })
    }

    /// Moves a shape that cuBLASLt has refused to a candidate without it. False if it is on one already.
    pub fn refused(&mut self, shape: &Shape, cause: &str) -> Result<bool> {
        let Some(mut plan) = self.by_shape.remove(shape).filter(|plan| plan.lowered.has_products()) else {
            return Ok(false);
        };
        let name = plan.candidate.unwrap_or(MatmulCandidate::Library).to_string();
        plan.dropped.push(Dropped { name, fault: Fault::Refused(cause.into()) });
        let is_left = |candidate: &MatmulCandidate| plan.dropped.iter().all(|it| it.name != candidate.to_string());
        let own = candidates(shape, self.arch)
            .into_iter()
            .filter(|candidate| matches!(candidate, MatmulCandidate::Own(_)))
            .find(is_left);
        self.put(shape, own.unwrap_or(MatmulCandidate::Plain), plan).map(|()| true)
    }

    /// Plans a shape again, with no more memory than its default needs. False if that saves none, or was tried.
    pub fn do_with_less(&mut self, shape: &Shape) -> Result<bool> {
        let (plan, timed) = (self.plan(shape, true)?, self.policy == Policy::Timed);
        let present = self.get(shape)?;
        let less = timed && !present.short_of_memory && plan.workspace_bytes() < present.workspace_bytes();
        if less {
            self.by_shape.insert(shape.clone(), plan);
        }
        Ok(less)
    }

    fn put(&mut self, shape: &Shape, candidate: MatmulCandidate, plan: LaunchSequence) -> Result<()> {
        let lowered = lower(shape, self.arch, candidate)?;
        self.by_shape.insert(shape.clone(), LaunchSequence { lowered, candidate: Some(candidate), ..plan });
        Ok(())
    }

    fn plan(&self, shape: &Shape, short_of_memory: bool) -> Result<LaunchSequence> {
        let candidates = candidates(shape, self.arch);
        let (mut candidate, mut undecided) = (candidates.first().copied(), None);
        match self.policy {
            Policy::Pinned(pinned) if candidates.contains(&pinned) => candidate = Some(pinned),
            Policy::Pinned(MatmulCandidate::Plain) if shape.leaf.is_some() => candidate = Some(MatmulCandidate::Plain),
            Policy::Timed if candidates.len() > 1 => {
                let placed = self.run.placed.then(|| blas_workspace_bytes(self.arch));
                let prepared =
                    MatmulTrials::new(shape, self.arch, &candidates, short_of_memory.then_some(0).or(placed))?;
                candidate = favourite(self.autotuner.recall(&self.key(shape).0), &prepared).parse().ok();
                undecided = Some(prepared);
            }
            _ => {}
        }
        let lowered = lower(shape, self.arch, candidate.unwrap_or(MatmulCandidate::Library))?;
        Ok(LaunchSequence { lowered, candidate, dropped: Vec::new(), undecided, short_of_memory })
    }

    /// What a candidate is chosen for, in full and in words.
    fn key(&self, shape: &Shape) -> (String, String) {
        let Some(leaf) = &shape.leaf else { return Default::default() };
        let rank = tune::rank_bucket(leaf.branch.as_ref().map_or(0, |branch| branch.rank()));
        let (weight, tokens) = (&leaf.weight, tune::token_bucket(shape.tokens()));
        let (inputs, outputs, matmul, dtype) = (weight.inputs(), weight.outputs(), leaf.matmul, shape.before.x().dtype);
        let subject = format!("{inputs}x{outputs} {matmul:?} matmul in {dtype:?}, rank {rank}, about {tokens} tokens");
        let work = (discriminant(&shape.before), discriminant(&shape.after), weight.storage, shape.f16_sums);
        (format!("{subject} {:?}", (work, candidates(shape, self.arch), self.run)), subject)
    }
}

/// The stored winner if it may run now, and otherwise the default.
fn favourite(stored: Option<Choice>, MatmulTrials { all, .. }: &MatmulTrials) -> String {
    let may_run = |name: &String| all.list.iter().any(|it| it.name == *name && it.role == Role::Eligible);
    stored.and_then(|choice| choice.winner).filter(may_run).unwrap_or_else(|| all.list[0].name.clone())
}
