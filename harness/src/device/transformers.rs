//! Hugging Face transformers, in an embedded worker.

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::data::{Backend, Batching, Scenario, Setup};
use crate::device::vllm::EngineOptions;
use crate::device::{BuiltIn, Kind};
use crate::model::Model;
use crate::support::Result;
use crate::worker::{Launch, Worker};

pub const KIND: Kind = Kind::of::<Transformers>();
inventory::submit!(KIND);

#[derive(Default, Serialize, Deserialize, clap::Args)]
#[serde(default)]
struct Transformers {
    /// transformers: the torch device, such as cuda:1 or mps [default: cpu]
    #[arg(long)]
    device: Option<String>,

    /// transformers: the attention kernel [default: the model's own]
    #[arg(long, value_enum)]
    attention: Option<Attention>,

    #[command(flatten)]
    #[serde(flatten)]
    engine: EngineOptions,
}

#[derive(Clone, Copy, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Attention {
    Eager,
    Sdpa,
}

impl BuiltIn for Transformers {
    const NAME: &str = "transformers";
    const ABOUT: &str = "Hugging Face transformers, on any torch device";
    const SHARED: &[&str] = &["python", "timeout", "compile_timeout", "batching"];

    fn settle(self, scenario: &mut Scenario) -> Result<()> {
        self.engine.settle(&mut scenario.backend)
    }

    fn connect<'m>(self, setup: &Setup, _: &'m Model) -> Result<Box<dyn Backend + 'm>> {
        let mut launch = Launch::python(Self::NAME, "logitdiff.hf", &setup.options)?;
        // Other accelerators belong to one process until it exits.
        let kind = self.device.as_deref().and_then(|name| name.split(':').next());
        launch.is_reusable = matches!(kind, None | Some("cpu" | "cuda" | "mps" | "xpu"));
        launch.options.extend([
            ("device".into(), json!(self.device)),
            ("attention".into(), json!(self.attention)),
            ("engine_options".into(), self.engine.table()?.into()),
            ("batching".into(), json!(setup.options.get::<Batching>("batching"))),
        ]);
        Ok(Box::new(Worker::start(launch, setup)?))
    }
}
