"""What a run's page shows as the evidence for each kind of finding."""

import json
import re
import shlex
import shutil
import time

import pytest
from conftest import PHONE, assert_fits_a_phone
from playwright.sync_api import expect

SWEEP = ["sweep", "--batch", "1,4", "--seq-len", "100"]


@pytest.fixture
def record(logitdiff, tiny_model):
    def run(out, *flags):
        size = ["--batch", "1,4", "--steps", "16", "--out", out]
        logitdiff("record", "--backend", "sim", "--model", tiny_model(), *size, *flags).expect(0)

    return run


def test_two_recordings_are_named_and_only_differ(visit, logitdiff, record, tmp_path):
    record("before upgrade", "--inject", "row-stride:slot=3")
    record("after")
    screen = logitdiff("judge", "after", "--against", "before upgrade").expect(1).stdout
    page = visit(tmp_path / "after/report.html")
    expect(page.locator("#sides")).to_contain_text(
        re.compile(r"New run\s*after.*Old run\s*before upgrade", re.S)
    )
    expect(page.locator("#sides")).to_contain_text("backend.inject: row-stride:slot=3 -> (none)")
    expect(page.locator(".example dt")).to_have_text(["Text so far", "New", "Old"])
    expect(page.locator("#step th:first-child")).to_have_text(["New", "Old"])
    comment = (tmp_path / "after/report.md").read_text()
    for text in [page.inner_text("body"), screen, comment]:
        text = " ".join(text.split()).replace("which side is wrong", "")
        assert "before upgrade" in text and not re.search(r"\b[Ww]rong|\bclean|Device", text), text
    colour = "it => getComputedStyle(it).borderLeftColor"
    new, old = (mark.evaluate(colour) for mark in page.locator(".example mark").all())
    assert new == old
    logitdiff(*shlex.split(page.inner_text("#command"))[1:]).expect(1)


def test_a_difference_that_nothing_settles_is_never_called_harmless(
    visit, logitdiff, record, tiny_model, tmp_path
):
    record("old")
    record("new", "--inject", "rope-layout")
    shutil.copytree(tiny_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    logitdiff("judge", "new", "--against", "old", "--model", "bare").expect(4)
    page = visit(tmp_path / "new/report.html", "#row=0&step=3")
    assert not re.search("✓|harmless|within rounding noise|too little", page.inner_text("body"))
    expect(page.locator("#step")).to_contain_text(re.compile(r"the two differ by [\d.]+ logits"))
    assert page.locator("#tokens .open").count() > 4


def test_a_sweep_is_plotted_by_length_and_leads_to_a_step_that_differs(visit, simulate):
    folder, report = simulate(1, *SWEEP, "--inject", "chunked-prefill")
    edge = report["findings"][0]["region"]["prompt_length"]["from"]
    page = visit(folder / "report.html", viewport=PHONE)
    plot = page.locator(".plot")
    expect(plot).to_contain_text("Prompt length")
    expect(plot).to_contain_text(f"from {edge}")
    line = plot.locator(".onset").bounding_box()["x"]
    wrong, right = (
        [dot.bounding_box() for dot in plot.locator(f"{kind} circle").all()]
        for kind in ["a.wrong", "a:not(.wrong)"]
    )
    assert min(it["x"] + it["width"] for it in wrong) > line > max(it["x"] for it in right)
    assert max(it["y"] for it in wrong) < min(it["y"] for it in right)
    assert_fits_a_phone(page)

    page.locator(".jump").click()
    expect(page.locator("#tokens [aria-selected]")).to_have_class(re.compile("real"))
    plot.locator("a.wrong circle").last.click()
    expect(page.locator("#row-state")).to_contain_text("wrong from step")


def test_a_location_is_marked_among_the_layers_and_modules(visit, logitdiff, row_stride, tmp_path):
    run = shutil.copytree(row_stride[0], tmp_path / "run")
    report = json.loads((run / "report.json").read_text())
    report["findings"][0]["location"] = {
        "summary": "It is in `model.layers.57.mlp.up_proj`.",
        "layer": 57,
        "module": "model.layers.57.mlp.up_proj",
        "layers": 80,
        "modules": ["input_layernorm", "self_attn.q_proj", "mlp.up_proj", "mlp.down_proj"],
    }
    (run / "report.json").write_text(json.dumps(report))
    screen = logitdiff("report", run).expect(0).stdout
    page = visit(run / "report.html", viewport=PHONE, color_scheme="dark")
    expect(page.locator(".location b")).to_have_text(["57", "up_proj"])
    expect(page.locator(".location .part")).to_have_count(1 + 80 + 1 + 4)
    assert_fits_a_phone(page)
    others = [(run / name).read_text() for name in ["report.md", "junit.xml"]]
    for text in [screen, page.inner_text(".finding"), *others]:
        assert "model.layers.57.mlp.up_proj" in text


def test_a_link_to_a_shorter_row_leads_to_its_last_step(visit, logitdiff, record, tmp_path):
    # Against a recording, a row that generates freely ends where the two sides part.
    record("old", "--inject", "kv-scale:values,strength=0.1")
    record("new", "--inject", "index-wrap:at=90")
    logitdiff("judge", "new", "--against", "old").expect(1)
    page = visit(tmp_path / "new/report.html")
    follow_all = """menu => [...menu].flatMap(option => {
        option.selected = true;
        menu.dispatchEvent(new Event("change"));
        return [...document.querySelectorAll("#same a")].map(link => link.getAttribute("href"));
    }).filter(address => {
        location.hash = address;
        dispatchEvent(new Event("hashchange"));
        return !document.getElementById("bad-link").hidden;
    })"""
    assert page.locator("#row-choice").evaluate(follow_all) == []


def test_broken_text_is_shown_as_the_device_gave_it(visit, simulate):
    page = visit(simulate(1, "--batch", "1", "--inject", "detokenize")[0] / "report.html")
    page.locator(".jump").click()
    given, spelled = page.inner_text("#text"), page.inner_text("#spelled")
    assert "\ufffd" in given and any(ord(it) > 127 and it not in given for it in spelled)
    expect(page.locator("#tokens .real, #same mark")).to_have_count(0)
    expect(page.locator("#step")).to_contain_text("which its logits need not show")
    expect(page.locator("#hint")).to_contain_text("can have clean cells")


def test_only_text_that_differs_is_marked(visit, simulate, row_stride):
    flags = ["--batch", "4", "--steps", "3", "--inject", "kv-scale:values,strength=0.08"]
    for folder, report in [simulate(1, *flags), row_stride]:
        page, example = visit(folder / "report.html"), report["examples"][0]
        marked = page.locator(".example mark").all_inner_texts()
        is_same = example["device"] == example["reference"]
        assert marked == [] if is_same else marked[0][0:6] != marked[1][0:6]
        assert ("still agrees" in page.inner_text(".finding")) == is_same
        assert is_same or folder == row_stride[0]


@pytest.mark.parametrize(
    ("fault", "flags", "evidence"),
    [
        ("top-k-ignored", ["--top-k", "3"], "settings rule out"),
        ("temperature-ignored", ["--temperature", "0.4"], "least likely 5%"),
        ("rng-stuck", ["--temperature", "1"], "the same random number"),
    ],
)
def test_a_wrong_sampled_row_marks_its_unfair_draws(visit, simulate, fault, flags, evidence):
    page = visit(simulate(1, "--batch", "4", *flags, "--inject", fault)[0] / "report.html")
    expect(page.locator(".finding")).to_contain_text(evidence)
    expect(page.locator(".finding")).to_contain_text("a right text may differ too")
    page.locator(".jump").click()
    marked = int(page.inner_text("#evidence").split()[0])
    expect(page.locator("#evidence")).to_contain_text(evidence)
    expect(page.locator("#tokens .real")).to_have_count(marked)
    expect(page.locator("#curve .draw.real")).to_have_count(marked)
    expect(page.locator("#tokens [aria-selected]")).to_have_class(re.compile("real"))
    expect(page.locator("#step p").first).to_contain_text(re.compile("probability|rules that"))
    expect(page.locator("#scale")).to_contain_text("a wrong token")


@pytest.mark.parametrize("screen", [{"width": 1280, "height": 500}, PHONE])
def test_the_cursor_stays_on_the_screen_and_back_returns_to_the_finding(visit, simulate, screen):
    folder, _ = simulate(1, *SWEEP, "--inject", "chunked-prefill")
    page = visit(folder / "report.html", viewport=screen)
    page.locator(".jump").click()
    expect(page.locator(".finding h2")).not_to_be_in_viewport()
    page.go_back()
    expect(page).to_have_url((folder / "report.html").as_uri())
    expect(page.locator(".jump")).to_be_in_viewport()

    area = page.locator("[data-batch='4'] .map")
    area.evaluate(
        "it => { it.focus(); scrollBy(0, it.getBoundingClientRect().top - innerHeight + 60) }"
    )
    for _ in range(100):
        page.keyboard.press("ArrowDown")
    cursor = area.locator(".cursor").bounding_box()
    assert 0 < cursor["y"] < page.locator("#readout").bounding_box()["y"]


@pytest.mark.parametrize("is_suite", [False, True])
def test_the_trend_of_nights_in_one_folder(visit, logitdiff, tiny_model, tmp_path, is_suite):
    shutil.copytree(tiny_model(), tmp_path / "model")
    (tmp_path / "suite.toml").write_text("[[runs]]\nscenarios = ['quick']")
    (tmp_path / "known.toml").write_text(
        "[[known]]\nmodel = 'model'\nscenario = 'quick'\nbatch = [4]\ncause = 'row-stride'\n"
        "reason = 'Reported'"
    )
    command = ["run", "suite.toml" if is_suite else "quick", "--backend", "sim", "--model", "model"]
    command += ["--batch", "4", "--steps", "8", "--known-failures", "known.toml"]
    for code, fault in [(0, []), (0, ["--inject=row-stride"]), (1, ["--inject=masked-row-nan"])]:
        next_second()
        screen = logitdiff(*command, *fault, "--out", "night", "--history", "history").expect(code)
    assert (
        "only known failures" in " ".join(screen.stdout.split())
        and "last passed" not in screen.stdout
    )

    page = visit(tmp_path / "history/index.html", color_scheme="dark")
    expect(page.locator(".trend .outcome")).to_have_text(["✓", "~", "✕"])
    expect(page.locator(".setback").first).to_contain_text("last run with only known failures")
    band = page.locator(".trend .band").bounding_box()["y"]
    healthy, known, nan = (it.bounding_box()["y"] for it in page.locator(".run > circle").all())
    assert nan < known < band < healthy + 3
    for night, word in enumerate(["PASS", "KNOWN", "FAIL"]):
        page.locator(".trend .run").nth(night).click()
        expect(page.locator("h1")).to_contain_text(word)
        if is_suite:
            page.get_by_role("link", name="Suite").click()
            expect(page.locator("h1")).to_contain_text(word)
        page.get_by_role("link", name="Trend").click()


def next_second():
    """A history tells runs in one folder apart by their start, which is in whole seconds."""
    time.sleep(1 - time.time() % 1)
