//! The phases and layers that a fault reaches, where it does not reach all.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Portion {
    #[default]
    Whole,
    PrefillOnly,
    /// From the first to the last, counted from 0.
    Layers(usize, usize),
    /// The even layers, or the odd ones.
    Parity(usize),
}

impl Portion {
    /// The parts of a model that share a kernel, a flag or a device.
    pub fn parts(layers: usize) -> impl Iterator<Item = Self> {
        let ends = (1..layers).flat_map(move |cut| [(cut, layers - 1), (0, cut - 1)]);
        let single = (1..layers.saturating_sub(1)).map(|layer| (layer, layer));
        let alternate = (0..2).filter(move |_| layers > 2).map(Self::Parity);
        alternate.chain(ends.chain(single).map(|(first, last)| Self::Layers(first, last)))
    }

    pub fn has(self, layer: usize) -> bool {
        match self {
            Self::Whole | Self::PrefillOnly => true,
            Self::Layers(first, last) => (first..=last).contains(&layer),
            Self::Parity(parity) => layer % 2 == parity,
        }
    }

    pub fn first_layer(self) -> usize {
        if let Self::Layers(first, _) = self { first } else { 0 }
    }

    /// Follows the words of a hypothesis.
    pub fn words(self) -> String {
        match self {
            Self::Whole => String::new(),
            Self::PrefillOnly => ", in the prefill only,".into(),
            Self::Layers(first, last) if first == last => format!(", in layer {first} only,"),
            Self::Layers(first, last) => format!(", in layers {first}-{last} only,"),
            Self::Parity(parity) => format!(", in {} layers only,", ["even", "odd"][parity]),
        }
    }
}
