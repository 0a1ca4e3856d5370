//! What `run` and `record` were asked for: one scenario, or the members of a suite.

use std::path::{Path, PathBuf};

use super::stand_ins::Builder;
use crate::data::{Scenario, Shard, Suite, check_false_alarm_rate, share_of_rate};
use crate::reference::source::Choice;
use crate::support::{Error, Progress, Result, escape, files};

pub struct Member {
    /// Names its folder in a suite.
    pub name: String,
    pub scenario: Scenario,
    /// Repeats this member alone.
    pub command: String,
    /// The scenario's batch sizes that fall to this job.
    pub batches: Vec<usize>,
}

pub struct Members {
    /// None for a lone scenario.
    pub suite: Option<String>,
    pub all: Vec<Member>,
}

impl Members {
    /// `words` is the command line, and `settle` applies its flags to a scenario. `rate` is the
    /// false-alarm rate of all members together.
    pub fn new(
        source: &str,
        words: &[String],
        rate: Option<f64>,
        shard: Shard,
        settle: impl Fn(Scenario) -> Result<Scenario>,
    ) -> Result<Self> {
        let mut members = match Suite::load(source)? {
            Some(suite) => Self::of_suite(suite, words, rate, settle)?,
            None => {
                let mut scenario = settle(Scenario::load(source)?)?;
                scenario.false_alarm_rate = rate.unwrap_or(scenario.false_alarm_rate);
                let (name, command) = (scenario.name.clone(), escape::shell_command(words));
                Self { suite: None, all: vec![Member { name, scenario, command, batches: vec![] }] }
            }
        };
        members.share_out(shard);
        Ok(members)
    }

    fn share_out(&mut self, shard: Shard) {
        let batches: Vec<&[usize]> = self.all.iter().map(|m| &m.scenario.batch[..]).collect();
        for (share, member) in shard.share(&batches).into_iter().zip(&mut self.all) {
            member.batches = share;
        }
    }

    /// Turns a scenario that names families into a suite of their stand-ins, or of `only` that one.
    pub fn with_stand_ins(
        self,
        only: Option<&str>,
        shard: Shard,
        reference: &Choice,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let of_families = |it: &Member| it.scenario.families.clone();
        let Some(names) = self.all.iter().find_map(of_families) else { return Ok(self) };
        let (None, [Member { scenario, command, .. }]) = (&self.suite, &self.all[..]) else {
            return Err(Error::input(
                "families cannot be run inside a suite, since they are one themselves",
                "run them with a command of their own",
            ));
        };
        let mut names = only.map_or(names, |name| vec![name.to_owned()]);
        names.sort();
        names.dedup();
        let builder = Builder::new(reference.reference_python.as_deref(), "--reference-python")?;
        let stand_ins = builder.families(&names, progress)?;
        let mut each = Scenario { families: None, revision: None, ..scenario.clone() };
        each.false_alarm_rate = share_of_rate(each.false_alarm_rate, 1, stand_ins.len());
        if !each.name.ends_with(Scenario::OF_FAMILY) {
            each.name = format!("{}-{}", each.name, Scenario::OF_FAMILY);
        }
        let member = |(name, dir): (String, PathBuf)| Member {
            command: format!("{command} {}", escape::shell_command(&["--member", &name])),
            scenario: Scenario { model: dir.to_string_lossy().into(), ..each.clone() },
            name,
            batches: Vec::new(),
        };
        let all = stand_ins.into_iter().map(member).collect();
        let mut members = Self { suite: Some(each.name.clone()), all };
        members.share_out(shard);
        Ok(members)
    }

    fn of_suite(
        suite: Suite,
        words: &[String],
        rate: Option<f64>,
        settle: impl Fn(Scenario) -> Result<Scenario>,
    ) -> Result<Self> {
        let (mut all, mut sharing) = (Vec::<Member>::new(), Vec::new());
        for member in suite.members {
            let scenario = settle(member.scenario)?;
            // A flag such as --model can make members equal.
            if all.iter().any(|member| member.scenario == scenario) {
                continue;
            }
            let model = Path::new(&scenario.model).file_name().unwrap_or_default().display();
            let label = member.overrides.get("label").and_then(toml::Value::as_str);
            let label = label.map_or_else(String::new, |label| format!("-{label}"));
            let stem =
                files::safe_name(&format!("{model}-{}-{}{label}", scenario.dtype, scenario.name));
            let mut names =
                (1..).map(|n| if n == 1 { stem.clone() } else { format!("{stem}-{n}") });
            let is_free = |name: &String| all.iter().all(|m| !m.name.eq_ignore_ascii_case(name));
            let name = names.find(is_free).unwrap_or_default();
            let command =
                escape::shell_command(&[words, &["--member".into(), name.clone()]].concat());
            if rate.is_some() || !member.overrides.contains_key("false_alarm_rate") {
                sharing.push(all.len());
            }
            all.push(Member { name, scenario, command, batches: Vec::new() });
        }
        let rate = rate.unwrap_or(suite.false_alarm_rate);
        check_false_alarm_rate(rate)?;
        let each = share_of_rate(rate, 1, all.len());
        sharing.into_iter().for_each(|index| all[index].scenario.false_alarm_rate = each);
        Ok(Self { suite: Some(suite.name), all })
    }

    /// One member of the suite, as a lone scenario.
    pub fn only(mut self, name: &str) -> Result<Self> {
        if self.suite.is_none() {
            return Err(Error::input(
                "--member needs a suite",
                "leave it out, or give a suite's file",
            ));
        }
        let Some(index) = self.all.iter().position(|member| member.name == name) else {
            let names: Vec<&str> = self.all.iter().map(|member| &*member.name).collect();
            let cause = format!("the suite has no member {name:?}");
            return Err(Error::input(cause, format!("use one of {}", names.join(", "))));
        };
        Ok(Self { suite: None, all: vec![self.all.swap_remove(index)] })
    }
}
