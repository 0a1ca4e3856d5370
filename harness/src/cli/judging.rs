//! Flags and output that every judging command shares.

use super::{Exit, console};
use crate::data::{Declared, Report, Sampling, check_false_alarm_rate};
use crate::pipeline::JudgeOptions;
use crate::reference::decoder::memory;
use crate::reference::source::Choice;
use crate::report::terminal;
use crate::support::{Error, Result, escape, files, http, secrets};

#[derive(clap::Args)]
pub struct Precision {
    #[command(flatten)]
    pub flags: Declared,

    /// Declare the device's numerics by a preset or a TOML file. The flags above override it
    #[arg(long, value_name = "PRESET|FILE")]
    numerics: Option<String>,
}

#[derive(clap::Args)]
pub struct SamplingFlags {
    /// The device samples at this temperature [default: greedy]
    #[arg(long)]
    pub temperature: Option<f32>,

    /// It samples from this many of the best tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,

    /// It samples from the best tokens that hold this much probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
}

#[derive(clap::Args)]
pub struct Judging {
    /// The chance that a whole healthy run fails [default: 0.01]
    #[arg(long, value_name = "RATE", value_parser = false_alarm_rate)]
    pub false_alarm_rate: Option<f64>,

    /// Keep the reference within this much memory, such as 1500MB or 8GiB
    #[arg(long, value_name = "SIZE", value_parser = memory::parse_size)]
    pub max_memory: Option<u64>,

    /// The most tokens that the search for a cause may replay; 0 skips it [default: 100000, more for a tiny model]
    #[arg(long, value_name = "TOKENS")]
    pub search_budget: Option<u64>,

    /// Names this set-up, to keep its baseline and history apart from those of others
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub label: Option<String>,

    /// Fail unless the forced pass is bit-identical to the accepted run's
    #[arg(long)]
    bit_identical: bool,

    /// Print report.json and nothing else
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub reference: Choice,
}

impl Judging {
    pub fn options(&self) -> JudgeOptions {
        let Self { false_alarm_rate, max_memory, bit_identical, search_budget, ref label, .. } =
            *self;
        JudgeOptions {
            false_alarm_rate,
            max_memory,
            bit_identical,
            search_budget,
            label: label.clone(),
            reference: self.reference.clone(),
            ..JudgeOptions::default()
        }
    }
}

impl Precision {
    pub fn declared(&self) -> Result<Declared> {
        Ok(self.flags.or(self
            .numerics
            .as_deref()
            .map(Declared::load)
            .transpose()?
            .unwrap_or_default()))
    }
}

impl SamplingFlags {
    pub fn over(&self, base: Sampling) -> Sampling {
        let is_filtered = self.top_k.is_some() || self.top_p.is_some();
        let implied = if base.is_greedy() && is_filtered { 1.0 } else { base.temperature };
        Sampling {
            temperature: self.temperature.unwrap_or(implied),
            top_k: self.top_k.unwrap_or(base.top_k),
            top_p: self.top_p.unwrap_or(base.top_p),
            seed: base.seed,
        }
    }
}

fn false_alarm_rate(text: &str) -> Result<f64, String> {
    let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent, 0.01));
    let rate = number.trim().parse::<f64>().map_or(f64::NAN, |number| number * scale);
    let remedy = |error: Error| error.remedy().unwrap_or_default().to_owned();
    check_false_alarm_rate(rate).map(|()| rate).map_err(remedy)
}

/// This process's command as `subcommand`, without its output flags or any credentials.
pub fn repeat_words(subcommand: &str) -> Vec<String> {
    let mut words = vec!["logitdiff".to_owned(), subcommand.to_owned()];
    let mut given = std::env::args_os().skip(2).map(|word| word.to_string_lossy().into_owned());
    while let Some(word) = given.next() {
        let (flag, attached) = word.split_once('=').map_or((&*word, None), |(f, v)| (f, Some(v)));
        let mut value = || attached.map(str::to_owned).or_else(|| given.next()).unwrap_or_default();
        match flag {
            "--json" | "--resume" => {}
            "--out" | "--shard" | "--history" | "--member" => drop(value()),
            "--url" => words.extend([flag.to_owned(), http::without_credentials(&value())]),
            _ => words.push(secrets::redact_given(&word)),
        }
    }
    words
}

/// The command that repeats a run which the Python package started: the calling test or script.
pub fn calling_command() -> Option<String> {
    std::env::var("LOGITDIFF_REPEAT").ok().map(|command| secrets::redact_given(&command))
}

/// The width of standard output, and whether it takes colour.
pub fn screen() -> (usize, bool) {
    let size = ::console::Term::stdout().size_checked();
    (size.map_or(100, |(_, columns)| columns.into()), ::console::colors_enabled())
}

/// The line that says where a run's or a suite's page is.
pub fn page_line(dir: &std::path::Path) -> String {
    let page = dir.join(crate::report::HTML);
    format!("Report       {}\n", escape::terminal_line(&page.to_string_lossy()))
}

pub fn show(report: &Report, dir: &std::path::Path, json: bool) -> Result<Exit> {
    if json {
        console::print(&files::to_json(report)?);
    } else {
        let (width, colour) = screen();
        console::print(&terminal::render(report, width, colour));
        console::print(&page_line(dir));
    }
    Ok(report.verdict.into())
}
