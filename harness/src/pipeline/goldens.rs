//! Builds the goldens of a scenario ahead of a run.

use std::collections::BTreeSet;
use std::path::Path;

use super::Members;
use crate::data::{Description, Pass, Shard, plan};
use crate::model::Model;
use crate::reference::golden::{Store, Unusable};
use crate::reference::measure::Reference;
use crate::reference::source::Choice;
use crate::support::{Progress, Result};

/// Gives how many goldens and distinct tokens the shard has, and why some were replaced.
pub fn build(
    members: &Members,
    shard: Shard,
    dir: &Path,
    choice: &Choice,
    memory: Option<u64>,
    progress: &dyn Progress,
) -> Result<(usize, usize, Vec<String>)> {
    let (mut count, mut tokens, mut replaced) = (0, 0, Vec::new());
    for member in &members.all {
        let scenario = &mut member.scenario.clone();
        let model = Model::load(&scenario.model, scenario.revision.as_deref(), progress)?;
        scenario.add_kv_heads_batch(model.config.kv_heads);
        scenario.generate_sweep(&scenario.edges(model.edges(), &Description::default()))?;
        let prompts = model.tokenise(scenario)?;
        let cells = plan::cells(scenario, &prompts);
        let forced = cells.iter().filter(|cell| cell.id.pass == Pass::Forced);
        let rows: BTreeSet<_> = (forced.flat_map(|cell| &cell.requests))
            .map(|request| (request.forced_context(), request.prompt.ids.len()))
            .collect();
        let rows = shard.share_rows(rows);
        count += rows.len();
        let reference = Reference::new(&model, model.recipe(scenario.recipe()), choice, memory)?;
        let mut reference = reference.with_goldens(Some(dir))?;
        reference.goldens.iter_mut().for_each(|store| store.unusable = Unusable::Replace);
        tokens += reference.build_goldens(rows, progress)?;
        replaced.extend(reference.goldens.iter().flat_map(Store::problems));
    }
    progress.end();
    Ok((count, tokens, replaced))
}
