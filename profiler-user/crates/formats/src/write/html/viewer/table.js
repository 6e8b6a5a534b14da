// The table of functions: their costs, or in a comparison their changes.

const MAX_TABLE_ROWS = 500;

/** @param {number} key */
const pickButton = (key) => button(foldedOf(key), `function ${key}`, () => update({ picked: key === state.picked ? -1 : key }));

/** Each column has its title, a row's text in it, and the number by which it sorts a row, the largest first.
 * @returns {[string, (cost: Cost) => string, (cost: Cost) => number][]} */
function tableColumns() {
  if (!view.changes) {
    return [
      ["self", (cost) => bareShare(cost.self, view.scope), (cost) => cost.self],
      ["total", (cost) => bareShare(cost.total, view.scope), (cost) => cost.total],
    ];
  }
  /** @param {string} title @param {(change: Change) => string} text @param {(change: Change) => number} order @returns {ReturnType<typeof tableColumns>[0]} */
  const column = (title, text, order) => {
    /** @template T @param {(change: Change) => T} read @param {T} otherwise */
    const of = (read, otherwise) => (/** @type {Cost} */ cost) => {
      const change = changeAt(cost.key, view);
      return change ? read(change) : otherwise;
    };
    return [title, of(text, ""), of(order, 0)];
  };
  const [before, after] = data.changes ? ["before", "after"] : ["rest", "range"];
  return [
    column(before, (change) => percent(change.share_before), (change) => change.share_before),
    column(after, (change) => percent(change.share_after), (change) => change.share_after),
    column("change", sizeOf, (change) => change.change ?? Number.MAX_VALUE),
    column("interval", intervalOf, (change) => change.low ?? 0),
    // Significant rises and falls come first alike.
    column("verdict", verdictOf, (change) => (change.significant ? 2 + Math.abs(change.share_after - change.share_before) : change.share_after)),
  ];
}

function tableCaption() {
  if (!view.changes) return describeScope(view);
  if (data.changes) return `Before and after are a function's ${data.comparedCost}, as a share of the whole of that side.`;
  const within = view.scope === view.whole ? "all" : "the zoom";
  return `Rest and range are a function's self cost, as a share of ${within} in that time. The change is in cost per second, and its interval takes samples to be independent.`;
}

/** `state.sort` is a column, with a minus before it for the other direction. */
function drawTable() {
  const [table, columns] = [element("table", HTMLTableElement), tableColumns()];
  const titles = [...columns.map(([title]) => title), "function"];
  const isReversed = state.sort.startsWith("-");
  const sorted = titles.find((title) => title === state.sort.slice(Number(isReversed))) ?? (view.changes ? "verdict" : "self");
  // A function that ran only in the rest of the recording is a change too.
  const all = costsOf(view.changes ? view.stacks.all.filter(view.isInZoom) : view.zoomed.stacks);
  const isFound = (/** @type {Cost} */ { key }) => !view.found || view.found.matches(key) || ((key & 7) === USER && view.found.matches(key + 1));
  const costs = all.filter((cost) => isFound(cost) && (!view.changes || changeAt(cost.key, view)));
  const order = columns.find(([title]) => title === sorted)?.[2];
  costs.sort((a, b) => (isReversed ? -1 : 1) * (order ? order(b) - order(a) || b.total - a.total : nameOf(a.key).localeCompare(nameOf(b.key))));

  const heading = (/** @type {string} */ title) => {
    const arrow = title !== sorted ? "" : isReversed ? " ↑" : " ↓";
    return button(title + arrow, `column ${title}`, () => update({ sort: title === sorted && !isReversed ? `-${title}` : title }));
  };
  table.createCaption().textContent = tableCaption();
  table.tHead?.replaceChildren(tableRow("th", titles.map(heading)));
  const rows = costs.slice(0, MAX_TABLE_ROWS).map((cost) => {
    const [row, change] = [tableRow("td", [...columns.map(([, text]) => text(cost)), pickButton(cost.key)]), changeAt(cost.key, view)];
    row.classList.toggle("picked", cost.key === state.picked);
    if (change?.significant) row.classList.add(verdictOf(change));
    return row;
  });
  const none = view.found && rows.length === 0 ? `No function${view.changes ? " with self cost" : ""} matches the search.` : "";
  const remark = costs.length > rows.length ? `Search to see ${(costs.length - rows.length).toLocaleString("en")} more.` : none;
  table.tBodies[0].replaceChildren(...rows, ...(remark ? [make("tr", Object.assign(make("td", remark), { colSpan: titles.length }))] : []));
}
