//! Which reference to use.

use std::path::PathBuf;

use clap::ValueEnum;

use crate::model::Model;
use crate::support::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    /// Our own decoder, which needs no Python
    Candle,
    /// Hugging Face transformers, for any model that it runs
    Transformers,
    /// Any program that speaks the worker protocol
    Exec,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Candle => "candle",
            Self::Transformers => "transformers",
            Self::Exec => "exec",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[group(id = "reference-flags")]
pub struct Choice {
    /// What gives the right logits [default: candle, or transformers for a model that it lacks]
    #[arg(long, value_enum, help_heading = HEADING)]
    pub reference: Option<Kind>,

    /// The Python that has transformers [default: python3]
    #[arg(long, value_name = "PATH", help_heading = HEADING)]
    pub reference_python: Option<PathBuf>,

    /// The worker to run as the reference, with any prefix such as `ssh HOST`
    #[arg(long, value_name = "COMMAND", help_heading = HEADING)]
    pub reference_command: Option<String>,

    /// The torch device for transformers, or several with commas between [default: cpu]
    #[arg(long, value_name = "DEVICE", help_heading = HEADING)]
    pub reference_device: Option<String>,

    /// Let the transformers reference run the code that comes with the model
    #[arg(long, help_heading = HEADING)]
    pub trust_remote_code: bool,

    /// A LoRA adapter that the device applies, for the transformers reference to apply too
    #[arg(long, value_name = "DIR", help_heading = HEADING)]
    pub adapter: Option<PathBuf>,
}

const HEADING: &str = "Reference";

impl Choice {
    /// What the flags ask for, whatever the model.
    pub fn asked(&self) -> Option<Kind> {
        let is_for_transformers = self.adapter.is_some() || self.reference_device.is_some();
        self.reference
            .or(self.reference_command.as_ref().map(|_| Kind::Exec))
            .or(is_for_transformers.then_some(Kind::Transformers))
    }

    /// These flags, or where they ask for nothing, the reference that a saved run names. Only the
    /// name is taken from the run: its commands are never run.
    pub fn or_named(&self, name: &str) -> Self {
        Self { reference: self.asked().or(Kind::from_str(name, false).ok()), ..self.clone() }
    }

    /// Also returns why our decoder cannot run the model, if that decided the choice.
    pub fn resolve(&self, model: &Model) -> Result<(Kind, Option<String>)> {
        match self.asked() {
            Some(kind) if self.adapter.is_some() && kind != Kind::Transformers => {
                Err(Error::input(
                    format!("the {} reference cannot apply --adapter", kind.name()),
                    "leave out --reference, so that transformers does",
                ))
            }
            Some(kind) => Ok((kind, None)),
            None => Ok(match model.architecture() {
                Ok(_) => (Kind::Candle, None),
                Err(why) => (Kind::Transformers, Some(why.to_string())),
            }),
        }
    }

    /// The same choice, as flags.
    pub fn flags(&self) -> Vec<String> {
        let path = |path: &Option<PathBuf>| path.as_ref().map(|it| it.display().to_string());
        let values = [
            ("reference", self.reference.map(|kind| kind.name().to_owned())),
            ("reference-python", path(&self.reference_python)),
            ("reference-command", self.reference_command.clone()),
            ("reference-device", self.reference_device.clone()),
            ("adapter", path(&self.adapter)),
        ];
        let given = values.into_iter().filter_map(|(flag, it)| Some(format!("--{flag}={}", it?)));
        given.chain(self.trust_remote_code.then(|| "--trust-remote-code".into())).collect()
    }
}
