//! The weights of words and numbers.

use std::collections::HashSet;

use super::super::atoms::{Atom, Joint, Kind, Script};
use super::super::words::{self, Class};
use super::{Reader, USUAL_RUN};

/// In letters.
const LONG_WORD: usize = 16;

impl Reader<'_> {
    /// Real text keeps to Latin and one other script, or sets each language apart.
    pub(super) fn change_of_script(&mut self, at: usize, script: Script) -> f32 {
        let atom = &self.atoms[at];
        let is_formula = script == Script::Greek && atom.span.len() <= 2;
        let is_korean_ending = script == Script::Hangul
            && self.script == Some(Script::Han)
            && atom.joint == Joint::Glued;
        if is_formula || is_korean_ending {
            return 0.0;
        }
        let previous = self.script.replace(script);
        let is_new = script != Script::Latin
            && self.foreign.replace(script).is_some_and(|last| last != script);
        if previous.is_none_or(|previous| previous == script) {
            return 0.0;
        }
        let is_unspaced = |script| matches!(script, Some(Script::Han | Script::Hangul));
        let runs_on = self.word_before(at).is_some();
        let is_glued = runs_on && atom.joint == Joint::Glued;
        match (is_new, runs_on) {
            (true, true) => 3.5,
            (true, false) => 0.7,
            _ if is_glued && !is_unspaced(previous) && !is_unspaced(Some(script)) => 2.0,
            (false, true) if script != Script::Latin && self.run > USUAL_RUN => 1.5,
            _ => 0.0,
        }
    }

    pub(super) fn word(&mut self, at: usize, script: Script) -> f32 {
        let atom = &self.atoms[at];
        let before = self.word_before(at).cloned();
        if let Some(weight) = lost_spaces(self.letters(atom), script) {
            return weight;
        }
        if script != Script::Latin {
            let continues = before.is_some_and(|before| before.kind == atom.kind);
            let words = if script == Script::Han { atom.span.len() / 3 } else { 0 }
                + usize::from(continues);
            self.run = if words > 0 { 0 } else { self.run };
            return -0.8 * words as f32;
        }
        let (word, letters) = (self.lower(atom), &self.chars[atom.span.clone()]);
        let capitals = letters.iter().take_while(|c| c.is_uppercase()).count();
        let is_capital = capitals > 0;
        if words::is_run_together(&word) {
            return 2.5;
        }
        if atom.joint == Joint::Glued {
            return self.glued_word(at, &word, is_capital);
        }
        let continues = self.symbol_before(at, 1) == Some('-');
        if words::is_bare_ending(&word) && !is_capital && !continues && self.open.is_empty() {
            self.run += 1;
            return 2.0;
        }
        let is_shouted = is_capital && letters.iter().all(|c| !c.is_lowercase());
        let is_scrap = letters.len() <= 2 && is_shouted && word != "i" && word != "a";
        if let Some(class) =
            words::class(&word).filter(|&class| !(is_scrap && class == Class::Foreign))
        {
            let previous = self.before(at, 1).and_then(|before| self.class_of(before));
            let is_unheard_of = before.as_ref().is_some_and(|before| {
                !is_capital && words::never_follows(&self.lower(before), &word)
            });
            let is_doubled = before.is_some_and(|before| self.lower(&before) == word);
            self.run /= 4;
            return match (previous, class) {
                _ if is_doubled && word.len() > 1 && words::never_doubles(&word) => 1.5,
                (Some(previous), _)
                    if !is_scrap
                        && letters != ['A']
                        && !is_doubled
                        && cannot_follow(previous, class, &word) =>
                {
                    2.5
                }
                _ if is_unheard_of => 1.8,
                _ if !self.leads_to_word(at) => -0.1,
                _ if is_shouted => -0.3,
                (_, Class::Foreign) => -0.7,
                _ => -0.55,
            };
        }
        self.run += 1;
        let is_english = words::looks_english(&word);
        self.english = self.english.min(self.run - 1) + usize::from(is_english && !is_capital);
        let was_capital = before.as_ref().map(|before| self.letters(before)[0].is_uppercase());
        let has_no_vowel = word.is_ascii() && !word.contains(['a', 'e', 'i', 'o', 'u', 'y']);
        let last_length = (1..=2)
            .filter_map(|back| self.before(at, back))
            .find(|atom| matches!(atom.kind, Kind::Word(_)))
            .map(|atom| atom.span.len());
        // As in a list of elements: "Si P S".
        let is_tail = |rest: &[char]| matches!(rest, [second] if second.is_lowercase());
        let scrap = match before {
            // Spelled words and lists of codes keep to one length.
            _ if is_scrap && last_length == Some(letters.len()) => 0.05,
            Some(word) if letters.len() == 1 && is_tail(&self.letters(&word)[1..]) => 0.2,
            Some(_) if is_scrap => 1.1,
            None if is_scrap && last_length.is_some() => 0.6,
            // As in "BVle", but not "CPUs" or "HTTPServer".
            _ if capitals >= 2 && letters.len() == capitals + 2 && !word.contains('\'') => 1.2,
            Some(_) if has_no_vowel => 0.4,
            _ => 0.0,
        };
        let run = match was_capital {
            _ if !word.is_ascii() => -0.3,
            _ if self.run <= USUAL_RUN => -0.05,
            // Titles and names are capitalised throughout.
            Some(true) if is_capital && self.english < 2 => 0.1,
            Some(true) if is_capital => 0.6,
            _ if is_english => 1.1,
            _ if self.english >= 3 && self.run > 2 * USUAL_RUN => 0.7,
            _ if word.ends_with(['a', 'i', 'o', 'u']) => -0.2,
            Some(false) if is_capital => 0.6,
            _ => 0.2,
        };
        scrap + run
    }

    fn glued_word(&mut self, at: usize, word: &str, is_capital: bool) -> f32 {
        let is_linking = |class| matches!(class, Some(Class::Article | Class::Conjunction));
        match self.atoms[at - 1].kind {
            Kind::Word(Script::Latin)
                if is_linking(self.class_of(&self.atoms[at - 1])) || word == "the" =>
            {
                1.8
            }
            // Code has such names too, but not in a run of bare words.
            Kind::Word(Script::Latin) if self.is_in_code(at) => {
                self.run /= 2;
                0.0
            }
            Kind::Word(Script::Latin) if self.run > USUAL_RUN => 1.5,
            Kind::Word(Script::Latin) => {
                let first = &self.atoms[at - 1];
                let is_shouted = word.len() > 3 && self.letters(&self.atoms[at])[1].is_uppercase();
                let starts_word =
                    first.joint != Joint::Glued && self.letters(first)[0].is_lowercase();
                0.3 + 0.5 * f32::from(u8::from(starts_word)) + 0.7 * f32::from(u8::from(is_shouted))
            }
            // Lists of packages and options are runs of bare words too.
            Kind::Symbol('-') if !is_capital && self.word_before(at - 1).is_some() => {
                self.run /= 2;
                0.0
            }
            Kind::Number if word.len() > 2 => 0.9,
            // Unlike a row of CSV, a method or a path, the words around the mark have spaces.
            Kind::Symbol(mark @ (',' | ';' | '.' | ':' | '!' | '?')) if self.open.is_empty() => {
                let is_in_prose = self.leads_to_word(at)
                    && self.before(at, 2).is_some_and(|word| word.joint == Joint::Space);
                match ".:".contains(mark) {
                    true if is_in_prose && is_capital && self.atoms[at - 2].span.len() > 2 => 0.6,
                    false if is_in_prose || self.symbol_before(at, 2).is_some() => 1.0,
                    _ => 0.0,
                }
            }
            Kind::Symbol(')' | ']' | '}' | '%') if !is_capital => 0.8,
            _ => 0.0,
        }
    }

    /// Within brackets, or in a name that is called or assigned to.
    fn is_in_code(&self, at: usize) -> bool {
        let is_name =
            |atom: &&Atom| atom.joint == Joint::Glued && matches!(atom.kind, Kind::Word(_));
        let next = self.atoms[at..].iter().take(8).find(|atom| !is_name(atom));
        next.is_some_and(|next| matches!(next.kind, Kind::Symbol('(' | '=' | '<' | ';')))
            || self.opened.is_some_and(|opened| at - opened < 12 && !self.open.is_empty())
    }

    pub(super) fn number(&self, at: usize) -> f32 {
        let atom = &self.atoms[at];
        match self.word_before(at).filter(|word| atom.joint == Joint::Glued && word.span.len() > 2)
        {
            Some(_) if self.run > USUAL_RUN => 1.0,
            Some(word) if word.joint != Joint::Glued => 0.3 * atom.span.len().min(5) as f32,
            Some(_) => 0.0,
            None => -0.05,
        }
    }
}

/// The weight of a word that is longer than words are. Genes have few letters, and proteins capitals.
fn lost_spaces(letters: &[char], script: Script) -> Option<f32> {
    let excess = letters.len().checked_sub(LONG_WORD).filter(|&excess| excess > 0)?;
    let is_varied = letters.iter().collect::<HashSet<_>>().len() > 8;
    let has_spaces = !matches!(script, Script::Han | Script::Other(_));
    (has_spaces && is_varied && !letters[1].is_uppercase()).then(|| 0.75 * (excess as f32).sqrt())
}

/// Pairs of small words that English grammar all but forbids.
fn cannot_follow(previous: Class, class: Class, word: &str) -> bool {
    use Class::{Article, Conjunction, Copula, Preposition};
    let is_linking =
        matches!(word, "to" | "in" | "on" | "for" | "that" | "it" | "by" | "at" | "as");
    match (previous, class) {
        (Article, Article | Preposition | Conjunction | Copula) => true,
        (Article, _) => is_linking,
        (Preposition, Preposition | Copula) | (Conjunction, Conjunction) => true,
        _ => false,
    }
}
