// The chosen row's chart: its error at each step or, without logits, how unlikely its tokens are.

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

// `height` takes a value to a share of the plot's height.
function errorScale(row) {
  const values = row.steps.map((step) => step.ratio);
  const [low, high] = [-2, Math.ceil(Math.log2(largest(values, 4)))];
  const stride = Math.ceil(high / 4);
  return {
    title: `Error / rounding noise${MEASURES[row.measure]}${row.steps.some((step) => step.nonFinite) ? "; ✕ is NaN or infinite" : ""}`,
    values,
    height: (ratio) => (Math.max(Math.log2(ratio), low) - low) / (high - low),
    ticks: Array.from({ length: Math.floor(high / stride) + 1 }, (_, at) => 2 ** (at * stride)),
    unit: "×",
    normal: data.allowance,
  };
}

function tokenScale(row) {
  const values = row.steps.map((step) => step.regret ?? 0);
  const high = 2 ** Math.ceil(Math.log2(largest(values, 1)));
  const title = "Logits by which the reference prefers another token";
  return { title, values, height: (gap) => gap / high, ticks: [0, high / 2, high], unit: "" };
}

function drawCurve(row) {
  const { width, stride, x } = curveGeometry(row);
  const hasLogits = row.steps.some((step) => step.ratio !== null || step.nonFinite);
  const { title, values, height, ticks, unit, normal } = (hasLogits ? errorScale : tokenScale)(row);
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
  if (row.wrong) {
    const at = x(row.onset) - stride / 2;
    const isLate = at > width / 2;
    parts.push(element("path", { class: "onset", d: `M${at} ${CURVE.top - 16}V${CURVE.bottom}` }));
    parts.push(label(at + (isLate ? -6 : 6), CURVE.top - 7, isLate ? "end" : "start", `wrong from step ${row.onset}`, "fail"));
  }
  parts.push(element("path", { id: "here", class: "here" }));
  const name = `${title}, by step${row.wrong ? `; wrong from step ${row.onset}` : ""}`;
  const frame = { class: "chart", width: "100%", height: CURVE.height, role: "img", "aria-label": name };
  byId("curve").replaceChildren(element("svg", frame, ...parts));
}
