"""Every format of a report: text stays text in each, and the JSON follows its schema."""

import json
import re
import shutil
from xml.etree import ElementTree

import cmarkgfm
import jsonschema
import tools

HOSTILE = [
    "</script><script>document.title='owned'</script><!--",
    '<img src="x" onerror="document.title=\'owned\'"> ]]> &amp; {{ 7 * 7 }}',
    "``` `a` | b | [link](x) *c* @all \x1b[2J\x1b]0;title\x07 \u202e \uffff",
]


def test_hostile_text_stays_text_in_every_format(visit, logitdiff, tiny_model, tmp_path):
    everything = " ".join(HOSTILE)
    prompts = "".join(
        f"[[prompts]]\nname = {json.dumps(text)}\ntext = {json.dumps(text)}\n" for text in HOSTILE
    )
    (tmp_path / "hostile.toml").write_text(f"name = {json.dumps(everything)}\n{prompts}")
    flags = ["--model", tiny_model(), "--batch", "4", "--steps", "4", "--inject", "row-stride"]
    ran = logitdiff("run", "hostile.toml", "--backend", "sim", *flags, "--out", "run").expect(1)
    # A tiny model cannot be made to say these things, nor the simulator to log them.
    run = tmp_path / "run"
    report = json.loads((run / "report.json").read_text())
    report["examples"][0].update(device=HOSTILE[0], reference=HOSTILE[2])
    report["findings"][0].update(summary=everything, advice=everything, evidence=HOSTILE)
    failure = {"message": everything, "remedy": everything, "log_tail": "\n".join(HOSTILE)}
    report["notes"] = report["not_checked"] = HOSTILE
    report["errors"] = [{"batch": 4, "kind": "crash", **failure}]
    shutil.copy(run / "report.json", tmp_path / "before.json")
    (run / "report.json").write_text(json.dumps(report))
    shown = logitdiff("report", run, "--history", "history").expect(0)
    compared = logitdiff("diff", "before.json", run).expect(1)
    for output in [ran.stdout, ran.stderr, shown.stdout, compared.stdout]:
        assert not re.search("[\x1b\x07\u202e]", output)
    assert HOSTILE[0] in compared.stdout

    github = tmp_path / "github.html"
    unsafe = cmarkgfm.Options.CMARK_OPT_UNSAFE
    html = cmarkgfm.github_flavored_markdown_to_html((run / "report.md").read_text(), unsafe)
    github.write_text(f'<meta charset="utf-8"><link rel="icon" href="data:,">{html}')
    pages = [visit(path) for path in [run / "report.html", tmp_path / "history/index.html", github]]
    for page, scripts in zip(pages, [2, 0, 0], strict=True):
        text = page.inner_text("body")
        assert HOSTILE[0] in text and HOSTILE[1] in text and "`a` | b | [link](x) *c*" in text
        assert page.locator("script").count() == scripts and page.locator("img, em").count() == 0
        assert page.title() != "owned" and "\u202e" not in text
    assert pages[2].locator("a").count() == 0 and pages[2].locator("td").count() == 5
    assert "@all" not in re.sub("<code.*?</code>", "", html, flags=re.DOTALL)
    prompts_shown = set()
    for index in range(4):
        pages[0].locator("#row-choice").select_option(str(index))
        prompts_shown.add(pages[0].inner_text("#prompt"))
    assert all(any(text in prompt for prompt in prompts_shown) for text in HOSTILE[:2])

    xml = ElementTree.parse(run / "junit.xml")
    assert HOSTILE[1] in xml.find(".//failure").text and HOSTILE[0] in xml.find(".//error").text


def test_reports_and_diffs_follow_their_schemas(logitdiff, simulate, row_stride):
    healthy, faulty = simulate(0, "--batch", "4"), row_stride
    missing = logitdiff("run", "--backend", "transformers", "--python", "./absent", "--json")
    example = json.loads((tools.ROOT / "reports/example/report.json").read_text())
    documents = {
        "report": [healthy[1], faulty[1], missing.expect(3).json, example],
        "diff": [logitdiff("diff", healthy[0], faulty[0], "--json").expect(1).json],
    }
    for name, instances in documents.items():
        schema = json.loads((tools.ROOT / f"reports/{name}.schema.json").read_text())
        validator = jsonschema.Draft202012Validator(schema)
        for instance in instances:
            validator.validate(instance)
        assert not validator.is_valid({**instances[0], "schema": "one"})
