use std::fs;

use super::blocks::{BlockTrials, Kind, Leaf, Work, choose};
use super::*;

const EFFORT: Effort = Effort { seconds: 100.0, runs: 0.0, most_rounds: 3 };
const RIGHT: Option<f32> = Some(1.0);

/// By name: an entrant's one output, if it can run, and its time. Any other is right and takes a second.
#[derive(Default)]
struct Given {
    each: Vec<(&'static str, Option<f32>, f64)>,
    runs: Vec<String>,
    alike: usize,
    tokens: usize,
}

impl Given {
    fn run(&mut self, name: &str) -> Result<(f32, f64), Failure<()>> {
        self.runs.push(name.into());
        let (_, value, seconds) = self.each.iter().copied().find(|it| it.0 == name).unwrap_or(("", RIGHT, 1.0));
        Ok((value.ok_or(Failure::Skip(Fault::Memory))?, seconds))
    }
}

impl Trials for Given {
    type Stop = ();

    fn sample(&mut self, name: &str) -> Result<Sample, Failure<()>> {
        self.run(name).map(|(value, _)| Sample { values: vec![value], seconds: None })
    }

    fn seconds(&mut self, name: &str) -> Result<f64, Failure<()>> {
        self.run(name).map(|(_, seconds)| seconds)
    }
}

impl BlockTrials for Given {
    fn alike(&mut self) -> Result<usize, ()> {
        Ok(self.alike)
    }

    fn begin(&mut self, tokens: usize, _: usize) -> Result<(), ()> {
        self.tokens = self.tokens.max(tokens);
        Ok(())
    }
}

fn given([a, b, c]: [(Option<f32>, f64); 3]) -> Given {
    Given { each: vec![("a", a.0, a.1), ("b", b.0, b.1), ("c", c.0, c.1)], ..Given::default() }
}

fn contest() -> Contest {
    let candidates = ["a", "b", "c"].map(|name| Entrant::new(&name, Role::Candidate));
    Contest { entrants: [&candidates[..], &[Entrant::new(&"judge", Role::Judge)]].concat(), tolerance: 0.03, tokens: 9 }
}

fn won_by(name: &str) -> Choice {
    Choice { winner: Some(name.into()), ..contest().default_choice() }
}

#[test]
fn the_default_loses_only_by_a_margin_and_only_to_what_the_judge_agrees_with() {
    let (off, nan) = (Some(1.1), Some(f32::NAN));
    for (each, winner, dropped, judged) in [
        ([(RIGHT, 1.0), (RIGHT, 0.99), (RIGHT, 0.985)], "a", "", false),
        ([(RIGHT, 1.0), (RIGHT, 0.9), (RIGHT, 0.95)], "b", "", false),
        ([(RIGHT, 1.0), (RIGHT, 0.5), (None, 0.1)], "b", "c", false),
        ([(off, 0.1), (off, 0.1), (RIGHT, 1.0)], "c", "ab", true),
        ([(RIGHT, 1.0), (RIGHT, 1.0), (off, 0.1)], "a", "c", true),
        ([(RIGHT, 1.0), (RIGHT, 1.0), (nan, 0.1)], "a", "c", true),
        ([(off, 1.0), (nan, 1.0), (None, 0.1)], "judge", "cab", true),
    ] {
        let mut trials = given(each);
        let choice = Tuner::new(String::new(), None).hold(&contest(), EFFORT, &mut trials).unwrap();
        let gone: String = choice.dropped.iter().map(|it| it.name.as_str()).collect();
        assert_eq!((choice.winner.as_deref(), gone.as_str()), (Some(winner), dropped));
        assert_eq!(trials.runs.contains(&"judge".into()), judged);
    }
}

#[test]
fn rounds_end_with_the_allowance_and_leave_out_the_hopeless() {
    let (tuner, each) = (Tuner::new(String::new(), None), [(RIGHT, 1.0), (RIGHT, 1.0), (RIGHT, 3.0)]);
    for (seconds, runs) in [(0.0, "abcabc"), (12.0, "abcabcab"), (99.0, "abcabcabab")] {
        let mut trials = given(each);
        tuner.begin_run(11.0);
        tuner.hold(&contest(), Effort { seconds, ..EFFORT }, &mut trials).unwrap();
        assert_eq!((trials.runs.concat().as_str(), tuner.has_time()), (runs, seconds == 0.0));
    }
}

#[test]
fn a_stored_winner_is_checked_against_one_other_and_gives_way_if_it_is_wrong() {
    let mut trials = given([(RIGHT, 1.0); 3]);
    assert_eq!((contest().confirm("b", &mut trials).unwrap(), trials.runs.concat()), (won_by("b"), "bc".into()));
    let choice = contest().confirm("b", &mut given([(RIGHT, 1.0), (Some(2.0), 1.0), (RIGHT, 1.0)])).unwrap();
    assert_eq!(
        choice,
        Choice { dropped: vec![Dropped { name: "b".into(), fault: Fault::Wrong(Some(100)) }], ..won_by("a") }
    );
}

#[test]
fn servers_that_race_agree_and_other_devices_do_not_share() {
    let folder = tempfile::tempdir().unwrap();
    let tuner = |device: &str| Tuner::new(device.into(), Some(folder.path().join("new")));
    let settled: Vec<_> = std::thread::scope(|scope| {
        let race = |number: usize| scope.spawn(move || tuner("gpu").settle("key", "", won_by(&number.to_string())));
        (0..8).map(race).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert!(settled.iter().all(|choice| Some(choice) == tuner("gpu").recall("key").as_ref()));
    assert_eq!((tuner("other").recall("key"), tuner("gpu").recall("other")), (None, None));
    assert_eq!(fs::read_dir(folder.path().join("new")).unwrap().count(), 1);
}

#[test]
fn damage_or_an_unwritable_folder_costs_only_a_contest() {
    let folder = tempfile::tempdir().unwrap();
    let tuner = || Tuner::new("gpu".into(), Some(folder.path().into()));
    tuner().settle("key", "", won_by("a"));
    let file = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    let text = fs::read_to_string(&file).unwrap();
    for damaged in [&text[..text.len() / 2], "", &text.replace("\"a\"", "\"c\"")] {
        fs::write(&file, damaged).unwrap();
        assert_eq!((tuner().recall("key"), store::list(folder.path()).len()), (None, 0));
        tuner().settle("key", "", won_by("b"));
        assert_eq!(tuner().recall("key"), Some(won_by("b")));
    }
    let blocked = Tuner::new("gpu".into(), Some(file.join("inside a file")));
    assert_eq!((blocked.settle("key", "", won_by("c")), blocked.recall("key")), (won_by("c"), Some(won_by("c"))));
    fs::write(folder.path().join("notes.txt"), "").unwrap();
    assert_eq!((store::clear(folder.path()), fs::read_dir(folder.path()).unwrap().count()), (Ok(1), 1));
}

fn kind(matmul: &str, host_fp8: bool) -> Kind {
    let leaf = Leaf { storage: "float8_e4m3fn".into(), matmul: Some(matmul.into()), host_fp8, patched: false };
    let [block, dtype, circumstances] = ["Block", "bfloat16", ""].map(String::from);
    Kind {
        block,
        dtype,
        leaves: vec![leaf],
        rank: 0,
        graphs: false,
        chunked: false,
        lone: false,
        host_allowed: true,
        circumstances,
    }
}

/// FLUX.1 at 1024².
const WORK: Work = Work { tokens: 4608, weights: 113 << 20, blocks: 57, threads: None, thorough: false, room: None };

fn chosen(kind: &Kind, work: &Work, alike: usize) -> (String, Given) {
    let mut trials =
        Given { each: vec![("host_leaves", RIGHT, 0.5), ("host_block", RIGHT, 0.1)], alike, ..Given::default() };
    (choose(&Tuner::new(String::new(), None), kind, work, &mut trials).unwrap().winner.unwrap(), trials)
}

#[test]
fn the_host_wins_only_where_it_is_allowed_has_room_and_is_no_lossier() {
    for (kind, winner) in [
        (kind("widened", false), "host_block"),
        (kind("fp8", true), "host_block"),
        (kind("int8", false), "host_block"),
        (Kind { chunked: true, ..kind("widened", false) }, "host_leaves"),
        (Kind { host_allowed: false, ..kind("widened", false) }, "fused"),
        (kind("widened", true), "fused"),
        (kind("int8", true), "fused"),
    ] {
        assert_eq!(chosen(&kind, &WORK, 38).0, winner, "{kind:?}");
    }
}

#[test]
fn the_slice_fits_the_budget_and_what_does_not_fit_keeps_its_default() {
    let (kind, cpu) = (kind("widened", false), Work { threads: Some(2), ..WORK });
    assert_eq!(chosen(&kind, &WORK, 38).1.tokens, TRIAL_TOKENS);
    assert_eq!(chosen(&kind, &Work { room: Some(500), ..WORK }, 38).1.tokens, 500);
    let (_, trials) = chosen(&kind, &cpu, 4);
    assert!(trials.tokens > 500 && (trials.runs.len() - 3) * trials.tokens <= 4 * cpu.tokens / 5);
    let small = Work { tokens: 1536, ..cpu };
    let (winner, trials) = chosen(&kind, &small, 1);
    assert_eq!((winner.as_str(), trials.runs.len()), ("fused", 0));
    assert_eq!(chosen(&kind, &Work { thorough: true, ..small }, 1).0, "host_block");
}
