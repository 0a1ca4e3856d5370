//! What to cut, and in which order: to one cell, then the batch, prompts, steps and lengths.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::case::Case;
use super::search::{fewest, least};
use super::trials::Trials;
use crate::data::{Cell, CellId, Finding, FlaggedRow, Pass, plan};
use crate::device::neuron;
use crate::support::{Error, Result};

/// How many cells are tried alone before the whole scenario is.
const CELLS_TRIED: usize = 3;
/// Steps kept past the onset while the batch and prompts are cut, so that the judge has evidence.
const STEPS_PAST_ONSET: usize = 16;
/// A Bonferroni correction: a search makes dozens of trials, so each divides the false-alarm rate
/// by this. The final case then also fails by a margin when someone else runs it.
const FALSE_ALARM_DIVISOR: f64 = 100.0;
/// Neuron's stacks mistake a shorter prompt for a decode step or for padding.
const SHORTEST_ON_NEURON: usize = 3;

impl Trials<'_, '_> {
    pub fn shrink(&mut self, whole: &Case) -> Result<()> {
        let rate = self.policy.false_alarm_rate;
        self.policy.false_alarm_rate = (rate / FALSE_ALARM_DIVISOR).max(1e-9);
        if !self.isolate(whole)? {
            self.policy.false_alarm_rate = rate;
            self.forget_rejections();
            if !self.holds(whole.clone())? {
                return Err(Error::inconclusive(
                    "the finding did not show again when the run was repeated",
                    "use the machine and software that the run had; if the fault comes and goes, try again",
                ));
            }
        }
        fewest(self.best().scenario().batch.clone(), |sizes| {
            self.holds(self.best().changed(|scenario| scenario.batch = sizes.to_vec()))
        })?;
        fewest(self.best().scenario().workloads.clone(), |kept| {
            self.holds(self.best().changed(|scenario| scenario.workloads = kept.to_vec()))
        })?;
        self.holds(self.best().greedy())?;
        self.holds(self.best().with_steps(self.victim().step + STEPS_PAST_ONSET))?;
        self.cut_batch()?;
        loop {
            let before = self.record.kept.len();
            self.cut_prompts()?;
            self.cut_steps()?;
            self.cut_lengths()?;
            if self.record.kept.len() == before {
                return Ok(());
            }
        }
    }

    fn best(&self) -> &Case {
        &self.record.kept[self.record.kept.len() - 1].0
    }

    fn finding(&self) -> &Finding {
        self.record.kept.last().map_or(self.failed.finding(), |(_, finding)| finding)
    }

    /// The row with the earliest onset. Ties go to the largest error.
    fn victim(&self) -> FlaggedRow {
        let key = |row: &&FlaggedRow| (row.step, Reverse(row.ratio.map(f32::to_bits)));
        self.finding().rows.iter().min_by_key(key).cloned().unwrap_or_default()
    }

    /// Looks for one cell that shows the finding alone, with the plainest schedule that does.
    fn isolate(&mut self, whole: &Case) -> Result<bool> {
        let prompts = self.reference.model.tokenise(whole.scenario())?;
        let flagged = |cell: &Cell| {
            let is_in = |row: &&FlaggedRow| {
                (row.batch, row.workload.as_ref(), row.pass)
                    == (cell.id.batch, Some(&cell.id.workload), Some(cell.id.pass))
            };
            self.failed.finding().rows.iter().filter(is_in).count()
        };
        let mut cells = plan::cells(whole.scenario(), &prompts);
        cells.retain(|cell| flagged(cell) > 0);
        // Free passes come first, since a vendor can repeat one with the stack's own generate call.
        cells.sort_by_key(|it| (it.id.batch, it.id.pass != Pass::Free, Reverse(flagged(it))));
        for cell in cells.iter().take(CELLS_TRIED) {
            if self.holds(whole.only_in_order(cell))? || self.holds(whole.only(&cell.id))? {
                return Ok(true);
            }
        }
        self.holds(whole.clone())
    }

    /// Each new batch size costs a compile, so the search starts from what the saved run shows.
    fn cut_batch(&mut self) -> Result<()> {
        let Self { failed, .. } = *self;
        if failed.scenario.backend.keys().any(|key| key == "compiled") {
            return Ok(());
        }
        let current = self.best().largest_batch();
        let workloads = &self.best().scenario().workloads;
        let was_clean = |cell: &&CellId| {
            cell.batch < current
                && workloads.iter().any(|workload| workload.name == cell.workload)
                && failed.folder.stats(cell).exists()
                && failed
                    .report
                    .findings
                    .iter()
                    .flat_map(|it| &it.rows)
                    .all(|r| r.batch != cell.batch)
        };
        let clean = failed.manifest.cells.iter().filter(was_clean).map(|cell| cell.batch).max();

        // Guess the sizes that just include the lowest wrong slot, or the first of the high slots
        // that may overwrite low ones.
        let at_current = self.finding().rows.iter().filter(|row| row.batch == current);
        let slots: BTreeSet<usize> = at_current.map(|row| row.slot).collect();
        let lowest = slots.first().copied().unwrap_or(0);
        let high = (0..current).rev().take_while(|slot| slots.contains(slot)).last();
        let guesses = [lowest + 1, lowest, 2].into_iter();
        let guesses = guesses.chain(high.into_iter().flat_map(|slot| [slot + 1, slot]));
        let open = clean.unwrap_or(0) + 1..current;
        least(open, guesses, |batch| self.holds(self.best().with_batch(batch))).map(drop)
    }

    /// Prompts repeat to fill the batch, so dropping some leaves no slot empty.
    fn cut_prompts(&mut self) -> Result<()> {
        for workload in 0..self.best().scenario().workloads.len() {
            let names =
                |trials: &Self| trials.best().scenario().workloads[workload].prompts.clone();
            let (all, victim) = (names(self), self.victim().prompt);
            let longest = self.best().lengths().into_iter().max_by_key(|(_, length)| *length);
            let longest = longest.map_or_else(|| victim.clone(), |(name, _)| name);
            for guess in [vec![victim.clone()], vec![longest, victim]] {
                if guess.len() < all.len()
                    && guess.iter().all(|name| all.contains(name))
                    && self.holds(self.best().with_prompts(workload, &guess))?
                {
                    break;
                }
            }
            fewest(names(self), |kept| self.holds(self.best().with_prompts(workload, kept)))?;
        }
        Ok(())
    }

    fn cut_steps(&mut self) -> Result<()> {
        let onset = self.victim().step;
        let guesses = [1, 0, 2, 4, 8, 16].map(|more| onset + more);
        let open = 1..self.best().scenario().steps;
        least(open, guesses, |steps| self.holds(self.best().with_steps(steps))).map(drop)
    }

    fn cut_lengths(&mut self) -> Result<()> {
        let shortest = if self.failed.kind == neuron::KIND { SHORTEST_ON_NEURON } else { 1 };
        self.holds(self.best().with_length(None, shortest))?;
        for (name, length) in self.best().lengths() {
            // A fault at a fixed position allows no cut, which the guess `length - 1` shows in one
            // trial.
            least(shortest..length, [shortest, length - 1], |most| {
                self.holds(self.best().with_length(Some(&name), most))
            })?;
        }
        Ok(())
    }
}
