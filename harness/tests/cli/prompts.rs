//! `--prompts`, with files as people save them.

use crate::bench::Bench;

fn saved_prompts(bench: &Bench, file: &str) -> toml::Value {
    bench.simulate(&format!("--batch 1 --steps 4 --prompts {file} --out run")).expect(0);
    bench.read("run/scenario.toml").parse::<toml::Table>().unwrap()["prompts"].clone()
}

#[test]
fn a_spreadsheet_gives_the_same_prompts_as_json() {
    let bench = Bench::new("llama");
    bench.write("a.jsonl", "{\"text\": \"Où; quand?\", \"chat\": true}\n{\"prompt\": \"a, b\"}");
    bench.write("A.CSV", "\u{feff}Nr;Prompt;Chat\r\n1;\"Où; quand?\";TRUE\r\n2;a, b;\r\n;;\r\n");
    let prompts = saved_prompts(&bench, "a.jsonl");
    assert_eq!(prompts[0]["chat"].as_bool(), Some(true));
    assert_eq!(saved_prompts(&bench, "A.CSV"), prompts);
}

#[test]
fn a_file_that_cannot_be_used_is_refused_with_the_cause() {
    let bench = Bench::new("llama");
    for (name, contents, cause) in [
        ("a.csv", "question,answer\nWhy?,So\n".to_owned(), "no column named prompt or text"),
        ("cut", "{\"text\": \"one\"}\n{\"text\": \"tw".into(), "cut short"),
        ("lines.txt", "a\n".repeat(30_000_000), "past the limit of 100000 prompts"),
        ("lines.jsonl", "\"a\"\n".repeat(200_000), "past the limit of 100000 prompts"),
        ("list.json", format!("[{}1]", "1,".repeat(9_000_000)), "past the limit of 8388608 values"),
        ("one.txt", "a ".repeat(5_000_000), "prompt 0 is past the limit"),
    ] {
        bench.write(name, contents);
        let refusal = bench.simulate(&format!("--prompts {name}")).expect(2).stderr;
        assert!(refusal.contains(name) && refusal.contains(cause), "{refusal}");
    }
}
