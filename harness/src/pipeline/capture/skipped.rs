//! The lines of a log that cannot be judged, counted by reason.

use crate::support::{Error, words};

/// How many lines are named for each reason, and how many reasons.
const NAMED: usize = 3;
const REASONS_SHOWN: usize = 12;

#[derive(Default)]
pub struct Skipped {
    /// In order of first appearance. Reasons that differ only in their numbers are one.
    groups: Vec<Group>,
}

struct Group {
    key: String,
    first: Error,
    places: Vec<String>,
}

impl Skipped {
    pub fn add(&mut self, place: &str, reason: Error) {
        let full = self.groups.len() == REASONS_SHOWN;
        let key = reason.to_string().replace(|c: char| c.is_ascii_digit(), "");
        match self.groups.iter().position(|group| group.key == key) {
            Some(at) if self.groups[at].places.last().is_some_and(|last| last == place) => {}
            Some(at) => self.groups[at].places.push(place.to_owned()),
            None if full => self.push(place, String::new(), Error::input("other reasons", "")),
            None if self.groups.len() > REASONS_SHOWN => {
                self.groups[REASONS_SHOWN].places.push(place.to_owned())
            }
            None => self.push(place, key, reason),
        }
    }

    fn push(&mut self, place: &str, key: String, first: Error) {
        self.groups.push(Group { key, first, places: vec![place.to_owned()] });
    }

    /// A sentence for each reason.
    pub fn sentences(&self) -> impl Iterator<Item = String> {
        self.groups.iter().map(move |Group { first, places, .. }| {
            let more = places.len().saturating_sub(NAMED);
            let named = places.iter().take(NAMED).cloned();
            let named = words::list(named.chain((more > 0).then(|| format!("{more} more"))));
            format!("{}, at {named}: {first}", words::count(places.len(), "request"))
        })
    }

    /// The commonest reason, as the error of a file in which nothing can be judged.
    pub fn into_error(self) -> Option<Error> {
        let Group { first, places, .. } =
            self.groups.into_iter().rev().max_by_key(|it| it.places.len())?;
        let place = match places.len() {
            1 => places[0].clone(),
            count => format!("{} and {} more", places[0], count - 1),
        };
        Some(match first {
            Error::Inconclusive { cause, remedy } => {
                Error::inconclusive(format!("{place}: {cause}"), remedy)
            }
            other => other.within(place),
        })
    }
}
