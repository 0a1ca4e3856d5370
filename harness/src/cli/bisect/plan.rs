//! Turns `bisect`'s arguments into a plan.

use std::collections::HashSet;

use super::Args;
use super::subject::Subject;
use crate::device::releases::{self, version};
use crate::device::{neuron, sim, transformers, vllm};
use crate::support::{Error, Progress, Result};
use crate::tools::bisect::{
    self, Candidate, Find, Follow, Indexes, PLACEHOLDER, Plan, Settings, Spec, Test, published, sdk,
};

pub fn plan(args: &Args, progress: &dyn Progress) -> Result<Plan> {
    let subject = Subject::new(args)?;
    let plan = match &args.searched {
        Some(options) => of_options(args, options, subject)?,
        None => of_versions(args, subject, progress)?,
    };
    check(&plan).map(|()| plan)
}

fn of_options(args: &Args, given: &[String], subject: Subject) -> Result<Plan> {
    let plan = without_candidates(args, subject)?;
    let given = given.iter().map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
    let given = Settings { options: given.collect(), are_in_scenario: false };
    let (Test::Command(test) | Test::Scenario { text: test, .. }) = &plan.test;
    let is_filled_in = plan
        .setup
        .iter()
        .chain(&plan.container)
        .chain([test])
        .any(|text| text.contains(PLACEHOLDER) || text.contains("LOGITDIFF_OPTIONS"));
    let settings = match &plan.test {
        Test::Scenario { text, .. } if given.options.is_empty() && !is_filled_in => {
            Settings::of_scenario(text)?
        }
        _ if is_filled_in || given.options.is_empty() => given,
        _ => {
            return Err(Error::input(
                "nothing would change from one set of options to the next",
                "put {options} in --setup, --test or --command; a bare --options takes the scenario's own",
            ));
        }
    };
    if settings.options.is_empty() {
        return Err(Error::input(
            "there are no options to search",
            "list them after --options, or give a scenario with compiler_flags, engine_options or stack_options",
        ));
    }
    refuse_repeats("--options", &settings.options)?;
    let candidates = [Vec::new(), settings.options.clone()].map(Candidate::with_options).into();
    Ok(Plan { candidates, settings: Some(settings), ..plan })
}

fn of_versions(args: &Args, mut subject: Subject, progress: &dyn Progress) -> Result<Plan> {
    let is_neuron = subject.kind() == Some(neuron::KIND);
    let given = &args.environments;
    let (listed, find) = listed(args)?;
    let mut indexes = Indexes {
        default: given.index_url.clone(),
        extra: given.extra_index_url.clone(),
        find_links: given.find_links.clone(),
    };
    // With --setup or --container, the listed versions are opaque names, such as tags or commits.
    let is_switched = args.setup.is_some() || args.container.is_some();
    let is_sdk = args.package.is_none()
        && (given.manifest.is_some()
            || matches!(listed, Listed::Ends(_))
            || is_neuron && (!is_switched || sdk::knows_all(listed.versions())));
    let wants_aws = (is_sdk || is_neuron && args.package.is_some()) && args.container.is_none();
    if wants_aws && indexes.default.is_none() && indexes.extra.is_empty() {
        indexes.extra.push(sdk::INDEX.into());
    }
    let python = args.options.0.get::<String>("python");
    let mut candidates = if let Some(package) = &args.package {
        let needs = subject.needs(args, &bisect::requirement_name(package));
        let python = python.as_deref().unwrap_or("python3");
        package_candidates(package, listed, &needs, python, &indexes, progress)?
    } else if is_sdk {
        sdk_candidates(args, listed, &mut subject)?
    } else if given.with.is_empty() && indexes.arguments().is_empty() {
        listed.versions().iter().map(|version| Candidate::plain(version)).collect()
    } else {
        return Err(Error::input(
            "--with and the index options are for environments, and this search builds none",
            "name the package that the versions belong to with --package",
        ));
    };
    for candidate in &mut candidates {
        let spec = candidate.environment.take().filter(|_| args.container.is_none());
        candidate.environment = spec.map(|spec| {
            let python = python.clone().unwrap_or(spec.python);
            Spec { python, ..spec }.with(&given.with)
        });
    }
    Ok(Plan { candidates, indexes, find, ..without_candidates(args, subject)? })
}

fn without_candidates(args: &Args, subject: Subject) -> Result<Plan> {
    let follows = subject.kind().is_some() && !args.any_failure;
    let follow = match args.finding {
        Some(number) => Follow::Finding(Some(usize::from(number) - 1)),
        None if follows || args.same_finding => Follow::Finding(None),
        None => Follow::AnyFailure,
    };
    Ok(Plan {
        candidates: Vec::new(),
        settings: None,
        test: subject.into_test(args)?,
        setup: args.setup.clone(),
        container: args.container.clone(),
        indexes: Indexes::default(),
        find: args.find.unwrap_or_default(),
        hunt: args.hunt,
        repeat: args.repeat.into(),
        against_good: args.against_good,
        follow,
        timeout: args.probe_timeout,
        swap: !args.environments.no_swap,
    })
}

fn refuse_repeats(flag: &str, list: &[String]) -> Result<()> {
    let mut seen = HashSet::new();
    match list.iter().find(|it| !seen.insert(*it)) {
        Some(twice) => {
            Err(Error::input(format!("{flag} has {twice:?} twice"), "list each one once"))
        }
        None => Ok(()),
    }
}

/// Refuses a search whose answer could only mislead.
fn check(plan: &Plan) -> Result<()> {
    let builds = plan.candidates.iter().any(|candidate| candidate.environment.is_some());
    match &plan.test {
        Test::Command(test) if test.trim().is_empty() => {
            Err(Error::input("--test is empty", "give a command that exits with 0 or 1"))
        }
        Test::Command(test)
            if plan.follow != Follow::AnyFailure
                && !test.contains("{out}")
                && !test.contains("LOGITDIFF_OUT") =>
        {
            Err(Error::input(
                "following one finding needs each probe's report",
                "have --test save its run with `--out {out}`",
            ))
        }
        Test::Scenario { .. }
            if !builds
                && plan.settings.is_none()
                && plan.setup.is_none()
                && plan.container.is_none() =>
        {
            Err(Error::input(
                "nothing would change from one version to the next",
                "say how to switch versions with --package, --setup or --container, or give a --test",
            ))
        }
        _ => Ok(()),
    }
}

/// Oldest first.
enum Listed {
    Ends([String; 2]),
    All(Vec<String>),
}

impl Listed {
    fn versions(&self) -> &[String] {
        match self {
            Self::Ends(ends) => ends,
            Self::All(all) => all,
        }
    }
}

fn listed(args: &Args) -> Result<(Listed, Find)> {
    let versions = args.versions.iter().flat_map(|entry| entry.lines()).map(str::trim);
    let mut versions: Vec<String> = versions.filter(|it| !it.is_empty()).map(Into::into).collect();
    refuse_repeats("--versions", &versions)?;
    let (Some(good), Some(bad)) = (&args.good, &args.bad) else {
        if versions.len() < 2 {
            return Err(Error::input(
                "a search needs at least two versions",
                "give --versions a good and a bad one, with commas between",
            ));
        }
        return Ok((Listed::All(versions), args.find.unwrap_or_default()));
    };
    let order = if args.versions.is_empty() {
        version::compare(good, bad)
    } else {
        let place = |end: &String| {
            versions.iter().position(|version| version == end).ok_or_else(|| {
                Error::input(format!("{end:?} is not in --versions"), "spell it as it is there")
            })
        };
        let (good, bad) = (place(good)?, place(bad)?);
        versions = versions[good.min(bad)..=good.max(bad)].to_vec();
        good.cmp(&bad)
    };
    let (ends, find) = match order {
        std::cmp::Ordering::Less => ([good, bad], Find::Regression),
        std::cmp::Ordering::Greater => ([bad, good], Find::Fix),
        std::cmp::Ordering::Equal => {
            return Err(Error::input(
                format!("--good {good:?} and --bad {bad:?} are not two versions"),
                "give two version numbers, or list names in order with --versions",
            ));
        }
    };
    if args.find.is_some_and(|asked| asked != find) {
        return Err(Error::input(
            "--find disagrees with the order of --good and --bad",
            "drop --find, or swap the two",
        ));
    }
    let listed = if versions.is_empty() {
        Listed::Ends(ends.map(String::clone))
    } else {
        Listed::All(versions)
    };
    Ok((listed, find))
}

fn sdk_candidates(args: &Args, listed: Listed, subject: &mut Subject) -> Result<Vec<Candidate>> {
    if let Some(kind) =
        subject.kind().filter(|kind| [sim::KIND, transformers::KIND, vllm::KIND].contains(kind))
    {
        return Err(Error::input(
            format!("the {kind} backend does not depend on the Neuron SDK's releases"),
            "name the package that the versions belong to with --package",
        ));
    }
    let known = releases::load(args.environments.manifest.as_deref())?;
    let chosen = match &listed {
        Listed::Ends([oldest, newest]) => sdk::range(&known, [oldest, newest])?.to_vec(),
        Listed::All(names) => {
            let release = |name: &String| Ok(known[sdk::position(&known, name)?].clone());
            names.iter().map(release).collect::<Result<_>>()?
        }
    };
    let asked = subject.stack(args).map(|stack| vec![stack; chosen.len()]);
    let stacks = asked.map_or_else(|| sdk::stacks(&chosen), Ok)?;
    subject.hold_stack(stacks[0]);
    Ok(sdk::candidates(&chosen, &stacks))
}

fn package_candidates(
    package: &str,
    listed: Listed,
    needs: &[&str],
    python: &str,
    indexes: &Indexes,
    progress: &dyn Progress,
) -> Result<Vec<Candidate>> {
    let name = bisect::requirement_name(package);
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.+!".contains(c);
    if !name.starts_with(|c: char| c.is_ascii_alphanumeric())
        || package.contains(['=', '<', '>', ' '])
    {
        return Err(Error::input(
            format!("{package:?} is not the name of a package"),
            "give only the name, and the versions with --good and --bad",
        ));
    }
    let is_version = |it: &&String| !version::numbers(it).is_empty() && it.chars().all(is_plain);
    if let Some(odd) = listed.versions().iter().find(|it| !is_version(it)) {
        return Err(Error::input(
            format!("{odd:?} is not a version of a package"),
            "spell it as pip does, such as 4.41.2",
        ));
    }
    let versions = match listed {
        Listed::All(versions) => versions,
        Listed::Ends([oldest, newest]) => {
            bisect::require_uv()?;
            published::between(&name, [&oldest, &newest], python, indexes, progress)?
        }
    };
    let candidate = |version: &String| {
        let mut requirements = vec![format!("{package}=={version}")];
        requirements.extend(needs.iter().map(|&need| need.into()));
        let spec = Spec { python: python.into(), requirements, ..Spec::default() };
        Candidate { environment: Some(spec), ..Candidate::plain(version) }
    };
    Ok(versions.iter().map(candidate).collect())
}
