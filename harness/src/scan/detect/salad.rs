//! Salad. Each atom is weighed by how much likelier it is, where it stands, among stray tokens
//! than in prose, code or data. Salad is a stretch whose weights add up.

use super::atoms::{Atom, Joint, Kind, Script};
use super::words::{self, Class};
use super::{Defect, Shape, heaviest};

const ENOUGH: f32 = 7.0;
/// For a text that is odd from end to end, and too short to reach `ENOUGH`.
const ENOUGH_THROUGHOUT: f32 = 6.0;
/// Prose has a small word or a comma after at most about this many other words.
const USUAL_RUN: usize = 3;
/// A lone bracket that is still open after this many atoms is forgotten.
const LONGEST_ASIDE: usize = 30;
const SENTENCE_MARKS: &str = ",.;:!?";

pub fn find(chars: &[char], atoms: &[Atom]) -> Option<Defect> {
    let weights = weights(chars, atoms);
    let (run, weight) = heaviest(weights.iter().copied());
    let is_throughout = 4 * run.len() >= 3 * atoms.len() && weight >= 0.3 * atoms.len() as f32;
    if weight < if is_throughout { ENOUGH_THROUGHOUT } else { ENOUGH } {
        return None;
    }
    // A run of bare words starts to weigh only after its first few.
    let is_bare = |&at: &usize| matches!(atoms[at].kind, Kind::Word(_)) && weights[at] > -0.1;
    let first =
        (0..run.start).rev().take(USUAL_RUN).take_while(is_bare).last().unwrap_or(run.start);
    let span = atoms[first].span.start..atoms[run.end - 1].span.end;
    Some(Defect::new(Shape::Salad, span, "it reads as neither language, code nor data"))
}

fn weights(chars: &[char], atoms: &[Atom]) -> Vec<f32> {
    let mut reader = Reader {
        chars,
        atoms,
        run: 0,
        english: 0,
        script: None,
        foreign: None,
        open: Vec::new(),
        opened: None,
    };
    (0..atoms.len()).map(|at| reader.weigh(at)).collect()
}

struct Reader<'a> {
    chars: &'a [char],
    atoms: &'a [Atom],
    /// Words since the last small word or pause.
    run: usize,
    /// How many of those look English, and are in lower case.
    english: usize,
    /// That of the last word.
    script: Option<Script>,
    /// The last one other than Latin.
    foreign: Option<Script>,
    /// The brackets that would close those now open.
    open: Vec<char>,
    /// The atom that last opened one.
    opened: Option<usize>,
}

impl Reader<'_> {
    fn weigh(&mut self, at: usize) -> f32 {
        let atom = &self.atoms[at];
        if self.opened.is_some_and(|opened| at - opened > LONGEST_ASIDE)
            && atom.joint == Joint::Space
            && self.open.len() == 1
        {
            self.open.clear();
        }
        let layout = match atom.joint {
            Joint::Aligned => -1.0,
            Joint::Line if self.symbol_before(at, 1).is_some_and(|c| ".:;,{}>|)".contains(c)) => {
                -0.8
            }
            _ => 0.0,
        };
        if matches!(atom.joint, Joint::Line | Joint::Aligned) {
            self.run = self.run.min(1);
        }
        layout
            + match atom.kind {
                Kind::Word(script) => self.change_of_script(at, script) + self.word(at, script),
                Kind::Symbol(symbol) => self.symbol(at, symbol),
                Kind::Number => self.number(at),
                Kind::Opaque => -1.0,
            }
    }

    fn before(&self, at: usize, back: usize) -> Option<&Atom> {
        self.atoms.get(at.checked_sub(back)?)
    }

    fn symbol_before(&self, at: usize, back: usize) -> Option<char> {
        if let Kind::Symbol(symbol) = self.before(at, back)?.kind { Some(symbol) } else { None }
    }

    fn letters(&self, atom: &Atom) -> &[char] {
        &self.chars[atom.span.clone()]
    }

    fn lower(&self, atom: &Atom) -> String {
        self.letters(atom)
            .iter()
            .flat_map(|c| c.to_lowercase())
            .map(|c| if c == '’' { '\'' } else { c })
            .collect()
    }

    /// The word before, if only a space or nothing divides the two.
    fn word_before(&self, at: usize) -> Option<&Atom> {
        let is_near = matches!(self.atoms[at].joint, Joint::Glued | Joint::Space);
        self.before(at, 1).filter(|atom| is_near && matches!(atom.kind, Kind::Word(_)))
    }

    fn class_of(&self, atom: &Atom) -> Option<Class> {
        let word = self.lower(atom);
        // A lone letter is as likely a variable or a grade.
        let is_plain = word.len() > 1
            || atom.joint == Joint::Space && self.letters(atom) == ['a'] && self.open.is_empty();
        words::class(&word).filter(|_| is_plain && atom.kind == Kind::Word(Script::Latin))
    }

    /// Real text keeps to Latin and one other script, or sets each language apart.
    fn change_of_script(&mut self, at: usize, script: Script) -> f32 {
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

    fn word(&mut self, at: usize, script: Script) -> f32 {
        let atom = &self.atoms[at];
        let before = self.word_before(at).cloned();
        if script != Script::Latin {
            let continues = before.is_some_and(|before| before.kind == atom.kind);
            let words = if script == Script::Han { atom.span.len() / 3 } else { 0 }
                + usize::from(continues);
            self.run = if words > 0 { 0 } else { self.run };
            return -0.8 * words as f32;
        }
        let (word, letters) = (self.lower(atom), &self.chars[atom.span.clone()]);
        let is_capital = letters[0].is_uppercase();
        if words::is_run_together(&word) {
            return 2.5;
        }
        if atom.joint == Joint::Glued {
            return self.glued_word(at, &word, is_capital);
        }
        let is_shouted = is_capital && letters.iter().all(|c| !c.is_lowercase());
        let is_scrap = letters.len() <= 2 && is_shouted && word != "i" && word != "a";
        if let Some(class) =
            words::class(&word).filter(|&class| !(is_scrap && class == Class::Foreign))
        {
            let previous = self.before(at, 1).and_then(|before| self.class_of(before));
            let is_doubled = before.is_some_and(|before| self.lower(&before) == word);
            let is_misplaced = is_capital && !is_shouted && self.run > USUAL_RUN;
            self.run = if is_misplaced { self.run } else { self.run / 4 };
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
                _ if is_misplaced => 0.3,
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
        let is_stray_letter = letters.len() == 1
            && last_length != Some(1)
            && !is_capital
            && self.open.is_empty()
            && self.leads_to_word(at);
        let scrap = match before {
            _ if is_stray_letter => 0.6,
            // Spelled words and lists of codes keep to one length.
            _ if is_scrap && last_length == Some(letters.len()) => 0.05,
            Some(_)
                if letters.len() == 1
                    && matches!(self.letters(&self.atoms[at - 1]), [first, second] if first.is_uppercase() && second.is_lowercase()) =>
            {
                0.2
            }
            Some(_) if is_scrap => 1.1,
            None if is_scrap && last_length.is_some() => 0.6,
            _ if is_miscased(letters) => 1.2,
            Some(_) if has_no_vowel => 0.4,
            _ => 0.0,
        };
        let run = match was_capital {
            _ if !word.is_ascii() => -0.3,
            _ if self.run <= USUAL_RUN => -0.05,
            // Titles and names are capitalised throughout.
            Some(true) if is_capital => {
                if self.english >= 2 {
                    0.6
                } else {
                    0.1
                }
            }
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
            Kind::Number | Kind::Symbol(',' | ')' | '.')
                if matches!(word, "the" | "and" | "of") && self.open.is_empty() =>
            {
                1.2
            }
            // Code has such names too, but not in a run of bare words.
            Kind::Word(Script::Latin) if self.is_in_code(at) => {
                self.run /= 2;
                0.0
            }
            Kind::Word(Script::Latin) => {
                if self.run > USUAL_RUN {
                    1.5
                } else if self.atoms[at - 1].joint == Joint::Space
                    && self.letters(&self.atoms[at - 1])[0].is_lowercase()
                {
                    0.8
                } else {
                    0.3
                }
            }
            Kind::Number if word.len() > 2 && !is_capital => 0.9,
            Kind::Number if word.len() > 2 => 0.4,
            Kind::Symbol(',' | ';' | '!' | '?')
                if self.open.is_empty() && self.symbol_before(at, 2).is_some() =>
            {
                1.0
            }
            Kind::Symbol('.' | ':' | '!' | '?')
                if is_capital
                    && self.open.is_empty()
                    && self.leads_to_word(at)
                    && self
                        .before(at, 2)
                        .is_some_and(|word| word.joint == Joint::Space && word.span.len() > 2) =>
            {
                0.6
            }
            // Unlike a row of CSV, the words around it have spaces.
            Kind::Symbol(',' | ';')
                if self.open.is_empty()
                    && self.before(at, 2).is_some_and(|word| word.joint == Joint::Space)
                    && self.leads_to_word(at) =>
            {
                1.0
            }
            Kind::Symbol(')' | ']' | '}' | '%') if !is_capital => 0.8,
            _ => 0.0,
        }
    }

    fn leads_to_word(&self, at: usize) -> bool {
        self.atoms
            .get(at + 1)
            .is_some_and(|next| next.joint == Joint::Space && !matches!(next.kind, Kind::Symbol(_)))
    }

    /// Within brackets, or in a name that is called or assigned to.
    fn is_in_code(&self, at: usize) -> bool {
        let mut rest = self.atoms[at..]
            .iter()
            .take(8)
            .skip_while(|atom| atom.joint == Joint::Glued && matches!(atom.kind, Kind::Word(_)));
        let is_used = rest
            .next()
            .is_some_and(|next| matches!(next.kind, Kind::Symbol('(' | '=' | '<' | ';')));
        is_used || self.opened.is_some_and(|opened| at - opened < 12 && !self.open.is_empty())
    }

    fn number(&self, at: usize) -> f32 {
        match self.word_before(at) {
            Some(word) if self.atoms[at].joint == Joint::Glued && word.span.len() > 2 => {
                if self.run > USUAL_RUN {
                    1.0
                } else if word.joint == Joint::Space {
                    0.4
                } else {
                    0.0
                }
            }
            _ => -0.05,
        }
    }

    fn symbol(&mut self, at: usize, symbol: char) -> f32 {
        let joint = self.atoms[at].joint;
        let is_spaced_after = self.atoms.get(at + 1).is_none_or(|next| next.joint != Joint::Glued);
        let previous = self.symbol_before(at, 1).filter(|_| joint == Joint::Glued);
        let word = self.word_before(at).filter(|word| word.span.len() > 1);
        let wants_more = matches!(
            word.and_then(|word| self.class_of(word)),
            Some(Class::Article | Class::Conjunction | Class::Preposition)
        );
        if wants_more && is_spaced_after && joint == Joint::Glued && "-)]/&_".contains(symbol) {
            return 2.0;
        }
        if let Some(opened) = "([{".find(symbol) {
            self.open.extend(")]}".chars().nth(opened));
            self.opened = Some(at);
            return 0.0;
        }
        if ")]}".contains(symbol) {
            return match self.open.pop() {
                Some(expected) if expected == symbol => {
                    self.run = 0;
                    -1.2
                }
                Some(_) => 1.5,
                // An excerpt may close what it never opened, and lists have "a)".
                None if self.run > USUAL_RUN => 1.5,
                None if self.word_before(at).is_some_and(|word| word.span.len() > 1) => 0.8,
                None if joint == Joint::Space && self.leads_to_word(at) => 0.8,
                None if symbol == ']'
                    && previous != Some(']')
                    && matches!(joint, Joint::Space | Joint::Glued) =>
                {
                    0.8
                }
                None => 0.0,
            };
        }
        if symbol == '_'
            && self.open.is_empty()
            && self.word_before(at).is_some()
            && self.leads_to_word(at)
            && self.run > 1
        {
            return 0.5;
        }
        if SENTENCE_MARKS.contains(symbol) {
            return self.sentence_mark(at, symbol, previous, is_spaced_after);
        }
        if joint != Joint::Glued && is_spaced_after && "=|+-*<>&".contains(symbol)
            || "=，。、".contains(symbol)
        {
            self.run /= 2;
            return -0.6;
        }
        0.0
    }

    fn sentence_mark(
        &mut self,
        at: usize,
        mark: char,
        previous: Option<char>,
        is_spaced_after: bool,
    ) -> f32 {
        let word = self.word_before(at).cloned();
        let class = word.as_ref().and_then(|word| self.class_of(word));
        let is_code = !self.open.is_empty();
        if let Some(previous) = previous.filter(|&c| SENTENCE_MARKS.contains(c)) {
            return match (previous, mark) {
                ('.', '.') | (':', ':') | ('!' | '?', '!' | '?' | '.') => 0.0,
                ('.', _) if is_spaced_after => 0.0,
                (',', ',') => 0.35,
                _ if is_code => 0.2,
                _ => 1.5,
            };
        }
        if !is_spaced_after {
            return 0.0;
        }
        let is_alone = self.atoms[at].joint != Joint::Glued && ",.".contains(mark);
        let dangles = word.is_some_and(|word| word.span.len() > 1)
            && match class {
                Some(Class::Article) => true,
                Some(Class::Conjunction) => mark == '.',
                _ => false,
            };
        let next_is_lower =
            self.atoms.get(at + 1).is_some_and(|next| self.letters(next)[0].is_lowercase());
        self.run = if mark == '.' && next_is_lower { self.run } else { self.run / 4 };
        match mark {
            _ if dangles && !is_code => 2.5,
            _ if is_alone && self.atoms[at].joint != Joint::Space && at > 0 => 1.2,
            _ if is_alone => 0.4,
            '.' if next_is_lower => 0.6,
            _ if self.leads_to_word(at) => -0.25,
            _ => 0.0,
        }
    }
}

/// As in "BVle", but not "CPUs" or "HTTPServer".
fn is_miscased(letters: &[char]) -> bool {
    let capitals = letters.iter().take_while(|c| c.is_uppercase()).count();
    capitals >= 2 && letters.len() - capitals == 2 && !letters.contains(&'\'')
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
