//! A model's modules, found from the names and shapes of its tensors, for any architecture.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::data::{Edit, Rewrite, layers::Location};

/// A tensor that the forward pass reads.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Weight {
    pub name: String,
    pub shape: Vec<usize>,
    /// Some norms multiply by one plus their weight.
    #[serde(default)]
    pub offset: f32,
}

/// A module that holds weights itself. All of a layer's experts count as one, with `*` for their number.
#[derive(Clone, Debug)]
pub struct Part {
    pub name: String,
    pub layer: Option<usize>,
    /// What adds this part's work to the residual stream, such as `model.layers.3.mlp`. A norm
    /// belongs to the block that it serves.
    pub block: String,
    pub weights: Vec<Weight>,
}

#[derive(Clone, Debug, Default)]
pub struct Outline {
    /// In running order, without the output head.
    pub parts: Vec<Part>,
    /// `config.json`,
    pub config: Map<String, Value>,
    /// and the values that the reference takes for keys which that leaves out.
    pub defaults: Map<String, Value>,
}

impl Weight {
    pub fn is_bias(&self) -> bool {
        self.name.ends_with("bias")
    }

    pub fn is_vector(&self) -> bool {
        self.shape.len() < 2
    }

    /// Rows and columns.
    pub fn size(&self) -> [usize; 2] {
        [1, 0].map(|back| self.shape.iter().rev().nth(back).map_or(1, |&size| size))
    }
}

impl Part {
    pub fn is_norm(&self) -> bool {
        self.weights.iter().all(Weight::is_vector)
    }

    /// Multiplies the part's output by `gain`.
    pub fn times(&self, gain: f32) -> impl Iterator<Item = (String, Rewrite)> {
        let rewrite =
            move |it: &Weight| Rewrite::Affine { times: gain, plus: (gain - 1.0) * it.offset };
        self.weights.iter().map(move |weight| (weight.name.clone(), rewrite(weight)))
    }
}

impl Outline {
    /// `weights` are in running order.
    pub fn new(
        weights: Vec<Weight>,
        config: Map<String, Value>,
        defaults: Map<String, Value>,
    ) -> Self {
        let mut parts: Vec<Part> = Vec::new();
        for weight in weights {
            let (name, layer) = (part_name(&weight.name), layer_of(&weight.name));
            match parts
                .iter_mut()
                .rev()
                .take_while(|it| it.layer == layer)
                .find(|it| it.name == name)
            {
                Some(part) => part.weights.push(weight),
                None => {
                    parts.push(Part { block: name.clone(), name, layer, weights: vec![weight] })
                }
            }
        }
        let layers = parts.chunk_by_mut(|a, b| a.layer == b.layer);
        layers.filter(|parts| parts[0].layer.is_some()).for_each(find_blocks);
        Self { parts, config, defaults }
    }

    pub fn layers(&self) -> usize {
        self.parts.iter().filter_map(|part| Some(part.layer? + 1)).max().unwrap_or(0)
    }

    /// In running order, each as its parts.
    pub fn blocks(&self) -> impl Iterator<Item = &[Part]> {
        self.parts.chunk_by(|a, b| a.block == b.block)
    }

    /// The same module in every layer that has it.
    pub fn peers<'a>(&'a self, part: &Part) -> impl Iterator<Item = &'a Part> + use<'a> {
        let pattern = in_any_layer(&part.name);
        self.parts.iter().filter(move |it| in_any_layer(&it.name) == pattern)
    }

    /// Multiplies the output of each part by its gain.
    pub fn gains<'a>(gains: impl IntoIterator<Item = (&'a Part, f32)>) -> Edit {
        Edit::of_tensors(gains.into_iter().flat_map(|(part, gain)| part.times(gain)))
    }

    /// A location at `module`, which may have `*` for its layer.
    pub fn location(&self, summary: String, module: Option<&str>) -> Location {
        let layer = module.and_then(layer_of);
        let shown = layer.or(module.filter(|it| it.contains('*')).map(|_| 0));
        let own = self.parts.iter().filter(|part| shown.is_some() && part.layer == shown);
        Location {
            summary,
            layer,
            module: module.map(Into::into),
            layers: self.layers(),
            modules: own.map(|part| split_at_layer(&part.name).1.into()).collect(),
            ..Location::default()
        }
    }
}

fn is_number(segment: &str) -> bool {
    segment.parse::<usize>().is_ok()
}

/// The first number in a name, unless a `*` stands before it.
pub fn layer_of(name: &str) -> Option<usize> {
    name.split('.').take_while(|it| *it != "*").find_map(|it| it.parse().ok())
}

/// The layer's own name, and what follows it.
pub fn split_at_layer(name: &str) -> (&str, &str) {
    let mut end = 0;
    for segment in name.split('.') {
        end += segment.len() + 1;
        if is_number(segment) || segment == "*" {
            return (&name[..end - 1], name.get(end..).unwrap_or_default());
        }
    }
    ("", name)
}

/// With `layer` in place of its layer's number.
pub fn in_layer(name: &str, layer: impl std::fmt::Display) -> String {
    let (own, _) = split_at_layer(name);
    match own.rfind('.').map_or(0, |dot| dot + 1) {
        _ if own.is_empty() => name.into(),
        start => format!("{}{layer}{}", &name[..start], &name[own.len()..]),
    }
}

pub fn in_any_layer(name: &str) -> String {
    in_layer(name, '*')
}

/// The smallest module that holds all of `names`. Empty where that is the whole model.
pub fn enclosing<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let common = |a: Vec<&'a str>, b: Vec<&'a str>| {
        a.into_iter().zip(b).take_while(|(a, b)| a == b).map(|pair| pair.0).collect()
    };
    names
        .into_iter()
        .map(|name| name.split('.').collect())
        .reduce(common)
        .unwrap_or_default()
        .join(".")
}

fn part_name(tensor: &str) -> String {
    let module = [".weight", ".bias", "_bias"].iter().find_map(|end| tensor.strip_suffix(end));
    let module = module.unwrap_or(tensor);
    let (layer, within) = split_at_layer(module);
    let mut segments = Vec::from_iter(within.split('.'));
    for at in 1..segments.len() {
        if is_number(segments[at]) && segments[at - 1].contains("expert") {
            segments[at] = "*";
        }
    }
    if layer.is_empty() || within.is_empty() {
        module.into()
    } else {
        format!("{layer}.{}", segments.join("."))
    }
}

/// A layer that starts with a norm has one before each block. Any other norm follows its block.
fn find_blocks(parts: &mut [Part]) {
    let block_of = |part: &Part| {
        let (layer, within) = split_at_layer(&part.name);
        match within.split_once('.') {
            Some((child, _)) => Some(format!("{layer}.{child}")),
            // Some layers hold their MLP's matrices themselves.
            None => (!part.is_norm()).then(|| layer.to_owned()),
        }
    };
    let own: Vec<Option<String>> = parts.iter().map(block_of).collect();
    for (at, part) in parts.iter_mut().enumerate() {
        let next = own.get(at + 1).and_then(Option::as_ref).filter(|_| own[0].is_none());
        let nearest = own[..at].iter().rev().chain(&own[at..]).flatten().next();
        if let Some(block) = own[at].as_ref().or(next).or(nearest) {
            part.block.clone_from(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blocks(names: &str) -> Vec<String> {
        let weight = |name: &str| {
            let shape = vec![4; if name.contains("norm") { 1 } else { 2 }];
            Weight { name: format!("m.7.{name}.weight"), shape, offset: 0.0 }
        };
        let outline = Outline::new(names.split(' ').map(weight).collect(), Map::new(), Map::new());
        outline.blocks().map(|parts| format!("{} {}", parts[0].block, parts.len())).collect()
    }

    #[test]
    fn a_norm_belongs_to_the_block_that_it_serves() {
        assert_eq!(blocks("norm1 attn.q attn.o norm2 mlp.up"), ["m.7.attn 3", "m.7.mlp 2"]);
        assert_eq!(blocks("attn.o norm1 mlp.up mlp.down norm2"), ["m.7.attn 2", "m.7.mlp 3"]);
        assert_eq!(blocks("norm1 attn.o norm2 norm3 mlp.up norm4"), ["m.7.attn 3", "m.7.mlp 3"]);
        assert_eq!(blocks("norm1 attn.o norm2 fc1 fc2"), ["m.7.attn 2", "m.7 3"]);
    }

    #[test]
    fn experts_count_as_one_part() {
        assert_eq!(blocks("mlp.gate mlp.experts.0.w1 mlp.experts.1.w1"), ["m.7.mlp 2"]);
        assert_eq!(in_any_layer("h.12.mlp.experts.3.w1"), "h.*.mlp.experts.3.w1");
        assert_eq!([layer_of("h.12.experts.3"), layer_of("h.*.experts.3")], [Some(12), None]);
        assert_eq!(enclosing(["h.1.mlp.up", "h.1.mlp.down"]), "h.1.mlp");
    }
}
