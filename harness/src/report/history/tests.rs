use super::*;
use crate::data::Report;
use crate::report::{samples, setup};

fn night(day: usize, report: &Report) -> Entry {
    let started = format!("2026-03-{day:02}T02:00:00Z");
    Entry { started, ..Entry::new(report, setup::read(report, None), Vec::new()) }
}

fn marked(runs: &[Entry]) -> Vec<usize> {
    let setbacks = trend::setbacks(runs);
    (0..runs.len()).filter(|&index| !setbacks[index].is_empty()).collect()
}

fn marked_levels(levels: &[f32]) -> Vec<usize> {
    let run = |&level| Entry { levels: [(4, level)].into(), ..night(1, &samples::passing()) };
    marked(&levels.iter().map(run).collect::<Vec<_>>())
}

#[test]
fn only_the_night_on_which_the_error_rose_is_marked() {
    assert_eq!(marked_levels(&[1.0, 0.95, 1.08, 1.0, 1.1, 0.97]), [0; 0]);
    assert_eq!(marked_levels(&[1.0, 1.02, 1.3, 1.31, 1.28, 1.3]), [2]);
    assert_eq!(marked_levels(&[1.0, 3.0, 3.0, 3.0, 1.0, 1.0, 1.5]), [1, 6]);
    assert_eq!(marked_levels(&[0.02, 0.04, 0.01, 0.5]), [3]);
}

#[test]
fn a_slow_climb_is_marked_too() {
    let levels: Vec<f32> = (0..30).map(|night| 1.0 + 0.01 * night as f32).collect();
    assert_eq!(marked_levels(&levels), [24]);
}

#[test]
fn a_finding_is_marked_once_even_across_a_broken_night() {
    let mut late = samples::failing();
    late.batches[1].level = samples::passing().batches[1].level;
    let reports = [samples::passing(), late.clone(), late.clone(), samples::broken(), late];
    assert_eq!(marked(&reports.map(|report| night(1, &report))), [1, 3]);
}

#[test]
fn the_page_says_what_changed_that_night_and_names_files_that_it_cannot_read() {
    let dir = tempfile::tempdir().unwrap();
    let mut upgraded = samples::failing();
    upgraded.backend.versions.insert("compiler".into(), "2.21<b>".into());
    let other = Report { scenario: "../nightly".into(), ..samples::passing() };
    for entry in [night(2, &upgraded), night(1, &samples::passing()), night(1, &other)] {
        store(dir.path(), &entry).unwrap();
        store(dir.path(), &entry).unwrap();
    }
    files::write(&dir.path().join("series/x/cut.json"), b"{\"schema\": 1, \"ser").unwrap();
    files::write(&dir.path().join("series/x/newer.json"), b"{\"schema\": 2}").unwrap();
    assert_eq!(read(dir.path()).unwrap().0.len(), 3);
    let page = std::fs::read_to_string(write_page(dir.path()).unwrap()).unwrap();
    for expected in [
        "1 of 2 series",
        "(row-stride, 40x the rounding noise)",
        "compiler: 2.20 -&gt; 2.21&lt;b&gt;",
        "cut.json is damaged",
        "newer.json has format 2",
    ] {
        assert!(page.contains(expected), "{expected}");
    }
}

fn with_compiler(day: usize, report: Report, version: Option<&str>) -> Entry {
    let mut entry = night(day, &report);
    entry.setup.versions.remove("compiler");
    entry.setup.versions.extend(version.map(|it| ("compiler".into(), it.into())));
    entry
}

#[test]
fn a_crashed_night_hides_no_upgrade_and_invents_none() {
    let shown = |changes: &[crate::data::Change]| -> String {
        changes.iter().map(ToString::to_string).collect()
    };
    let upgrade = "compiler: 2.20 -> 2.21";
    for crashed_with in [Some("2.21"), None] {
        let runs = [
            with_compiler(1, samples::passing(), Some("2.20")),
            with_compiler(2, samples::broken(), crashed_with),
            with_compiler(3, samples::failing(), Some("2.21")),
            with_compiler(4, samples::failing(), Some("2.21")),
            with_compiler(5, samples::failing(), Some("2.22")),
        ];
        assert_eq!(changes::last_pass(&runs[..1]), None);
        assert_eq!(changes::last_pass(&runs[1..]), None);
        let [crashed, first, last] = [2, 3, 5].map(|n| changes::last_pass(&runs[..n]).unwrap());
        let seen = if crashed_with.is_some() { [upgrade, ""] } else { ["", upgrade] };
        assert_eq!(shown(&crashed.changes), seen[0]);
        assert_eq!((&*shown(&first.changes), first.first_failure), (upgrade, None));
        assert_eq!(shown(&last.changes), upgrade);
        assert_eq!(last.first_failure.as_ref(), Some(&runs[2].started));
        let since: Vec<String> = last.since.iter().map(|run| shown(&run.changes)).collect();
        assert_eq!(since, [seen[0], seen[1], "compiler: 2.21 -> 2.22"]);

        let page = trend::render(Path::new("absent"), &runs[..3], &[]);
        let latest_mark = page.split("class=\"setback\"").nth(1).unwrap();
        assert!(latest_mark.contains("compiler: 2.20 -&gt; 2.21") && !page.contains("(none)"));
    }
}

fn page_of(reports: &[Report]) -> String {
    let nights = reports.iter().enumerate().map(|(day, report)| night(day + 1, report));
    trend::render(Path::new("absent"), &nights.collect::<Vec<_>>(), &[])
}

#[test]
fn the_night_on_which_a_standing_failure_began_is_never_folded_away() {
    let mut reports = vec![samples::passing(), samples::broken(), samples::passing()];
    for _ in 0..7 {
        reports.extend([samples::failing(), samples::broken()]);
    }
    reports.push(samples::failing());
    let page = page_of(&reports);
    let (open, folded) = page.split_once("Older marks").unwrap();
    let standing: Vec<&str> =
        open.split("class=\"setback\"").filter(|it| it.contains("Not fixed")).collect();
    assert!(standing.len() == 1 && standing[0].contains("<b>2026-03-04 02:00 UTC"), "{open}");
    assert_eq!([open, folded].map(|it| it.matches("class=\"setback\"").count()), [6, 3]);
}

#[test]
fn wrong_rows_are_plotted_at_their_own_level_however_few_they_are() {
    let mut few = samples::failing();
    few.batches[1].level = Some(1.0);
    assert_eq!(night(1, &few).worst_levels(), [(1, 1.0), (4, 40.0)].into());
}
