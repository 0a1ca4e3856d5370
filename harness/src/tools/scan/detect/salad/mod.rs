//! Salad. Each atom is weighed by how much likelier it is, where it stands, among stray tokens
//! than in prose, code or data. Salad is a stretch whose weights add up.

mod letters;
mod symbols;

use super::atoms::{Atom, Joint, Kind, Script};
use super::loops::Echo;
use super::words::{self, Class};
use super::{Defect, Shape, heaviest};

const ENOUGH: f32 = 6.5;
/// The score that flags a text which is odd from end to end, but too short to reach `ENOUGH`.
const ENOUGH_THROUGHOUT: f32 = 4.0;
/// Prose has a small word or a comma after at most about this many other words.
const USUAL_RUN: usize = 3;
/// A lone bracket that is still open after this many atoms is forgotten.
const LONGEST_ASIDE: usize = 30;
/// The weight of repetition that is just short of a loop.
const NEARLY_A_LOOP: f32 = 5.5;
/// What it gains where it stands beside words of another script.
const STRAY_ECHO: f32 = 2.0;
/// People repeat these on purpose.
const LAUGHTER: &str = "ㅋㅎㅠㅜ哈呵嘿嘻";

pub fn find(chars: &[char], atoms: &[Atom], echoes: &[Echo]) -> Option<Defect> {
    let mut weights = weights(chars, atoms);
    let unmeant = echoes.iter().filter(|echo| !LAUGHTER.contains(chars[echo.span.start]));
    unmeant.for_each(|echo| add_echo(echo, atoms, &mut weights));
    let (run, weight) = heaviest(weights.iter().copied());
    // Neither a label before the text nor the dots that cut it short are part of it.
    let start = atoms[..run.start].iter().rposition(|atom| atom.kind == Kind::Symbol(':'));
    let end = atoms.iter().rposition(|atom| atom.kind != Kind::Symbol('.')).unwrap_or(0);
    let count = (end + 1).saturating_sub(start.map_or(0, |colon| colon + 1));
    let is_throughout = run.len() > 1 && weight >= 0.33 * count as f32;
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

fn add_echo(echo: &Echo, atoms: &[Atom], weights: &mut [f32]) {
    let first = atoms.partition_point(|atom| atom.span.end <= echo.span.start);
    let end = atoms.partition_point(|atom| atom.span.start < echo.span.end);
    let Some(Kind::Word(script)) = atoms.get(first).map(|atom| atom.kind) else { return };
    let mut beside = [first.wrapping_sub(1), end].into_iter().filter_map(|at| atoms.get(at));
    let is_stray = script != Script::Latin
        && beside.any(|atom| matches!(atom.kind, Kind::Word(other) if other != script));
    let share = echo.copies as f32 / echo.fewest as f32;
    if is_stray || share >= 0.5 {
        weights[first..end].iter_mut().for_each(|weight| *weight = weight.max(0.0));
        weights[first] += NEARLY_A_LOOP * share + if is_stray { STRAY_ECHO } else { 0.0 };
    }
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
        indent: usize::MAX,
        is_dedented: false,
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
    /// Of this line, and whether that is less than the last one's.
    indent: usize,
    is_dedented: bool,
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
        let gap = &self.chars[self.before(at, 1).map_or(0, |it| it.span.end)..atom.span.start];
        if let Some(indent) = gap.iter().rev().position(|&c| c == '\n') {
            (self.is_dedented, self.indent) = (indent < self.indent, indent);
        }
        let layout = match atom.joint {
            _ if matches!(atom.kind, Kind::Symbol('(' | ')' | '[' | ']' | '{' | '}')) => 0.0,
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

    fn leads_to_word(&self, at: usize) -> bool {
        self.atoms
            .get(at + 1)
            .is_some_and(|next| next.joint == Joint::Space && !matches!(next.kind, Kind::Symbol(_)))
    }
}
