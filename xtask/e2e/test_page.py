"""A run's page, in Chromium."""

import re
import statistics

import numpy as np
import pytest
import torch
import transformers
from conftest import PHONE, assert_fits_a_phone
from playwright.sync_api import expect

SCREENS = pytest.mark.parametrize("screen", [{"width": 1280, "height": 800}, PHONE])
PROMPTS = [[5, 80, 97, 110], [84, 104, 101, 40], [73, 110, 49, 56]]


def assert_shows(page, row, step):
    expect(page.locator("#row-title")).to_have_text(f"Batch {row['batch']}, slot {row['slot']}")
    expect(page.locator("#row-state")).to_contain_text(f"prompt {row['prompt']}")
    expect(page.locator("#step h3")).to_contain_text(re.compile(rf"^Step {step}\b"))
    expect(page.locator("#tokens [aria-selected]")).to_have_attribute("data-step", str(step))


def follow(jump, page, row):
    """Clicks a finding's link, and returns its step, which is one of the row's wrong ones."""
    step = int(jump.inner_text().split()[-1])
    jump.click()
    assert_shows(page, row, step)
    assert step >= row["step"]
    return step


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_finding_leads_to_its_row_and_step(visit, simulate, scheme):
    folder, report = simulate(1, "--steps", "18", "--inject", "index-wrap")
    page = visit(folder / "report.html", "#row=0&step=0", color_scheme=scheme)
    finding = report["findings"][0]
    expect(page.locator("#row-state")).to_contain_text("clean")
    expect(page.locator(".finding h2").first).to_have_text(finding["summary"])
    expect(page.locator("#command")).to_have_text(report["command"])

    (row,) = [row for row in finding["rows"] if row["row"] == report["examples"][0]["row"]]
    later = follow(page.locator(".jump").first, page, row) - row["step"]
    expect(page.locator("#step")).to_be_in_viewport()
    expect(page.locator("#step h3")).to_contain_text(f"position {row['position'] + later}")
    expect(page.locator("#curve")).to_contain_text(f"wrong from step {row['step']}")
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
    for key in ["Tab", "Tab", "Enter", "ArrowRight", "ArrowRight"]:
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
    expect(page.locator("#row-state")).to_contain_text("generating freely")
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
    page = visit(folder / "report.html", viewport=PHONE)
    expect(page.locator("#step")).to_contain_text("NaN or infinite")
    expect(page.locator("#scale")).to_contain_text("NaN or infinite")
    expect(page.locator("#curve")).to_contain_text("NaN or infinite")
    assert_fits_a_phone(page)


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


@pytest.fixture(scope="module")
def generated(tiny_model):
    """A healthy capture."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.bfloat16)
    keep = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    out = model.generate(torch.tensor(PROMPTS), max_new_tokens=16, **keep)
    logits = torch.stack(out.logits, dim=1).numpy()
    return {"input_ids": PROMPTS, "tokens": out.sequences[:, 4:].numpy(), "logits": logits}


@pytest.fixture
def check(logitdiff, tiny_model, tmp_path):
    """`check(1, input_ids=..., tokens=...)` is the page and report of a capture that exits 1."""

    def run(code, **tensors):
        np.savez(tmp_path / "capture.npz", **tensors)
        flags = ["--model", tiny_model(), "--dtype", "bf16", "--out", "run", "--json"]
        report = logitdiff("check", "capture.npz", *flags).expect(code).json
        return tmp_path / "run" / "report.html", report

    return run


def test_characters_of_several_tokens_show_whole(visit, check, tiny_model):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tiny_model() / "tokenizer.json")
    )
    prompt, output = "今天的天气 🙂 très", "很好🙂很好很好"
    ids, tokens = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, output))
    assert len(ids) > len(prompt)
    path, report = check(1, input_ids=[ids], tokens=[tokens[:-1]])
    page = visit(path)
    expect(page.locator("#prompt")).to_have_text(prompt)
    expect(page.locator("#text")).to_have_text(output[:-1] + "<0xE5><0xA5>")
    expect(page.locator("#token-0")).to_contain_text("<0xE5>")
    expect(page.locator(".example")).to_contain_text(prompt)
    assert "\ufffd" not in page.inner_text("body") + str(report["examples"])


@SCREENS
def test_a_click_on_a_map_answers_within_the_window(visit, row_stride, screen):
    page = visit(row_stride[0] / "report.html", viewport=screen)
    canvas = page.locator("[data-batch='1'] canvas")
    canvas.evaluate("canvas => canvas.scrollIntoView({block: 'end'}) || scrollBy(0, -40)")
    box = canvas.bounding_box()
    page.mouse.click(box["x"] + box["width"] - 3, box["y"] + 20)
    expect(page.locator("#step")).not_to_be_in_viewport()
    expect(page.locator("#readout")).to_be_in_viewport(ratio=1)
    expect(page.locator("#readout")).to_contain_text(re.compile("Batch 1, slot 0, step 11.*noise"))
    page.locator("#readout a").click()
    expect(page.locator("#curve")).to_be_in_viewport()
    expect(page.locator("#step h3")).to_contain_text("Step 11,")


def test_captions_and_maps_follow_the_filter_also_after_back(visit, row_stride):
    folder, report = row_stride
    page = visit(folder / "report.html")
    caption, menu = page.locator("[data-batch='4'] figcaption"), page.locator("#filter-pass")
    wrong, rows = report["findings"][0]["rows"], report["batches"][1]["rows"]
    expect(caption).to_contain_text(f"{len(wrong)} of {rows} rows wrong")
    picture = "document.querySelector(`[data-batch='4'] canvas`).toDataURL()"
    unfiltered = page.evaluate(picture)

    menu.select_option("forced")
    forced = f"{sum(row['pass'] == 'forced' for row in wrong)} of {rows // 2} rows wrong"
    expect(caption).to_contain_text(forced)
    expect(page.locator("#row-state")).to_contain_text("fed a fixed text")
    filtered = page.evaluate(picture)
    page.goto("about:blank")
    page.go_back()
    expect(menu).to_have_value("forced")
    expect(caption).to_contain_text(forced)
    assert page.evaluate(picture) == filtered != unfiltered

    page.locator(".jump").click()
    expect(menu).to_have_value("")
    assert page.evaluate(picture) == unfiltered


def test_a_passed_page_says_that_its_scatter_is_normal(visit, simulate):
    page = visit(simulate(0, "--batch", "4")[0] / "report.html")
    walk = """tokens => [...Array(32)].map(() => {
        tokens.dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowRight"}));
        return document.querySelector("#step p").textContent;
    })"""
    sentences = page.locator("#tokens").evaluate(walk)
    high = [text for text in sentences if float(re.search(r"about ([\d.]+)", text)[1]) > 1]
    assert high and all("normal" in text for text in high)
    expect(page.locator("#hint")).to_contain_text("cells of up to 4")
    # The shades are the other way round in dark mode, so the hint names none.
    expect(page.locator("#hint")).not_to_contain_text(re.compile(r"\b(orange|red|dark)"))
    expect(page.locator("#terms")).to_contain_text(re.compile("A row is.*Rounding noise is"))
    assert not re.search("twin|band|ragged|free pass|flip", page.inner_text("body"))


def test_wrong_slots_are_labelled_with_their_numbers_alone(visit, row_stride):
    page = visit(row_stride[0] / "report.html")
    expect(page.locator("[data-batch='4'] .slot.wrong")).to_have_text(["1", "3", "2"])
    expect(page.locator("[data-batch='4'] .slot:not(.wrong)")).to_have_text(["0"])


@pytest.mark.parametrize(
    "address",
    ["#row=1&step=12", "#row=999&step=1", "#row=1&ste", "#row=1&step=-1", "#row=1&step=1&pass=f"],
)
def test_a_damaged_link_says_so(visit, row_stride, address):
    page = visit(row_stride[0] / "report.html", address)
    expect(page.locator("#bad-link")).to_contain_text(f"{address} is damaged")
    expect(page.locator("#bad-link")).to_be_in_viewport()
    page.locator("#token-2").click()
    expect(page.locator("#bad-link")).to_be_hidden()


def test_a_finding_has_one_size_and_its_rows_have_the_numbers_of_the_json(
    visit, logitdiff, row_stride
):
    folder, report = row_stride
    (finding,) = report["findings"]
    page = visit(folder / "report.html")
    texts = [
        page.inner_text(".finding .points") + page.inner_text("#maps"),
        logitdiff("report", folder).stdout,
        (folder / "report.md").read_text(),
    ]
    for text in texts:
        sizes = re.findall(r"(?<![\w.])([\d.]+)(?:x|\u00d7| times)", text)
        assert [size for size in sizes if float(size) > 2] == [f"{finding['level']:.0f}"], text

    page.locator(".rows summary").click()
    lines = page.locator(".rows tr").all_inner_texts()[1:]
    for line, row in zip(lines, finding["rows"], strict=True):
        numbers = [str(row["step"]), str(row["position"]), f"{row['ratio']:.0f}\u00d7"]
        assert line.split("\t")[2:5] == numbers
    row, by_step = finding["rows"][0], []
    page.locator(".rows a").first.click()
    for _ in range(row["step"], 12):
        by_step.append(float(re.search(r"about ([\d.]+)", page.inner_text("#step p"))[1]))
        page.keyboard.press("ArrowRight")
    assert statistics.median_high(by_step) == pytest.approx(row["ratio"], rel=0.06)


@pytest.mark.parametrize("code", [0, 1])
def test_a_page_of_tokens_alone_charts_them_and_names_the_pick(visit, check, generated, code):
    tokens = generated["tokens"].copy()
    tokens[1, 6:] = ord("Q") if code else tokens[1, 6:]
    path, report = check(code, input_ids=PROMPTS, tokens=tokens)
    page = visit(path, "#row=1&step=8", viewport=PHONE)
    pick = page.inner_text("#token-8").split("\n")[0]
    expect(page.locator("#step p").first).to_contain_text(f"“{pick}”")
    expect(page.locator("#step .tops table").first).to_contain_text(pick)
    expect(page.locator("#curve")).to_contain_text("the reference prefers another token")
    assert page.locator("#curve .error-line").get_attribute("d").count("L") == 15
    assert "rounding noise" not in page.inner_text("body") + report["summary"]
    assert_fits_a_phone(page)


def test_each_of_several_findings_leads_to_its_own_row(visit, check, generated):
    tokens, logits = generated["tokens"].copy(), generated["logits"].copy()
    late = logits[0, 6:]
    late -= (late.max(1, keepdims=True) - late) * np.random.default_rng(0).random(late.shape)
    tokens[2, -1] = logits[2, -1].argmin()
    path, report = check(1, input_ids=PROMPTS, tokens=tokens, logits=logits)
    page = visit(path, viewport=PHONE)
    assert len(report["findings"]) == 2
    expect(page.locator(".finding h2")).to_have_text([it["summary"] for it in report["findings"]])
    for jump, finding in zip(page.locator(".jump").all(), report["findings"], strict=True):
        follow(jump, page, finding["rows"][0])
    assert_fits_a_phone(page)


def test_an_inconclusive_page_says_why(visit, check, generated):
    path, _ = check(4, input_ids=PROMPTS[:1], tokens=generated["tokens"][:1, :3])
    page = visit(path, viewport=PHONE)
    expect(page.locator("h1")).to_contain_text("INCONCLUSIVE Too little was compared")
    expect(page.locator(".card.inconclusive")).to_contain_text("needs at least 8 steps")
    expect(page.locator(".card.inconclusive")).to_be_in_viewport()
    assert_fits_a_phone(page)


def test_a_backend_that_never_started_has_a_remedy_and_no_maps(visit, logitdiff, tmp_path):
    logitdiff("run", "--backend", "transformers", "--python", "./absent", "--out", "run").expect(3)
    page = visit(tmp_path / "run" / "report.html", viewport=PHONE)
    expect(page.locator("h1")).to_contain_text("ERROR The backend could not start")
    expect(page.locator(".card.error")).to_contain_text("--python")
    expect(page.locator("#maps, #terms")).to_have_count(0)
    assert_fits_a_phone(page)


def test_1000_steps_stay_usable_on_a_phone(visit, simulate, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hello")
    flags = ["--prompts", tmp_path / "prompts.txt", "--batch", "1", "--steps", "1000"]
    folder, report = simulate(1, *flags, "--inject", "tile-edge:at=512")
    page = visit(folder / "report.html", viewport=PHONE)
    page.locator(".jump").first.click()
    expect(page.locator("#row-state")).to_contain_text("wrong from step 510")
    page.keyboard.press("End")
    expect(page.locator("#step h3")).to_contain_text("Step 999,")
    page.locator("#tokens").scroll_into_view_if_needed()
    expect(page.locator("#tokens [aria-selected]")).to_be_in_viewport()
    assert report["batches"][0]["steps"] % 1000 == 0
    assert_fits_a_phone(page)
