//! A stand-in for an accelerator. It decodes step by step with cache slots and padded buckets,
//! rounds in its own way, and can have a fault planted in its computation.

mod forward;
mod picking;
mod session;
mod simulator;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::simulator::Simulator;
use crate::data::{Backend, Description, Options, Outcome, Session, Setup, Shape, Shown};
use crate::device::{BuiltIn, Kind};
use crate::model::Model;
use crate::reference::fault::Injection;
use crate::support::{Progress, Result};

pub const KIND: Kind = Kind::of::<Sim>();
inventory::submit!(KIND);

#[derive(Default, Serialize, Deserialize, clap::Args)]
#[serde(default)]
struct Sim {
    /// sim: a fault to plant, as KIND or KIND:key=value,... (see `logitdiff faults`)
    #[arg(long, value_name = "FAULT")]
    inject: Option<String>,
}

impl BuiltIn for Sim {
    const NAME: &str = "sim";
    const ABOUT: &str = "A simulated device, for trying the tool";
    const SHARED: &[&str] = &["batching", "buckets"];

    fn precheck(self, _: &Options) -> Result<()> {
        self.inject.map_or(Ok(()), |spec| Injection::parse(&spec).map(drop))
    }

    fn connect<'m>(self, setup: &Setup, model: &'m Model) -> Result<Box<dyn Backend + 'm>> {
        Ok(Box::new(Simulator::new(model, setup, self.inject.as_deref())?))
    }
}

impl Backend for Simulator<'_> {
    fn describe(&self) -> Description {
        let batching = format!("{:?}", self.batching).to_lowercase();
        Description {
            name: "sim".into(),
            versions: BTreeMap::new(),
            facts: BTreeMap::from([
                ("device".into(), "simulated on the CPU".into()),
                ("batching".into(), batching),
            ]),
            shows: Some([Shown::HiddenStates].into()),
            ..Description::default()
        }
    }

    fn open(&mut self, shape: &Shape, _: &dyn Progress) -> Outcome<Box<dyn Session + '_>> {
        Ok(Box::new(session::Slots::new(self, shape.clone())))
    }
}
