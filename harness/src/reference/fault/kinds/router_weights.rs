use crate::reference::decoder::MlpFault;
use crate::reference::fault::{Hypothesis, Injection, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "router-weights",
    what: "The chosen experts are weighted wrongly.",
    signature: "In a mixture of experts, every row is off from step 0, and the text stays fluent.",
    advice: "Check that the router's weights are normalised as the config says, and that they reach the sum over experts.",
    settings: Settings {
        variants: &["normalisation", "equal"],
        lacks: |config, _| config.experts.is_none().then_some("experts"),
        ..Settings::NONE
    },
    plant: |_, _| None,
    search: Search::AtAnyLength(suspects),
};
inventory::submit!(KIND);

pub fn planted(injection: Injection) -> MlpFault {
    if injection.variant == "equal" {
        MlpFault::EqualExperts
    } else {
        MlpFault::RouterNormalisation
    }
}

fn suspects(lineup: &mut Lineup) {
    if lineup.maybe_prefill && lineup.config.experts.is_some() {
        use MlpFault::*;
        for fault in [RouterNormalisation, EqualExperts, RawRouterLogits, RouterSigmoid] {
            lineup.add(&[], move |_, _| vec![Hypothesis::Mlp(fault)]);
        }
    }
}
