// The chosen row's chart: its error at each step or, where the logits are absent or right, its tokens.

const CURVE = { left: 44, top: 34, bottom: 146, height: 166 };
const MEASURES = {
  head: "",
  plain: ", over all logits",
  peak: ", in the worst single logit",
};

function curveGeometry(row) {
  const width = Math.max(byId("curve").clientWidth - CURVE.left, 1);
  const stride = width / Math.max(row.steps.length, 1);
  return { width, stride, x: (step) => CURVE.left + (step + 0.5) * stride };
}

// In each scale, `height` maps a value to a share of the plot's height.
function errorScale(row) {
  const values = row.steps.map((step) => step.ratio);
  const [low, high] = [-2, Math.ceil(Math.log2(largest(values, 4)))];
  const stride = Math.ceil(high / 4);
  return {
    title: `${capital(words.error)} / rounding noise${MEASURES[row.measure]}${row.steps.some((step) => step.nonFinite) ? "; ✕ is NaN or infinite" : ""}`,
    values,
    height: (ratio) => (Math.max(Math.log2(ratio), low) - low) / (high - low),
    ticks: Array.from({ length: Math.floor(high / stride) + 1 }, (_, at) => 2 ** (at * stride)),
    unit: "×",
    normal: data.allowance,
  };
}

function linearScale(title, values, least) {
  const high = 2 ** Math.ceil(Math.log2(largest(values, least)));
  return { title, values, height: (value) => value / high, ticks: [0, high / 2, high], unit: "" };
}

// Each draw is a bar over the random numbers that would have picked its token.
function drawnScale(row) {
  const title = `Where each draw fell, ${row.order ? "likeliest token first" : "by token id"}; fair ones scatter`;
  return { title, values: [], height: (value) => value / 100, ticks: [0, 50, 100], unit: "%", hasDraws: true };
}

function scaleOf(row) {
  const hasLogits = row.steps.some((step) => step.ratio !== null || step.nonFinite);
  const sizes = row.steps.map((step) => step.ratio && step.ratio * step.noise);
  if (hasLogits && row.unsettled) return linearScale("Difference between the two, in logits", sizes, 1 / 16);
  if (hasLogits && row.fault !== "tokens") return errorScale(row);
  if (row.steps.some((step) => step.draw)) return drawnScale(row);
  const regrets = row.steps.map((step) => step.regret ?? 0);
  return linearScale(`Logits by which ${words.theReference} prefers another token`, regrets, 1);
}

function drawCurve(row) {
  const { width, stride, x } = curveGeometry(row);
  const { title, values, height, ticks, unit, normal, hasDraws } = scaleOf(row);
  const y = (value) => CURVE.bottom - height(value) * (CURVE.bottom - CURVE.top);
  const label = (x, y, anchor, words, kind = null) =>
    element("text", { x, y, "text-anchor": anchor, class: kind }, words);
  const parts = [label(0, 11, "start", title)];
  if (normal) {
    parts.push(element("rect", { class: "band", x: CURVE.left, y: y(normal), width, height: CURVE.bottom - y(normal) }));
    parts.push(label(CURVE.left + width - 6, CURVE.bottom - 4, "end", "within rounding noise"));
  }
  for (const tick of ticks) {
    parts.push(element("path", { class: "grid", d: `M${CURVE.left} ${y(tick)}h${width}` }));
    parts.push(label(CURVE.left - 6, y(tick) + 4, "end", tick + unit));
  }
  for (const step of stepTicks(row.steps.length, width)) {
    parts.push(label(x(step), CURVE.height - 5, "middle", String(step)));
  }
  let [line, crosses] = ["", ""];
  values.forEach((value, index) => {
    const joined = index > 0 && values[index - 1] !== null;
    if (value !== null) line += `${joined ? "L" : "M"}${x(index).toFixed(1)} ${y(value).toFixed(1)}h0`;
    if (row.steps[index].nonFinite) crosses += `M${x(index) - 3} ${CURVE.top}l6 6m0 -6l-6 6`;
  });
  parts.push(element("path", { class: "error-line", d: line + crosses }));
  row.steps.forEach(({ draw }, index) => {
    if (!draw || !hasDraws) return;
    const [top, bottom] = [draw.start + draw.chance, draw.start].map((share) => y(100 * Math.min(share, 1)));
    const [thickness, kind] = [clamp(stride - 2, 1, 8), flip(row, index) ? "draw real" : "draw"];
    parts.push(element("rect", { class: kind, x: x(index) - thickness / 2, y: top - 2, width: thickness, height: bottom - top + 4 }));
  });
  if (row.wrong) {
    const at = x(row.onset) - stride / 2;
    const isLate = at > width / 2;
    parts.push(element("path", { class: "onset", d: `M${at} ${CURVE.top - 16}V${CURVE.bottom}` }));
    parts.push(label(at + (isLate ? -6 : 6), CURVE.top - 7, isLate ? "end" : "start", onsetWords(row), "fail"));
  }
  parts.push(element("path", { id: "here", class: "here" }));
  const name = `${title}, by step${row.wrong ? `; ${onsetWords(row)}` : ""}`;
  const frame = { class: "chart", width: "100%", height: CURVE.height, role: "img", "aria-label": name };
  byId("curve").replaceChildren(element("svg", frame, ...parts));
}
