// For each batch size, a heat map with a line for each row, grouped by slot.

const HEAT_EDGES = [data.allowance, 2, 4, 10, 30];
// Levels beside those of the error: no level to show, a token that stands out, and NaN.
const [BARE, TOKEN, NON_FINITE] = [-1, HEAT_EDGES.length + 1, HEAT_EDGES.length + 2];
const MAP = { left: 40, top: 14, axis: 18, height: 256, tallest: 1600, thickest: 20, thinnest: 2 };

function heat(row, index) {
  const step = row.steps[index];
  if (step.nonFinite) return NON_FINITE;
  const hasLevel = step.ratio !== null && !row.unsettled;
  const isMarked = flip(row, index) === "real" || (row.unsettled && flip(row, index));
  if (isMarked && (!hasLevel || row.fault === "tokens")) return TOKEN;
  if (!hasLevel) return BARE;
  const level = HEAT_EDGES.findIndex((edge) => step.ratio <= edge);
  return level < 0 ? HEAT_EDGES.length : level;
}

// Sizes a canvas for the screen, and gives its context with the current theme's paints.
function easel(canvas, width, height) {
  const scale = devicePixelRatio;
  [canvas.width, canvas.height] = [Math.round(width * scale), Math.round(height * scale)];
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--${name}`);
  const tile = element("canvas", { width: 4, height: 4 }).getContext("2d");
  tile.fillStyle = colour("ink");
  for (let y = 0; y < 4; y++) [3 - y, (4 - y) % 4].forEach((x) => tile.fillRect(x, y, 1, 1));
  const paints = { [BARE]: colour("bare"), [TOKEN]: colour("token"), [NON_FINITE]: pen.createPattern(tile.canvas, "repeat") };
  for (let level = 0; level < TOKEN; level++) paints[level] = colour(`heat-${level}`);
  return { pen, colour, paints };
}

// Where steps share a pixel it shows the worst of them, so one bad step is never lost.
function paintLine({ pen, colour, paints }, row, steps, left, top, width, height) {
  const columns = Math.max(1, Math.min(steps, Math.floor(width)));
  const worst = [];
  row.steps.forEach((_, index) => {
    const column = Math.floor((index * columns) / steps);
    worst[column] = Math.max(worst[column] ?? BARE, heat(row, index));
  });
  const edge = (column) => Math.round(left + (column * width) / columns);
  for (let start = 0, end = 1; start < worst.length; end++) {
    if (worst[end] === worst[start]) continue;
    pen.fillStyle = paints[worst[start]];
    pen.fillRect(edge(start), top, edge(end) - edge(start), height);
    start = end;
  }
  if (!row.wrong) return;
  const x = Math.round(left + (row.onset * width) / steps);
  pen.fillStyle = colour("card");
  pen.fillRect(x - 2, top, 5, height);
  pen.fillStyle = colour("ink");
  pen.fillRect(x - 1, top, 3, height);
}

class HeatMap {
  constructor(figureElement, choose) {
    this.batch = Number(figureElement.dataset.batch);
    this.canvas = element("canvas");
    this.cursor = element("div", { class: "cursor", hidden: "" });
    const label = `Batch ${this.batch}: ${words.error} by slot and step. Arrow keys choose a row and a step.`;
    const attributes = { class: "map", tabindex: 0, role: "application", "aria-label": label };
    this.labels = element("div", { "aria-hidden": true });
    this.box = element("div", attributes, this.canvas, this.labels, this.cursor);
    this.figure = figureElement;
    figureElement.append(this.box);
    this.box.addEventListener("click", (event) => choose(...this.under(event)));
    this.box.addEventListener("pointermove", (event) => {
      const [row, index] = this.under(event);
      const ratio = !row.unsettled && row.steps[index]?.ratio;
      const error = ratio ? `: ${times(ratio)}` : "";
      this.box.title = `Slot ${row.slot}, prompt ${row.name} (${counted(data.prompts[row.prompt].length, "token")}), ${data.names.pass[row.pass]}, step ${index}${error}`;
    });
  }

  draw(isShown) {
    this.lines = rows.filter((row) => row.batch === this.batch && isShown(row));
    this.lines.sort((a, b) => a.slot - b.slot || a.index - b.index);
    this.box.hidden = !this.lines.length;
    if (this.box.hidden) return;
    this.steps = largest(this.lines.map((row) => row.steps.length), 1);
    this.width = Math.max(this.box.clientWidth - MAP.left, 1);
    const slots = this.layOut();
    const bottom = slots.at(-1).bottom;
    const tools = easel(this.canvas, MAP.left + this.width, bottom + MAP.axis);
    this.lines.forEach((row, line) =>
      paintLine(tools, row, this.steps, MAP.left, this.tops[line], this.width, this.thickness),
    );
    this.label(tools, slots, bottom);
  }

  // Sets each line's top, and gives each slot's extent.
  layOut() {
    const count = this.lines.length;
    const fitting = clamp(Math.floor(MAP.height / count), MAP.thinnest, MAP.thickest);
    this.thickness = Math.min(fitting, MAP.tallest / count);
    const gap = new Set(this.lines.map((row) => row.slot)).size > 8 ? 1 : 3;
    const slots = [];
    let y = MAP.top - gap;
    this.tops = this.lines.map((row) => {
      if (slots.at(-1)?.slot !== row.slot) slots.push({ slot: row.slot, top: (y += gap) });
      y += this.thickness;
      Object.assign(slots.at(-1), { bottom: y, wrong: slots.at(-1).wrong || row.wrong });
      return y - this.thickness;
    });
    return slots;
  }

  label({ pen, colour }, slots, bottom) {
    pen.textBaseline = "middle";
    pen.textAlign = "right";
    // Where labels would collide, the first and last slot of a wrong stretch keep theirs.
    const isEdge = (slot, at) => slot.wrong && !(slots[at - 1]?.wrong && slots[at + 1]?.wrong);
    const regular = slots.filter((slot) => slots.length <= 16 || slot.slot % 4 === 0);
    const taken = [];
    this.labels.replaceChildren();
    for (const slot of [...slots.filter(isEdge), ...regular]) {
      const y = (slot.top + slot.bottom) / 2;
      if (taken.some((other) => Math.abs(other - y) < 13)) continue;
      taken.push(y);
      this.labels.append(element("span", { class: slot.wrong ? "slot wrong" : "slot", style: `top: ${y}px` }, slot.slot));
    }
    pen.fillStyle = colour("fail");
    for (const slot of slots.filter((slot) => slot.wrong)) pen.fillRect(MAP.left - 7, slot.top, 3, slot.bottom - slot.top);
    pen.font = "11px system-ui, sans-serif";
    pen.fillStyle = colour("quiet");
    pen.fillText("slot", MAP.left - 13, 6);
    pen.fillText("step", MAP.left - 13, bottom + 11);
    pen.textAlign = "center";
    for (const step of stepTicks(this.steps, this.width)) {
      pen.fillText(step, MAP.left + ((step + 0.5) * this.width) / this.steps, bottom + 11);
    }
  }

  under(event) {
    const box = this.canvas.getBoundingClientRect();
    const line = this.tops.findLastIndex((top) => top <= event.clientY - box.top);
    const step = Math.floor(((event.clientX - box.left - MAP.left) / this.width) * this.steps);
    return [this.lines[Math.max(line, 0)], clamp(step, 0, this.steps - 1)];
  }

  point(row, step) {
    const line = this.lines.indexOf(row);
    this.cursor.hidden = line < 0;
    if (line < 0) return;
    const stride = this.width / this.steps;
    Object.assign(this.cursor.style, {
      left: `${MAP.left + step * stride}px`,
      top: `${this.tops[line]}px`,
      width: `${Math.max(stride, 2)}px`,
      height: `${this.thickness}px`,
    });
  }
}

function drawScale() {
  const entry = (attributes, text) => element("span", {}, element("i", attributes), ` ${text}`);
  const swatch = (name, text) => entry({ style: `background: var(--${name})` }, text);
  const has = (level) => rows.some((row) => row.steps.some((_, at) => heat(row, at) === level));
  const edges = HEAT_EDGES.map(figure);
  const shades = ["within rounding noise", ...edges.map((edge) => `>${edge}×`)];
  const entries = shades.some((_, at) => has(at)) ? shades.map((text, at) => swatch(`heat-${at}`, text)) : [];
  const isUnsettled = rows.some((row) => row.unsettled);
  if (has(BARE)) entries.push(swatch("bare", isUnsettled ? "the same token" : "a token with no logits"));
  if (has(TOKEN)) entries.push(swatch("token", data.compared ? "another token" : "a wrong token"));
  if (has(NON_FINITE)) entries.push(entry({ class: "hatched" }, "NaN or infinite"));
  if (rows.some((row) => row.wrong)) entries.push(entry({ style: "width: 3px; background: var(--ink)" }, `first ${words.wrong} step`));
  byId("scale").replaceChildren(...entries);
}
