//! Finds degeneration in one text, with no model.

mod atoms;
mod defect;
mod encoding;
mod loops;
mod salad;
mod special;
mod stutter;
#[cfg(test)]
mod tests;
mod words;

pub use defect::{Defect, Shape, heaviest};
use defect::{is_invisible, quoted};

/// Every defect, the one that best describes the text first.
pub fn defects(text: &str) -> Vec<Defect> {
    let mut chars: Vec<char> = text.chars().collect();
    let mut found = Vec::from_iter(special::take_out(&mut chars));
    if chars.iter().all(|&c| is_invisible(c)) {
        let detail = if text.trim().is_empty() { "no text" } else { "only special tokens" };
        return vec![found.pop().unwrap_or(Defect::new(Shape::Empty, 0..chars.len(), detail))];
    }
    found.extend(encoding::find(&chars));
    spell_out_line_breaks(&mut chars);
    let (loops, echoes) = loops::find(&chars);
    // What a loop repeats is evidence of salad only once.
    for defect in &loops {
        chars[defect.span.start + defect.period.unwrap_or(0)..defect.span.end].fill(defect::GAP);
    }
    found.extend(loops);
    let atoms = atoms::split(&chars);
    found.extend(stutter::find(&chars, &atoms));
    // Weak signs must not rename a defect that is plain by itself.
    let echoes = if found.is_empty() { &echoes[..] } else { &[] };
    found.extend(salad::find(&chars, &atoms, echoes));
    found.sort_by_key(|defect| (defect.shape > Shape::BrokenEncoding, defect.span.start));
    found
}

/// A log that keeps each output on one line writes its line breaks as `\n`.
fn spell_out_line_breaks(chars: &mut [char]) {
    if chars.contains(&'\n') {
        return;
    }
    for at in 1..chars.len() {
        if chars[at - 1] == '\\' && chars[at] == 'n' {
            (chars[at - 1], chars[at]) = (defect::GAP, '\n');
        }
    }
}
