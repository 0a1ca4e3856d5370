"""A green, a crashed and a red night of one suite: the comment, and the pages that link them."""

import json
import shlex
import shutil
import sys

import cmarkgfm
import pytest
import tools
from conftest import PHONE, Runner, assert_fits_a_phone
from playwright.sync_api import expect

# The vendor's 2.21 is wrong in slot 2. The night after the upgrade, the device also resets.
WORKER = """
import pathlib, example, logitdiff

version = pathlib.Path("installed").read_text()

class Engine(example.Engine):
    def describe(self):
        return logitdiff.Description(versions={"vendor-sdk": version})

    def decode(self, rows):
        if pathlib.Path("resets").exists():
            raise OSError("the device was reset")
        twice = [version == "2.21" and row.slot == 2 for row in rows]
        return [self.extend(row.slot, [row.token] * (1 + it)) for row, it in zip(rows, twice)]

logitdiff.serve(Engine)
"""
SUITE = """
[[runs]]
scenarios = ["quick"]
models = ["model"]
batch = [4]
steps = 8
backend.command = {command}
"""
MEMBER = "runs/model-bf16-quick"


@pytest.fixture(scope="module")
def nights(binary, tiny_model, tmp_path_factory, cache_dir):
    """The runner, in a folder with `monday`, `tuesday #2`, `wednesday` and `history`."""
    folder = tmp_path_factory.mktemp("nights")
    run = Runner(binary, folder, cache_dir)
    shutil.copytree(tiny_model(), folder / "model")
    command = shlex.join(["env", f"PYTHONPATH={tools.PACKAGE}", sys.executable, "worker.py"])
    (folder / "suite.toml").write_text(SUITE.format(command=json.dumps(command)))
    (folder / "worker.py").write_text(WORKER)
    for night, version, code in [
        ("monday", "2.20", 0),
        ("tuesday #2", "2.21", 3),
        ("wednesday", "2.21", 1),
    ]:
        (folder / "installed").write_text(version)
        (folder / "resets").touch() if code == 3 else (folder / "resets").unlink(missing_ok=True)
        run(
            "run", "suite.toml", "--backend", "exec", "--history", "history", "--out", night
        ).expect(code)
    return run


def test_the_comment_says_what_broke_how_badly_since_when_and_how_to_repeat_it(visit, nights):
    report = json.loads((nights.cwd / "wednesday" / MEMBER / "report.json").read_text())
    (finding,) = report["findings"]
    comment = (nights.cwd / "wednesday/report.md").read_text()
    html = cmarkgfm.github_flavored_markdown_to_html(comment, cmarkgfm.Options.CMARK_OPT_UNSAFE)
    (nights.cwd / "github.html").write_text(
        f'<meta charset="utf-8"><link rel="icon" href="data:,">{html}'
    )
    page = visit(nights.cwd / "github.html")
    shown = page.inner_text("body")
    assert "Slot 2 goes wrong from the first decode step" in shown
    assert f"{finding['level']:.0f}x the rounding noise" in shown
    assert "It last passed on" in shown and "vendor-sdk: 2.20 -> 2.21" in shown
    assert "The backend broke at batch 4" in shown

    command = shlex.split(page.inner_text("pre[lang=sh]"))
    assert nights(*command[1:], "--json").expect(1).json["findings"] == [finding]
    nights("report", "wednesday").expect(0)
    assert (nights.cwd / "wednesday/report.md").read_text() == comment


def test_diff_gives_the_comment_with_no_history(nights):
    comment = nights("diff", "monday", "wednesday", "--markdown").expect(1).stdout
    assert comment.startswith("## logitdiff WORSE") and "**Broke:** Slot 2" in comment
    assert "vendor-sdk: 2.20 -> 2.21" in comment and "--member model-bf16-quick" in comment


def test_the_trend_looks_past_the_crashed_night_and_leaves_a_gap(visit, nights):
    page = visit(nights.cwd / "history/index.html")
    red = page.locator(".setback").first
    expect(red).to_contain_text("Changed since the last pass, monday")
    expect(red).to_contain_text("vendor-sdk: 2.20 -> 2.21")
    expect(page.locator(".trend circle.line-0")).to_have_count(2)
    expect(page.locator(".trend .line-0 line")).to_have_count(0)


def test_every_night_shows_on_a_phone_and_the_pages_link_both_ways(visit, nights):
    page = visit(nights.cwd / "history/index.html", viewport=PHONE)
    assert_fits_a_phone(page)
    points = page.locator(".trend .run")
    for index, name in enumerate(["monday", "tuesday #2", "wednesday"]):
        box = points.nth(index).bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= PHONE["width"]
        assert points.nth(index).locator("title").text_content().startswith(name)
        points.nth(index).click()
        expect(page).to_have_url((nights.cwd / name / MEMBER / "report.html").as_uri())
        page.get_by_role("link", name="Suite").click()
        expect(page).to_have_url((nights.cwd / name / "report.html").as_uri())
        assert_fits_a_phone(page)
        page.get_by_role("link", name="Trend").click()
    points.last.click()
    expect(page.locator(".since")).to_contain_text("vendor-sdk: 2.20 -> 2.21")
    page.get_by_role("link", name="Trend").click()
    expect(page.locator(".series")).to_be_visible()


def test_a_crashed_size_says_that_nothing_ran_and_links_to_its_log(visit, nights):
    member = nights.cwd / "tuesday #2" / MEMBER
    page = visit(member / "report.html")
    text = page.inner_text("body")
    assert "All rows at batch 4" in text and "some rows" not in text.lower()
    link = page.locator(".card.error a").get_attribute("href")
    assert "the device was reset" in (member / link).read_text()
