//! From a backend's name to the backend.

use super::sim::Simulator;
use super::{Backend, Kind, Options, Setup, neuron, worker};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::scenario::Scenario;

/// What is to run, and where.
#[derive(Clone, Copy)]
pub struct Job<'m> {
    pub kind: Kind,
    pub scenario: &'m Scenario,
    pub model: &'m Model,
    pub memory: Option<u64>,
}

/// Finds what can be found wrong before a model, which may be very large, is fetched.
pub fn precheck(kind: Kind, options: &Options) -> Result<()> {
    match (kind, &options.inject) {
        (Kind::Sim, Some(spec)) => Simulator::check_injection(spec),
        (_, Some(_)) => Err(Error::input(
            format!("a fault cannot be injected into the {kind} backend"),
            "use --backend sim, or leave --inject out",
        )),
        (Kind::Neuron, None) => neuron::precheck(options),
        _ => Ok(()),
    }
}

pub fn build<'m>(job: &Job<'m>, setup: &Setup) -> Result<Box<dyn Backend + 'm>> {
    let mut setup = setup.clone();
    // A scenario from elsewhere must not make us send our secrets to the server that it names.
    if job.kind != Kind::Openai {
        setup.options = setup.options.with_secrets()?;
    }
    let setup = &setup;
    match job.kind {
        Kind::Sim => Ok(Box::new(Simulator::new(job.model, setup, job.memory)?)),
        Kind::Neuron => neuron::connect(setup),
        Kind::Transformers => worker::transformers(setup),
        Kind::Openai => super::openai::connect(setup),
        Kind::Exec => worker::exec(setup),
    }
}
