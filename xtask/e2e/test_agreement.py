"""Runs of many kinds: every count, size and verdict in every format is the one in report.json."""

import json
import re
import shlex
import shutil
import sys
from xml.etree import ElementTree

import cmarkgfm
import numpy as np
import pytest
import tools
from conftest import PHONE, Runner, assert_fits_a_phone

SIM = "--backend sim --model model --batch 1,4 --steps 12"
# Its logits are noise, and batch sizes above 4 crash, each with a log of its own.
WORKER = """
import sys, numpy, logitdiff

class Engine(logitdiff.Engine):
    def prefill(self, rows):
        if len(rows) > 4:
            print(f"queue {len(rows)} overflowed", file=sys.stderr, flush=True)
            raise OSError("the device was reset")
        return numpy.random.default_rng(0).normal(size=(len(rows), 1024)).astype("f4")

    decode = prefill

    def release(self, slots):
        pass

logitdiff.serve(Engine())
"""
COMMAND = shlex.join(["env", f"PYTHONPATH={tools.PACKAGE}", sys.executable, "worker.py"])
EXEC = f"run --backend exec --command {shlex.quote(COMMAND)} --model model --steps 8"
KNOWN = (
    "[[known]]\nmodel = 'model'\nscenario = 'quick'\nbatch = [4]\ncause = 'row-stride'\n"
    "reason = 'Reported'"
)
# The word that heads each kind of report, and the commands that leave it in `out`.
KINDS = {
    "healthy": ("PASS", [f"run {SIM} --out out"]),
    "slots": ("FAIL", [f"run {SIM} --inject row-stride --out out"]),
    "uniform": ("FAIL", [f"run {SIM} --inject rope-config --out out"]),
    "nan": ("FAIL", [f"run {SIM} --inject masked-row-nan --out out"]),
    "known": ("KNOWN", [f"run {SIM} --inject row-stride --known-failures known.toml --out out"]),
    "sweep": ("FAIL", [f"run sweep {SIM} --seq-len 100 --inject chunked-prefill --out out"]),
    "sampled": ("FAIL", [f"run {SIM} --top-k 3 --inject top-k-ignored --out out"]),
    "shrunk": ("FAIL", [f"run {SIM} --inject row-stride --out whole", "shrink whole --out out"]),
    "against": (
        "FAIL",
        [
            f"record {SIM} --inject row-stride:slot=3 --out old",
            f"run {SIM} --against old --out out",
        ],
    ),
    "unsettled": (
        "INCONCLUSIVE",
        [
            f"record {SIM} --out old",
            f"record {SIM} --inject rope-layout --out out",
            "judge out --against old --model bare",
        ],
    ),
    "crashed": ("ERROR", [f"{EXEC} --batch 5,6 --out out"]),
    "wrong and crashed": ("FAIL", [f"{EXEC} --batch 4,5,6 --search-budget 0 --out out"]),
    "tokens alone": ("FAIL", ["check tokens.npz --model model --dtype bf16 --out out"]),
}


def times(ratio):
    return f"{ratio:.{(ratio < 9.95) + (ratio < 0.095)}f}"


def wrong_rows(batch):
    return sum(slot["flagged"] for slot in batch["slots"])


def outcome(batch):
    return "known" if batch["verdict"] == "pass" and wrong_rows(batch) else batch["verdict"]


def assert_consistent(report):
    """The JSON's own sentences agree with its numbers."""
    batches, findings = report["batches"], report["findings"]
    total, wrong = sum(it["rows"] for it in batches), sum(map(wrong_rows, batches))
    assert wrong == len({row["row"] for finding in findings for row in finding["rows"]})
    assert (f"{wrong} of {total} row" in report["summary"]) == bool(findings)
    for size in {error["batch"] for error in report["errors"]}:
        assert re.search(rf"broke at batch .*\b{size}\b", report["summary"])
    for finding in findings:
        if finding["summary"].startswith("Every row"):
            assert len(finding["rows"]) == total
        assert all(
            int(it) == len(finding["rows"]) for it in re.findall(r"^(\d+) of", finding["summary"])
        )
    if any(row["symptom"] == "non-finite" for it in findings for row in it["rows"]):
        assert report["quality"] is None


def assert_says_only(report, text):
    """No count, multiple or percentage is in `text` unless the JSON has it."""
    batches, findings = report["batches"], report["findings"]
    quoted = json.dumps(report)
    counts = {(wrong_rows(it), it["rows"]) for it in batches}
    for phrase, wrong, rows in re.findall(r"((\d+) of (\d+) row)", text):
        assert (int(wrong), int(rows)) in counts or phrase in quoted, phrase
    sizes = [it[key] for it in batches for key in ["level", "limit"]]
    sizes += [it["level"] for it in findings] + list((report["sensitivity"] or {}).values())
    for size in re.findall(r"(?<![\w.])([\d.]+)x\b(?<!\.\d\d\dx)", text):
        assert size in [times(it) for it in sizes if it is not None] or f"{size}x" in quoted, size
    qualities = [it for it in [report["quality"], report["quality_of_numerics"]] if it]
    for share in re.findall(r"agreement\s+([\d.]+)%", text):
        known = [f"{100 * it['top1_agreement']:.1f}" for it in qualities if report["quality"]]
        assert share in known or f"agreement {share}%" in quoted, share


def assert_says_all(report, text):
    text = " ".join(text.split())
    assert report["summary"] in text
    for finding in report["findings"]:
        assert finding["summary"] in text
        unnamed = "the place is confirmed" if finding["location"] else "not confirmed"
        assert (finding["cause"] or unnamed) in text.lower()
        assert finding["level"] is None or f"{times(finding['level'])}x the rounding noise" in text
    for error in report["errors"]:
        assert error["message"].splitlines()[0][1:] in text
        assert error["log"] in text
    assert report["command"] in text or report["verdict"] == "pass"
    assert_says_only(report, text)


def assert_states(batch, text):
    """A batch size's line or caption."""
    if wrong_rows(batch):
        assert f"{wrong_rows(batch)} of {batch['rows']} row" in text
    elif batch["verdict"] == "pass" and batch["level"]:
        assert f"{times(batch['level'])}x" in text or "bit-identical" in text
    assert ("broke" in text) == (batch["verdict"] == "error")
    assert ("known" in text) == (outcome(batch) == "known")
    assert "✓" not in text or outcome(batch) in ["pass", "error"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_agrees_with_the_json(kind, visit, binary, tiny_model, tmp_path, cache_dir):
    run, out = Runner(binary, tmp_path, cache_dir), tmp_path / "out"
    shutil.copytree(tiny_model(), tmp_path / "model")
    shutil.copytree(tiny_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "worker.py").write_text(WORKER)
    (tmp_path / "known.toml").write_text(KNOWN)
    np.savez(tmp_path / "tokens.npz", input_ids=[[5, 80, 97], [84, 9, 40]], tokens=[[81] * 12] * 2)
    word, commands = KINDS[kind]
    for command in commands:
        ran = run(*shlex.split(command))
        assert ran.code != 2, ran.stderr
    report = json.loads((out / "report.json").read_text())
    batches = report["batches"]
    assert report["verdict"] == word.lower().replace("known", "pass")
    assert_consistent(report)

    screen = run("report", "out").expect(0).stdout
    assert screen.startswith(f"{word}  ")
    assert_says_all(report, screen)
    lines = re.findall(r"^ +(\d+)  ([.xX?-]+)  (.*)", screen, re.MULTILINE)
    # A run without a single row has no table and no maps.
    drawn = batches if any(it["rows"] for it in batches) else []
    for batch, (size, marks, result) in zip(drawn, lines, strict=True):
        assert int(size) == batch["batch"]
        assert [mark in "xX" for mark in marks] == [it["flagged"] > 0 for it in batch["slots"]]
        assert "." not in marks or batch["verdict"] != "inconclusive"
        assert_states(batch, result)

    html = cmarkgfm.github_flavored_markdown_to_html((out / "report.md").read_text())
    (out / "github.html").write_text(f'<meta charset="utf-8"><link rel="icon" href="data:,">{html}')
    comment = visit(out / "github.html")
    assert comment.inner_text("h2").startswith(f"logitdiff {word}:")
    assert_says_all(report, comment.inner_text("body"))
    for batch, line in zip(batches, comment.locator("tbody tr").all_inner_texts(), strict=True):
        assert line.split("\t")[:3] == [str(batch["batch"]), outcome(batch), str(batch["rows"])]
        assert_states(batch, line)

    xml = ElementTree.parse(out / "junit.xml")
    tags = {"pass": [], "known": ["skipped"], "fail": ["failure"]}
    for batch, case in zip(batches, xml.iter("testcase"), strict=True):
        assert case.get("name") == f"batch {batch['batch']}"
        assert [child.tag for child in case] == tags.get(outcome(batch), ["error"])
    assert_says_all(report, " ".join(xml.getroot().itertext()) + report["command"])

    page = visit(out / "report.html", viewport=PHONE, color_scheme="dark")
    assert word in page.inner_text("h1")
    assert_says_all(report, page.inner_text("body"))
    for error in report["errors"]:
        assert f"queue {error['batch']} overflowed" in page.inner_text(".card.error")
    for batch in drawn:
        assert_states(batch, page.inner_text(f"[data-batch='{batch['batch']}'] figcaption"))
    listed = page.locator(".finding .rows summary").all_inner_texts()
    assert [int(it.split()[0]) for it in listed] == [len(it["rows"]) for it in report["findings"]]
    signs = [text[0] for text in page.locator("#row-choice option").all_inner_texts()]
    assert len(signs) == sum(it["rows"] for it in batches)
    assert sum(sign in "✕≠" for sign in signs) == sum(map(wrong_rows, batches))
    settled = [it["rows"] - wrong_rows(it) for it in batches if it["verdict"] != "inconclusive"]
    assert signs.count("✓") == sum(settled)
    assert_fits_a_phone(page)

    if kind == "shrunk":
        bug_report = (out / "bug-report.md").read_text()
        assert report["findings"][0]["summary"] in bug_report
        assert f"{times(report['findings'][0]['level'])}x the rounding noise" in bug_report
