// The switches, the search box, the path of the zoom and the keys.

const searchBox = element("search", HTMLInputElement);
const hideBox = element("hide", HTMLInputElement);
const TABS = ["graph", "table", "waits"];
const CHOICES = /** @type {const} */ (["value", "reverse", "half", "group", "interrupts", "frames"]);
const CHECKS = /** @type {const} */ (["split", "inlined"]);
const UNZOOMED = { zoom: "", callers: "" };

/** Changes the shape of the stacks, and keeps the zoom if some stack still has its path.
 * @param {Partial<State>} change @param {"push" | "replace"} [step] */
function reshape(change, step) {
  update(viewOf({ ...state, ...change }).zoomed.weight > 0 ? change : { ...change, ...UNZOOMED }, step);
}

/** @param {number} step */
function goToMatch(step) {
  const places = view.found?.places ?? [];
  const [count, at] = [places.length, places.indexOf(state[pathKey()])];
  if (count) update({ tab: "graph", [pathKey()]: places[at < 0 && step < 0 ? count - 1 : (at + step + count) % count] });
}

/** If the zoom is into the function itself, it would hide all callers but one. */
function pickCursor() {
  if (isCode(cursor.frame)) update({ picked: functionOf(cursor.frame), ...(cursor === view.zoomed ? { [pathKey()]: "" } : {}) });
}

function describeSearch() {
  const { found, zoomed, scope } = view;
  if (!found) return "";
  if (found.places.length === 0) return found.isInvalid ? "not a valid regular expression" : "no match";
  const [count, at] = [found.places.length, found.places.indexOf(state[pathKey()])];
  const share = namedShare(weightOf(zoomed.stacks.filter((stack) => stack.frames.some(found.matches))), scope);
  return at >= 0 ? `${share}, place ${at + 1} of ${count}` : `${share}, ${count} ${count === 1 ? "place" : "places"}${zoomed.parent ? " in the whole graph" : ""}`;
}

function drawCrumbs() {
  const { root, zoomed, otherPath, whole } = view;
  const steps = [root, ...pathTo(zoomed)].map((node) => button(nameOf(node.frame), `crumb ${node.depth}`, () => zoomTo(node)));
  const everything = otherPath.length ? [button("all", "crumb of all", () => update(UNZOOMED))] : [];
  const crumbs = part("crumbs");
  crumbs.replaceChildren(...everything, ...steps);
  part("zoomed").textContent = describeWeight(zoomed.weight, { ...view, scope: whole });
  crumbs.scrollLeft = crumbs.scrollWidth;
}

function drawControls() {
  for (const id of CHECKS) element(id, HTMLInputElement).checked = state[id];
  for (const id of CHOICES) {
    const [select, value] = [element(id, HTMLSelectElement), String(state[id])];
    if (![...select.options].some((option) => option.value === value)) select.add(new Option(value));
    select.value = value;
  }
  for (const tab of TABS) {
    part(`pane-${tab}`).hidden = state.tab !== tab;
    part(`tab-${tab}`).ariaPressed = String(state.tab === tab);
  }
  [searchBox.value, hideBox.value] = [state.search, state.hide];
  const isHideInvalid = state.hide !== "" && state.hide !== data.start.hide && patternOf(state.hide, false).isInvalid;
  part("hide-error").textContent = isHideInvalid ? "not a valid regular expression" : "";
  part("matched").textContent = describeSearch();
  part("all-time").hidden = !(state.to > state.from);
  part("compare").hidden = !(state.to > state.from && state.to - state.from < duration);
  part("compare").ariaPressed = String(state.compare);
  part("frame-actions").hidden = state.tab !== "graph";
  part("empty").hidden = view.zoomed.weight > 0 || state.tab === "waits";
  const legend = view.changes ? VERDICTS : KINDS.slice(0, hasWaits ? undefined : WAITING);
  part("legend").replaceChildren(...legend.map(([name, colour]) => Object.assign(make("span", name), { style: `border-color: ${colour}` })));
  drawCrumbs();
}

/** A control is left out if it would change nothing in this profile. */
function chooseControls() {
  element("value", HTMLSelectElement).append(...data.values.map((value) => new Option(value.name)));
  element("group", HTMLSelectElement).append(...data.groups.filter((group) => group.startsWith("label:")).map((group) => new Option(group)));
  const hasKernel = data.stacks.some((stack) => stack[1] > 0);
  const useful = {
    value: data.values.length > 1,
    group: data.tasks.some((task) => task.some((name) => name !== null)),
    interrupts: data.stacks.some((stack) => (stack[3] ?? 0) > 1),
    split: hasKernel,
    half: hasKernel || data.start.half !== "",
    frames: data.managed.length > 0,
    inlined: data.locations.some((names) => names.length > 1),
  };
  for (const [id, isShown] of Object.entries(useful)) part(id).closest("label")?.toggleAttribute("hidden", !isShown);
  part("tab-waits").hidden = data.waits.length === 0;
  part("time").hidden = duration === 0;
}

/** @type {Keys} */
const PAGE_KEYS = {
  "/": () => searchBox.select(),
  n: () => goToMatch(1),
  N: () => goToMatch(-1),
  t: () => update({ tab: state.tab === "graph" ? "table" : "graph" }),
  s: () => reshape({ split: !state.split }),
  r: () => update({ reverse: !state.reverse }),
  d: pickCursor,
  c: () => copy(state.tab !== "graph" && state.picked >= 0 ? nameOf(state.picked) : nameOf(cursor.frame)),
  C: () => copy(stackAtCursor()),
  Escape: () => update(state.picked >= 0 ? { picked: -1 } : state.zoom || state.callers ? UNZOOMED : { search: "" }),
};

/** Returns the keys that have a meaning while an element has the focus. @param {EventTarget | null} target @returns {Keys} */
function keysOf(target) {
  if (target === searchBox) return { Enter: (event) => goToMatch(event.shiftKey ? -1 : 1), Escape: () => searchBox.blur() };
  if (target === hideBox || target instanceof HTMLSelectElement) return {};
  if (target === timeline) return { ...PAGE_KEYS, ...TIMELINE_KEYS };
  return state.tab === "graph" && (target === graph || target === document.body) ? { ...PAGE_KEYS, ...GRAPH_KEYS } : PAGE_KEYS;
}

function watchControls() {
  for (const id of CHECKS) part(id).onchange = () => reshape({ [id]: element(id, HTMLInputElement).checked });
  for (const id of CHOICES) {
    const chosen = () => element(id, HTMLSelectElement).value;
    part(id).onchange = () => (id === "reverse" ? update({ reverse: chosen() === "true" }) : reshape({ [id]: chosen() }));
  }
  /** @type {Record<string, () => void>} */
  const actions = {
    ...Object.fromEntries(TABS.map((tab) => [`tab-${tab}`, () => update({ tab })])),
    next: () => goToMatch(1),
    previous: () => goToMatch(-1),
    "all-time": () => update({ from: 0, to: 0, compare: false }),
    compare: () => update({ compare: !state.compare }),
    pick: pickCursor,
    unpick: () => update({ picked: -1 }),
    "copy-name": () => copy(nameOf(cursor.frame)),
    "copy-stack": () => copy(stackAtCursor()),
    "copy-picked": () => copy(nameOf(state.picked)),
    theme: () => setTheme(!document.documentElement.classList.contains("dark")),
  };
  for (const [id, action] of Object.entries(actions)) part(id).onclick = action;
  // Typing makes one step of the history, and not one for each letter.
  hideBox.oninput = () => reshape({ hide: hideBox.value }, state.hide ? "replace" : "push");
  searchBox.oninput = () => update({ search: searchBox.value }, state.search ? "replace" : "push");
  addEventListener("keydown", (event) => {
    const action = event.ctrlKey || event.metaKey || event.altKey ? undefined : keysOf(event.target)[event.key];
    if (!action) return;
    event.preventDefault();
    if (event.target === document.body && event.key in GRAPH_KEYS) graph.focus({ preventScroll: true });
    action(event);
  });
}
