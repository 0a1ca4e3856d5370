//! Joins shards, and judges them as one run or suite.

use std::path::{Path, PathBuf};

use super::shards::{self, Part};
use super::suite::{self, SuiteManifest};
use super::{Done, Folder, JudgeOptions, Judged, Run};
use crate::data::{Shard, new_id, share_of_rate};
use crate::support::{Error, Progress, Result};

pub fn merge(
    runs: &[PathBuf],
    out: Option<&Path>,
    options: &JudgeOptions,
    progress: &dyn Progress,
) -> Result<Done<Judged>> {
    let target = out.and_then(|out| out.canonicalize().ok());
    if target.is_some() && runs.iter().any(|run| run.canonicalize().ok() == target) {
        return Err(Error::input("--out is one of the shards", "merge into a folder of its own"));
    }
    if runs.iter().any(|run| suite::folder(run).is_some()) {
        return merge_suites(runs, out, options, progress);
    }
    let parts = runs.iter().map(|run| Part::open(run)).collect::<Result<Vec<_>>>()?;
    let given = runs.iter().zip(&parts).map(|(run, part)| (&**run, part.manifest.shard));
    let missing = shards::missing(&given.collect::<Vec<_>>())?;
    shards::check(&parts)?;
    let folder = Folder::create(out, &parts[0].manifest.scenario)?;
    join(&parts, &missing, (folder, new_id()), options, progress).map(Done::alone)
}

fn join(
    parts: &[Part],
    missing: &[Shard],
    (folder, id): (Folder, String),
    options: &JudgeOptions,
    progress: &dyn Progress,
) -> Result<Judged> {
    let mut manifest = shards::join(parts, &folder, id)?;
    if let Some(rate) = options.false_alarm_rate {
        manifest.false_alarm_rate = share_of_rate(rate, 1, options.suite_size.unwrap_or(1));
    }
    manifest.missing_shards = missing.to_vec();
    folder.save(&manifest)?;
    let mut run = Run::at(folder)?;
    let report = run.judge(options, progress)?;
    run.folder.drop_traces(&manifest);
    Ok((run, report))
}

fn merge_suites(
    runs: &[PathBuf],
    out: Option<&Path>,
    options: &JudgeOptions,
    progress: &dyn Progress,
) -> Result<Done<Judged>> {
    let mut given: Vec<(&Path, SuiteManifest)> = Vec::new();
    for run in runs {
        let lone = || shards::foreign(run, &runs[0], "it is no suite's folder");
        let dir = suite::folder(run).ok_or_else(lone)?;
        let manifest = SuiteManifest::read(dir)?;
        if given.first().is_some_and(|(_, first)| first.members != manifest.members) {
            return Err(shards::foreign(run, &runs[0], "it lists other runs"));
        }
        given.push((dir, manifest));
    }
    let missing =
        shards::missing(&given.iter().map(|(dir, m)| (*dir, m.shard)).collect::<Vec<_>>())?;
    let SuiteManifest { name, members, .. } = &given[0].1;
    let whole = SuiteManifest::new(name, members.clone(), members.clone(), None);
    let parts_of = |name: &String| {
        let mut parts = Vec::new();
        for (dir, shard) in given.iter().filter(|(_, it)| it.own_members.contains(name)) {
            parts.extend(shard.open(dir, name)?.map(|it| Part::open(it.path())).transpose()?);
        }
        shards::check(&parts).map(|()| parts)
    };
    let mut members = whole.members.iter().map(parts_of).collect::<Result<Vec<_>>>()?.into_iter();
    let folder = Folder::create(out, &whole.name)?;
    whole.save(folder.path())?;
    let options = JudgeOptions { suite_size: Some(whole.members.len()), ..options.clone() };
    let work = |name: &str| {
        let Some(parts) = members.next().filter(|parts| !parts.is_empty()) else { return Ok(None) };
        let own = Folder::create(Some(&suite::member(folder.path(), name)), name)?;
        join(&parts, &missing, (own, whole.run_id(name)), &options, progress).map(Some)
    };
    Done::of_suite(folder.clone(), &whole.members, work, progress)
}
