// The menus that hide rows from the maps, and the captions that count what is left.

const filters = { workload: "", pass: "" };
const EVERYTHING = { workload: "All workloads", pass: "Fixed text and free generation" };
const isShown = (row) => Object.entries(filters).every(([key, value]) => !value || row[key] === value);

function addFilters(onChange) {
  for (const key of Object.keys(filters)) {
    const names = Object.entries(data.names[key]);
    if (names.length < 2) continue;
    const options = [["", EVERYTHING[key]], ...names].map(([value, name]) => element("option", { value }, name));
    // The address holds the choice. A browser that restored the menu too would contradict it.
    const menu = element("select", { id: `filter-${key}`, "aria-label": key, autocomplete: "off" }, ...options);
    menu.addEventListener("change", () => {
      filters[key] = menu.value;
      onChange();
    });
    byId("filters").append(menu);
  }
}

function showFilters(maps) {
  for (const [key, value] of Object.entries(filters)) {
    if (byId(`filter-${key}`)) byId(`filter-${key}`).value = value;
  }
  maps.forEach(recount);
}

function recount({ figure: box, batch, lines }) {
  const [count, level] = [".count", ".level"].map((name) => box.querySelector(name));
  if (!count) return;
  const wrong = lines.filter((row) => row.wrong).length;
  const hidden = rows.filter((row) => row.batch === batch).length - lines.length;
  const all = counted(lines.length, "row");
  const [kind, text] = wrong
    ? ["fail", `${words.sign} ${wrong} of ${all} ${words.rowsWrong}`]
    : !lines.length ? ["", "no such rows"] : lines[0].open ? ["", all] : ["pass", `✓ ${all} ${words.clean}`];
  [count.className, count.textContent] = [`count ${kind}`, text];
  level.dataset.unfiltered ??= level.textContent;
  level.textContent = hidden ? `${hidden} more hidden by the filter` : level.dataset.unfiltered;
}
