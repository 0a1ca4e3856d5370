//! The reference's states: from goldens or recent runs where they have them, and otherwise computed.

use std::collections::BTreeSet;

use ndarray::{Axis, concatenate};

use super::{Context, Reference};
use crate::data::Measured;
use crate::reference::decoder::{Scored, Sequence};
use crate::reference::golden::{Golden, Lookup, Unusable};
use crate::support::{Progress, Result};

impl Context {
    /// On the reference and on the twin.
    pub(super) fn scoring_work(&self) -> u64 {
        2 * self.tokens.len() as u64
    }

    fn sequence(&self) -> Sequence<'_> {
        Sequence { tokens: &self.tokens, prompt_len: self.prompt_len }
    }
}

impl Reference<'_> {
    /// Builds the goldens that these sorted forced rows lack, and gives their distinct tokens.
    pub fn build_goldens(
        &self,
        rows: Vec<(Vec<u32>, usize)>,
        progress: &dyn Progress,
    ) -> Result<usize> {
        let context =
            |(tokens, prompt_len)| Context { tokens, prompt_len, forced: true, rows: vec![] };
        let contexts: Vec<Context> = rows.into_iter().map(context).collect();
        self.cost(&contexts).iter().for_each(|cost| progress.note(cost));
        progress.begin("Building goldens", contexts.iter().map(Context::scoring_work).sum());
        self.groups(&contexts).try_for_each(|group| self.states(group, progress).map(drop))?;
        Ok(super::cost::distinct_tokens(&contexts))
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

    /// Keys from before a switch of RoPE do not suit the queries after it, so a row that decodes
    /// across one is computed anew from there, as if all before were its prompt.
    pub(super) fn states(&self, group: &[Context], progress: &dyn Progress) -> Result<Vec<Golden>> {
        let Some(switch) = self.model.rope_switch() else { return self.look_up(group, progress) };
        let parts = |context: &Context| {
            let Context { ref tokens, prompt_len, forced, .. } = *context;
            let part = |end: usize, prompt_len| Context {
                tokens: tokens[..end].to_vec(),
                prompt_len,
                forced,
                rows: vec![],
            };
            match (prompt_len..tokens.len()).contains(&switch) {
                true => vec![part(switch, prompt_len), part(tokens.len(), switch + 1)],
                false => vec![part(tokens.len(), prompt_len)],
            }
        };
        let parts: Vec<Vec<Context>> = group.iter().map(parts).collect();
        let counts: Vec<usize> = parts.iter().map(Vec::len).collect();
        let mut states =
            self.look_up(&Vec::from_iter(parts.into_iter().flatten()), progress)?.into_iter();
        Ok(counts
            .into_iter()
            .filter_map(|count| states.by_ref().take(count).reduce(joined))
            .collect())
    }

    fn look_up(&self, group: &[Context], progress: &dyn Progress) -> Result<Vec<Golden>> {
        let candle = self.goldens.as_ref().zip(self.candle());
        let recent = candle.and_then(|(goldens, it)| goldens.recent(&it.model.config));
        let has_golden = |context: &Context| context.forced && self.keeps_tokens;
        let store =
            |context: &Context| if has_golden(context) { &self.goldens } else { &recent }.as_ref();
        let look_up =
            |c: &Context| store(c).map_or(Lookup::Absent, |store| store.get(c.sequence()));
        let found: Vec<Lookup> = group.iter().map(look_up).collect();
        let lacking =
            group.iter().zip(&found).filter(|(_, found)| !matches!(found, Lookup::Found(_)));
        let lacking: Vec<Sequence> = lacking.map(|(context, _)| context.sequence()).collect();
        let mut computed = self.source().states(&lacking, progress)?.into_iter();
        let mut states = Vec::with_capacity(group.len());
        for (context, found) in group.iter().zip(found) {
            if let Lookup::Found(golden) = found {
                progress.advance(context.scoring_work());
                states.push(golden);
            } else if let Some(golden) = computed.next() {
                store(context).map_or(Ok(()), |s| s.put(context.sequence(), &golden, &found))?;
                states.push(golden);
            }
        }
        if let Some(recent) = &recent {
            recent.keep_recent(group.iter().filter(|it| !has_golden(it)).map(Context::sequence));
        }
        Ok(states)
    }
}

fn joined(before: Golden, after: Golden) -> Golden {
    let join = |(before, after): (Scored, Scored)| Scored {
        hidden: concatenate![Axis(0), before.hidden, after.hidden],
        near_ties: [before.near_ties, after.near_ties].concat(),
    };
    Golden { exact: join((before.exact, after.exact)), twin: before.twin.zip(after.twin).map(join) }
}
