//! Whether the model would have said a text, from the scores of its tokens.

use std::ops::Range;

use super::detect::{Defect, Shape, heaviest};

/// A healthy greedy device may pick a token this far below the reference's best.
pub const NEAR_TIE: f32 = 0.4;
pub const USUAL_TEMPERATURE: f32 = 0.7;
/// Below this, a device's rounding matters more than its sampling.
pub const LOWEST_TEMPERATURE: f32 = 0.4;
/// Sampled text is tested against sampling at this multiple of its temperature.
pub const HOTTER: f32 = 1.5;
/// One token counts for at most this much, so that no single one condemns a text.
const CAP: f32 = 4.0;
/// In nats of `luck`: enough for one vote among outputs, and enough by itself.
const GREEDY_VOTE: f32 = 6.0;
const GREEDY_PROOF: f32 = 12.0;
/// A log-likelihood ratio, which sampling reaches from a given token once in a million.
const TOO_HOT: f32 = 14.0;
const TOO_MUCH_REGRET: f32 = 5.0;
/// A text that includes its prompt is the model's own for at least this many last tokens.
const TAIL: usize = 10;

#[derive(Clone, Copy, Debug, Default)]
pub struct Token {
    /// In characters.
    pub start: usize,
    /// How far its logit is below the best.
    pub regret: f32,
    /// The best token spells the same text, split elsewhere.
    pub is_resplit: bool,
    /// The best token is white space.
    pub is_blank: bool,
    pub surprise: f32,
    /// Minus the log of the chance that usual sampling gives a near-tie here.
    pub luck: f32,
    /// The log of how much likelier it is under hotter sampling than under usual sampling.
    pub heat_over_usual: f32,
    /// The same, against the declared temperature, or else 1.
    pub heat: f32,
}

#[derive(Clone, Debug, Default)]
pub struct Scores {
    pub tokens: Vec<Token>,
    pub has_prompt: bool,
    pub is_cut: bool,
    /// The text's tokens before the first that was scored.
    pub skipped: usize,
    pub prompt_len: usize,
}

/// The loosest way in which a file's outputs may have been picked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Decoding {
    Greedy,
    /// Some are greedy, and the rest are allowed the usual temperature.
    Mixed,
    Sampled,
}

impl Decoding {
    pub fn infer<'a>(declared: Option<f32>, outputs: impl Iterator<Item = &'a Scores>) -> Self {
        let telling: Vec<_> =
            outputs.filter(|scores| scores.luck(0..scores.tokens.len()) >= GREEDY_VOTE).collect();
        let greedy = telling.iter().filter(|scores| scores.is_surely_greedy()).count();
        match declared {
            Some(0.0) => Self::Greedy,
            None if 2 * greedy > telling.len() => Self::Greedy,
            None if greedy > 0 && 8 * greedy >= telling.len() => Self::Mixed,
            _ => Self::Sampled,
        }
    }
}

impl Scores {
    /// The step of the token that holds a character.
    pub fn step_at(&self, character: usize) -> usize {
        let begun = self.tokens.partition_point(|token| token.start <= character);
        if begun == 0 { 0 } else { self.skipped + begun - 1 }
    }

    /// Whether this token is evidence. A token next to a different tokenisation is not, nor is the
    /// last, which may be cut.
    fn is_telling(&self, at: usize) -> bool {
        let is_resplit =
            self.tokens[at.saturating_sub(1)..=at].iter().any(|token| token.is_resplit);
        !is_resplit && at + 1 < self.tokens.len()
    }

    fn objects(&self, at: usize) -> bool {
        self.is_telling(at) && self.tokens[at].regret > NEAR_TIE
    }

    fn luck(&self, stretch: Range<usize>) -> f32 {
        stretch.filter(|&at| self.is_telling(at)).map(|at| self.tokens[at].luck).sum()
    }

    /// Where the run of near-ties that ends the text begins.
    fn greedy_tail(&self) -> usize {
        (0..self.tokens.len()).rfind(|&at| self.objects(at)).map_or(0, |last| last + 1)
    }

    pub fn is_surely_greedy(&self) -> bool {
        self.luck(self.greedy_tail()..self.tokens.len()) >= GREEDY_VOTE
    }

    /// The end of the first stretch that sampling cannot have given.
    fn proven_greedy_until(&self) -> Option<usize> {
        let mut start = 0;
        (0..self.tokens.len())
            .filter(|&at| self.objects(at))
            .find(|&end| self.luck(std::mem::replace(&mut start, end + 1)..end) >= GREEDY_PROOF)
    }

    /// The stretch that the model would not have written.
    pub fn departure(&self, decoding: Decoding) -> Option<Defect> {
        let count = self.tokens.len();
        let regret = |allowed: f32| move |token: &Token| token.regret.min(CAP) - allowed;
        // Without the prompt, the start may be the prompt itself, or may depend on one.
        let may_be_prompt = !self.has_prompt && count - self.greedy_tail() >= TAIL;
        let from = if self.has_prompt { 0 } else { count / 2 };
        let after_proof = self.proven_greedy_until().filter(|_| !may_be_prompt);
        let stretch = match decoding {
            Decoding::Greedy if self.has_prompt => self.excess(0, TOO_MUCH_REGRET, regret(0.2)),
            Decoding::Greedy if !may_be_prompt => self.excess(from, TOO_MUCH_REGRET, regret(0.6)),
            Decoding::Mixed if !may_be_prompt => {
                self.excess(from, TOO_HOT, |token| token.heat_over_usual)
            }
            _ if may_be_prompt => None,
            _ => self.excess(from, TOO_HOT, |token| token.heat),
        };
        let stretch =
            stretch.or_else(|| self.excess(after_proof?, 2.0 * TOO_MUCH_REGRET, regret(0.5)))?;
        let objections = stretch.clone().filter(|&at| self.objects(at)).count();
        let end = self.tokens.get(stretch.end).unwrap_or(&self.tokens[count - 1]).start;
        let detail = format!(
            "the model would not have picked {objections} of these {} tokens",
            stretch.len()
        );
        Some(Defect::new(Shape::Unlikely, self.tokens[stretch.start].start..end, detail))
    }

    /// If some stretch from `from` on weighs `limit`, the heaviest one that overlaps it.
    fn excess(
        &self,
        from: usize,
        limit: f32,
        weight: impl Fn(&Token) -> f32,
    ) -> Option<Range<usize>> {
        let weights = |stretch: Range<usize>| {
            stretch
                .map(|at| if self.is_telling(at) { weight(&self.tokens[at]).min(CAP) } else { 0.0 })
        };
        let (stretch, total) = heaviest(weights(from..self.tokens.len()));
        let stretch = from + stretch.start..from + stretch.end;
        let (whole, _) = heaviest(weights(0..stretch.end));
        (total >= limit).then_some(if whole.end == stretch.end { whole } else { stretch })
    }

    /// Whether a departure is far past what any fluent text costs.
    pub fn is_salad(&self, departure: &Defect) -> bool {
        const SALAD_SURPRISE: f32 = 7.0;
        let inside = self.tokens.iter().filter(|token| departure.span.contains(&token.start));
        inside.map(|token| token.surprise - SALAD_SURPRISE).sum::<f32>() > 2.0 * SALAD_SURPRISE
    }

    /// Any model continues a loop that has gone round a few times, so a loop is natural only if
    /// the model also enters it.
    pub fn is_natural(&self, defect: &Defect, decoding: Decoding) -> bool {
        /// Characters in a unit that is more a phrase than a sentence.
        const SHORT_UNIT: usize = 20;
        let period = defect.period.unwrap_or(0);
        let is_short = period <= SHORT_UNIT;
        let first = self.step_at(defect.span.start);
        let second = self.step_at(defect.span.start + period).saturating_sub(self.skipped);
        let inside =
            self.tokens.iter().skip(second).take_while(|token| token.start < defect.span.end);
        // The token in which the loop ends may be cut short.
        let count = inside.clone().count().saturating_sub(1);
        let regrets = inside.take(count).filter(|token| !(token.is_resplit && token.is_blank));
        let (tie, allowed) = match (decoding, self.has_prompt) {
            // In a long loop, a healthy device's near-ties would add up.
            (Decoding::Greedy, true) => (NEAR_TIE, 1.5),
            _ if is_short => (0.0, 3.0),
            _ => (0.0, 6.0),
        };
        let regret: f32 = regrets.map(|token| (token.regret - tie).max(0.0)).sum();
        let has_lead_in = self.has_prompt || !is_short || first >= 3;
        matches!(defect.shape, Shape::Loop | Shape::Flood | Shape::Stutter)
            && count >= 2
            && has_lead_in
            && regret <= allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One character a token.
    fn scores(has_prompt: bool, stretches: &[(usize, f32)]) -> Scores {
        let regrets = stretches.iter().flat_map(|&(count, regret)| vec![regret; count]);
        let token =
            |(start, regret)| Token { start, regret, luck: 0.5, heat: -0.1, ..Token::default() };
        Scores { tokens: regrets.enumerate().map(token).collect(), has_prompt, ..Scores::default() }
    }

    fn onset(scores: &Scores, decoding: Decoding) -> Option<usize> {
        scores.departure(decoding).map(|defect| defect.span.start)
    }

    #[test]
    fn a_file_is_greedy_if_most_of_its_outputs_are() {
        let (greedy, other) = (scores(true, &[(30, 0.0)]), scores(true, &[(30, 1.5)]));
        let infer = |outputs: &[&Scores]| Decoding::infer(None, outputs.iter().copied());
        assert_eq!(infer(&[&greedy, &greedy, &other]), Decoding::Greedy);
        assert_eq!(infer(&[&greedy, &other, &other]), Decoding::Mixed);
        assert_eq!(infer(&[&other]), Decoding::Sampled);
        assert_eq!(Decoding::infer(Some(0.0), [&other].into_iter()), Decoding::Greedy);
    }

    #[test]
    fn greedy_text_departs_where_regret_begins_and_not_at_one_token() {
        assert_eq!(onset(&scores(true, &[(8, 0.0), (9, 1.5)]), Decoding::Greedy), Some(8));
        assert_eq!(onset(&scores(true, &[(8, 0.0), (1, 9.0), (9, 0.0)]), Decoding::Greedy), None);
    }

    #[test]
    fn a_prompt_inside_the_text_is_not_held_against_it() {
        assert_eq!(onset(&scores(false, &[(60, 2.0), (12, 0.0)]), Decoding::Greedy), None);
        assert_eq!(
            onset(&scores(false, &[(4, 2.0), (20, 0.0), (20, 2.0)]), Decoding::Greedy),
            Some(24)
        );
    }

    #[test]
    fn a_long_greedy_start_shows_that_a_lone_text_was_not_sampled() {
        assert_eq!(onset(&scores(true, &[(30, 0.0), (20, 1.5)]), Decoding::Sampled), Some(30));
        assert_eq!(onset(&scores(true, &[(10, 0.0), (20, 1.5)]), Decoding::Sampled), None);
    }

    #[test]
    fn a_loop_is_natural_only_if_the_model_enters_it() {
        let looped = Defect { period: Some(2), ..Defect::new(Shape::Loop, 10..40, "") };
        assert!(scores(true, &[(40, 0.0)]).is_natural(&looped, Decoding::Sampled));
        assert!(
            !scores(true, &[(12, 0.0), (2, 3.0), (26, 0.0)]).is_natural(&looped, Decoding::Sampled)
        );
    }
}
