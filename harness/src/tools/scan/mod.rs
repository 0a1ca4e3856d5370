//! Finds degeneration in outputs that exist only as text.

mod detect;
mod likelihood;
mod read;
mod report;
mod scorer;
mod terminal;
mod unplaced;

use std::path::Path;

use indicatif::HumanBytes;
use rayon::prelude::*;

use self::unplaced::LONGEST_TEXT;
use crate::support::{Error, Progress, Result, input, interrupt, words};
use detect::Defect;
use likelihood::{Decoding, Scores};
pub use read::Split;
use read::{Form, Text};
pub use report::Report;
pub use scorer::Scorer;
pub use terminal::render;

const LARGEST_FILE: u64 = 256 << 20;
/// One file's outputs, and what is wrong with each.
pub struct Scanned {
    name: String,
    form: Form,
    outputs: Vec<Output>,
    /// Known only once a model has been consulted.
    decoding: Option<Decoding>,
    natural_loops: usize,
    not_checked: Vec<String>,
    /// A line is part of no output, and yet looks like one that went wrong.
    has_suspect_line: bool,
}

struct Output {
    text: Text,
    /// The one that best describes it comes first.
    defects: Vec<Defect>,
    scores: Option<Scores>,
}

impl Scanned {
    pub fn read(path: &Path, split: Option<Split>) -> Result<Self> {
        let name = input::name(path);
        let contents = input::read_output(path, LARGEST_FILE)?;
        if contents.is_empty() {
            return Err(Error::input(format!("{name} is empty"), "give it the model's outputs"));
        }
        let read::Outputs { form, texts, unplaced } =
            read::read(&contents, split).map_err(|e| e.within(&name))?;
        if texts.is_empty() {
            return Err(Error::input(
                format!("found no outputs in {name}"),
                "put each output under \"text\", or add --split lines, blocks or whole",
            ));
        }
        let mut not_checked = Vec::new();
        if split.is_none()
            && form == Form::Lines
            && texts.len() > 4
            && texts.iter().all(|t| t.text == texts[0].text)
        {
            not_checked.push(format!("whether the equal lines of {name} are one output that loops; if so, add --split whole"));
        }
        let examine = |text: Text| {
            interrupt::check()?;
            if text.text.len() > LONGEST_TEXT {
                let limit = HumanBytes(LONGEST_TEXT as u64);
                return Err(Error::input(
                    format!(
                        "the output at line {} of {name} is past the limit of {limit}",
                        text.line
                    ),
                    "if it is several outputs, add --split lines or blocks",
                ));
            }
            Ok(Output { defects: detect::defects(&text.text), text, scores: None })
        };
        let outputs = texts.into_par_iter().map(examine).collect::<Result<_>>()?;
        let (has_suspect_line, note) = unplaced::examine(&unplaced, &name);
        not_checked.extend(note);
        Ok(Self {
            name,
            form,
            outputs,
            decoding: None,
            natural_loops: 0,
            not_checked,
            has_suspect_line,
        })
    }

    /// Clears the loops that the model makes too, and flags what it would not have said.
    pub fn consult(&mut self, scorer: &Scorer, progress: &dyn Progress) -> Result<()> {
        let texts: Vec<&Text> = self.outputs.iter().map(|output| &output.text).collect();
        progress.begin(&format!("Scoring {}", self.name), texts.len() as u64);
        let all_scores = scorer.score(&texts, progress)?;
        let clean = self
            .outputs
            .iter()
            .zip(&all_scores)
            .filter(|(output, scores)| output.defects.is_empty() || scores.is_surely_greedy());
        let decoding = Decoding::infer(scorer.temperature, clean.map(|(_, scores)| scores));
        for (output, scores) in self.outputs.iter_mut().zip(all_scores) {
            let departure = scores.departure(decoding);
            if departure.is_none() && !output.defects.is_empty() {
                output.defects.retain(|defect| !scores.is_natural(defect, decoding));
                self.natural_loops += usize::from(output.defects.is_empty());
            }
            output.defects.extend(departure);
            output.scores = Some(scores);
        }
        self.decoding = Some(decoding);
        if decoding == Decoding::Sampled && scorer.temperature.is_none() {
            self.not_checked.push(format!(
                "the outputs in {} are not clearly greedy, so they were allowed whatever sampling at \
                 temperature 1 may give; --temperature is stricter",
                self.name
            ));
        }
        let cut =
            self.outputs.iter().filter(|output| output.scores.as_ref().is_some_and(|s| s.is_cut));
        if let cut @ 1.. = cut.count() {
            let outputs = words::count(cut, "output");
            self.not_checked.push(format!("{outputs} in {} past the model's context", self.name));
        }
        Ok(())
    }
}
