use crate::data::{Edit, LongRope, Outline};
use crate::model::{Config, Scaling};
use crate::reference::fault::{Change, Injection, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "rope-config",
    what: "The rotary embedding ignores the model's theta or scaling.",
    signature: "The error is the same in every slot, is there at step 0, and grows with the context.",
    advice: "Compare the stack's rope_theta and rope_scaling with config.json, which may spell them as rope_parameters.",
    settings: Settings {
        variants: &["theta", "unscaled"],
        strength: Some("with `theta`, how far theta moves towards 10,000"),
        lacks,
        ..Settings::NONE
    },
    plant: |_, _| None,
    search: Search::ByLength(suspects, |_| {}),
};
inventory::submit!(KIND);

/// All else of this kind is an edit of the config.
fn suspects(lineup: &mut Lineup) {
    let Some(rope) = lineup.config.any_rope().filter(|_| lineup.maybe_prefill) else { return };
    if let Scaling::Long { choice: declared, .. } = rope.scaling {
        for choice in [LongRope::Long, LongRope::ByRow].into_iter().filter(|&it| it != declared) {
            lineup.fault(&[], move |_| Change::RopeFactors(choice).everywhere());
        }
    }
}

pub fn planted(injection: Injection, outline: &Outline) -> Option<Edit> {
    let keys = outline.keys();
    if injection.variant == "unscaled" {
        let key = ["rope_type", "type"].into_iter().find_map(|name| {
            keys.iter().find(|key| key.name() == name && key.value != "default")
        })?;
        return Some(outline.with_key(&key.path, Some("default".into())));
    }
    let key = keys.iter().find(|key| key.name() == "rope_theta")?;
    let right = key.value.as_f64()?;
    let wrong = if right == 10_000.0 { 1_000_000.0 } else { 10_000.0 };
    Some(outline.with_key(
        &key.path,
        Some((right * (wrong / right).powf(injection.strength.into())).into()),
    ))
}

fn lacks(config: &Config, variant: &str) -> Option<&'static str> {
    let is_scaled = |layer| config.rope(layer).is_some_and(|rope| rope.scaling != Scaling::None);
    let has_nothing_to_drop = variant == "unscaled" && !(0..config.layers).any(is_scaled);
    config
        .any_rope()
        .map_or(Some("rotary positions"), |_| has_nothing_to_drop.then_some("RoPE scaling"))
}
