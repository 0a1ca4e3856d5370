// One row and one step: the error curve, the tokens of both sides, and the same prompt elsewhere.

const CURVE = { left: 44, top: 18, bottom: 130, height: 150 };
const SAME_PROMPT_ROWS = 3;
const MEASURES = {
  head: "",
  plain: ", over all logits",
  peak: ", in the worst single logit",
};

function state(row) {
  if (!row.wrong) return element("b", { class: "pass" }, "✓ clean");
  const symptom = row.symptom ? `, ${row.symptom}` : "";
  return element("b", { class: "fail" }, `✕ wrong from step ${row.onset}${symptom}`);
}

function showRow(row) {
  const prompt = data.prompts[row.prompt];
  const traits = [`prompt ${row.name}`, row.workload, `${row.pass} pass`];
  if (row.padded) traits.push("padded");
  if (row.reused) traits.push("reused slot");
  if (!row.greedy) traits.push("sampled");
  byId("row-title").textContent = place(row);
  byId("row-state").replaceChildren(state(row), element("span", { class: "quiet" }, ` · ${traits.join(" · ")}`));
  byId("prompt").replaceChildren(element("span", { class: "quiet" }, `Prompt (length ${prompt.length}): `), prompt.text);
  drawCurve(row);
  drawTokens(row);
  drawSamePrompt(row);
}

function curveGeometry(row) {
  const width = Math.max(byId("curve").clientWidth - CURVE.left, 1);
  const stride = width / Math.max(row.steps.length, 1);
  return { width, stride, x: (step) => CURVE.left + (step + 0.5) * stride };
}

function drawCurve(row) {
  const { width, stride, x } = curveGeometry(row);
  const ratios = row.steps.map((step) => step.ratio).filter((ratio) => ratio !== null);
  const [low, high] = [-2, Math.ceil(Math.log2(largest(ratios, 4)))];
  const y = (ratio) =>
    CURVE.bottom - ((Math.max(Math.log2(ratio), low) - low) / (high - low)) * (CURVE.bottom - CURVE.top);
  const text = (x, y, anchor, words, kind = null) =>
    element("text", { x, y, "text-anchor": anchor, class: kind }, words);
  const band = y(data.allowance);
  const parts = [element("rect", { class: "band", x: CURVE.left, y: band, width, height: CURVE.bottom - band })];
  for (let power = 0; power <= high; power += Math.ceil(high / 4)) {
    parts.push(element("path", { class: "grid", d: `M${CURVE.left} ${y(2 ** power)}h${width}` }));
    parts.push(text(CURVE.left - 6, y(2 ** power) + 4, "end", `${2 ** power}×`));
  }
  for (const step of stepTicks(row.steps.length, width)) {
    parts.push(text(x(step), CURVE.height - 5, "middle", String(step)));
  }
  const title = ratios.length ? `error / rounding noise${MEASURES[row.measure]}` : "no finite logits to compare";
  parts.push(text(CURVE.left + width - 6, CURVE.bottom - 6, "end", title));
  let [line, holes] = ["", ""];
  row.steps.forEach((step, index) => {
    const joined = index > 0 && row.steps[index - 1].ratio !== null;
    if (step.ratio !== null) line += `${joined ? "L" : "M"}${x(index).toFixed(1)} ${y(step.ratio).toFixed(1)}h0`;
    if (step.nonFinite) holes += `M${x(index) - 3} ${CURVE.top}l6 6m0 -6l-6 6`;
  });
  parts.push(element("path", { class: "error-line", d: line + holes }));
  if (row.wrong) {
    const at = x(row.onset) - stride / 2;
    const isLate = at > width - 100;
    parts.push(element("path", { class: "onset", d: `M${at} 2V${CURVE.bottom}` }));
    parts.push(text(at + (isLate ? -6 : 6), 11, isLate ? "end" : "start", `onset: step ${row.onset}`, "fail"));
  }
  parts.push(element("path", { id: "here", class: "here" }));
  const label = `Error by step${row.wrong ? `, wrong from step ${row.onset}` : ""}`;
  const frame = { class: "chart", width: "100%", height: CURVE.height, role: "img", "aria-label": label };
  byId("curve").replaceChildren(element("svg", frame, ...parts));
}

function drawTokens(row) {
  const isForced = row.pass === "forced";
  byId("tokens-title").textContent = isForced
    ? "Each side's pick, on the forced text"
    : "The device's tokens, and the reference's pick after the same text";
  const token = (step, index) => {
    const kind = flip(row, index);
    const sign = { real: "≠", harmless: "≈" }[kind] ?? "";
    const lines = [pieces[step.token], sign + pieces[step.best]];
    if (isForced) lines.push(step.forced ? pieces[step.forced] : "");
    const classes = ["token", kind, index === row.onset && "onset"].filter(Boolean).join(" ");
    return element("div", { id: `token-${index}`, class: classes, role: "option", "data-step": index }, lines.join("\n"));
  };
  const sides = element("div", { class: "sides", "aria-hidden": true }, `device\nreference${isForced ? "\nforced" : ""}`);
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
    const said = (start, end) => other.steps.slice(start, end).map((step) => pieces[step.token]).join("");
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
    sentences.push(`The error is ${times(step.ratio)} the rounding noise: ${sizes}.`);
  }
  const kind = flip(row, index);
  if (step.regret === null) sentences.push("Both sides pick the same token.");
  else {
    const lead = { real: "A real flip: the", harmless: "A harmless flip: the" }[kind] ?? "Sampled: the";
    sentences.push(`${lead} reference puts the device's token ${figure(step.regret)} logits below its best.`);
  }
  if (step.forbidden) sentences.push("The device's own logits do not allow its token.");
  if (step.fragile) sentences.push("A router nearly ties here, so the noise includes choosing another expert.");
  return sentences.join(" ");
}

function topTable(side, top, picked) {
  const line = ({ token, gap }) =>
    element(
      "tr",
      { title: `id ${tokenIds[token]}` },
      element("td", { class: token === picked ? "picked" : null }, token === picked ? "▸" : " ", " ", pieces[token]),
      element("td", {}, gap ? `−${gap < 100 ? gap.toFixed(2) : figure(gap)}` : "0"),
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
    ? "▸ is the device's pick. Each side's best logit is 0."
    : "To keep the page small, this row has no lists of top tokens.";
  const tables = ["Device", "Reference"].map((side, at) =>
    tops && topTable(side, step.nonFinite && at === 0 ? [] : tops[at], step.token),
  );
  byId("step").replaceChildren(
    element("h3", {}, `Step ${index}${index ? "" : " (prefill)"}, position ${data.prompts[row.prompt].length + index}`),
    element("p", {}, stepSentences(row, index)),
    element("div", { class: "tops" }, ...tables),
    element("p", { class: "quiet small" }, note),
  );
}
