//! Edits that are derived from the model, so that they exist for a family that nobody here has seen.

pub mod config;
pub mod tensors;

use std::rc::Rc;

use crate::data::outline::{enclosing, in_any_layer, layer_of, split_at_layer};
use crate::data::{Edit, Outline, Part, Rewrite, layers::Location};
use crate::reference::fault::Kind;

/// What an edit is called, and where it lies.
#[derive(Clone, Default, PartialEq)]
pub struct Edited {
    pub edit: Edit,
    /// Completes "The device behaves as if ...".
    pub words: String,
    /// Where the edit is a known kind of fault.
    pub kind: Option<Kind>,
    pub place: Place,
}

/// Names have `*` for the layer where an edit is in all.
#[derive(Clone, Default, PartialEq)]
pub struct Place {
    pub config: Option<String>,
    pub block: Option<String>,
    pub module: Option<String>,
    pub tensor: Option<String>,
}

/// One edit, or a family of them with a size to fit.
#[derive(Clone)]
pub struct Candidate<'a> {
    /// To try first, where 0 is no edit. With none, there is no size.
    pub sizes: Vec<f32>,
    pub at: Rc<dyn Fn(f32) -> Rc<Edited> + 'a>,
}

impl Edited {
    /// That leaves a real model so unstable that it magnifies rounding tenfold or more.
    pub fn scrambles_every_layer(&self) -> bool {
        let is_everywhere = self.place.block.as_deref().is_some_and(|it| layer_of(it).is_none());
        is_everywhere && self.edit.tensors.values().any(|it| matches!(it, Rewrite::Gathered { .. }))
    }
}

impl<'a> Candidate<'a> {
    pub fn fixed(edited: Edited) -> Self {
        let edited = Rc::new(edited);
        Self { sizes: Vec::new(), at: Rc::new(move |_| edited.clone()) }
    }

    pub fn sized(sizes: &[f32], at: impl Fn(f32) -> Edited + 'a) -> Self {
        Self { sizes: sizes.to_vec(), at: Rc::new(move |size| Rc::new(at(size))) }
    }
}

impl Place {
    /// `parts` are one module, in one layer or in all.
    pub fn of(parts: &[&Part]) -> Self {
        let name = |name: &str| if parts.len() > 1 { in_any_layer(name) } else { name.to_owned() };
        let Part { name: own, block, weights, .. } = parts[0];
        // A tensor such as `sinks` has no module of its own.
        let module =
            if *own == weights[0].name { own.rsplit_once('.').map_or("", |it| it.0) } else { own };
        Self { block: Some(name(block)), module: Some(name(module)), ..Self::default() }
    }
}

/// What all of `equals` have in common, where they explain an error equally well. The likeliest is first.
pub fn common_location(outline: &Outline, equals: &[&Edited]) -> Option<Location> {
    let keys = Vec::from_iter(equals.iter().filter(|it| it.place.config.is_some()).copied());
    let first = if keys.is_empty() { *equals.first()? } else { best_key(&keys) };
    let other = equals
        .iter()
        .find(|it| it.place != first.place && !is_within(it, first) && !is_within(first, it));
    let alike = other.map_or(String::new(), |it| format!(", or as if {}", it.words));
    let summary = format!("The device behaves as if {}{alike}.", first.words);
    // Keys of one kind are ways to write one setting. Others that act alike leave the key open.
    let is_open = |it: &&Edited| {
        it.place != first.place
            && (it.kind.is_none() || it.kind != first.kind)
            && !is_within(it, first)
            && !is_within(first, it)
    };
    if keys.iter().any(is_open) {
        return Some(outline.location(summary, None));
    } else if !keys.is_empty() {
        return Some(Location {
            config: first.place.config.clone(),
            ..outline.location(summary, None)
        });
    }
    let shared = |of: fn(&Place) -> &Option<String>| {
        of(&first.place)
            .clone()
            .filter(|_| equals.iter().all(|it| of(&it.place) == of(&first.place)))
    };
    let module = match shared(|it| &it.module).or(shared(|it| &it.block)) {
        _ if first.place.block.is_none() && equals.len() == 1 => None,
        Some(module) => Some(module),
        None => {
            let blocks = equals.iter().map(|it| it.place.block.as_deref().unwrap_or_default());
            Some(
                Some(enclosing(blocks))
                    .filter(|it| layer_of(it).is_some() && split_at_layer(it).1.is_empty())?,
            )
        }
    };
    Some(Location {
        tensor: shared(|it| &it.tensor),
        ..outline.location(summary, module.as_deref())
    })
}

fn is_within(inner: &Edited, outer: &Edited) -> bool {
    let keys = inner.place.config.as_ref().zip(outer.place.config.as_ref());
    keys.is_some_and(|(inner, outer)| inner.starts_with(&format!("{outer}.")))
}

/// An object that is ignored whole shows in several of its members. If in one, that one says more.
fn best_key<'a>(equals: &[&'a Edited]) -> &'a Edited {
    let members = Vec::from_iter(equals.iter().filter(|it| is_within(it, equals[0])));
    match members.first() {
        Some(first)
            if members.iter().all(|it| it.place == first.place)
                && first.words.ends_with("absent") =>
        {
            first
        }
        _ => equals[0],
    }
}

/// To three digits.
pub fn about(number: f64) -> f64 {
    format!("{number:.2e}").parse().unwrap_or(number)
}
