// The chosen row and step, and the address, links and keys that change them.

const chosen = { row: null, step: 0 };
const maps = [...document.querySelectorAll("#maps figure")].map((box) => new HeatMap(box, pickOnMap));
const wrongRows = rows.filter((row) => row.wrong);

function choose(row, step) {
  if (!isShown(row)) {
    Object.keys(filters).forEach((key) => (filters[key] = ""));
    drawMaps();
  }
  if (row !== chosen.row) showRow(row);
  Object.assign(chosen, { row, step: clamp(step, 0, lastStep(row)) });
  showStep(row, chosen.step);
  maps.forEach((map) => map.point(row, chosen.step));
  byId("row-choice").value = row.index;
  byId("readout").hidden = byId("bad-link").hidden = true;
}

function address() {
  const set = Object.entries(filters).filter(([, value]) => value);
  return `#${new URLSearchParams([["row", chosen.row.index], ["step", chosen.step], ...set])}`;
}

// Sandboxed viewers forbid changing the address.
function setAddress(method, hash) {
  try {
    history[method](null, "", hash);
  } catch {}
}

// As `choose`, but the address then leads back here.
function pick(row, step) {
  choose(row, step);
  setAddress("replaceState", address());
}

// The inspector is often below the fold, so the answer also shows at the foot of the window.
function pickOnMap(row, step) {
  pick(row, step);
  byId("readout").hidden = false;
  byId("readout").replaceChildren(
    element("b", {}, `${place(row)}, step ${chosen.step}`),
    " ",
    state(row),
    ` ${row.steps.length ? stepSentences(row, chosen.step) : ""} `,
    element("a", { href: address() }, "Details ↓"),
  );
}

// The row, step and filters that an address names, or null unless this report has them all.
function parse(hash) {
  const given = new URLSearchParams(hash.slice(1));
  const [index, step] = ["row", "step"].map((key) => (/^\d+$/.test(given.get(key)) ? Number(given.get(key)) : NaN));
  const set = Object.fromEntries(Object.keys(filters).map((key) => [key, given.get(key) ?? ""]));
  const areKnown = Object.entries(set).every(([key, value]) => !value || Object.hasOwn(data.names[key], value));
  return rows[index] && step <= lastStep(rows[index]) && areKnown ? { row: rows[index], step, set } : null;
}

function follow(hash) {
  const target = parse(hash);
  Object.keys(filters).forEach((key) => (filters[key] = target?.set[key] ?? ""));
  drawMaps();
  if (target) pick(target.row, target.step);
  else {
    const first = parse(document.querySelector(".jump")?.getAttribute("href") ?? "");
    choose(first?.row ?? rows.at(-1), first?.step ?? 0);
    if (hash.length < 2) return;
    byId("bad-link").hidden = false;
    byId("bad-link").textContent =
      `The link ${hash} is damaged, or is for another report. ` +
      `This is ${place(chosen.row).toLowerCase()}, step ${chosen.step} instead.`;
  }
  byId("inspector").scrollIntoView({ block: target ? "nearest" : "start" });
  byId("tokens").focus({ preventScroll: true });
}

function drawMaps() {
  maps.forEach((map) => map.draw(isShown));
  showFilters(maps);
  if (chosen.row) maps.forEach((map) => map.point(chosen.row, chosen.step));
}

// If the filter hides the chosen row, the most similar visible row is chosen.
function applyFilters() {
  const { row, step } = chosen;
  const shown = rows.filter(isShown);
  const likeness = (other) => 4 * (other === row) + 2 * (other.batch === row.batch) + (other.slot === row.slot);
  drawMaps();
  if (shown.length) pick(shown.reduce((a, b) => (likeness(b) > likeness(a) ? b : a)), step);
}

function redraw() {
  drawMaps();
  showRow(chosen.row);
  showStep(chosen.row, chosen.step);
}

// Left and right move along the row; up and down move through `lines()`.
function listenForKeys(target, lines, pick) {
  target.addEventListener("keydown", (event) => {
    const stride = event.shiftKey ? 16 : 1;
    const along = { ArrowLeft: -stride, ArrowRight: stride, Home: -Infinity, End: Infinity }[event.key];
    const across = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!(along || across) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const all = lines();
    const line = all.indexOf(chosen.row);
    pick(all[line < 0 ? 0 : clamp(line + (across ?? 0), 0, all.length - 1)], chosen.step + (along ?? 0));
  });
}

function addRowControls() {
  for (const row of rows) {
    const name = `${signOf(row)} ${place(row)}, prompt ${row.name}, ${data.names.workload[row.workload]}, ${data.names.pass[row.pass]}`;
    byId("row-choice").append(element("option", { value: row.index }, name));
  }
  byId("row-choice").addEventListener("change", ({ target }) => {
    pick(rows[target.value], rows[target.value].onset ?? chosen.step);
  });
  const neighbours = {
    "next-wrong": () => wrongRows.find((row) => row.index > chosen.row.index) ?? wrongRows[0],
    "previous-wrong": () => wrongRows.findLast((row) => row.index < chosen.row.index) ?? wrongRows.at(-1),
  };
  for (const [id, neighbour] of Object.entries(neighbours)) {
    byId(id).hidden = !wrongRows.length;
    byId(id).addEventListener("click", () => pick(neighbour(), neighbour().onset));
  }
}

function addCopyButton() {
  byId("copy").hidden = false;
  byId("copy").addEventListener("click", async () => {
    getSelection().selectAllChildren(byId("command"));
    const copying = navigator.clipboard?.writeText(byId("command").textContent);
    byId("copy").textContent = (await copying?.then(() => "Copied", () => null)) ?? "Selected";
  });
}

function listen() {
  const keepInView = (choose, cursor) => (row, step) => {
    choose(row, step);
    cursor()?.scrollIntoView({ block: "nearest" });
  };
  maps.forEach((map) => listenForKeys(map.box, () => map.lines, keepInView(pickOnMap, () => map.cursor)));
  listenForKeys(byId("tokens"), () => rows, keepInView(pick, () => byId(`token-${chosen.step}`)));
  byId("tokens").addEventListener("click", ({ target }) => {
    if (target.dataset.step) pick(chosen.row, Number(target.dataset.step));
  });
  byId("curve").addEventListener("click", (event) => {
    const x = event.clientX - byId("curve").getBoundingClientRect().left - CURVE.left;
    pick(chosen.row, Math.floor(x / curveGeometry(chosen.row).stride));
  });
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#row=']");
    if (!link || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    // A new entry in the browser's history, so that Back returns to where the link was.
    if (link.getAttribute("href") !== location.hash) setAddress("pushState", link.getAttribute("href"));
    follow(link.getAttribute("href"));
  });
  addEventListener("hashchange", () => follow(location.hash));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  let width = document.body.clientWidth;
  new ResizeObserver(() => {
    if (width !== document.body.clientWidth) requestAnimationFrame(redraw);
    width = document.body.clientWidth;
  }).observe(document.body);
}

byId("inspector").hidden = false;
const outsideLogits = rows.some((row) => row.fault === "text")
  ? "A row with a wrong prompt, text or stop can have clean cells, since the reference scores the tokens that the device really saw. "
  : "";
byId("usage").textContent =
  `${outsideLogits}${wrongRows.length ? `A slot number in a box has a ${words.wrong} row. ` : ""}Click a step, or use the arrow keys.`;
byId("maps").classList.toggle("long", rows.some((row) => row.steps.length > 256));
addFilters(applyFilters);
addRowControls();
addCopyButton();
drawScale();
listen();
follow(location.hash);
