//! A gain on each module, and what a loader can do to each tensor, in one layer or in all.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Candidate, Edited, Place, about};
use crate::data::outline::{in_any_layer, in_layer};
use crate::data::{Edit, Outline, Part, Rewrite, Weight};
use crate::reference::fault::kinds::weight_mapping;

/// Gains less 1.
const GAINS: &[f32] = &[-0.4, 0.6, -2.0];
/// A fused projection is laid out for this many ranks, or row by row.
const RANKS: [usize; 2] = [2, 8];

/// `parts` are one module, in one layer or in all.
pub fn gains<'a>(outline: &'a Outline, parts: Vec<&'a Part>) -> Vec<Candidate<'a>> {
    let weights =
        Vec::from_iter(parts.iter().flat_map(|it| &it.weights).filter(|it| !it.is_bias()));
    let has_bias = (1..parts.iter().map(|it| it.weights.len()).sum()).contains(&weights.len());
    let whole = Candidate::sized(GAINS, move |size| gained(outline, &parts, 1.0 + size));
    let with_bias = whole.at.clone();
    // A scale that belongs to the weights spares the bias.
    let without_bias = Candidate::sized(GAINS, move |size| {
        let mut edited = Edited::clone(&with_bias(size));
        edited.edit.tensors.retain(|name, _| weights.iter().any(|it| it.name == *name));
        Edited { words: edited.words + " before its bias is added", ..edited }
    });
    [whole].into_iter().chain(has_bias.then_some(without_bias)).collect()
}

pub fn gained(outline: &Outline, parts: &[&Part], gain: f32) -> Edited {
    let mut place = Place::of(parts);
    let mut name = format!("`{}`", place.module.as_deref().unwrap_or_default());
    if outline.parts.last().is_some_and(|last| last.layer.is_none() && last.name == parts[0].name) {
        (name, place) = (name + ", or of the head after it,", Place::default());
    }
    let starts_block = |block: &[Part]| block.len() > 1 && block[0].name == parts[0].name;
    if parts[0].is_norm() && outline.blocks().any(starts_block) {
        (name, place.module) = (name + ", or the weights that read it,", place.block.clone());
    }
    let words = format!("the output of {name} were multiplied by {}", about(gain.into()));
    Edited {
        edit: Outline::gains(parts.iter().map(|&part| (part, gain))),
        words,
        kind: None,
        place,
    }
}

/// What a loader can do to the module `parts`.
pub fn mistakes<'a>(outline: &Outline, parts: &[&Part]) -> Vec<Candidate<'a>> {
    let mut candidates = Vec::new();
    for is_bias in [false, true] {
        let weights =
            || parts.iter().flat_map(|part| &part.weights).filter(|it| it.is_bias() == is_bias);
        let Some(first) = weights().next() else { continue };
        let ending = if first.name.starts_with(&format!("{}.", parts[0].name))
            || parts[0].name.contains('*')
        {
            first.name.rfind('.').map_or("", |dot| &first.name[dot..])
        } else {
            &first.name[parts[0].name.len()..]
        };
        let tensor =
            if parts.len() > 1 { in_any_layer(&parts[0].name) } else { parts[0].name.clone() }
                + ending;
        let mut add = |words: String, rewrite: &dyn Fn(&Weight) -> Vec<(String, Rewrite)>| {
            let edit = Edit::of_tensors(weights().flat_map(rewrite));
            let place = Place { tensor: Some(tensor.clone()), ..Place::of(parts) };
            let words = words.replace("{}", &format!("`{tensor}`"));
            let edited = Edited { edit, words, kind: Some(weight_mapping::KIND), place };
            candidates.extend((!edited.edit.tensors.is_empty()).then(|| Candidate::fixed(edited)));
        };
        for (words, rewrite) in of_one_tensor(first) {
            let own =
                |it: &Weight| (it.shape == first.shape).then(|| (it.name.clone(), rewrite.clone()));
            add(words.into(), &|it| Vec::from_iter(own(it)));
        }
        let find = |name: &str, like: &Weight| {
            let all =
                outline.parts.iter().filter(|it| it.layer == crate::data::outline::layer_of(name));
            all.flat_map(|it| &it.weights).any(|it| it.name == name && it.shape == like.shape)
        };
        let copy = |to: &Weight, from: String| {
            find(&from, to).then(|| (to.name.clone(), Rewrite::Copy { from }))
        };
        for (step, which) in [(-1, "before"), (1, "after")] {
            let beside = |it: &Weight| {
                let layer = crate::data::outline::layer_of(&it.name)?.checked_add_signed(step)?;
                copy(it, in_layer(&it.name, layer))
            };
            add(format!("{{}} held the values of the layer {which}"), &|it| {
                Vec::from_iter(beside(it))
            });
        }
        // Other modules of the layer with a tensor of this shape.
        let own = parts[0];
        let is_sibling = |it: &&Part| {
            it.layer == own.layer
                && it.name != own.name
                && (it.block == own.block || own.is_norm())
                && it.is_norm() == own.is_norm()
        };
        for other in outline.parts.iter().filter(is_sibling).filter(|_| !is_bias) {
            let [from, to] = [own, other].map(|it| it.name.rsplit('.').next().unwrap_or_default());
            let twin = |it: &Weight| {
                let at = it.name.rfind(from)?;
                Some(format!("{}{to}{}", &it.name[..at], &it.name[at + from.len()..]))
                    .filter(|name| find(name, it))
            };
            if own.is_norm() {
                add(format!("{{}} held the values of `{to}`"), &|it| {
                    Vec::from_iter(twin(it).and_then(|name| copy(it, name)))
                });
            }
            if outline.parts.element_offset(own) < outline.parts.element_offset(other) {
                for (words, rows) in
                    fused_orders(2 * first.size()[0], first.is_vector() || parts.len() == 1)
                {
                    let both = |it: &Weight| {
                        let from = vec![it.name.clone(), twin(it)?];
                        let halves = from.iter().zip(rows.chunks(rows.len() / 2));
                        let gathered = |rows: &[usize]| Rewrite::Gathered {
                            from: from.clone(),
                            rows: rows.to_vec(),
                        };
                        (it.shape == first.shape).then(|| {
                            halves.map(|(name, rows)| (name.clone(), gathered(rows))).collect()
                        })
                    };
                    add(format!("{{}} and `{to}` were {words}"), &|it| {
                        both(it).unwrap_or_default()
                    });
                }
            }
        }
        // A gate and its other projection in one matrix have twice the rows that the next one reads.
        let [rows, _] = first.size();
        let block = outline.parts.iter().filter(|it| it.block == own.block && it.name != own.name);
        if block.flat_map(|it| &it.weights).any(|it| !it.is_vector() && 2 * it.size()[1] == rows) {
            for (words, rows) in fused_orders(rows, parts.len() == 1) {
                let gathered = |it: &Weight| Rewrite::Gathered {
                    from: vec![it.name.clone()],
                    rows: rows.clone(),
                };
                let own = |it: &Weight| {
                    (it.shape == first.shape).then(|| (it.name.clone(), gathered(it)))
                };
                add(format!("the halves of {{}} were {words}"), &|it| Vec::from_iter(own(it)));
            }
        }
    }
    candidates
}

/// `{}` stands for the tensor's name.
fn of_one_tensor(weight: &Weight) -> Vec<(&'static str, Rewrite)> {
    let affine = |times, plus| Rewrite::Affine { times, plus };
    let half = |by_row, factors: [f32; 2]| Rewrite::Scaled { by_row, factors: factors.into() };
    let mut rewrites = vec![("{} were all zeros", affine(0.0, 0.0))];
    if weight.is_bias() {
        return rewrites;
    }
    let axes = if weight.is_vector() { &[false][..] } else { &[false, true] };
    for &by_row in axes {
        rewrites.push(("the first half of {} were missing", half(by_row, [0.0, 1.0])));
        rewrites.push(("the second half of {} were missing", half(by_row, [1.0, 0.0])));
    }
    if weight.is_vector() {
        rewrites.push(("{} were all ones", affine(0.0, 1.0)));
        rewrites.push(("1 were added to {}", affine(1.0, 1.0)));
        rewrites.push(("1 were taken from {}", affine(1.0, -1.0)));
    } else if weight.size()[0] == weight.size()[1] {
        rewrites.push(("{} were transposed", Rewrite::Transposed));
    }
    rewrites
}

/// Wrong ways to read two matrices that are laid one below the other, in `rows` together.
fn fused_orders(rows: usize, only_swapped: bool) -> Vec<(String, Vec<usize>)> {
    let half = rows / 2;
    let swapped = ("swapped".to_owned(), (half..rows).chain(0..half).collect());
    let blocks =
        RANKS.into_iter().filter(|&ranks| half.is_multiple_of(ranks)).map(|ranks| half / ranks);
    let in_blocks = |size: usize| {
        let row = |at: usize| at % half / size * 2 * size + at % half % size + at / half * size;
        (format!("read as if they alternated in blocks of {size}"), (0..rows).map(row).collect())
    };
    [swapped]
        .into_iter()
        .chain(blocks.chain([1]).filter(|_| !only_swapped).map(in_blocks))
        .collect()
}

/// Damage of no particular kind or place: every block's first weight, off by `size` at random.
pub fn decoy(outline: &Outline, seed: u64, size: f32) -> Edited {
    const RUNS: usize = 64;
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let blocks = outline.blocks().filter(|parts| parts[0].layer.is_some());
    let scaled = |parts: &[Part]| {
        let weight = &parts[0].weights[0];
        let factor = |_| 1.0 + if rng.random() { size } else { -size };
        let factors = (0..RUNS.min(weight.size()[1])).map(factor).collect();
        (weight.name.clone(), Rewrite::Scaled { by_row: false, factors })
    };
    Edited { edit: Edit::of_tensors(blocks.map(scaled)), ..Edited::default() }
}
