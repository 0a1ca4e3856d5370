// The chosen row and step, and the links, keys and filters that change them.

const chosen = { row: null, step: 0 };
const filters = { workload: "", pass: "" };
const maps = [...document.querySelectorAll("#maps figure")].map((box) => new HeatMap(box, pick));
const wrongRows = rows.filter((row) => row.wrong);
const isShown = (row) => Object.entries(filters).every(([key, value]) => !value || row[key] === value);

function choose(row, step) {
  if (row !== chosen.row) showRow(row);
  Object.assign(chosen, { row, step: clamp(step, 0, Math.max(row.steps.length - 1, 0)) });
  showStep(row, chosen.step);
  maps.forEach((map) => map.point(row, chosen.step));
  byId("row-choice").value = row.index;
}

// As `choose`, but the address then leads back here. Sandboxed viewers forbid changing it.
function pick(row, step) {
  choose(row, step);
  try {
    history.replaceState(null, "", `#row=${row.index}&step=${chosen.step}`);
  } catch {}
}

function follow(address) {
  const [, row, step] = /#row=(\d+)&step=(\d+)$/.exec(address) ?? [];
  if (rows[row]) pick(rows[row], Number(step));
  return Boolean(rows[row]);
}

function reveal() {
  byId("inspector").scrollIntoView({ block: "nearest" });
  byId("tokens").focus({ preventScroll: true });
}

function drawMaps() {
  maps.forEach((map) => map.draw(isShown));
  if (chosen.row) maps.forEach((map) => map.point(chosen.row, chosen.step));
}

function redraw() {
  drawMaps();
  showRow(chosen.row);
  showStep(chosen.row, chosen.step);
}

// Left and right move along the row; up and down move through `lines()`.
function listenForKeys(target, lines) {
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

function addFilter(key, everything) {
  const values = [...new Set(rows.map((row) => row[key]))];
  if (values.length < 2) return;
  const options = values.map((value) => element("option", { value }, value));
  const menu = element("select", { "aria-label": key }, element("option", { value: "" }, everything), ...options);
  menu.addEventListener("change", () => {
    filters[key] = menu.value;
    drawMaps();
  });
  byId("filters").append(menu);
}

function addRowControls() {
  for (const row of rows) {
    const name = `${row.wrong ? "✕" : "✓"} ${place(row)}, ${row.name}, ${row.workload}, ${row.pass}`;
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
  maps.forEach((map) => listenForKeys(map.box, () => map.lines));
  listenForKeys(byId("tokens"), () => rows);
  byId("tokens").addEventListener("click", ({ target }) => {
    if (target.dataset.step) pick(chosen.row, Number(target.dataset.step));
  });
  byId("curve").addEventListener("click", (event) => {
    const x = event.clientX - byId("curve").getBoundingClientRect().left - CURVE.left;
    pick(chosen.row, Math.floor(x / curveGeometry(chosen.row).stride));
  });
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#row=']");
    if (!link || event.ctrlKey || event.metaKey || !follow(link.href)) return;
    event.preventDefault();
    reveal();
  });
  addEventListener("hashchange", () => follow(location.hash) && reveal());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  let width = document.body.clientWidth;
  new ResizeObserver(() => {
    if (width !== document.body.clientWidth) requestAnimationFrame(redraw);
    width = document.body.clientWidth;
  }).observe(document.body);
}

byId("inspector").hidden = false;
byId("hint").textContent =
  "Each line is one row, grouped by slot; ✕ marks a slot with a wrong row. Click a step, or use the arrow keys.";
byId("maps").classList.toggle("long", rows.some((row) => row.steps.length > 256));
addFilter("workload", "All workloads");
addFilter("pass", "Both passes");
addRowControls();
addCopyButton();
drawScale();
drawMaps();
listen();
if (follow(location.hash)) reveal();
else {
  const [, row, step] = /(\d+)\D+(\d+)$/.exec(document.querySelector(".jump")?.hash) ?? [];
  choose(rows[row] ?? rows.at(-1), Number(step ?? 0));
}
