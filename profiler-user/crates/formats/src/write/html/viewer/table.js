// The table of each function's self and total time.

const MAX_TABLE_ROWS = 500;

/** @param {TreeNode} focus @param {boolean} reverse */
function costsOf(focus, reverse) {
  /** @type {Map<number, {frame: number, self: number, total: number, seenIn: Stack | null}>} */
  const costs = new Map();
  for (const stack of focus.stacks) {
    let isLeaf = true;
    for (let depth = stack.frames.length - stack.own; depth < stack.frames.length; depth++) {
      const frame = stack.frames[reverse ? depth : stack.frames.length - 1 - depth];
      if (!isCode(frame)) continue;
      // A function is one row whether it was inlined or not, and in a task or an interrupt.
      const key = frame & ~1;
      let cost = costs.get(key);
      if (!cost) costs.set(key, (cost = { frame, self: 0, total: 0, seenIn: null }));
      /** @type {boolean} */
      const isSelf = isLeaf && (stack.call ?? frame) === frame;
      if (isSelf) cost.self += stack.weight;
      if (cost.seenIn !== stack) cost.total += stack.weight;
      [cost.seenIn, isLeaf] = [stack, isLeaf && !isSelf];
    }
  }
  return [...costs.values()];
}

/** `state.sort` is a column, with a minus before it for the other direction.
 * @param {TreeNode} focus @param {State} state @param {boolean[]} matching @param {(change: Partial<State>) => void} update */
function drawTable(focus, state, matching, update) {
  const table = element("table", HTMLTableElement);
  const [column, direction] = state.sort.startsWith("-") ? [state.sort.slice(1), -1] : [state.sort, 1];
  const costs = costsOf(focus, state.reverse).filter((cost) => !state.search || matching[cost.frame >> 3]);
  /** @param {(typeof costs)[0]} cost */
  const key = (cost) => {
    const change = significantChange(cost.frame);
    if (column === "change") return change ? (change.change ?? Number.MAX_VALUE) : 0;
    return column === "total" ? cost.total : cost.self;
  };
  costs.sort((a, b) => direction * (column === "function" ? nameOf(a.frame).localeCompare(nameOf(b.frame)) : key(b) - key(a)));

  const header = document.createElement("tr");
  for (const name of ["self", "total", ...(data.changes ? ["change"] : []), "function"]) {
    const button = withText("button", name + (name !== column ? "" : direction > 0 ? " ↓" : " ↑"));
    button.onclick = () => update({ sort: state.sort === name ? `-${name}` : name });
    header.appendChild(document.createElement("th")).append(button);
  }
  table.tHead?.replaceChildren(header);
  const rows = costs.slice(0, MAX_TABLE_ROWS).map(({ frame, self, total }) => {
    const change = changes.get(functionOf(frame));
    const verdict = data.changes ? [change ? inWords(change) + (change.significant ? "" : " noise") : ""] : [];
    const row = document.createElement("tr");
    row.append(...[percent(self / focus.weight), percent(total / focus.weight), ...verdict, functionOf(frame)].map((cell) => withText("td", cell)));
    row.onclick = () => update({ tab: "graph", search: `^${nameOf(frame).replace(/[$()*+.?[\\\]^{|}]/g, "\\$&")}$` });
    return row;
  });
  table.tBodies[0].replaceChildren(...rows);
  if (costs.length > rows.length) table.tBodies[0].insertRow().append(Object.assign(withText("td", `${costs.length - rows.length} more: search to see them`), { colSpan: 4 }));
}
