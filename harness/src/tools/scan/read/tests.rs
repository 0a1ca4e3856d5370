use proptest::prelude::*;

use super::*;

const A: &str = "The ferry leaves the harbour at noon, and it's back by six.";
const B: &str = "Bees gather nectar from from from from from from";
const C: &str = "Copper and tin make bronze when they are melted together.";

fn texts(contents: &str) -> Vec<Text> {
    read(&contents.replace("<A>", A).replace("<B>", B).replace("<C>", C), None).unwrap().texts
}

#[track_caller]
fn assert_reads(contents: &str, expected: &[&str]) {
    let found = texts(contents);
    assert_eq!(
        found.iter().map(|text| text.text.trim()).collect::<Vec<_>>(),
        expected,
        "{contents}"
    );
}

/// Each sample in the file holds A, B and C, in slots 0, 1 and 2.
#[test]
fn every_form_gives_the_same_outputs_in_the_same_slots() {
    let mut wrong = Vec::new();
    for sample in include_str!("forms.txt").split("\n%\n") {
        let found = texts(&sample.replace("<ESC>", "\x1b"));
        let slotted = found.iter().enumerate().map(|(index, text)| {
            (text.slot.unwrap_or(index), text.text.split_whitespace().collect::<Vec<_>>().join(" "))
        });
        if !slotted.eq([A, B, C].map(str::to_owned).into_iter().enumerate()) {
            wrong.push(format!("{sample}\n{found:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}

#[test]
fn a_printed_record_under_a_heading_gives_its_output_and_its_prompt() {
    let record = |n, output| {
        format!("Request {n} Results:\n{{'prompt': '<B>',\n 'response': '{output}'}}\n\n")
    };
    let found = texts(&(record(1, "<C>") + &record(2, "")));
    assert!(found.iter().all(|it| it.slot.is_none()));
    let found: Vec<_> = found.iter().map(|it| (&*it.text, it.prompt.as_deref())).collect();
    assert_eq!(found, [(C, Some(B)), ("", Some(B))]);
}

#[test]
fn a_label_may_have_any_kind_of_space() {
    for form in [
        "Prompt: 'Why?', Generated text: '<X>'",
        "Generated text: <X>",
        "10:00:00 INFO Output 7: <X>",
    ] {
        for space in ["\u{a0}", "\u{202f}", "\u{3000}"] {
            let line = |form: &str, text| form.replace("<X>", text);
            let lines =
                [line(form, "<C>"), line(&form.replace(' ', space), "<B>"), line(form, "<C>")];
            assert_reads(&lines.join("\n"), &[C, B, C]);
        }
    }
}

#[test]
fn what_is_part_of_no_output_is_kept_apart() {
    for (contents, expected) in [
        (
            "Prompt: 'a', Output: 'b'\nPrompt: 'c', Sortie: 'd'\nPrompt: 'e', Output: 'f'",
            (2, ", Sortie: 'd'"),
        ),
        ("Generated text: 'a'\nTexte: 'b'\nGenerated text: 'c'", (2, "Texte: 'b'")),
        ("Prompt: a\nOutput 0: b\nPrompt: c, Sortie: d", (3, "c, Sortie: d")),
        ("first\nPrompt: a\nand b\nOutput 0: c\nand d", (1, "first")),
        ("['one two three four', 'five six seven eight']\nnine", (2, "nine")),
    ] {
        let unplaced = read(contents, None).unwrap().unplaced;
        assert!(unplaced.iter().map(|it| (it.line, &*it.text)).eq([expected]), "{unplaced:?}");
    }
}

#[test]
fn a_log_names_slots_and_prompts_and_an_output_may_hold_labels() {
    let log = "12:00:01 | INFO | demo:run:9 - \n==REPEAT BATCH 0\n==USER 30 - PROMPT\nWhy? \n\
        ==USER 30 - OUTPUT\n<A>\n\nOutput: 5\nUser: thanks\n\n12:00:02 | INFO | demo:run:9 - \n\
        ==USER 31 - PROMPT\nHow? \n==USER 31 - OUTPUT\n\n\n12:00:03 | INFO | demo:run:12 - Done";
    let text = |text: String, prompt: &str, slot, line| Text {
        text,
        prompt: Some(prompt.into()),
        slot: Some(slot),
        line,
    };
    let first = text(format!("{A}\n\nOutput: 5\nUser: thanks"), "Why?", 30, 5);
    assert_eq!(texts(log), [first, text(String::new(), "How?", 31, 14)]);
}

#[test]
fn empty_outputs_are_counted() {
    for contents in [
        r#"["<A>", "", "<C>"]"#,
        r#"["<A>", None, "<C>"]"#,
        "{\"text\": \"<A>\"}\n{\"text\": null}\n{\"text\": \"<C>\"}",
        "Output 0: <A>\nOutput 1:\nOutput 2: <C>",
    ] {
        assert_reads(contents, &[A, "", C]);
    }
    assert_reads(" \n\n", &[""]);
    assert_eq!(read("a\n\nb", Some(Split::Lines)).unwrap().texts.len(), 3);
}

#[test]
fn a_list_may_be_cut_at_either_end_or_wrapped_anywhere() {
    assert_reads(r#"["<A>", 'Bees gather nec"#, &[A, "Bees gather nec"]);
    assert_reads(r#"by six.', '<B>', '<C>']"#, &["by six.", B, C]);
    let list: Vec<char> = format!("outputs {:?}", [A, B, C, A]).chars().collect();
    for width in 40..100 {
        let lines: Vec<String> = list.chunks(width).map(String::from_iter).collect();
        assert_reads(&lines.join("\n"), &[A, B, C, A]);
    }
}

#[test]
fn escapes_are_decoded() {
    assert_reads(
        r#"['a\nb\x21 \u00e9 \ud83d\ude42 \U0001F642 \'', b'\xc3\xa9']"#,
        &["a\nb! é 🙂 🙂 '", "é"],
    );
}

#[test]
fn one_output_over_many_lines_stays_whole() {
    let code = "def fruit():\n    names = [\"a ripe red apple\", \"a pear from the old tree\"]\n    for name in names:\n        print(name, \"is in the basket on the kitchen table\")";
    let table = "| a | b |\n|---|---|\n| 1 | 2 |";
    let looped = format!("{A}\n{}Copper and", format!("{C}\n").repeat(6));
    for text in [code, table, &looped] {
        assert_reads(text, &[text]);
    }
}

#[test]
fn an_output_that_looks_like_a_frame_does_not_swallow_the_rest() {
    for odd in ["gravel tempting lantern [\" marsh", "Answer: five", "\"Where?\" she asked."] {
        assert_reads(&format!("{odd}\n<B>\n<C>"), &[odd, B, C]);
    }
    for odd in ["[\"a b c d\", \"e f g h\"]", "\"Hello,\" she said", "========"] {
        assert_reads(&format!("==USER 0 - OUTPUT\n{odd}\n==USER 1 - OUTPUT\n<C>"), &[odd, C]);
    }
}

#[test]
fn a_last_prompt_with_no_output_is_left_out() {
    assert_reads("Prompt: Ferry?\nOutput: <A>\nPrompt: <B>", &[A]);
}

#[test]
fn one_prompt_in_every_slot_is_not_a_loop() {
    assert_reads(&"<A>\n".repeat(8), &[A; 8]);
}

#[test]
fn a_call_of_a_tool_is_not_an_empty_output() {
    assert_reads(
        r#"{"choices": [{"message": {"content": null, "tool_calls": [{"id": "a"}]}}]}"#,
        &[],
    );
}

#[test]
fn deep_nesting_is_refused() {
    let error = read(&format!("{}'a'", "[".repeat(100_000)), None).err().unwrap();
    assert!(error.to_string().contains("nested past the limit"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_text_survives_json(outputs in prop::collection::vec(r#"[a-c'",:\]\\ \né🙂]{0,12}"#, 1..4)) {
        let records: Vec<String> = outputs.iter().map(|text| serde_json::json!({"text": text}).to_string()).collect();
        for contents in [records.join("\n"), serde_json::to_string_pretty(&outputs).unwrap(), serde_json::to_string(&outputs).unwrap()] {
            let found: Vec<String> = read(&contents, None).unwrap().texts.into_iter().map(|text| text.text).collect();
            prop_assert_eq!(&found, &outputs);
        }
    }
}
