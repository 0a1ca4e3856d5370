"""The reports as their readers meet them: in Chromium, on GitHub and in an XML parser."""

import json
import re
import shutil
from xml.etree import ElementTree

import cmarkgfm
import jsonschema
import pytest
import tools
from conftest import Runner
from playwright.sync_api import expect

HOSTILE = [
    "</script><script>document.title='owned'</script><!--",
    '<img src="x" onerror="document.title=\'owned\'"> ]]> &amp; {{ 7 * 7 }}',
    "``` `a` | b | [link](x) *c* @all \x1b[2J\x1b]0;title\x07 \u202e \uffff",
]


@pytest.fixture(scope="module")
def simulate(binary, tiny_model, tmp_path_factory, cache_dir):
    """`simulate(1, "--inject", ...)` is the folder and report of a run that exits with 1."""
    runs = {}

    def run(code, *flags):
        if flags not in runs:
            out = tmp_path_factory.mktemp("run")
            command = ["run", "--backend", "sim", "--model", tiny_model(), "--out", out, "--json"]
            runs[flags] = out, Runner(binary, out, cache_dir)(*command, *flags).expect(code).json
        return runs[flags]

    return run


@pytest.fixture
def row_stride(simulate):
    return simulate(1, "--batch", "1,4", "--steps", "12", "--inject", "row-stride")


def assert_shows(page, row, step):
    expect(page.locator("#row-title")).to_have_text(f"Batch {row['batch']}, slot {row['slot']}")
    expect(page.locator("#row-state")).to_contain_text(f"prompt {row['prompt']}")
    expect(page.locator("#step h3")).to_contain_text(re.compile(rf"^Step {step}\b"))
    expect(page.locator("#tokens [aria-selected]")).to_have_attribute("data-step", str(step))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_finding_leads_to_its_row_and_step(visit, simulate, scheme):
    folder, report = simulate(1, "--steps", "18", "--inject", "index-wrap")
    page = visit(folder / "report.html", "#row=0&step=0", color_scheme=scheme)
    finding = report["findings"][0]
    expect(page.locator("#row-state")).to_contain_text("clean")
    expect(page.locator(".finding h2").first).to_have_text(finding["summary"])
    expect(page.locator("#command")).to_have_text(report["command"])

    page.locator(".jump").first.click()
    (row,) = [row for row in finding["rows"] if row["row"] == report["examples"][0]["row"]]
    assert_shows(page, row, row["step"])
    expect(page.locator("#step")).to_be_in_viewport()
    expect(page.locator("#step h3")).to_contain_text(f"position {row['position']}")
    expect(page.locator("#curve")).to_contain_text(f"onset: step {row['step']}")
    expect(page.locator("#step .tops td:first-child")).to_have_count(10)
    sizes = {text.split(",")[0] for text in page.locator("#same a").all_inner_texts()}
    assert sizes == {"Batch 1", "Batch 4", "Batch 32"}


def test_the_map_shows_the_fault_without_colour_and_answers_clicks(visit, row_stride):
    page = visit(row_stride[0] / "report.html")
    canvas = page.locator("[data-batch='4'] canvas")
    lightness = """canvas => {
        const column = canvas.getContext("2d").getImageData(canvas.width - 9, 0, 1, canvas.height);
        return [0.1, 0.85].map(down => {
            const [r, g, b] = column.data.slice(4 * Math.round(canvas.height * down));
            return 0.3 * r + 0.6 * g + 0.1 * b;
        });
    }"""
    clean, wrong = canvas.evaluate(lightness)
    assert clean - wrong > 60
    box = canvas.bounding_box()
    for down, slot, state in [(0.1, 0, "clean"), (0.85, 3, "wrong from step 1")]:
        canvas.click(position={"x": box["width"] - 3, "y": box["height"] * down})
        expect(page.locator("#row-title")).to_have_text(f"Batch 4, slot {slot}")
        expect(page.locator("#row-state")).to_contain_text(state)
        expect(page.locator("#step h3")).to_contain_text("Step 11,")


def test_the_keyboard_reaches_rows_and_steps(visit, row_stride):
    folder, report = row_stride
    page = visit(folder / "report.html")
    rows = {row["row"]: row for row in report["findings"][0]["rows"]}
    row = rows[report["examples"][0]["row"]]
    for key in ["Tab", "Enter", "ArrowRight", "ArrowRight"]:
        page.keyboard.press(key)
    assert_shows(page, row, row["step"] + 2)
    page.reload()
    assert_shows(page, row, row["step"] + 2)

    page.locator("#next-wrong").press("Enter")
    following = rows[min((index for index in rows if index > row["row"]), default=min(rows))]
    assert_shows(page, following, following["step"])
    page.get_by_label("pass", exact=True).select_option("free")
    for key in ["ArrowDown", "End"]:
        page.locator("[data-batch='1'] .map").press(key)
    expect(page.locator("#row-state")).to_contain_text("free pass")
    assert_shows(page, {"batch": 1, "slot": 0, "prompt": "memory"}, 11)


def test_harmless_flips_are_told_from_real_ones(visit, simulate, row_stride):
    count = """menu => [...menu].map(option => {
        option.selected = true;
        menu.dispatchEvent(new Event("change"));
        const flips = kind => document.querySelectorAll(`#tokens .${kind}`).length;
        return [flips("harmless"), flips("real")];
    })"""
    for folder, report in [simulate(0, "--batch", "4"), row_stride]:
        by_row = visit(folder / "report.html").locator("#row-choice").evaluate(count)
        harmless, real = map(sum, zip(*by_row, strict=True))
        assert harmless == sum(batch["harmless_flips"] for batch in report["batches"])
        assert real > 0 if report["verdict"] == "fail" else (real == 0 and harmless > 0)


def test_nan_rows_show_on_a_narrow_screen(visit, simulate):
    folder, _ = simulate(1, "--batch", "4", "--steps", "4", "--inject", "masked-row-nan")
    page = visit(folder / "report.html", viewport={"width": 380, "height": 700})
    expect(page.locator("#step")).to_contain_text("NaN or infinite")
    expect(page.locator("#scale")).to_contain_text("NaN or infinite")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_verdict_and_findings_need_no_script(visit, row_stride):
    folder, report = row_stride
    page = visit(folder / "report.html", java_script_enabled=False)
    expect(page.locator("h1")).to_contain_text("FAIL")
    expect(page.locator(".finding h2")).to_have_text(report["findings"][0]["summary"])


@pytest.mark.slow
def test_32_rows_of_1024_steps_stay_small_and_usable(visit, simulate):
    folder, report = simulate(1, "--batch", "32", "--steps", "1024", "--inject", "index-wrap")
    assert (folder / "report.html").stat().st_size < 5_000_000
    page = visit(folder / "report.html")
    page.locator(".jump").first.click()
    page.keyboard.press("End")
    expect(page.locator("#step h3")).to_contain_text("Step 1023,")
    expect(page.locator("#step .tops td:first-child")).to_have_count(10)
    expect(page.locator("#tokens [aria-selected]")).to_be_in_viewport()
    assert report["batches"][0]["steps"] == 2 * 32 * 1024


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


def test_the_trend_page_marks_the_night_and_links_to_its_report(visit, logitdiff, tiny_model):
    flags = ["--backend", "sim", "--model", tiny_model(), "--batch", "4", "--steps", "8"]
    for night, fault in enumerate([[], [], ["--inject", "row-stride"], ["--inject", "row-stride"]]):
        logitdiff("run", *flags, *fault, "--out", f"night #{night}").expect(1 if fault else 0)
        logitdiff("report", f"night #{night}", "--history", "history").expect(0)
    page = visit(logitdiff.cwd / "history" / "index.html")
    expect(page.locator(".setback")).to_contain_text("backend.inject: (none) -> row-stride")
    expect(page.locator("svg .mark")).to_have_count(1)
    page.locator(".setback a").click()
    expect(page.locator(".finding")).to_be_visible()
    assert "night%20%232" in page.url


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
