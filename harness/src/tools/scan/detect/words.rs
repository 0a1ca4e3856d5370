//! The little that `scan` knows of languages: the small words that hold sentences together.

use std::collections::HashMap;
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Article,
    /// One that needs an object.
    Preposition,
    Conjunction,
    /// A finite form of "be".
    Copula,
    /// Any other small word of English.
    English,
    /// A small word of another language in Latin letters, or a keyword of code.
    Foreign,
}

const CLASSES: [(Class, &str); 6] = [
    (
        Class::Foreign,
        "der die das und ist nicht ein eine einen dem den des mit von zu im auf für sich es sie ich wir auch wird \
         le la les un une et est de du en que qui pas pour dans sur au aux ce il elle je vous nous ne se \
         el los las y del por con una para su al lo como más o os um uma não com da dos na em ao é \
         di che per non della è gli si ma sono e het een van op te dat niet zijn voor met je \
         och att det som på är av för med har og er til af ikke jeg ja ei että oli se hän \
         i w z nie się jest że od po za ako je sa v s k u ve bir bu için ile az egy és hogy nem \
         și în cu pe la yang dan ini itu dengan untuk tidak ng ang mga ya wa kwa ni và của là có không \
         kaj estas ir yra un ar agus yn eta ad cum sed ut \
         def return import class const let var int void fn pub self else end select",
    ),
    (
        Class::English,
        "i you he she it we they me him her us them my his its our this that these those there here \
         who what which when where why how not no so if as than then because while all some any each \
         more most be been being am has have had do does did will would can could may might must should \
         to in on at by for about up out over after before between through also very just only \
         it's don't i'm can't that's you're doesn't didn't",
    ),
    (Class::Copula, "is are was were"),
    (Class::Conjunction, "and or but"),
    (Class::Preposition, "of with from into"),
    (Class::Article, "the a an their your"),
];

const ENGLISH_ENDINGS: &str = "ing ed tion sion ly ness ment ous ity ble ful ive ism ist ance ence \
    ize ise ate ure age ary ory ial ical ic ship less ght ch sh th ck ll ss ow ew ay ey ry ty ts ds ns ms \
    rs ls ps gs ks ws ys ies ces ges ses tes ves ner ter der ler per wer ce ge ve ct pt";
const ENGLISH_CLUSTERS: [&str; 7] = ["wh", "ough", "igh", "ph", "ea", "oo", "th"];

static SMALL_WORDS: LazyLock<HashMap<&str, Class>> = LazyLock::new(|| {
    CLASSES
        .iter()
        .flat_map(|&(class, words)| words.split_whitespace().map(move |word| (word, class)))
        .collect()
});

/// `word` is in lower case.
pub fn class(word: &str) -> Option<Class> {
    SMALL_WORDS.get(word).copied()
}

/// Whether English has no use for this word twice in a row.
pub fn never_doubles(word: &str) -> bool {
    let class = class(&word.to_lowercase());
    class.is_some_and(|class| !matches!(class, Class::English | Class::Foreign))
        || matches!(word, "to" | "in")
}

/// The tail of an English word, which is a token but no word.
pub fn is_bare_ending(word: &str) -> bool {
    const ENDINGS: &str = "ing ings ed ers ors ies ied ously ly ally ically ation ations tion tions \
        ment ments ness ity ities ive ives ous ible ance ence ical ial ized izing ization ures ated \
        ating ates ful ism ists ary ory ency";
    ENDINGS.split_whitespace().any(|ending| ending == word)
}

/// Small words that English all but never sets in this order, beyond what their classes forbid.
pub fn never_follows(previous: &str, word: &str) -> bool {
    let is_subject = matches!(word, "they" | "we" | "he" | "she");
    let is_verb = class(word) == Some(Class::Copula) || matches!(word, "has" | "does");
    match previous {
        "the" | "their" | "your" | "our" | "its" | "my" => {
            is_subject || matches!(word, "you" | "this" | "these" | "has" | "would")
        }
        "be" | "been" | "can" | "could" | "would" | "should" | "must" => is_verb,
        "they" | "we" | "i" => matches!(word, "the" | "of" | "is" | "with" | "from") || is_subject,
        "of" | "with" | "from" | "into" => is_subject,
        _ => false,
    }
}

/// As in "thethe", "ofand" and "classesclasses".
pub fn is_run_together(word: &str) -> bool {
    const PARTS: [&str; 5] = ["the", "and", "of", "that", "this"];
    let (first, second) = word.as_bytes().split_at(word.len() / 2);
    if word.len() >= 10 && first == second {
        return true;
    }
    let mut rests = PARTS.iter().filter_map(|first| word.strip_prefix(first));
    rests.any(|rest| PARTS.iter().any(|second| rest.starts_with(second)))
}

/// Whether it is spelled as English words are, and few others.
pub fn looks_english(word: &str) -> bool {
    word.len() >= 4
        && word.is_ascii()
        && (ENGLISH_ENDINGS.split_whitespace().any(|ending| word.ends_with(ending))
            || ENGLISH_CLUSTERS.iter().any(|cluster| word.contains(cluster)))
}
