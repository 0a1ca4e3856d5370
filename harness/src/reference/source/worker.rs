//! A worker as the reference: in f32 for the right logits, and in the device's dtype as its twin.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ndarray::{Array2, Array4, ArrayView2, s};
use serde_json::json;
use tempfile::TempDir;

use super::choice::{Choice, Kind};
use super::interface::Source;
use crate::data::{
    Description, Dtype, Edit, Failure, FailureKind, NearTie, Outcome, Outline, Recipe,
    RouterChoice, Scenario,
};
use crate::model::Model;
use crate::reference::decoder::{HeadSpace, Scored, Sequence};
use crate::reference::golden::Golden;
use crate::support::{Error, Progress, Result, files};
use crate::worker::{Launch, Query, QueryRow, RowScores, Scorer};

/// A large model on a CPU can be silent for long.
const TIMEOUT_SECONDS: u64 = 3600;
/// The logits that one request asks for. Both processes hold a few copies of them.
const REPLY_BYTES: u64 = 128 << 20;

pub struct Workers<'m> {
    model: &'m Model,
    recipe: Recipe,
    choice: Choice,
    kind: Kind,
    /// Why our decoder cannot run the model, where that is why these do.
    reason: Option<String>,
    head: Option<HeadSpace>,
    memory: Option<u64>,
    /// The reference and the twin, each once it has started. The embedded worker is both.
    scorers: [Mutex<Option<Scorer>>; 2],
    logs: TempDir,
}

impl<'m> Workers<'m> {
    pub fn new(
        model: &'m Model,
        recipe: Recipe,
        choice: &Choice,
        memory: Option<u64>,
    ) -> Result<Self> {
        let (kind, reason) = choice.resolve(model)?;
        let Recipe { tp, stochastic_rounding, long_rope, .. } = recipe;
        let plain = Recipe::plain(recipe.dtype);
        let most = if kind == Kind::Exec {
            plain
        } else {
            Recipe { tp, stochastic_rounding, long_rope, ..plain }
        };
        if recipe != most {
            return Err(Error::input(
                format!(
                    "the {} reference has no twin for {}",
                    kind.name(),
                    recipe.flags(&most).join(" ")
                ),
                "use --reference candle, or leave that undeclared and accept the level with `golden accept`",
            ));
        }
        let logs =
            tempfile::tempdir().map_err(|e| Error::file("write in", &std::env::temp_dir(), &e))?;
        let (choice, scorers) = (choice.clone(), Default::default());
        Ok(Self { model, recipe, choice, kind, reason, head: None, memory, scorers, logs })
    }

    /// Errors are then also measured in the head's column space, if the weights here show it.
    pub fn with_head(self) -> Result<Self> {
        if self.kind == Kind::Transformers && self.model.head().is_some() {
            // The worker imports its libraries meanwhile. Any failure shows when it is needed.
            let _ = self.describe();
        }
        let head = self.model.head().map(|(head, scale)| HeadSpace::new(self.model, head, scale));
        Ok(Self { head: head.transpose()?, ..self })
    }

    fn launch(&self) -> Result<Launch> {
        let Choice { reference_python, reference_command, adapter, .. } = &self.choice;
        if self.kind == Kind::Exec {
            let command = reference_command.as_deref().ok_or_else(|| {
                Error::input(
                    "the exec reference needs --reference-command",
                    "for example --reference-command 'python3 worker.py'",
                )
            })?;
            return Launch::exec("reference", command, "--reference-command");
        }
        if self.model.dir.is_file() {
            return Err(Error::input(
                "the transformers reference does not read GGUF",
                "use --reference candle",
            ));
        } else if self.model.revision.is_none() {
            self.model.require_weights()?;
        }
        let mut launch =
            Launch::python("reference", "logitdiff.hf.reference", &Default::default())?;
        launch.program = reference_python.clone().unwrap_or(launch.program);
        launch.remedy = "install Python with `pip install torch transformers`, and name it with \
            --reference-python if it is not python3"
            .into();
        launch.is_reusable = true;
        launch.options.extend([
            ("max_memory".into(), json!(self.memory)),
            ("device".into(), json!(self.choice.reference_device)),
            ("trust_remote_code".into(), json!(self.choice.trust_remote_code)),
            ("adapter".into(), json!(adapter)),
            ("long_rope".into(), json!(self.recipe.long_rope)),
            ("tp".into(), json!(self.recipe.tp)),
            ("stochastic_rounding".into(), json!(self.recipe.stochastic_rounding)),
        ]);
        Ok(launch)
    }

    /// The embedded worker's answer to a `request` of `layers`.
    pub fn compare_tensors(&self, request: serde_json::Value) -> Result<serde_json::Value> {
        let mut setup = self.model.setup(&Scenario::default(), self.logs.path(), None);
        setup.model_dir = std::path::absolute(&setup.model_dir).unwrap_or(setup.model_dir);
        setup.recipe = self.recipe;
        setup.options.set("timeout", TIMEOUT_SECONDS);
        let mut launch = self.launch()?;
        launch.options.insert("tensors".into(), request);
        let details = crate::worker::ask_with(&launch, &setup);
        details.map(Into::into).map_err(|failure| self.unusable(failure))
    }

    fn slot(&self, of_twin: bool) -> MutexGuard<'_, Option<Scorer>> {
        self.scorers[usize::from(of_twin)].lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn score(&self, query: Query, of_twin: bool) -> Result<RowScores> {
        let dtype = if of_twin { self.recipe.dtype } else { Dtype::F32 };
        let is_apart = dtype != Dtype::F32 && !self.ask(false, |scorer| Ok(scorer.scores_rows))?;
        self.ask(is_apart, |scorer| scorer.score(Query { dtype, ..query }))
    }

    fn ask<T>(&self, of_twin: bool, question: impl FnOnce(&mut Scorer) -> Outcome<T>) -> Result<T> {
        let mut slot = self.slot(of_twin);
        let scorer = match slot.take() {
            Some(scorer) => scorer,
            None => {
                let mut setup = self.model.setup(&Scenario::default(), self.logs.path(), None);
                setup.recipe = if of_twin { self.recipe } else { Recipe::EXACT };
                setup.options.set("timeout", TIMEOUT_SECONDS);
                Scorer::start(self.launch()?, &setup).map_err(|failure| self.unusable(failure))?
            }
        };
        question(slot.insert(scorer)).map_err(|failure| self.unusable(failure))
    }

    /// Bad input, and never the device's fault.
    fn unusable(&self, failure: Failure) -> Error {
        let Failure { kind, message, remedy, log_tail, .. } = failure;
        let (name, tail) = (self.kind.name(), log_tail.filter(|_| remedy.is_none()));
        let reason = self.reason.as_ref().map_or(String::new(), |why| format!("{why}, and "));
        let tail = tail.map_or(String::new(), |tail| format!("\nThe end of its output:\n{tail}"));
        let remedy = match kind {
            FailureKind::Interrupted => return Error::Interrupted,
            FailureKind::OutOfMemory => {
                "judge on a larger machine, or give --reference-device".into()
            }
            FailureKind::Hang => "check that the reference runs this model by itself".into(),
            _ => remedy.unwrap_or("check that the reference runs this model by itself".into()),
        };
        Error::input(format!("{reason}the {name} reference cannot run: {message}{tail}"), remedy)
    }

    fn matrix(&self, rows: &[Sequence], logits: Vec<f32>) -> Result<Array2<f32>> {
        let shape = (rows.iter().map(steps).sum(), self.width());
        Array2::from_shape_vec(shape, logits).map_err(|_| self.misfit("logits"))
    }

    fn misfit(&self, what: &str) -> Error {
        Error::input(
            format!(
                "the {} reference's {what} do not have the size in config.json",
                self.kind.name()
            ),
            "give --model the model that the reference runs",
        )
    }

    /// Without modules, if the worker cannot list them.
    pub fn outline(&self) -> Result<Outline> {
        let scores = self.try_to_score(Query { outline: true, ..Query::new(&[]) }, false)?;
        let listed = scores.and_then(|it| it.outline).unwrap_or_default();
        Ok(Outline::new(listed.weights, self.model.config_file(), listed.defaults))
    }

    /// The logits of a row's steps, with `edit` from position `from` on. None if the model cannot run so.
    pub fn edited(
        &self,
        row: Sequence,
        edit: &Edit,
        from: usize,
        of_twin: bool,
    ) -> Result<Option<Array2<f32>>> {
        let rows = [query_row(&row)];
        let query = Query { edit: Some(edit), edit_from: from, ..Query::new(&rows) };
        Ok(self.try_to_score(query, of_twin)?.and_then(|it| self.matrix(&[row], it.logits).ok()))
    }

    /// An edit may take the worker down, which must not cost the run its verdict.
    fn try_to_score(&self, query: Query, of_twin: bool) -> Result<Option<RowScores>> {
        match self.score(query, of_twin) {
            Err(Error::Input { .. }) => {
                *self.slot(false) = None;
                Ok(None)
            }
            scores => scores.map(Some),
        }
    }

    fn goldens(&self, rows: &[Sequence]) -> Result<Vec<Golden>> {
        let asked: Vec<QueryRow> = rows.iter().map(query_row).collect();
        let (dtype, query) = (self.recipe.dtype, Query::new(&asked));
        let scores = self.score(Query { routers: true, ..query }, false)?;
        let exact = self.matrix(rows, scores.logits)?;
        let mut twin = None;
        if dtype != Dtype::F32 {
            let rounded = self.matrix(rows, self.score(query, true)?.logits)?;
            // Its noise would be nil, and every healthy device would fail.
            if rounded == exact {
                return Err(Error::input(
                    format!("the reference gave the same logits in f32 and in {dtype}"),
                    "have the worker compute in the `dtype` that `start` gives it",
                ));
            }
            twin = Some(rounded);
        }
        let near_ties = near_ties(&scores.router_choices, exact.nrows());
        let mut end = 0;
        let golden = |row: &Sequence| {
            let own = end..end + steps(row);
            end = own.end;
            let scored = |all: &Array2<f32>, near_ties: &[NearTie]| Scored {
                hidden: all.slice(s![own.clone(), ..]).to_owned(),
                near_ties: near_ties.get(own.clone()).unwrap_or_default().to_vec(),
            };
            let twin = twin.as_ref().map(|twin| scored(twin, &[]));
            Golden { exact: scored(&exact, &near_ties), twin }
        };
        Ok(rows.iter().map(golden).collect())
    }
}

/// `choices` has four numbers for each step and router: a [`RouterChoice`], and how many were chosen.
fn near_ties(choices: &[f32], steps: usize) -> Vec<NearTie> {
    let of_step = |routers: &[[f32; 4]]| {
        let margin = |&[last_chosen, first_rejected, spread, _]: &[f32; 4]| {
            RouterChoice { last_chosen, first_rejected, spread }.margin()
        };
        let chosen = routers.iter().map(|it| it[3]).fold(f32::MAX, f32::min);
        NearTie::new(routers.iter().map(margin).fold(1.0, f32::min), chosen as usize)
    };
    let choices = choices.as_chunks().0;
    choices.chunks((choices.len() / steps.max(1)).max(1)).map(of_step).collect()
}

fn steps(row: &Sequence) -> usize {
    row.tokens.len() + 1 - row.prompt_len
}

fn query_row<'a>(row: &Sequence<'a>) -> QueryRow<'a> {
    QueryRow { tokens: row.tokens, prompt_length: row.prompt_len }
}

impl Source for Workers<'_> {
    fn describe(&self) -> Result<Description> {
        let mut description = self.ask(false, |scorer| Ok(scorer.description.clone()))?;
        description.name = self.kind.name().into();
        if let Some(dir) = &self.choice.adapter {
            description.facts.insert("adapter".into(), adapter_hash(dir)?);
        }
        Ok(description)
    }

    fn width(&self) -> usize {
        self.model.config.vocabulary
    }

    fn head(&self) -> Option<&HeadSpace> {
        self.head.as_ref()
    }

    fn states(&self, rows: &[Sequence], progress: &dyn Progress) -> Result<Vec<Golden>> {
        let bytes = self.memory.map_or(REPLY_BYTES, |limit| REPLY_BYTES.min(limit / 64));
        let (most_steps, mut rest) = (bytes as usize / (4 * self.width()), rows);
        let mut goldens = Vec::with_capacity(rows.len());
        while !rest.is_empty() {
            let totals = rest.iter().scan(0, |total, row| {
                *total += steps(row);
                Some(*total)
            });
            let some;
            (some, rest) = rest.split_at(totals.take_while(|&n| n <= most_steps).count().max(1));
            goldens.extend(self.goldens(some)?);
            progress.advance(some.iter().map(|row| 2 * row.tokens.len() as u64).sum());
        }
        Ok(goldens)
    }

    fn write_logits(&self, states: ArrayView2<f32>, _: bool, logits: &mut [f32]) -> Result<()> {
        logits.iter_mut().zip(states).for_each(|(logit, state)| *logit = *state);
        Ok(())
    }

    fn layer_states(
        &self,
        row: Sequence,
        given: Option<&Array4<f32>>,
        of_twin: bool,
    ) -> Result<Array4<f32>> {
        let path = self.logs.path().join("given");
        if let Some(given) = given {
            files::write(&path, &Vec::from_iter(given.iter().flat_map(|it| it.to_le_bytes())))?;
        }
        let given = given.map(|_| path.as_path());
        let rows = [query_row(&row)];
        let query = Query { hidden_states: true, given, ..Query::new(&rows) };
        let states = self.score(query, of_twin)?.hidden_states;
        if states.is_empty() {
            return Err(Error::input(
                format!("the {} reference gives no hidden states for this model", self.kind.name()),
                "narrow the finding down with `logitdiff shrink` or `logitdiff bisect`",
            ));
        }
        let config = &self.model.config;
        let shape = (steps(&row), config.layers, 2, config.hidden);
        Array4::from_shape_vec(shape, states).map_err(|_| self.misfit("hidden states"))
    }

    fn generate(&self, prefixes: &[Vec<u32>], length: usize) -> Result<Option<Vec<Vec<u32>>>> {
        if !self.slot(false).as_ref().is_some_and(Scorer::is_loaded) {
            return Ok(None);
        }
        let of = |prefix: &Vec<u32>| self.ask(false, |scorer| scorer.generate(prefix, length));
        prefixes.iter().map(of).collect::<Result<_>>().map(Some)
    }
}

fn adapter_hash(dir: &Path) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    let weights = [files::list(dir, "safetensors")?, files::list(dir, "bin")?].concat();
    for path in [dir.join("adapter_config.json")].into_iter().chain(weights) {
        let file = std::fs::File::open(&path);
        file.and_then(|it| hasher.update_reader(it).map(drop))
            .map_err(|e| Error::file("read", &path, &e))?;
    }
    Ok(hasher.finalize().to_hex()[..16].to_owned())
}
