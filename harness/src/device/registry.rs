//! The built-in backends: how one registers itself, and the flags of them all.

use std::path::PathBuf;
use std::sync::LazyLock;

use clap::builder::PossibleValue;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::data::{Backend, Batching, Options, Scenario, Setup};
use crate::model::Model;
use crate::support::{Error, Result};

/// A backend's own options. Each field is a flag, and a key of a scenario's `[backend]` table.
pub trait BuiltIn: Args + Default + Serialize + DeserializeOwned {
    const NAME: &str;
    const ABOUT: &str;
    /// The keys of [`Shared`] that it reads.
    const SHARED: &[&str];

    /// Takes over what the options fix of the scenario.
    fn settle(self, _scenario: &mut Scenario) -> Result<()> {
        Ok(())
    }

    /// Finds what can be found wrong before a model, which may be very large, is fetched.
    fn precheck(self, _all: &Options) -> Result<()> {
        Ok(())
    }

    fn connect<'m>(self, setup: &Setup, model: &'m Model) -> Result<Box<dyn Backend + 'm>>;
}

/// The options that several backends read.
#[derive(Default, Serialize, Deserialize, Args)]
#[serde(default)]
struct Shared {
    /// The Python that runs the worker [default: the first python3 on PATH]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,

    /// The silence that counts as a hang [default: 300; 60 at launch, 1800 while loading]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    timeout: Option<u64>,

    /// The same, while compiling [default: 21600]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    compile_timeout: Option<u64>,

    /// The sequence length to compile for, and to sweep up to [default: what the scenario needs]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,

    /// The lengths that prompts are padded to
    #[arg(skip)]
    buckets: Option<Vec<usize>>,

    /// How rows share the batch [default: the backend's own]
    #[arg(long, value_enum)]
    batching: Option<Batching>,
}

/// One struct of options, with its type erased.
#[derive(Clone, Copy)]
struct Group {
    flags: fn(Command) -> Command,
    given: fn(&ArgMatches) -> Result<Options, clap::Error>,
    /// Checks the values of its keys, and gives all of those keys.
    keys: fn(&Options) -> Result<Vec<String>>,
}

impl Group {
    const fn of<T: Args + Serialize + DeserializeOwned>() -> Self {
        Self {
            flags: T::augment_args,
            given: |matches| T::from_arg_matches(matches).map(Options::of),
            keys: |options| {
                let fields = serde_json::to_value(options.read::<T>()?).unwrap_or_default();
                Ok(fields.as_object().into_iter().flat_map(|it| it.keys().cloned()).collect())
            },
        }
    }

    fn all() -> impl Iterator<Item = Self> {
        std::iter::once(Self::of::<Shared>()).chain(KINDS.iter().map(|kind| kind.group))
    }
}

type Connect = for<'m> fn(&Setup, &'m Model) -> Result<Box<dyn Backend + 'm>>;

/// A value of `--backend`.
#[derive(Clone, Copy)]
pub struct Kind {
    pub name: &'static str,
    about: &'static str,
    shared: &'static [&'static str],
    group: Group,
    settle: fn(&mut Scenario) -> Result<()>,
    precheck: fn(&Options) -> Result<()>,
    connect: Connect,
}

inventory::collect!(Kind);

static KINDS: LazyLock<Vec<Kind>> = LazyLock::new(|| {
    let mut kinds: Vec<Kind> = inventory::iter::<Kind>.into_iter().copied().collect();
    kinds.sort_by_key(|kind| kind.name);
    kinds
});

impl Kind {
    pub const fn of<T: BuiltIn>() -> Self {
        Self {
            name: T::NAME,
            about: T::ABOUT,
            shared: T::SHARED,
            group: Group::of::<T>(),
            settle: |scenario| scenario.backend.read::<T>()?.settle(scenario),
            precheck: |options| options.read::<T>()?.precheck(options),
            connect: |setup, model| setup.options.read::<T>()?.connect(setup, model),
        }
    }

    /// Puts `flags` over the scenario's options, and refuses a key that no backend has.
    pub fn settle(self, flags: &BackendFlags, scenario: &mut Scenario) -> Result<()> {
        scenario.backend = flags.0.clone().or(std::mem::take(&mut scenario.backend));
        let keys = Group::all().map(|group| (group.keys)(&scenario.backend));
        let known = keys.collect::<Result<Vec<_>>>()?.concat();
        if let Some(key) = scenario.backend.keys().find(|key| !known.iter().any(|it| it == key)) {
            let cause = format!("the scenario's [backend] table has the unknown field `{key}`");
            return Err(Error::input(cause, format!("use one of {}", known.join(", "))));
        }
        (self.settle)(scenario)
    }

    /// A warning for each flag that this backend does not read.
    pub fn ignored(self, flags: &BackendFlags) -> Vec<String> {
        let own = (self.group.keys)(&Options::default()).unwrap_or_default();
        let is_read = |key: &str| own.iter().any(|it| it == key) || self.shared.contains(&key);
        let warning =
            |key: &str| format!("warning: the {self} backend ignores --{}", key.replace('_', "-"));
        flags.0.keys().filter(|key| !is_read(key) && *key != "inject").map(warning).collect()
    }

    pub fn precheck(self, options: &Options) -> Result<()> {
        // Ignoring it would report a pass on a fault that was never planted.
        if self.name != "sim" && options.keys().any(|key| key == "inject") {
            let cause = format!("a fault cannot be injected into the {self} backend");
            return Err(Error::input(cause, "use --backend sim, or leave --inject out"));
        }
        (self.precheck)(options)
    }

    pub fn connect<'m>(self, mut setup: Setup, model: &'m Model) -> Result<Box<dyn Backend + 'm>> {
        // A scenario from elsewhere must not make us send our secrets to the server that it names.
        if !(self.group.keys)(&setup.options)?.contains(&"url".into()) {
            setup.options = setup.options.with_secrets()?;
        }
        (self.connect)(&setup, model)
    }
}

impl PartialEq for Kind {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

impl clap::ValueEnum for Kind {
    fn value_variants<'a>() -> &'a [Self] {
        &KINDS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name).help(self.about))
    }
}

/// The flags of every backend, as the options that they set.
#[derive(Clone, Default)]
pub struct BackendFlags(pub Options);

impl Args for BackendFlags {
    fn augment_args(mut command: Command) -> Command {
        for group in Group::all() {
            for flag in (group.flags)(Command::new("")).get_arguments() {
                if command.get_arguments().all(|other| other.get_id() != flag.get_id()) {
                    command = command
                        .arg(flag.clone().display_order(None).help_heading("Backend options"));
                }
            }
        }
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for BackendFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Group::all()
            .try_fold(Self::default(), |all, group| Ok(Self((group.given)(matches)?.or(all.0))))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}
