// The page's state, which is kept in the fragment of its URL, and the controls that change it.

/** @type {State} */
const initial = { ...data.start, from: 0, to: 0, search: "", zoom: "", tab: "graph", sort: data.changes ? "change" : "self" };
const graph = element("graph", HTMLCanvasElement);
const searchBox = element("search", HTMLInputElement);
const hideBox = element("hide", HTMLInputElement);

/** @returns {State} */
function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const entries = Object.entries(initial).map(([key, usual]) => {
    const text = given.get(key);
    if (text === null) return [key, usual];
    return [key, typeof usual === "boolean" ? text === "true" : typeof usual === "number" ? Number(text) || 0 : text];
  });
  return Object.fromEntries(entries);
}

let state = readAddress();
let root = treeOf(state);
let found = search(root, state.search);
let zoomed = root;

/** @param {Partial<State>} change */
function update(change) {
  /** @param {State} of */
  const shape = (of) => JSON.stringify([of.value, of.split, of.interrupts, of.inlined, of.frames, of.hide, of.half, of.group, of.reverse, of.from, of.to]);
  const before = state;
  state = { ...state, ...change };
  const reshaped = shape(state) !== shape(before);
  if (reshaped) root = treeOf(state);
  if (reshaped || state.search !== before.search) found = search(root, state.search);
  const usual = new Map(Object.entries(initial));
  const unusual = Object.entries(state).filter(([key, value]) => value !== usual.get(key));
  history.replaceState(null, "", `#${new URLSearchParams(unusual.map(([key, value]) => [key, String(value)]))}`);
  draw();
}

/** @param {TreeNode | null | undefined} node */
function zoomTo(node) {
  if (node) update({ zoom: pathTo(node).slice(1).map((step) => step.frame).join(".") });
}

/** @param {number} step */
function goToMatch(step) {
  const [count, at] = [found.places.length, found.places.indexOf(state.zoom)];
  if (count) update({ tab: "graph", zoom: found.places[at < 0 && step < 0 ? count - 1 : (at + step + count) % count] });
}

/** @param {TreeNode} node */
function describe(node) {
  const weight = data.changes ? "" : `${withUnit(node.weight, state.value)}, `;
  const change = isCode(node.frame) ? changes.get(functionOf(node.frame)) : undefined;
  return `${weight}${percent(node.weight / root.weight || 0)} of all${change ? `; self cost ${inWords(change)}` : ""}`;
}

function draw() {
  zoomed = follow(root, state.zoom.split(".").filter(Boolean).map(Number));
  for (const id of /** @type {const} */ (["split", "inlined"])) element(id, HTMLInputElement).checked = state[id];
  for (const id of /** @type {const} */ (["value", "reverse", "group", "interrupts", "frames"])) {
    const [select, value] = [element(id, HTMLSelectElement), String(state[id])];
    if (![...select.options].some((option) => option.value === value)) select.add(new Option(value));
    select.value = value;
  }
  for (const tab of ["graph", "table"]) {
    element(tab, HTMLElement).hidden = state.tab !== tab;
    element(`tab-${tab}`, HTMLElement).ariaPressed = String(state.tab === tab);
  }
  [searchBox.value, hideBox.value] = [state.search, state.hide];
  const [count, at] = [found.places.length, found.places.indexOf(state.zoom)];
  const places = at < 0 ? `in ${count} ${count === 1 ? "place" : "places"}` : `at ${at + 1} of ${count}`;
  element("matched", HTMLElement).textContent = !state.search ? "" : count ? `${percent(found.weight / root.weight)} ${places}` : "no match";
  const crumbs = element("crumbs", HTMLElement);
  const buttons = pathTo(zoomed).map((node) => Object.assign(withText("button", nameOf(node.frame)), { onclick: () => zoomTo(node) }));
  crumbs.replaceChildren(...buttons, ` ${describe(zoomed)}`);
  crumbs.scrollLeft = crumbs.scrollWidth;
  if (duration) drawTimeline(state.from, state.to);
  if (state.tab === "table") return drawTable(zoomed, state, found.names, update);

  const [nodeAt, tip] = [drawGraph(graph, zoomed, found.names), element("tip", HTMLElement)];
  graph.onclick = (event) => zoomTo(nodeAt(event) === zoomed ? zoomed.parent : nodeAt(event));
  graph.onmouseleave = () => (tip.hidden = true);
  graph.onmousemove = (event) => {
    const node = nodeAt(event);
    tip.hidden = !node;
    tip.textContent = node ? `${nameOf(node.frame)}\n${describe(node)}` : "";
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
  };
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target instanceof HTMLSelectElement || event.target === hideBox) return;
  const siblings = zoomed.parent ? childrenOf(zoomed.parent) : [];
  /** @type {Record<string, (() => void) | undefined>} */
  const keys =
    event.target === searchBox
      ? { Enter: () => goToMatch(event.shiftKey ? -1 : 1), Escape: () => searchBox.blur() }
      : {
          "/": () => searchBox.select(),
          n: () => goToMatch(1),
          N: () => goToMatch(-1),
          t: () => update({ tab: state.tab === "graph" ? "table" : "graph" }),
          s: () => update({ split: !state.split, zoom: "" }),
          r: () => update({ reverse: !state.reverse, zoom: "" }),
          Escape: () => update(state.zoom ? { zoom: "" } : { search: "" }),
          ArrowUp: () => zoomTo(zoomed.parent),
          ArrowDown: () => zoomTo(childrenOf(zoomed)[0]),
          ArrowLeft: () => zoomTo(siblings[siblings.indexOf(zoomed) - 1]),
          ArrowRight: () => zoomTo(siblings[siblings.indexOf(zoomed) + 1]),
        };
  if (keys[event.key]) event.preventDefault();
  keys[event.key]?.();
}

function showFacts() {
  document.title = element("title", HTMLElement).textContent = data.title;
  element("about", HTMLElement).textContent = data.about;
  const summary = data.summary;
  const shares = summary ? Object.entries({ user: null, kernel: null, softirq: null, ...summary.shares, "symbolized leaves": summary.symbolized_leaves, "complete stacks": summary.complete_stacks, "symbolized frames": summary.named_frames }) : [];
  const counts = summary ? Object.entries({ samples: summary.samples, lost: summary.lost_samples }) : [];
  const figures = [...counts.map(([name, count]) => [name, count.toLocaleString("en")]), ...shares.map(([name, share]) => [name, share === null ? "unseen" : percent(share)])];
  for (const [name, value] of figures) element("figures", HTMLElement).appendChild(document.createElement("div")).append(withText("dt", name), withText("dd", value));
  const notes = element("notes", HTMLDetailsElement);
  [notes.hidden, notes.open] = [data.notes.length === 0, data.changes !== null];
  notes.children[0].textContent = `${data.notes.length} ${data.notes.length === 1 ? "note" : "notes"}`;
  notes.children[1].append(...data.notes.map((note) => withText("li", note)));
  for (const [name, colour] of data.changes ? VERDICTS : KINDS.slice(0, hasWaits ? undefined : WAITING)) element("legend", HTMLElement).appendChild(withText("span", name)).style.borderColor = colour;
  element("time", HTMLElement).hidden = !duration;
  element("lane-waiting", HTMLElement).hidden = !hasWaits;
  element("value", HTMLSelectElement).append(...data.values.map((value) => new Option(value)));
  // A control is left out if it would change nothing in this profile.
  const useful = {
    value: data.values.length > 1,
    group: data.tasks.some((task) => task.some((name) => name !== null)),
    interrupts: data.stacks.some((stack) => stack[3] > 1),
    split: data.stacks.some((stack) => stack[3] > 0),
    frames: data.managed.length > 0,
    inlined: data.locations.some((names) => names.length > 1),
  };
  for (const [id, shown] of Object.entries(useful)) element(id, HTMLElement).closest("label")?.toggleAttribute("hidden", !shown);
}

function connectControls() {
  for (const id of ["split", "inlined"]) element(id, HTMLElement).onchange = () => update({ [id]: element(id, HTMLInputElement).checked, zoom: "" });
  for (const id of ["value", "group", "interrupts", "frames"]) element(id, HTMLElement).onchange = () => update({ [id]: element(id, HTMLSelectElement).value, zoom: "" });
  element("reverse", HTMLElement).onchange = () => update({ reverse: !state.reverse, zoom: "" });
  for (const tab of ["graph", "table"]) element(`tab-${tab}`, HTMLElement).onclick = () => update({ tab });
  element("next", HTMLElement).onclick = () => goToMatch(1);
  element("previous", HTMLElement).onclick = () => goToMatch(-1);
  element("all-time", HTMLElement).onclick = () => update({ from: 0, to: 0 });
  element("theme", HTMLElement).onclick = () => {
    document.documentElement.classList.toggle("dark");
    draw();
  };
  hideBox.oninput = () => update({ hide: hideBox.value, zoom: "" });
  searchBox.oninput = () => update({ search: searchBox.value });
  watchTimeline(update);
  addEventListener("keydown", onKey);
  addEventListener("resize", draw);
  addEventListener("hashchange", () => update(readAddress()));
}

document.documentElement.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);
showFacts();
connectControls();
draw();
