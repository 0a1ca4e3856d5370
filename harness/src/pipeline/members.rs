//! What `run` and `record` were asked for: one scenario, or the members of a suite.

use std::path::Path;

use crate::data::{Scenario, Shard, Suite, check_false_alarm_rate, share_of_rate};
use crate::support::{Result, escape, files};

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
    /// `words` repeat the command, and `settle` applies the flags to a scenario. `rate` is the false-alarm rate of all together.
    pub fn new(
        source: &str,
        words: &[String],
        rate: Option<f64>,
        shard: Shard,
        settle: impl Fn(Scenario) -> Result<Scenario>,
    ) -> Result<Self> {
        let mut members = match Suite::load(source)? {
            Some(suite) => Self::of_suite(suite, (source, words), rate, settle)?,
            None => {
                let mut scenario = settle(Scenario::load(source)?)?;
                scenario.false_alarm_rate = rate.unwrap_or(scenario.false_alarm_rate);
                let (name, command) = (scenario.name.clone(), escape::shell_command(words));
                Self { suite: None, all: vec![Member { name, scenario, command, batches: vec![] }] }
            }
        };
        let batches: Vec<&[usize]> = members.all.iter().map(|m| &m.scenario.batch[..]).collect();
        for (share, member) in shard.share(&batches).into_iter().zip(&mut members.all) {
            member.batches = share;
        }
        Ok(members)
    }

    fn of_suite(
        suite: Suite,
        (source, words): (&str, &[String]),
        rate: Option<f64>,
        settle: impl Fn(Scenario) -> Result<Scenario>,
    ) -> Result<Self> {
        let mut all: Vec<Member> = Vec::new();
        for (own_source, scenario) in suite.members {
            let scenario = settle(scenario)?;
            // A flag such as --model can make members equal.
            if all.iter().any(|member| member.scenario == scenario) {
                continue;
            }
            let model = Path::new(&scenario.model).file_name().unwrap_or_default().display();
            let stem = files::safe_name(&format!("{model}-{}-{}", scenario.dtype, scenario.name));
            let mut names =
                (1..).map(|n| if n == 1 { stem.clone() } else { format!("{stem}-{n}") });
            let is_free = |name: &String| all.iter().all(|m| !m.name.eq_ignore_ascii_case(name));
            let name = names.find(is_free).unwrap_or_default();
            let command = command(words.to_vec(), source, &own_source, &scenario);
            all.push(Member { name, scenario, command, batches: Vec::new() });
        }
        let rate = rate.unwrap_or(suite.false_alarm_rate);
        check_false_alarm_rate(rate)?;
        let each = share_of_rate(rate, 1, all.len());
        all.iter_mut().for_each(|member| member.scenario.false_alarm_rate = each);
        Ok(Self { suite: Some(suite.name), all })
    }
}

fn command(mut words: Vec<String>, suite: &str, source: &str, scenario: &Scenario) -> String {
    if let Some(word) = words.iter_mut().skip(2).find(|word| *word == suite) {
        *word = source.to_owned();
    }
    for (flag, value) in
        [("--model", scenario.model.clone()), ("--dtype", scenario.dtype.to_string())]
    {
        if !words.iter().any(|word| word.split('=').next() == Some(flag)) {
            words.extend([flag.to_owned(), value]);
        }
    }
    escape::shell_command(&words)
}
