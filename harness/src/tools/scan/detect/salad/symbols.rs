//! The weights of punctuation and other symbols.

use super::super::atoms::Joint;
use super::super::words::Class;
use super::Reader;

const SENTENCE_MARKS: &str = ",.;:!?";

impl Reader<'_> {
    pub(super) fn symbol(&mut self, at: usize, symbol: char) -> f32 {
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
            let opens = |back| self.symbol_before(at, back).is_some_and(|it| "([{".contains(it));
            return if (1..=3).all(opens) { 1.2 } else { 0.0 };
        }
        if ")]}".contains(symbol) {
            return self.closing_bracket(at, symbol);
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

    /// An excerpt may close what it never opened, but then as code is laid out: on a line that is
    /// indented less than the last, or right after what it closes. Lists have "a)".
    fn closing_bracket(&mut self, at: usize, bracket: char) -> f32 {
        let follows_word = self.word_before(at).is_some_and(|word| word.span.len() > 1);
        let is_doubled = self.symbol_before(at, 1) == Some(bracket);
        match (self.open.pop(), self.atoms[at].joint) {
            (Some(expected), _) if expected == bracket => {
                self.run = 0;
                -1.2
            }
            (Some(_), _) => 1.5,
            (None, Joint::Glued) if !follows_word && (bracket != ']' || is_doubled) => 0.0,
            (None, Joint::Line | Joint::Aligned) if self.is_dedented => 0.0,
            (None, _) => 1.1,
        }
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
                ('.', '.') | (':', ':') | (';', ';') | ('!' | '?', '!' | '?' | '.') => 0.0,
                ('.', _) if is_spaced_after => 0.0,
                (',', ',') => 0.35,
                // An editor's command, as in ":!ls".
                (':', '!') if !is_spaced_after => -1.0,
                _ if is_code => 0.2,
                _ => 1.5,
            };
        }
        if !is_spaced_after {
            let starts_line = self.atoms[at].joint == Joint::Line && at > 0;
            let is_linking = matches!(class, Some(Class::Article | Class::Conjunction));
            let is_prose = word.is_some_and(|word| word.joint == Joint::Space) && !is_code;
            return match mark {
                ',' if starts_line || is_linking && is_prose => 1.5,
                ';' if is_prose => 1.0,
                _ => 0.0,
            };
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
