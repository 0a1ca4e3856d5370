use crate::data::Quant;
use crate::reference::fault::{Change, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "kv-scale",
    what: "The KV cache is quantised without saying so, or with a wrong scale.",
    signature: "Every row has a broad error, usually from step 1.",
    advice: "Check the cache's dtype and scales. If 8 bits are intended, declare them with --kv-cache.",
    settings: Settings {
        variants: &["values", "keys", "fp8", "int8"],
        strength: Some("with `values` and `keys`, 1 reads the cache back 1.5 times too large"),
        ..Settings::NONE
    },
    plant: |it, _| {
        let change = match it.variant {
            "values" => Change::CacheScale { keys: 1.0, values: 1.0 + it.strength / 2.0 },
            "keys" => Change::CacheScale { keys: 1.0 + it.strength / 2.0, values: 1.0 },
            "fp8" => Change::CacheIn(Quant::FP8.unscaled()),
            _ => Change::CacheIn(Quant::INT8.unscaled()),
        };
        Some(change.in_decode())
    },
    search: Search::AtAnyLength(suspects),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    let scale =
        |keys: f32, values: f32| Change::CacheScale { keys: keys.exp(), values: values.exp() };
    let sizes = [0.4, -0.4];
    lineup.either_way(&sizes, move |size| scale(0.0, size));
    lineup.fault(&sizes, move |size| scale(size, size).in_decode());
    lineup.either_way(&sizes, move |size| scale(size, 0.0));
    if lineup.maybe_prefill {
        lineup.fault(&sizes, move |size| scale(size, size).everywhere());
    }
    // Keys and values have scales of their own.
    for share in [0.5, 2.0] {
        let prefill = lineup.maybe_prefill;
        lineup.fault(&sizes[..1], move |size| scale(share * size, size).in_prefill_if(prefill));
    }
    for format in
        ["fp8:none", "fp8", "int8:none", "int8", "int8:32", "bfp8", "q4_0"].map(Quant::named)
    {
        lineup.either_way(&[], move |_| Change::CacheIn(format));
    }
    lineup.either_way(&[], |_| Change::CacheRounded { bits: 2 });
}
