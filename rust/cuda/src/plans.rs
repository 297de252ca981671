//! Each shape's route and steps, kept from call to call.
//!
//! A choice serves every near size, in every process. But a library may fail at one size alone, so each new shape has
//! its route checked once against another.

use std::collections::{BTreeSet, HashMap};
use std::mem::discriminant;
use std::sync::Arc;

use lorasafe_core::tune::{self, Choice, Dropped, Effort, Fault, Role, Trials, Tuner};
use lorasafe_core::{Error, Result};

use crate::lower::{Lowered, blas_workspace_bytes, lower};
use crate::route::{Policy, Route, routes};
use crate::shape::Shape;
use crate::trial::Entrants;
use crate::variant::Arch;

/// Past this many shapes the cache starts afresh. A model has about twenty for each image size and prompt length.
const MOST_SHAPES: usize = 2048;
/// About how many contests share a run's budget.
const CONTESTS: f64 = 12.0;

/// What a sampling run asks of the tuner.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Run {
    /// `mode=max-autotune`.
    pub thorough: bool,
    /// A placement has counted the memory of the default routes, and no more.
    pub placed: bool,
}

pub struct LaunchSequence {
    pub lowered: Lowered,
    /// Absent where there is no main matmul to route.
    route: Option<Route>,
    dropped: Vec<Dropped>,
    /// Until they have run, `route` is unchecked.
    pub undecided: Option<Entrants>,
    /// It was made after an allocation had failed, and lasts for one run.
    short_of_memory: bool,
}

impl LaunchSequence {
    pub fn workspace_bytes(&self) -> usize {
        self.undecided.as_ref().map_or(0, Entrants::workspace_bytes).max(self.lowered.workspace_bytes)
    }
}

/// For the report. Each entry ends with the inputs and outputs of its leaf.
#[derive(Debug, Clone, Default)]
pub struct Routed {
    pub ran: BTreeSet<(Route, usize, usize)>,
    pub dropped: BTreeSet<(Dropped, usize, usize)>,
    /// How many shapes had to be lowered.
    pub lowered: usize,
}

pub struct Plans {
    arch: Arch,
    policy: Policy,
    run: Run,
    tuner: Arc<Tuner>,
    by_shape: HashMap<Shape, LaunchSequence>,
    pub routed: Routed,
}

impl Plans {
    pub fn new(arch: Arch, tuner: Arc<Tuner>) -> Self {
        let (run, by_shape, routed) = Default::default();
        Self { arch, policy: Policy::Default, run, tuner, by_shape, routed }
    }

    pub fn set_policy(&mut self, policy: Policy, tuner: Arc<Tuner>) {
        (self.policy, self.tuner) = (policy, tuner);
        self.by_shape.clear();
    }

    pub fn begin_run(&mut self, run: Run) {
        self.by_shape.retain(|_, plan| run == self.run && !plan.short_of_memory);
        self.run = run;
        self.tuner.begin_run(tune::gpu_seconds(run.thorough));
    }

    pub fn get(&mut self, shape: &Shape) -> Result<&LaunchSequence> {
        if !self.by_shape.contains_key(shape) {
            if self.by_shape.len() >= MOST_SHAPES {
                self.by_shape.clear();
            }
            self.by_shape.insert(shape.clone(), self.plan(shape, false)?);
            self.routed.lowered += 1;
        }
        Ok(&self.by_shape[shape])
    }

    /// Notes for the report that a shape's steps have been launched.
    pub fn has_run(&mut self, shape: &Shape) {
        if let (Some(plan), Some(leaf)) = (self.by_shape.get(shape), &shape.leaf) {
            let (inputs, outputs) = (leaf.weight.inputs(), leaf.weight.outputs());
            self.routed.ran.extend(plan.route.map(|route| (route, inputs, outputs)));
            self.routed.dropped.extend(plan.dropped.iter().map(|it| (it.clone(), inputs, outputs)));
        }
    }

    /// Takes out an undecided shape's plan, and what it is to be tried on. If the trials fail, it is planned afresh.
    pub fn take_undecided(&mut self, shape: &Shape) -> Option<(LaunchSequence, Entrants)> {
        let mut plan = self.by_shape.remove(shape)?;
        plan.undecided.take().map(|entrants| (plan, entrants))
    }

    /// Holds the contest, unless a similar shape has had it or the budget is spent. Then it only checks the route.
    pub fn decide(
        &mut self,
        shape: &Shape,
        plan: LaunchSequence,
        entrants: &Entrants,
        trials: &mut impl Trials<Stop = Error>,
    ) -> Result<()> {
        let (contest, (key, subject)) = (&entrants.contest, self.key(shape));
        let (mut own, mut stored) = (None, self.tuner.recall(&key));
        if stored.is_none() {
            let seconds = tune::gpu_seconds(self.run.thorough) / CONTESTS;
            let effort = Effort { seconds, runs: 0.0, most_rounds: if self.run.thorough { 9 } else { 3 } };
            own = self.tuner.has_time().then(|| self.tuner.hold(contest, effort, trials)).transpose()?;
            stored = Some(self.tuner.settle(&key, &subject, own.clone().unwrap_or_else(|| contest.default_choice())));
        }
        let choice = match own.filter(|own| Some(own) == stored.as_ref()) {
            Some(own) => own,
            None => contest.confirm(&favourite(stored, entrants), trials)?,
        };
        let route = choice.winner.and_then(|name| name.parse().ok()).unwrap_or(Route::Plain);
        self.put(shape, route, LaunchSequence { dropped: choice.dropped, ..plan })
    }

    /// Moves a shape that cuBLASLt has refused to a route without it. False if it is on one already.
    pub fn refused(&mut self, shape: &Shape, cause: &str) -> Result<bool> {
        let Some(mut plan) = self.by_shape.remove(shape).filter(|plan| plan.lowered.has_products()) else {
            return Ok(false);
        };
        let name = plan.route.unwrap_or(Route::Library).to_string();
        plan.dropped.push(Dropped { name, fault: Fault::Refused(cause.into()) });
        let is_left = |route: &Route| plan.dropped.iter().all(|it| it.name != route.to_string());
        let own = routes(shape, self.arch).into_iter().filter(|route| matches!(route, Route::Own(_))).find(is_left);
        self.put(shape, own.unwrap_or(Route::Plain), plan).map(|()| true)
    }

    /// Plans a shape again, with no more memory than its default route needs. False if that saves none, or was tried.
    pub fn do_with_less(&mut self, shape: &Shape) -> Result<bool> {
        let (plan, timed) = (self.plan(shape, true)?, self.policy == Policy::Timed);
        let present = self.get(shape)?;
        let less = timed && !present.short_of_memory && plan.workspace_bytes() < present.workspace_bytes();
        if less {
            self.by_shape.insert(shape.clone(), plan);
        }
        Ok(less)
    }

    fn put(&mut self, shape: &Shape, route: Route, plan: LaunchSequence) -> Result<()> {
        let lowered = lower(shape, self.arch, route)?;
        self.by_shape.insert(shape.clone(), LaunchSequence { lowered, route: Some(route), ..plan });
        Ok(())
    }

    fn plan(&self, shape: &Shape, short_of_memory: bool) -> Result<LaunchSequence> {
        let routes = routes(shape, self.arch);
        let (mut route, mut undecided) = (routes.first().copied(), None);
        match self.policy {
            Policy::Pinned(pinned) if routes.contains(&pinned) => route = Some(pinned),
            Policy::Pinned(Route::Plain) if shape.leaf.is_some() => route = Some(Route::Plain),
            Policy::Timed if routes.len() > 1 => {
                let placed = self.run.placed.then(|| blas_workspace_bytes(self.arch));
                let entrants = Entrants::new(shape, self.arch, &routes, short_of_memory.then_some(0).or(placed))?;
                route = favourite(self.tuner.recall(&self.key(shape).0), &entrants).parse().ok();
                undecided = Some(entrants);
            }
            _ => {}
        }
        let lowered = lower(shape, self.arch, route.unwrap_or(Route::Library))?;
        Ok(LaunchSequence { lowered, route, dropped: Vec::new(), undecided, short_of_memory })
    }

    /// What a route is chosen for, in full and in words.
    fn key(&self, shape: &Shape) -> (String, String) {
        let Some(leaf) = &shape.leaf else { return Default::default() };
        let rank = tune::rank_bucket(leaf.branch.as_ref().map_or(0, |branch| branch.rank()));
        let (weight, tokens) = (&leaf.weight, tune::token_bucket(shape.tokens()));
        let (inputs, outputs, matmul, dtype) = (weight.inputs(), weight.outputs(), leaf.matmul, shape.before.x().dtype);
        let subject = format!("{inputs}x{outputs} {matmul:?} matmul in {dtype:?}, rank {rank}, about {tokens} tokens");
        let work = (discriminant(&shape.before), discriminant(&shape.after), weight.storage, shape.f16_sums);
        (format!("{subject} {:?}", (work, routes(shape, self.arch), self.run)), subject)
    }
}

/// The stored winner if it may run now, and otherwise the default.
fn favourite(stored: Option<Choice>, Entrants { contest, .. }: &Entrants) -> String {
    let may_run = |name: &String| contest.entrants.iter().any(|it| it.name == *name && it.role == Role::Candidate);
    stored.and_then(|choice| choice.winner).filter(may_run).unwrap_or_else(|| contest.entrants[0].name.clone())
}
