use rand::{Rng, SeedableRng};
use serde_json::Value;

use super::*;
use crate::data::{Measured, Pieces, Report, Verdict};

const HOSTILE: &str = "</script><script>x()</script> ]]> ``` | \x1b[2J \u{202e} \u{ffff} @all";

fn samples() -> [(&'static str, Report); 4] {
    [
        ("pass", samples::passing()),
        ("fail", samples::failing()),
        ("known", samples::known()),
        ("error", samples::broken()),
    ]
}

fn as_html(report: &Report, rows: &[Measured], pieces: &Pieces) -> String {
    html::render(report, &setup::read(report, None), false, rows, pieces)
}

fn as_markdown(report: &Report) -> String {
    markdown::render(report, markdown::COMMENT_BYTES)
}

fn as_junit(report: &Report) -> quick_junit::Report {
    quick_junit::Report::deserialize_from_str(&junit::render(&[("run", Some(report))])).unwrap()
}

/// Every free-text field holds [`HOSTILE`].
fn hostile() -> Report {
    fn poison(value: &mut Value) {
        const FIXED: [&str; 5] = ["verdict", "kind", "dtype", "symptom", "pass"];
        match value {
            Value::String(text) => *text = format!("{HOSTILE}\n# {HOSTILE}"),
            Value::Array(items) => items.iter_mut().for_each(poison),
            Value::Object(fields) => (fields.iter_mut())
                .filter(|(name, _)| !FIXED.contains(&name.as_str()))
                .for_each(|(_, field)| poison(field)),
            _ => {}
        }
    }
    let mut report = samples::failing();
    report.findings.extend(samples::known().findings);
    report.notes = samples::known().notes;
    report.errors.push(samples::error(Some(4), "crash"));
    let mut value = serde_json::to_value(report).unwrap();
    poison(&mut value);
    serde_json::from_value(value).unwrap()
}

#[test]
fn the_terminal_report_reads_as_it_did() {
    for (name, report) in samples() {
        insta::assert_snapshot!(format!("terminal-{name}"), terminal::render(&report, 80, false));
    }
}

#[test]
fn the_markdown_report_reads_as_it_did() {
    for (name, report) in samples() {
        insta::assert_snapshot!(format!("markdown-{name}"), as_markdown(&report));
    }
}

#[test]
fn junit_keeps_failures_errors_and_known_failures_apart() {
    let counts = |report: &Report| {
        let xml = as_junit(report);
        [xml.tests, xml.failures, xml.errors, xml.skipped]
    };
    let expected = [[2, 0, 0, 0], [2, 1, 0, 0], [2, 0, 0, 1], [2, 0, 1, 0]];
    assert_eq!(samples().map(|(_, report)| counts(&report)), expected);
    assert_eq!(counts(&hostile()), [4, 1, 1, 1]);

    let mut report = samples::passing();
    report.verdict = Verdict::Inconclusive;
    assert_eq!(counts(&report), [3, 0, 1, 0]);
    (report.verdict, report.batches) = (Verdict::Error, Vec::new());
    report.errors.push(samples::error(None, "missing"));
    assert_eq!(counts(&report), [1, 0, 1, 0]);
}

#[test]
fn a_note_shows_in_every_format() {
    let report = samples::known();
    let (html, xml) =
        (as_html(&report, &[], &Pieces::new()), junit::render(&[("", Some(&report))]));
    for text in [html, xml, as_markdown(&report), terminal::render(&report, 100, false)] {
        assert!(text.contains("now passes") && text.contains("Reported to the vendor"), "{text}");
    }
}

#[test]
fn hostile_text_stays_text_in_every_format() {
    let report = hostile();
    let rows = [samples::row(0, 2, || 0)];
    let html = as_html(&report, &rows, &Pieces::from([(0, HOSTILE.into())]));
    let markdown = as_markdown(&report);
    let xml = junit::render(&[(HOSTILE, Some(&report))]);
    for text in [&html, &markdown, &xml, &terminal::render(&report, 100, false)] {
        assert!(!text.contains(['\x1b', '\u{202e}']) && text.contains("\\u{1b}"), "{text}");
    }
    assert_eq!((html.matches("<script").count(), html.matches("</script").count()), (2, 2));
    assert!(!xml.contains('\u{ffff}') && !xml.contains("]]>"));
    let parsed = format!("{:?}", as_junit(&report));
    assert!(parsed.contains("</script><script>x()</script> ]]> ``` |"));

    // Outside fences, whatever looks like a tag is escaped or inside a code span.
    let lines: Vec<&str> = markdown.lines().collect();
    let is_fence = |line: &&str| ["````text", "````sh", "````"].contains(line);
    for line in lines.split(is_fence).step_by(2).flatten() {
        assert!(line.split("````").step_by(2).all(|prose| !prose.contains("<script>")), "{line}");
    }
}

#[test]
fn markdown_fits_a_comment_however_much_went_wrong() {
    let mut report = hostile();
    let long = HOSTILE.repeat(2000);
    (report.findings[0].summary, report.examples[0].device) = (long.clone(), long.clone());
    report.findings = vec![report.findings[0].clone(); 100];
    report.not_checked = vec![long.clone(); 100];
    report.errors[0].failure.log_tail = Some(format!("{long}\n").repeat(50));
    assert!(as_markdown(&report).len() < 20_000);

    // Accents take up no columns, and nothing shortens a command.
    report.findings[0].summary = format!("e{}", "\u{301}".repeat(40_000));
    report.command = long;
    let comment = as_markdown(&report);
    assert!(comment.len() <= markdown::COMMENT_BYTES && comment.contains("left out"));

    for report in [report, samples::failing()] {
        let member = |n: usize| suite::Member { name: n.to_string(), report: Some(report.clone()) };
        let summary = suite::Summary::new((0..100).map(member).collect(), Vec::new());
        let comment = suite::as_markdown(&summary, markdown::COMMENT_BYTES);
        assert!(comment.len() <= markdown::COMMENT_BYTES && comment.contains("left out"));
        assert_eq!(comment.matches("<details>").count(), comment.matches("</details>").count());
        assert!(comment.contains("### FAIL `0`") && comment.contains("40x the rounding noise"));
    }
}

#[test]
fn a_page_of_32_rows_by_1024_steps_stays_under_5_mb() {
    const VOCABULARY: u32 = 50_000;
    let pieces: Pieces = (0..VOCABULARY).map(|id| (id, format!(" t{id}"))).collect();
    // Unrelated tokens on the two sides are the hardest to pack.
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let rows: Vec<Measured> = (0..96)
        .map(|slot| samples::row(slot, 1024, || random.random_range(0..VOCABULARY)))
        .collect();
    let page = |rows| as_html(&samples::failing(), rows, &pieces);
    let with_tops = |page: &str| page.matches("\"tops\":").count();
    let (asked, larger) = (page(&rows[..32]), page(&rows));
    assert!(asked.len() < 5_000_000 && with_tops(&asked) == 32, "{}", asked.len());
    assert!(larger.len() < 5_000_000 && with_tops(&larger) < 96, "{}", larger.len());
}

#[test]
fn a_page_without_rows_needs_no_script() {
    for (_, report) in samples() {
        let page = as_html(&report, &[], &Pieces::new());
        assert!(page.contains(&report.summary) && !page.contains("<script"));
    }
}
