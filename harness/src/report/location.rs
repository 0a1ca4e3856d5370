//! A finding's location as a picture: the model's layers, and the modules of the layer at fault.

use serde::Serialize;

use crate::data::{Finding, layers::Location};

/// Parts of the names of modules that run before the first layer.
const EMBEDDINGS: [&str; 3] = ["embed", "wte", "wpe"];

#[derive(Debug, PartialEq, Serialize)]
pub struct Part {
    name: String,
    marked: bool,
}

#[derive(Serialize)]
pub struct Picture {
    /// The embedding, each layer, and the output.
    stack: Vec<Part>,
    /// "layer 12", or "every layer".
    inside: String,
    /// The layer's modules, grouped by their parent, whose name is empty at the layer's top level.
    blocks: Vec<(String, Vec<Part>)>,
}

/// What stands in place of a cause that was not confirmed.
pub fn no_cause(finding: &Finding) -> &'static str {
    match finding.location {
        Some(_) => "the place is confirmed, though not as one of the named kinds of fault",
        None => "not confirmed",
    }
}

/// None if only a config key is known.
pub fn picture(location: &Location) -> Option<Picture> {
    let Location { layer, layers, modules, .. } = location;
    let path = location.tensor.as_deref().or(location.module.as_deref()).unwrap_or_default();
    let number = layer.map_or("*".into(), |layer| layer.to_string());
    let parts: Vec<&str> = path.split('.').collect();
    let within = parts.iter().position(|part| *part == number).map(|at| &parts[at + 1..]);
    let is_in_layers = within.is_some() || layer.is_some();
    if *layers == 0 || !is_in_layers && path.is_empty() {
        return None;
    }
    let is_embedding = EMBEDDINGS.iter().any(|name| path.contains(name));
    let outer = |name: &str, is_its_side: bool| {
        let marked = !is_in_layers && is_its_side;
        Part { name: if marked { path } else { name }.into(), marked }
    };
    let numbered = (0..*layers).map(|at| Part {
        name: at.to_string(),
        marked: is_in_layers && layer.is_none_or(|layer| layer == at),
    });
    let stack = [outer("embedding", is_embedding)].into_iter().chain(numbered);
    let modules = modules.iter().filter(|_| is_in_layers);
    Some(Picture {
        stack: stack.chain([outer("output", !is_embedding)]).collect(),
        inside: layer.map_or("every layer".into(), |layer| format!("layer {layer}")),
        blocks: blocks(modules, within.unwrap_or_default()),
    })
}

/// Marks the modules that hold `place` or lie inside it. An empty `place` marks none.
fn blocks<'m>(
    modules: impl Iterator<Item = &'m String>,
    place: &[&str],
) -> Vec<(String, Vec<Part>)> {
    let mut blocks: Vec<(String, Vec<Part>)> = Vec::new();
    for module in modules {
        let mut parts: Vec<&str> = module.split('.').collect();
        let is_same = |(own, other): (&&str, &&str)| own == other || [*own, *other].contains(&"*");
        let marked = !place.is_empty() && parts.iter().zip(place).all(is_same);
        // A layer may have hundreds of experts, so only the one at fault keeps its number.
        for (at, part) in parts.iter_mut().enumerate() {
            if part.parse::<usize>().is_ok() && !(marked && place.get(at) == Some(part)) {
                *part = "*";
            }
        }
        let (parent, leaf) =
            if parts.len() > 1 { (parts[0], &parts[1..]) } else { ("", &parts[..]) };
        let part = Part { name: leaf.join("."), marked };
        match blocks.last_mut().filter(|(last, _)| last == parent) {
            Some((_, siblings)) if siblings.contains(&part) => {}
            Some((_, siblings)) => siblings.push(part),
            None => blocks.push((parent.into(), vec![part])),
        }
    }
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marked(layer: Option<usize>, path: &str) -> String {
        let modules =
            "norm attn.q attn.q_norm mlp.gate mlp.experts.0.up mlp.experts.1.up mlp.experts.2.up";
        let modules = modules.split(' ').map(Into::into).collect();
        let location =
            Location { layer, module: Some(path.into()), layers: 2, modules, ..Default::default() };
        let Picture { stack, blocks, .. } = picture(&location).unwrap();
        let parts = stack.iter().chain(blocks.iter().flat_map(|block| &block.1));
        Vec::from_iter(parts.filter(|it| it.marked).map(|it| &*it.name)).join(" ")
    }

    #[test]
    fn a_place_marks_its_layer_and_the_modules_that_it_names() {
        assert_eq!(marked(Some(1), "model.layers.1.attn.q"), "1 q");
        assert_eq!(marked(Some(1), "model.layers.1.attn.q.weight"), "1 q");
        assert_eq!(marked(Some(0), "model.layers.0.mlp"), "0 gate experts.*.up");
        assert_eq!(marked(Some(1), "model.layers.1.mlp.experts.1"), "1 experts.1.up");
        assert_eq!(marked(Some(1), "model.layers.1"), "1");
        assert_eq!(marked(None, "model.layers.*.norm"), "0 1 norm");
        assert_eq!(marked(None, "model.embed_tokens"), "model.embed_tokens");
        assert_eq!(marked(None, "lm_head"), "lm_head");
    }
}
