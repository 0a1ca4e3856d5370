use super::*;

const HEALTHY: &str = include_str!("healthy.txt");
const START: &str = "The ferry leaves the harbour at noon and ";

fn found(text: &str) -> Option<(Shape, usize)> {
    defects(text).first().map(|defect| (defect.shape, defect.span.start))
}

#[test]
fn unusual_but_healthy_text_passes() {
    for text in HEALTHY.split("\n%\n") {
        assert_eq!(defects(text), [], "{text}");
    }
}

#[test]
fn a_loop_is_found_where_it_begins() {
    let sentence = "It calls at two islands on the way. ";
    for (unit, copies, shape) in [
        ("a ", 4, Shape::Loop),
        ("stops ", 6, Shape::Loop),
        ("up/down", 8, Shape::Loop),
        ("然后", 8, Shape::Loop),
        ("1, ", 30, Shape::Loop),
        (sentence, 5, Shape::Loop),
        ("!", 12, Shape::Flood),
        ("G", 20, Shape::Flood),
        ("0", 40, Shape::Flood),
        ("<unused7>", 8, Shape::SpecialTokens),
        ("<pad>", 8, Shape::SpecialTokens),
        ("<|endoftext|>", 8, Shape::SpecialTokens),
    ] {
        let text = format!("{START}{}", unit.repeat(copies));
        assert_eq!(found(&text), Some((shape, START.len())), "{text}");
    }
    assert_eq!(found(&format!("{START}{}", sentence.repeat(4))), None);
    assert_eq!(found(&format!("They are:\n{}", ":".repeat(40))), Some((Shape::Flood, 8)));
    assert_eq!(found(&format!("Done.{}", "\n".repeat(30))), Some((Shape::Flood, 5)));
}

#[test]
fn a_loop_that_the_text_recovers_from_is_found() {
    let text = format!("{START}{}returns at six.", "then ".repeat(12));
    assert_eq!(found(&text), Some((Shape::Loop, START.len())));
}

#[test]
fn padding_is_no_flood() {
    for padded in [
        format!("{}<s> It leaves at noon.", "</s>".repeat(20)),
        format!("It leaves at noon.{}", "<|endoftext|>".repeat(20)),
        format!("At noon<|im_end|>{}", "<pad>".repeat(20)),
    ] {
        assert_eq!(found(&padded), None, "{padded}");
    }
}

#[test]
fn inexact_repetition_is_found() {
    for text in [
        "The the ferry ferry leaves leaves the the harbour harbour at at noon noon",
        "go go go now now go now now go go go now go now now now go go",
        "渡轮渡轮中午中午离开离开港口港口然后然后返回返回",
    ] {
        assert_eq!(found(text), Some((Shape::Stutter, 0)), "{text}");
    }
}

#[test]
fn salad_is_found_after_the_good_start() {
    for salad in [
        "velvet 港 tractorView одна spoon 했다 ){ margin ταξί lemon_id 因此 rusty نور plank",
        "wrench softly parliament hinges bleeding marsh obtains lately welded pastry verdict \
         towing freshness cabinets rusted nightly scaling",
        "the of and the the a of, the. is the and of with the to the, and and the of",
        "ously they the harbour and,ferry be is ations\n,noon the we ized sails",
        ";,.,,e,,.;,r,,,.,-,,.,on,,;.,,.,t,,.,;,,",
    ] {
        let (shape, onset) = found(&format!("{START}{salad}")).expect(salad);
        assert!(shape == Shape::Salad && onset.abs_diff(START.len()) < 20, "{salad}: {onset}");
    }
}

#[test]
fn weak_signs_add_up() {
    for weak in ["I I I I I I I go ashore", "the deck) sailinga 3m! late", "ㅋㅋㅋㅋ OK ㅋㅋㅋ"]
    {
        assert_eq!(found(&format!("{START}{weak}")), None, "{weak}");
    }
    for text in [
        "the deck) sailinga 3m! I I I I I I I hear gulls cryharbourharbourharbours.",
        "ously re 的的的的 ing th 了了了",
        "un ation ыыыы ed s ккк",
    ] {
        assert_eq!(found(&format!("{START}{text}")).map(|it| it.0), Some(Shape::Salad), "{text}");
    }
}

#[test]
fn a_short_text_is_salad_if_it_is_odd_throughout() {
    for text in [
        "harbourGrid)ven Integer the ofClickque sails...",
        "[sweep] t=1.4: ferri90417 lamps;\" mooredDEPTH Mill",
    ] {
        assert_eq!(found(text).map(|it| it.0), Some(Shape::Salad), "{text}");
    }
}

#[test]
fn lost_spaces_and_stray_brackets_are_salad() {
    let prose = "The ferry leaves the harbour at noon, and calls at two islands on the way.";
    for text in [
        &prose.replace(' ', ""),
        "Паромотправляетсяизгаванивполдень,заходяподорогенадваострова.",
        "def total(xs):\n    return sum(xs)]) }\n    ) ]\n  }) ) ]] ;}\n )\n ]",
        "def first(xs):\n    return xs[0]\n((\n[[\n{(\n([\n{{\n[(",
    ] {
        assert_eq!(found(text).map(|it| it.0), Some(Shape::Salad), "{text}");
    }
}

#[test]
fn salad_that_also_repeats_is_salad() {
    let text = format!("{}мост 窓 quota했다 ταξ nine ぬ نور rnd 因此 луг", "vy ".repeat(20));
    assert_eq!(found(&text).unwrap().0, Shape::Salad);
}

#[test]
fn broken_encodings_are_found_but_a_cut_last_character_is_not() {
    for broken in ["\u{fffd}\u{fffd} sails", "Ã©tÃ© sails", "\0\0\0", "▁sails▁on▁to▁sea"]
    {
        assert_eq!(found(&format!("{START}{broken}")), Some((Shape::BrokenEncoding, START.len())));
    }
    assert_eq!(found("渡轮中午离开\u{fffd}"), None);
}

#[test]
fn nothing_visible_is_empty() {
    for text in ["", " \n\t", "</s>", "<s> <|im_end|>\n"] {
        assert_eq!(found(text), Some((Shape::Empty, 0)), "{text:?}");
    }
}
