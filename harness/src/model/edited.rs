//! A model's outline as our decoder reads it, and the model under an edit.

use serde_json::{Map, Value, json};

use super::config::default_activation;
use super::family::{Family, defaults};
use super::weights::Weights;
use super::{Config, Model, Network, RouterScores, modelopt};
use crate::data::{Edit, LongRope, Outline};
use crate::support::{Error, Result};

impl Model {
    /// `config.json` as it was read.
    pub fn config_file(&self) -> Map<String, Value> {
        self.fields.values.clone()
    }

    pub fn outline(&self) -> Result<Outline> {
        let config = &self.network()?.config;
        let (_, weights) = Weights::find(&self.checkpoint, config, &Edit::default())?;
        let mut implied = self.fields.with_values(Map::new());
        implied.fill(implied_keys(config));
        implied.fill(defaults(config.family));
        let own = self.fields.text_model()?;
        let has_theta = own
            .values
            .get("rope_parameters")
            .is_some_and(|it| it.to_string().contains("rope_theta"));
        implied
            .values
            .retain(|key, _| !(own.values.contains_key(key) || has_theta && key == "rope_theta"));
        if self.fields.values.contains_key("text_config") {
            implied.values = Map::from_iter([("text_config".into(), implied.values.into())]);
        }
        Ok(Outline::new(weights, self.config_file(), implied.values))
    }

    /// Fails where the edit makes a model that our decoder cannot run with these weights.
    pub fn edited(&self, edit: &Edit, long_rope: Option<LongRope>) -> Result<Network> {
        let own = &self.network()?.config;
        let mut config = own.clone();
        if let Some(values) = &edit.config {
            let fields = self.fields.with_values(values.clone());
            config = Config::parse(modelopt::with_separate_settings(&fields, &self.dir)?)?;
            (config.eos, config.pad, config.context) = (own.eos.clone(), own.pad, own.context);
            // Engines have these two switches for every family, whichever keys its config has.
            let (was, now) = (self.fields.text_model()?, fields.text_model()?);
            let is_changed = |key: &&str| was.values.get(*key) != now.values.get(*key);
            let changed = |key| Some(key).filter(is_changed).and_then(|key| now.values.get(key));
            if let Some(experts) = &mut config.experts {
                experts.normalise =
                    changed("norm_topk_prob").and_then(Value::as_bool).unwrap_or(experts.normalise);
                experts.scores = match changed("scoring_func").and_then(Value::as_str) {
                    Some("sigmoid") => RouterScores::Sigmoid,
                    Some("none") => RouterScores::Logits,
                    _ => experts.scores,
                };
            }
        }
        let sizes =
            |it: &Config| [it.layers, it.hidden, it.vocabulary, it.heads, it.kv_heads, it.head_dim];
        if sizes(&config) != sizes(own) {
            return Err(Error::input(
                "the edit changes the model's sizes",
                "leave those as they are",
            ));
        }
        self.network_of(config, edit, long_rope)
    }

    pub(super) fn network_of(
        &self,
        mut config: Config,
        edit: &Edit,
        long_rope: Option<LongRope>,
    ) -> Result<Network> {
        config.rope.iter_mut().for_each(|rope| rope.choose(long_rope.unwrap_or(LongRope::ByRow)));
        let (weights, _) = Weights::find(&self.checkpoint, &config, edit)?;
        config.sinks =
            weights.layers.iter().filter_map(|it| Some(it.sinks.as_ref()?.row(0))).collect();
        Ok(Network { config, weights })
    }
}

/// The keys that a file may leave out, with the values that they then have.
fn implied_keys(config: &Config) -> Value {
    let mut keys = match config.family {
        Family::Gpt2 => {
            json!({"layer_norm_epsilon": 1e-5, "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false})
        }
        _ => {
            json!({"rms_norm_eps": config.norm_epsilon, "rope_theta": config.any_rope().map(|it| it.theta)})
        }
    };
    let (key, default) = default_activation(config.family);
    keys[key] = default.into();
    if let Some(experts) = &config.experts {
        (keys["norm_topk_prob"], keys["scoring_func"]) =
            (experts.normalise.into(), "softmax".into());
    }
    keys
}
