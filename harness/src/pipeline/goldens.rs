//! Builds the goldens of a scenario ahead of a run.

use std::collections::BTreeSet;
use std::path::Path;

use super::Members;
use crate::data::{Pass, Request, plan};
use crate::model::Model;
use crate::reference::golden::{Store, Unusable};
use crate::reference::measure::Reference;
use crate::reference::source::Choice;
use crate::support::{Progress, Result};

/// Gives how many goldens there are, and why some were replaced.
pub fn build(
    members: &Members,
    dir: &Path,
    choice: &Choice,
    memory: Option<u64>,
    progress: &dyn Progress,
) -> Result<(usize, Vec<String>)> {
    let (mut count, mut replaced) = (0, Vec::new());
    for member in &members.all {
        let scenario = &member.scenario;
        let model = Model::load(&scenario.model, scenario.revision.as_deref(), progress)?;
        let prompts = model.tokenise(scenario)?;
        let cells = plan::cells(scenario, &prompts);
        let forced = cells.iter().filter(|cell| cell.id.pass == Pass::Forced);
        let rows: BTreeSet<_> = (forced.flat_map(|cell| &cell.requests))
            .map(|Request { prompt, steps, .. }| {
                ([&prompt.ids[..], &prompt.forced[..steps - 1]].concat(), prompt.ids.len())
            })
            .collect();
        count += rows.len();
        let reference = Reference::new(&model, scenario.recipe(), choice, memory)?;
        let mut reference = reference.with_goldens(Some(dir))?;
        reference.goldens.iter_mut().for_each(|store| store.unusable = Unusable::Replace);
        reference.build_goldens(rows.into_iter().collect(), progress)?;
        replaced.extend(reference.goldens.iter().flat_map(Store::problems));
    }
    progress.end();
    Ok((count, replaced))
}
