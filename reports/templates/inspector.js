// One row and one step: the tokens of both sides, and the same prompt elsewhere.

const SAME_PROMPT_ROWS = 3;
// In logits.
const NEAR_TIE = 1;
const MARKS = {
  harmless: ["≈", "differs by rounding: harmless"],
  open: ["?", "differs; whether by rounding is not known"],
  real: ["≠", data.compared ? "differs beyond rounding" : "shows the fault"],
};
const signOf = (row) => (row.wrong ? words.sign : row.open ? "?" : "✓");

function state(row) {
  if (row.open) return element("b", { class: "inconclusive" }, "? not settled");
  if (!row.wrong) return element("b", { class: "pass" }, `✓ ${words.clean}`);
  const symptom = row.symptom ? `, ${row.symptom}` : "";
  return element("b", { class: "fail" }, `${words.sign} ${onsetWords(row)}${symptom}`);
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
  if (!row.greedy) traits.push(`sampled with ${row.sampling}`);
  byId("row-title").textContent = place(row);
  byId("row-state").replaceChildren(state(row), element("span", { class: "quiet" }, ` · ${traits.join(" · ")}`));
  byId("prompt-title").textContent = `Prompt, ${counted(prompt.length, "token")}`;
  byId("prompt").textContent = whole(prompt.text);
  byId("prompt").scrollTop = byId("prompt").scrollHeight;
  const isDamaged = row.text !== undefined;
  byId("text-title").textContent = isForced && !isDamaged ? "Fixed text" : `${capital(words.device)}${data.compared ? "" : "'s"} output`;
  byId("text").textContent = row.text ?? text(row.steps, isForced ? "forced" : "token");
  byId("spelled").textContent = text(row.steps, "token");
  byId("spelled").hidden = byId("spelled-title").hidden = !isDamaged;
  byId("evidence").textContent = row.evidence ?? "";
  byId("evidence").hidden = byId("evidence-title").hidden = !row.evidence;
  drawCurve(row);
  drawTokens(row);
  drawSamePrompt(row);
}

function drawTokens(row) {
  const isForced = row.pass === "forced";
  byId("tokens-title").textContent = isForced
    ? "What each side would pick next, while both are fed the fixed text"
    : `${capital(words.theDevice)}'s tokens, and ${words.theReference}'s ${row.greedy ? "pick" : "likeliest"} after the same text`;
  const token = (step, index) => {
    const kind = flip(row, index);
    const sign = kind && step.token !== step.best ? MARKS[kind][0] : "";
    const lines = [pieces[step.token], sign + pieces[step.best]];
    if (isForced) lines.push(step.forced ? pieces[step.forced] : "");
    const classes = ["token", kind, index === row.onset && "onset"].filter(Boolean).join(" ");
    return element("div", { id: `token-${index}`, class: classes, role: "option", "data-step": index }, lines.join("\n"));
  };
  const sides = element("div", { class: "sides", "aria-hidden": true }, `${words.device}\n${words.reference}${isForced ? "\nfed" : ""}`);
  byId("tokens").replaceChildren(sides);
  row.steps.forEach((step, index) => byId("tokens").append(token(step, index)));
  const used = Object.entries(MARKS).filter(([kind]) => row.steps.some((_, index) => flip(row, index) === kind));
  if (row.wrong) used.push(["onset", [" ", `first ${words.wrong} step`]]);
  const entry = ([kind, [sign, meaning]]) => element("span", {}, element("span", { class: `token ${kind}` }, sign), ` ${meaning}`);
  byId("marks").replaceChildren(...used.map(entry));
}

// Lists a few rows for each batch size, preferring this row, then a wrong row and a clean row.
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
    const onset = clamp(other.fault === "text" ? Infinity : (other.onset ?? Infinity), from, from + 60);
    const after = said(onset, from + 60);
    const step = Math.min(other.onset ?? row.onset ?? 0, lastStep(other));
    const link = element("a", { href: `#row=${other.index}&step=${step}` }, place(other));
    return element(
      "tr",
      { "aria-current": other === row ? "true" : null },
      ...[link, state(other), strip].map((content) => element("td", {}, content)),
      element("td", { class: "mono" }, from ? "…" : "", said(from, onset), after && element("mark", { class: "wrong" }, after)),
    );
  };
  const rest = same.length - shown.length;
  const heads = [rest ? `Row (${rest} more not listed)` : "Row", "Verdict", "By step", `${capital(words.theDevice)}'s tokens`];
  byId("same").replaceChildren(element("tr", {}, ...heads.map((head) => element("th", {}, head))), ...shown.map(line));
}

function logitsSentence(row, index) {
  const step = row.steps[index];
  if (step.nonFinite) return `${capital(words.theDevice)}'s logits are NaN or infinite.`;
  if (step.ratio === null) return `${capital(words.theDevice)} gave no logits.`;
  const size = `${figure(step.ratio * step.noise)} logits`;
  if (row.unsettled) return `At this step the two differ by ${size}.`;
  if (step.ratio < 1e-6) return "Both sides have the same logits.";
  const sentence = `At this step alone, the ${words.error} is about ${times(step.ratio)} the rounding noise: ${size} against ${figure(step.noise)}.`;
  if (step.ratio <= 1 || row.open || (row.fault === "logits" && index >= row.onset)) return sentence;
  return `${sentence} ${step.ratio <= HEAT_EDGES[2] ? "That is normal for a single step." : "That is high, but one such step is too little to fail a row."}`;
}

function tokenSentences(row, index) {
  const step = row.steps[index];
  const picks = `${capital(words.theDevice)} ${row.greedy ? "picks" : "draws"} ${quoted(step.token)}`;
  if (step.regret === null && step.token === step.best) return row.greedy ? `Both sides pick ${quoted(step.token)}.` : `${picks}, the likeliest token.`;
  if (step.regret === null) return `${picks}.`;
  const sentence = `${picks}, which ${words.theReference} puts ${figure(step.regret)} logits below its own pick, ${quoted(step.best)}.`;
  if (flip(row, index) !== "harmless") return sentence;
  return `${sentence} ${step.regret < NEAR_TIE ? "Rounding can swap two tokens that are so nearly tied." : "One such pick is too little to fail a row."}`;
}

function stepSentences(row, index) {
  const { draw, forbidden, fragile } = row.steps[index];
  const sentences = [logitsSentence(row, index), tokenSentences(row, index)];
  if (draw?.chance) sentences.push(`With ${row.sampling}, its probability is ${percent(draw.chance)}.`);
  else if (draw) sentences.push(`Sampling with ${row.sampling} rules that token out.`);
  else if (forbidden) sentences.push(`${capital(words.theDevice)}'s own logits do not allow its token.`);
  else if (!row.greedy) sentences.push("This row is sampled, so its token need not be the best.");
  if (row.fault === "text") sentences.push("What is wrong in this row is its prompt, text or stop, which its logits need not show.");
  if (fragile) sentences.push("A router nearly ties here, so rounding may have chosen another expert.");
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
  if (!step) return byId("step").replaceChildren(`${capital(words.theDevice)} gave nothing for this row.`);
  const token = byId(`token-${index}`);
  token.setAttribute("aria-selected", "true");
  list.setAttribute("aria-activedescendant", token.id);
  const [top, room] = [token.offsetTop - list.scrollTop, list.clientHeight - token.offsetHeight];
  if (top < 0 || top > room) list.scrollTop += top - room / 2;
  byId("here").setAttribute("d", `M${curveGeometry(row).x(index)} ${CURVE.top}V${CURVE.bottom}`);

  const tops = topTokens(row, index);
  const note = tops
    ? `▸ is ${words.theDevice}'s pick. Each side's best logit is 0. A token such as <0xE4> is part of a character.`
    : "To keep the page small, this row has no lists of top tokens.";
  if (tops && (step.nonFinite || !tops[0].length)) tops[0] = [{ token: step.token, gap: null }];
  const tables = [words.device, words.reference].map((side, at) => tops && topTable(capital(side), tops[at], step.token));
  byId("step").replaceChildren(
    element("h3", {}, `Step ${index}${index ? "" : " (prefill)"}, position ${data.prompts[row.prompt].length + index}`),
    element("p", {}, stepSentences(row, index)),
    element("div", { class: "tops" }, ...tables),
    element("p", { class: "quiet small" }, note),
  );
}
