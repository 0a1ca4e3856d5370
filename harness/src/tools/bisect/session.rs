//! Carries out a plan: probes what the search asks for, then swaps packages.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::answer::{Answer, Probed, Status};
use super::environment::{Environment, Spec};
use super::options;
use super::probe::{self, Borrowed, Probe, Prober};
use super::reading::{self, Mark, Target};
use super::search::{self, Side, Step};
use super::store::{self, Store};
use super::swap::{self, Change, Swap};
use super::{Candidate, Find, Follow, Plan, Test};
use crate::support::{Error, Progress, Result, files, words};

pub fn run(
    plan: &Plan,
    out: Option<&Path>,
    resume: bool,
    progress: &dyn Progress,
) -> Result<Answer> {
    let fingerprint = blake3::hash(files::to_json(plan)?.as_bytes()).to_hex().to_string();
    let store = Store::open(out, fingerprint, resume)?;
    let root =
        std::path::absolute(store.dir()).map_err(|e| Error::file("find", store.dir(), &e))?;
    if let Test::Scenario { text, .. } = &plan.test {
        files::write(&root.join(probe::SCENARIO), text.as_bytes())?;
    }
    let mut session = Session { plan, store, root, progress };
    let answer = session.answer();
    progress.end();
    if matches!(answer, Err(Error::Interrupted)) {
        let dir = session.store.dir().display();
        progress.note(&format!("The search so far is in {dir}. To go on, add --resume."));
    }
    let answer = answer?;
    files::write_json(&session.root.join(store::ANSWER), &answer)?;
    session.store.finish().map(|()| answer)
}

struct Session<'a> {
    plan: &'a Plan,
    store: Store,
    root: PathBuf,
    progress: &'a dyn Progress,
}

impl Session<'_> {
    fn answer(&mut self) -> Result<Answer> {
        let Plan { find, hunt, .. } = *self.plan;
        let folder = self.store.dir().to_owned();
        let mut answer =
            Answer { schema: 1, find, hunt, folder, notes: self.plan.notes(), ..Answer::default() };
        if let Some(good) = self.plan.recorded_end()
            && self.probe(good, good.environment.as_ref(), None, "Recording the good end")?
                != self.side(Mark::Good)
        {
            return Err(Error::inconclusive(
                format!("{} cannot be recorded, or differs from its own recording", good.version),
                "see its logs, and choose another --good or raise --max-kl",
            ));
        }
        match &self.plan.settings {
            Some(settings) => self.search_options(&settings.options, &mut answer)?,
            None => self.search_versions(&mut answer)?,
        }
        let target = self.target()?;
        answer.probes =
            self.store.probes().iter().map(|it| self.read(it, target.as_ref())).collect();
        answer.finding = target.map(|target| target.finding);
        answer.contradictions = answer.probes.iter().filter_map(Probed::contradiction).collect();
        if !answer.contradictions.is_empty() && answer.status != Status::Unconfirmed {
            answer.status = Status::Contradictory;
            answer.summary += " Repeats contradict each other, so this may be wrong.";
        }
        Ok(answer)
    }

    fn search_versions(&mut self, answer: &mut Answer) -> Result<()> {
        loop {
            match search::next(&self.sides()?) {
                Step::Probe { index, left } => {
                    let candidate = &self.plan.candidates[index];
                    let task = format!("Probing {} ({} more at most)", candidate.version, left - 1);
                    self.probe(candidate, candidate.environment.as_ref(), None, &task)?;
                }
                Step::Found { before, after } => return self.found(before, after, answer),
                Step::Unconfirmed { oldest, newest } => {
                    answer.summary = self.unconfirmed(oldest, newest)?;
                    return Ok(());
                }
            }
        }
    }

    fn search_options(&mut self, all: &[String], answer: &mut Answer) -> Result<()> {
        let candidate = |set: &[usize]| {
            Candidate::with_options(set.iter().map(|&at| all[at].clone()).collect())
        };
        let mut sides = BTreeMap::new();
        let found = options::smallest(all.len(), |set| {
            if !sides.contains_key(set) {
                let own = candidate(set);
                let side = self.probe(&own, None, None, &format!("Probing {}", own.version))?;
                sides.insert(set.to_vec(), side);
            }
            Ok(sides[set])
        })?;
        let [early, late] = self.marks().map(Mark::word);
        // The nearest set with the other result is the one that differs from the found set in the
        // fewest options.
        let nearest = |found: &[usize]| {
            let others = sides.iter().filter(|(_, side)| **side == Side::Before).map(|it| it.0);
            let shared = |set: &[usize]| set.iter().filter(|at| found.contains(at)).count();
            others.min_by_key(|set| found.len() + set.len() - 2 * shared(set))
        };
        let Some((found, nearest)) = found.as_ref().and_then(|it| Some((it, nearest(it)?))) else {
            let has = |wanted| sides.values().any(|side| *side == wanted);
            let why = match (has(Side::Before), has(Side::After)) {
                (false, false) => "no set that was tried could be tested".into(),
                (true, false) => format!("every set that could be tested is {early}"),
                (false, true) => format!("every set that could be tested is {late}"),
                (true, true) => "the options do the opposite (see --find)".into(),
            };
            answer.summary = format!("There is no change to search for: {why}.");
            return Ok(());
        };
        let without =
            |left: usize| found.iter().copied().filter(|&at| at != left).collect::<Vec<_>>();
        let is_untested = |at: &&usize| sides.get(&without(**at)) == Some(&Side::Untestable);
        answer.untested_between =
            found.iter().filter(is_untested).map(|&at| all[at].clone()).collect();
        answer.options = candidate(found).options;
        let named = words::list(answer.options.iter().map(|option| format!("`{option}`")));
        answer.summary = match found.len() {
            1 => format!("The option {named} alone makes it {late}."),
            _ => format!("The options {named} together make it {late}."),
        };
        answer.status = Status::Found;
        if !answer.untested_between.is_empty() {
            answer.status = Status::Range;
            let needed = answer.untested_between.join("` or `");
            answer.summary += &format!(" It could not be tested without `{needed}`.");
        }
        let commands = |set: &[usize]| {
            let Candidate { version, options, .. } = &candidate(set);
            let (root, folder) = (self.store.dir(), &store::folder_of(version));
            Prober { plan: self.plan, version, options, root, folder }.commands()
        };
        let (good, bad) =
            if self.plan.find == Find::Fix { (found, nearest) } else { (nearest, found) };
        (answer.good_commands, answer.bad_commands) = (commands(good), commands(bad));
        Ok(())
    }

    fn probe(
        &mut self,
        candidate: &Candidate,
        spec: Option<&Spec>,
        swapped: Option<Borrowed>,
        task: &str,
    ) -> Result<Side> {
        let version = candidate.version.as_str();
        let package = swapped.map(|it| it.package);
        let probe = match self.store.find(version, package) {
            Some(probe) => probe.clone(),
            None => {
                self.progress.begin(task, 0);
                let label = package.map_or(version.to_owned(), |name| format!("{version}+{name}"));
                let folder = self.store.probe_folder(&label)?;
                let (options, root) = (&candidate.options, &self.root);
                let prober = Prober { plan: self.plan, version, options, root, folder: &folder };
                let probe = prober.probe(spec, swapped)?;
                self.store.add(probe.clone())?;
                probe
            }
        };
        let probed = self.read(&probe, self.target()?.as_ref());
        self.progress.note(&probed.line(0));
        Ok(self.side(probed.result))
    }

    /// The finding to follow, as far as the ends are known.
    fn target(&self) -> Result<Option<Target>> {
        let Follow::Finding(chosen) = self.plan.follow else { return Ok(None) };
        let findings = |candidate: &Candidate| {
            let attempts = &self.store.find(&candidate.version, None)?.attempts;
            let compared = attempts.iter().filter(|attempt| attempt.compared());
            compared.map(|attempt| attempt.findings.as_slice()).max_by_key(|found| found.len())
        };
        let mut good_to_bad: Vec<_> = self.plan.candidates.iter().filter_map(findings).collect();
        if self.plan.find == Find::Fix {
            good_to_bad.reverse();
        }
        let Some(at_bad) = good_to_bad.pop() else { return Ok(None) };
        let target = Target::new(at_bad, good_to_bad.first().copied().unwrap_or_default(), chosen);
        if target.is_none() && !at_bad.is_empty() && !good_to_bad.is_empty() {
            return Err(Error::input(
                format!("the bad end has only {} findings", at_bad.len()),
                "choose one of them with --finding, and add --resume",
            ));
        }
        Ok(target)
    }

    /// A version is bad if any of its repeats is.
    fn read(&self, probe: &Probe, target: Option<&Target>) -> Probed {
        let readings: Vec<_> = probe
            .attempts
            .iter()
            .map(|attempt| reading::read(attempt, self.plan.hunt, target))
            .collect();
        let deciding = probe.attempts.iter().zip(&readings).max_by_key(|(_, reading)| reading.0);
        let (result, reason) = deciding.map_or((Mark::Skipped, String::new()), |it| it.1.clone());
        Probed {
            version: probe.version.clone(),
            swapped: probe.swapped.clone(),
            swapped_from: probe.swapped_from.clone(),
            result,
            reason,
            attempts: readings.iter().map(|reading| reading.0).collect(),
            log: deciding.and_then(|(attempt, _)| attempt.log.clone()),
            report: deciding.and_then(|(attempt, _)| attempt.report.clone()),
        }
    }

    /// The marks that belong before and after the change.
    fn marks(&self) -> [Mark; 2] {
        match self.plan.find {
            Find::Regression => [Mark::Good, Mark::Bad],
            Find::Fix => [Mark::Bad, Mark::Good],
        }
    }

    fn side(&self, mark: Mark) -> Side {
        match mark {
            Mark::Skipped => Side::Untestable,
            mark if mark == self.marks()[0] => Side::Before,
            _ => Side::After,
        }
    }

    fn sides(&self) -> Result<Vec<Option<Side>>> {
        let target = self.target()?;
        let side = |candidate: &Candidate| match candidate.untestable {
            Some(_) => Some(Side::Untestable),
            None => {
                let probe = self.store.find(&candidate.version, None)?;
                Some(self.side(self.read(probe, target.as_ref()).result))
            }
        };
        Ok(self.plan.candidates.iter().map(side).collect())
    }

    fn unconfirmed(&self, oldest: Option<usize>, newest: Option<usize>) -> Result<String> {
        let name = |index: usize| &self.plan.candidates[index].version;
        let (sides, [early, late]) = (self.sides()?, self.marks().map(Mark::word));
        let word = |index: usize| if sides[index] == Some(Side::Before) { early } else { late };
        let why = match (oldest, newest) {
            (None, None) => "no version that was tried could be tested".to_owned(),
            (None, _) => format!("no version at the {early} end could be tested"),
            (_, None) => format!("no version at the {late} end could be tested"),
            (Some(a), Some(b)) if a == b => format!("only {} could be tested", name(a)),
            (Some(a), Some(b)) if sides[a] == sides[b] => {
                format!("{} and {} are both {}", name(a), name(b), word(a))
            }
            (Some(a), Some(b)) => {
                format!(
                    "{} is {late} and {} is {early}, the other way round (see --find)",
                    name(a),
                    name(b)
                )
            }
        };
        Ok(format!("There is no change to search for: {why}."))
    }

    fn found(&mut self, before: usize, after: usize, answer: &mut Answer) -> Result<()> {
        let candidates = &self.plan.candidates;
        answer.untested_between =
            candidates[before + 1..after].iter().map(|it| it.version.clone()).collect();
        let (before, after) = (&candidates[before], &candidates[after]);
        let (old, new) = (&before.version, &after.version);
        let (last, first) = match self.plan.find {
            Find::Regression => (&mut answer.last_good, &mut answer.first_bad),
            Find::Fix => (&mut answer.last_bad, &mut answer.first_good),
        };
        (*last, *first) = (Some(old.clone()), Some(new.clone()));
        let [early, late] = self.marks().map(Mark::word);
        if answer.untested_between.is_empty() {
            answer.status = Status::Found;
            answer.summary =
                format!("The first {late} version is {new}. The last {early} one is {old}.");
        } else {
            answer.status = Status::Range;
            answer.summary = format!(
                "The answer is a range: {old} is {early} and {new} is {late}, but {} between them could not be tested.",
                answer.untested_between.join(", ")
            );
        }
        let stack = |it: &Candidate| {
            let attempts = &self.store.find(&it.version, None)?.attempts;
            let reported = attempts.iter().find_map(|attempt| attempt.stack.clone());
            reported.or(it.stack.map(|stack| stack.to_string()))
        };
        // Swapping one package cannot turn one stack into another, so no swap is tried.
        if let Some((older, newer)) = stack(before).zip(stack(after)).filter(|(a, b)| a != b) {
            answer.summary += &format!(
                " They ran on different stacks, {older} and {newer}, so the difference may lie \
                 between those and not between the versions."
            );
            return Ok(());
        }
        self.blame(before, after, answer)
    }

    fn blame(&mut self, before: &Candidate, after: &Candidate, answer: &mut Answer) -> Result<()> {
        let built = |it: &Candidate| self.store.find(&it.version, None)?.environment.clone();
        let system = swap::system_changes(before, after);
        let (Some(old), Some(new), Some(spec)) = (built(before), built(after), &before.environment)
        else {
            answer.packages_in_doubt = system;
            return Ok(());
        };
        let mut changes = swap::python_changes(&old, &new, &spec.requirements);
        let interpreter = swap::interpreter_change(&old, &new);
        // If only one package differs, the newer version's probe has already tested that swap.
        if let ([only], None, false) = (&mut changes[..], &interpreter, self.plan.changes_system())
        {
            only.swap = Swap::Flips;
        } else if answer.status == Status::Found && self.plan.swap {
            self.swap_each(&mut changes, [(before, &old), (after, &new)])?;
        }
        let flips = |change: &&Change| matches!(change.swap, Swap::Flips | Swap::FlipsBack);
        answer.package = changes.iter().find(flips).cloned();
        if answer.package.is_none() {
            answer.packages_in_doubt =
                changes.into_iter().chain(interpreter).chain(system).collect();
        }
        Ok(())
    }

    /// Stops at the first swap that flips the verdict. A new package often cannot run beside older
    /// ones, so any that fails in the older version is instead downgraded in the newer version.
    fn swap_each(
        &mut self,
        changes: &mut [Change],
        [older, newer]: [(&Candidate, &Environment); 2],
    ) -> Result<()> {
        let rounds = [
            (older, newer, Swap::NotTried, Side::After, Swap::Flips),
            (newer, older, Swap::Untestable, Side::Before, Swap::FlipsBack),
        ];
        for ((host, hosts), (donor, donors), waiting, flipped, blamed) in rounds {
            let python = host.environment.as_ref().map_or("python3", |spec| &spec.python);
            let mut open: Vec<_> = changes.iter_mut().filter(|it| it.swap == waiting).collect();
            let count = open.len();
            for (change, left) in open.iter_mut().zip((0..count).rev()) {
                let borrowed = Borrowed { package: &change.name, from: &donor.version };
                let task =
                    format!("Swapping {} into {} ({left} more to try)", change.name, host.version);
                let spec = swap::swapped(hosts, donors, &change.name, python);
                change.swap = match self.probe(host, Some(&spec), Some(borrowed), &task)? {
                    Side::Untestable => Swap::Untestable,
                    side if side == flipped => blamed,
                    _ => Swap::NotAlone,
                };
                if change.swap == blamed {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
