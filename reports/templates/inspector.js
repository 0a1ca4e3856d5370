// One row and one step: the tokens of both sides, and the same prompt elsewhere.

const SAME_PROMPT_ROWS = 3;
const NEAR_TIE = 1;

function state(row) {
  if (!row.wrong) return element("b", { class: "pass" }, "✓ clean");
  const symptom = row.symptom ? `, ${row.symptom}` : "";
  return element("b", { class: "fail" }, `✕ wrong from step ${row.onset}${symptom}`);
}

// The text of a row's `token`s or `forced` tokens.
const text = (steps, side) => whole(steps.map((step) => (step[side] || side === "token" ? pieces[step[side]] : "")).join(""));

function showRow(row) {
  const prompt = data.prompts[row.prompt];
  const isForced = row.pass === "forced";
  const traits = [`prompt ${row.name}`, data.names.pass[row.pass]];
  if (Object.keys(data.names.workload).length > 1) traits.push(data.names.workload[row.workload]);
  if (row.padded) traits.push("padded");
  if (row.reused) traits.push("reused slot");
  if (!row.greedy) traits.push("sampled");
  byId("row-title").textContent = place(row);
  byId("row-state").replaceChildren(state(row), element("span", { class: "quiet" }, ` · ${traits.join(" · ")}`));
  byId("prompt-title").textContent = `Prompt, ${counted(prompt.length, "token")}`;
  byId("prompt").textContent = whole(prompt.text);
  byId("prompt").scrollTop = byId("prompt").scrollHeight;
  byId("text-title").textContent = isForced ? "Fixed text" : "Device's output";
  byId("text").textContent = text(row.steps, isForced ? "forced" : "token");
  drawCurve(row);
  drawTokens(row);
  drawSamePrompt(row);
}

function drawTokens(row) {
  const isForced = row.pass === "forced";
  byId("tokens-title").textContent = isForced
    ? "What each side would pick next, while both are fed the fixed text"
    : "The device's tokens, and the reference's pick after the same text";
  const token = (step, index) => {
    const kind = flip(row, index);
    const sign = { real: "≠", harmless: "≈" }[kind] ?? "";
    const lines = [pieces[step.token], sign + pieces[step.best]];
    if (isForced) lines.push(step.forced ? pieces[step.forced] : "");
    const classes = ["token", kind, index === row.onset && "onset"].filter(Boolean).join(" ");
    return element("div", { id: `token-${index}`, class: classes, role: "option", "data-step": index }, lines.join("\n"));
  };
  const sides = element("div", { class: "sides", "aria-hidden": true }, `device\nreference${isForced ? "\nfed" : ""}`);
  byId("tokens").replaceChildren(sides);
  row.steps.forEach((step, index) => byId("tokens").append(token(step, index)));
}

// At each batch size: this row, a wrong one and a clean one first, as far as there are any.
function drawSamePrompt(row) {
  const same = rows.filter((other) => other.prompt === row.prompt && other.pass === row.pass);
  const shown = [...new Set(same.map((other) => other.batch))].sort((a, b) => a - b).flatMap((batch) => {
    const there = same.filter((other) => other.batch === batch);
    const first = [row, there.find((other) => other.wrong), there.find((other) => !other.wrong)];
    const chosen = new Set([...first.filter((other) => other?.batch === batch), ...there]);
    return [...chosen].slice(0, SAME_PROMPT_ROWS).sort((a, b) => a.slot - b.slot);
  });
  const steps = largest(shown.map((other) => other.steps.length), 1);
  const from = Math.max((row.onset ?? 0) - 6, 0);
  const line = (other) => {
    const strip = element("canvas", { "aria-hidden": true });
    paintLine(easel(strip, 200, 12), other, steps, 0, 0, 200, 12);
    const said = (start, end) => text(other.steps.slice(start, end), "token");
    const onset = clamp(other.onset ?? Infinity, from, from + 60);
    const after = said(onset, from + 60);
    const link = element("a", { href: `#row=${other.index}&step=${other.onset ?? row.onset ?? 0}` }, place(other));
    return element(
      "tr",
      { "aria-current": other === row ? "true" : null },
      ...[link, state(other), strip].map((content) => element("td", {}, content)),
      element("td", { class: "mono" }, from ? "…" : "", said(from, onset), after && element("mark", { class: "wrong" }, after)),
    );
  };
  const rest = same.length - shown.length;
  const heads = [rest ? `Row (${rest} more not listed)` : "Row", "Verdict", "Error by step", "The device's tokens"];
  byId("same").replaceChildren(element("tr", {}, ...heads.map((head) => element("th", {}, head))), ...shown.map(line));
}

function stepSentences(row, index) {
  const step = row.steps[index];
  const sentences = [];
  if (step.nonFinite) sentences.push("The device's logits are NaN or infinite.");
  else if (step.ratio === null) sentences.push("The device gave no logits.");
  else {
    const sizes = `${figure(step.ratio * step.noise)} logits against ${figure(step.noise)}`;
    sentences.push(`At this step alone, the error is about ${times(step.ratio)} the rounding noise: ${sizes}.`);
    if (step.ratio > 1 && !(row.wrong && index >= row.onset)) {
      sentences.push(step.ratio <= HEAT_EDGES[2] ? "That is normal for a single step." : "That is high, but one such step is too little to fail a row.");
    }
  }
  if (step.regret === null) sentences.push(`${step.token === step.best ? "Both sides pick" : "The device picks"} ${quoted(step.token)}.`);
  else {
    const gap = `${figure(step.regret)} logits below its own pick, ${quoted(step.best)}`;
    sentences.push(`The device picks ${quoted(step.token)}, which the reference puts ${gap}.`);
    if (!row.greedy) sentences.push("This row is sampled, so its token need not be the best.");
    else if (flip(row, index) === "harmless") {
      sentences.push(step.regret < NEAR_TIE ? "Rounding can swap two tokens that are so nearly tied." : "One such pick is too little to fail a row.");
    }
  }
  if (step.forbidden) sentences.push("The device's own logits do not allow its token.");
  if (step.fragile) sentences.push("A router nearly ties here, so rounding may have chosen another expert.");
  return sentences.join(" ");
}

function topTable(side, top, picked) {
  const line = ({ token, gap }) =>
    element(
      "tr",
      { title: `id ${tokenIds[token]}` },
      element("td", { class: token === picked ? "picked" : null }, token === picked ? "▸" : " ", " ", pieces[token]),
      element("td", {}, gap ? `−${gap < 100 ? gap.toFixed(2) : figure(gap)}` : gap === null ? "none" : "0"),
    );
  const head = element("tr", {}, element("th", {}, side), element("th", {}, "logit"));
  return element("table", { "aria-label": `${side}'s top tokens` }, head, ...top.map(line));
}

function showStep(row, index) {
  const list = byId("tokens");
  list.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
  const step = row.steps[index];
  if (!step) return byId("step").replaceChildren("The device gave nothing for this row.");
  const token = byId(`token-${index}`);
  token.setAttribute("aria-selected", "true");
  list.setAttribute("aria-activedescendant", token.id);
  const [top, room] = [token.offsetTop - list.scrollTop, list.clientHeight - token.offsetHeight];
  if (top < 0 || top > room) list.scrollTop += top - room / 2;
  byId("here").setAttribute("d", `M${curveGeometry(row).x(index)} ${CURVE.top}V${CURVE.bottom}`);

  const tops = topTokens(row, index);
  const note = tops
    ? "▸ is the device's pick. Each side's best logit is 0. A token such as <0xE4> is part of a character."
    : "To keep the page small, this row has no lists of top tokens.";
  if (tops && (step.nonFinite || !tops[0].length)) tops[0] = [{ token: step.token, gap: null }];
  const tables = ["Device", "Reference"].map((side, at) => tops && topTable(side, tops[at], step.token));
  byId("step").replaceChildren(
    element("h3", {}, `Step ${index}${index ? "" : " (prefill)"}, position ${data.prompts[row.prompt].length + index}`),
    element("p", {}, stepSentences(row, index)),
    element("div", { class: "tops" }, ...tables),
    element("p", { class: "quiet small" }, note),
  );
}
