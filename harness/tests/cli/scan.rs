use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::bench::Bench;

const GOOD: &str = "The café by the harbour opens at noon.";
const LOOP: &str = "It closes at at at at at at at at";

#[test]
fn a_flagged_row_has_the_fields_of_every_report() {
    let bench = Bench::new("llama");
    bench.write(
        "a.jsonl",
        [GOOD, "", LOOP].map(|text| json!({"text": text}).to_string()).join("\n"),
    );
    let report = bench.run("scan a.jsonl --json").expect(1).json();
    assert_eq!((&report["schema"], &report["verdict"]), (&json!(1), &json!("fail")));
    let row = |finding: usize| {
        let row = &report["findings"][finding]["rows"][0];
        json!(
            ["batch", "slot", "step", "position", "symptom", "line", "onset_char"]
                .map(|key| &row[key])
        )
    };
    assert_eq!(row(0), json!([3, 2, 2, 2, "repetition", 3, 10]));
    assert_eq!(row(1), json!([3, 1, 0, 0, "empty", 2, 0]));
}

#[test]
fn a_file_gives_the_same_answer_however_it_was_saved() {
    let bench = Bench::new("llama");
    let text = format!("{GOOD}\r\n{LOOP}\r\n\r\n");
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = text.chars().map(|c| c as u8).collect();
    for bytes in [format!("\u{feff}{text}").into_bytes(), utf16, windows] {
        bench.write("OUT.TXT", bytes);
        assert_eq!(bench.run("scan OUT.TXT --json").expect(1).flagged(["slot"]), [[1]].into());
    }
}

#[test]
fn a_line_with_an_odd_label_is_scanned_or_reported() {
    let bench = Bench::new("llama");
    let scan = |label: &str, text: &str| {
        let line = |label, text| format!("Prompt: 'When?', {label}: '{text}'\n");
        let usual = line("Generated text", GOOD);
        bench.write("log", format!("{usual}{}{usual}", line(label, text)));
        bench.run("scan log --json")
    };
    assert_eq!(scan("Generated\u{a0}text", LOOP).expect(1).flagged(["slot"]), [[1]].into());
    for (text, code) in [(LOOP, 4), (GOOD, 0)] {
        let report = scan("Erzeugt", text).expect(code).json();
        assert!(report["not_checked"][0].as_str().unwrap().starts_with("line 2 of log"));
    }
}

#[test]
fn standard_input_is_read_and_its_text_cannot_act_on_the_terminal() {
    let bench = Bench::new("llama");
    let mut command = bench.command("scan -");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let text = json!([format!("\u{1b}[2J{LOOP}")]).to_string();
    child.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let screen = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(screen.contains("A loop in slot 0 of standard input") && !screen.contains('\u{1b}'));
}

#[test]
fn a_file_without_outputs_is_refused_with_the_cause() {
    let bench = Bench::new("llama");
    let cases: [(&[u8], &str); 4] = [
        (b"", "is empty"),
        (b"[]", "no outputs"),
        (br#"{"error": {"message": "the server has no such model"}}"#, "no outputs"),
        (b"\x1f\x8b\x08\0", "binary data"),
    ];
    for (contents, cause) in cases {
        bench.write("a", contents);
        assert!(bench.run("scan a").expect(2).stderr.contains(cause), "{cause}");
    }
}
