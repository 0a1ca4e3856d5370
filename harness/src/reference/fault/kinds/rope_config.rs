use crate::data::LongRope;
use crate::model::{Config, Scaling};
use crate::reference::fault::{Change, Kind, Lineup, Search, Settings};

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
    plant: |it, row| {
        let right = (0..row.config.layers).find_map(|layer| row.config.rope(layer))?.theta;
        let wrong = if right == 10_000.0 { 1_000_000.0 } else { 10_000.0 };
        let theta = Change::Theta(right * (wrong / right).powf(f64::from(it.strength)));
        Some(if it.variant == "theta" { theta } else { Change::RopeUnscaled }.everywhere())
    },
    search: Search::ByLength(suspects, |_| {}),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    let Some(rope) = lineup.config.any_rope().filter(|_| lineup.maybe_prefill) else { return };
    let theta = rope.theta;
    let usual = if theta == 1e4 { -2.3 } else { (1e4 / theta).ln() as f32 };
    lineup.fault(&[usual, usual / 4.0, -usual], move |size| {
        Change::Theta(theta * f64::from(size).exp()).everywhere()
    });
    lineup.fault(&[0.7, 2.1], |size| Change::RopeStretched(size.exp()).everywhere());
    if let Scaling::Long { choice: declared, .. } = rope.scaling {
        let choices = [LongRope::Long, LongRope::ByRow];
        for choice in choices.into_iter().filter(|&it| it != declared) {
            lineup.fault(&[], move |_| Change::RopeFactors(choice).everywhere());
        }
    }
    if rope.scaling != Scaling::None {
        lineup.fault(&[], |_| Change::RopeUnscaled.everywhere());
    }
}

fn lacks(config: &Config, variant: &str) -> Option<&'static str> {
    let is_scaled = |layer| config.rope(layer).is_some_and(|rope| rope.scaling != Scaling::None);
    let has_nothing_to_drop = variant == "unscaled" && !(0..config.layers).any(is_scaled);
    config
        .any_rope()
        .map_or(Some("rotary positions"), |_| has_nothing_to_drop.then_some("RoPE scaling"))
}
