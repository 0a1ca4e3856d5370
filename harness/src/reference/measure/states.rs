//! Final hidden states: from goldens where there are any, and otherwise computed.

use std::collections::BTreeSet;

use super::{Context, Reference};
use crate::data::Measured;
use crate::reference::decoder::Sequence;
use crate::reference::golden::{Golden, Lookup, Unusable};
use crate::support::{Progress, Result, Silent};

/// A router's margin is a near-tie below this many of the dtype's relative steps.
const ROUTER_TIE: f32 = 7.0;

impl Context {
    fn sequence(&self) -> Sequence<'_> {
        Sequence { tokens: &self.tokens, prompt_len: self.prompt_len }
    }
}

impl Reference<'_> {
    /// Always afresh.
    pub fn compute(&self, rows: &[Sequence], progress: &dyn Progress) -> Result<Vec<Golden>> {
        let (noting, contrary) = self.exact.with_contrary(self.router_tie());
        let exact = || noting.score(rows, progress);
        let twin = || self.twin.as_ref().map(|twin| twin.score(rows, progress)).transpose();
        // Side by side, each fills the cores that the other leaves idle, for twice the memory.
        let (exact, twin) =
            if self.memory.is_some() { (exact(), twin()) } else { rayon::join(exact, twin) };
        let (exact, twin) = (exact?, twin?);
        let mut twin = twin.unwrap_or_default();
        if self.model.config.experts.is_some() {
            // Rounding can settle a near-tie between experts either way, which reaches later
            // steps through the cache. So what the other way would change is noise too.
            let others = contrary.score(rows, &Silent)?;
            for ((twin, exact), other) in twin.iter_mut().zip(&exact).zip(others) {
                twin.hidden += &(other.hidden - &exact.hidden);
                twin.hidden.mapv_inplace(|value| self.recipe.dtype.round(value));
            }
        }
        let mut twin = twin.into_iter();
        Ok(exact.into_iter().map(|exact| Golden { exact, twin: twin.next() }).collect())
    }

    /// The margin below which the device's rounding could choose another expert.
    pub(super) fn router_tie(&self) -> f32 {
        ROUTER_TIE
            * self.recipe.dtype.ulp(1.0).max(match self.recipe.is_quantised() {
                true => (self.recipe.coarseness() / 2.0).max(0.015),
                false => 1e-5,
            })
    }

    /// Builds the goldens that these forced rows lack.
    pub fn build_goldens(
        &self,
        rows: Vec<(Vec<u32>, usize)>,
        progress: &dyn Progress,
    ) -> Result<()> {
        let context =
            |(tokens, prompt_len)| Context { tokens, prompt_len, forced: true, rows: vec![] };
        let contexts: Vec<Context> = rows.into_iter().map(context).collect();
        progress.begin("Building goldens", contexts.iter().map(|c| self.scoring_work(c)).sum());
        self.groups(&contexts).try_for_each(|group| self.states(group, progress).map(drop))
    }

    /// Notes the unusable goldens of rows that were measured earlier, as measuring them would.
    pub fn check_goldens(&self, rows: &[Measured]) {
        let Some(store) = self.goldens.as_ref().filter(|it| it.unusable == Unusable::Keep) else {
            return;
        };
        let forced = rows.iter().map(|row| &row.row).filter(|row| row.forced.is_some());
        let contexts: BTreeSet<_> =
            forced.map(|row| (self.scorable(row), row.prompt_tokens.len())).collect();
        for (tokens, prompt_len) in contexts {
            store.get(Sequence { tokens: &tokens, prompt_len });
        }
    }

    pub(super) fn scoring_work(&self, context: &Context) -> u64 {
        (context.tokens.len() * (1 + usize::from(self.twin.is_some()))) as u64
    }

    pub(super) fn states(&self, group: &[Context], progress: &dyn Progress) -> Result<Vec<Golden>> {
        let store = |context: &Context| self.goldens.as_ref().filter(|_| context.forced);
        let look_up =
            |c: &Context| store(c).map_or(Lookup::Absent, |store| store.get(c.sequence()));
        let found: Vec<Lookup> = group.iter().map(look_up).collect();
        let lacking =
            group.iter().zip(&found).filter(|(_, found)| !matches!(found, Lookup::Found(_)));
        let lacking: Vec<Sequence> = lacking.map(|(context, _)| context.sequence()).collect();
        let mut computed = self.compute(&lacking, progress)?.into_iter();
        let mut states = Vec::with_capacity(group.len());
        for (context, found) in group.iter().zip(found) {
            if let Lookup::Found(golden) = found {
                progress.advance(self.scoring_work(context));
                states.push(golden);
            } else if let Some(golden) = computed.next() {
                store(context).map_or(Ok(()), |s| s.put(context.sequence(), &golden, &found))?;
                states.push(golden);
            }
        }
        Ok(states)
    }
}
