// The page's state, which is kept in the fragment of its URL and in the browser's history.

/** @type {State} */
const initial = { ...data.start, from: 0, to: 0, compare: false, search: "", zoom: "", callers: "", picked: -1, tab: "graph", sort: "" };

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

/** @param {State} of */
function addressOf(of) {
  const usual = new Map(Object.entries(initial));
  const unusual = Object.entries(of).filter(([key, value]) => value !== usual.get(key));
  return `#${new URLSearchParams(unusual.map(([key, value]) => [key, String(value)]))}`;
}

let state = readAddress();
let view = viewOf(state);

/** Returns the member of the state that has the zoom of the graph as it is drawn. */
const pathKey = () => (state.reverse ? "callers" : "zoom");

/** @param {State} next */
function show(next) {
  const before = view.zoomed;
  [state, view] = [next, viewOf(next)];
  if (view.zoomed !== before) [cursor, part("status").textContent, part("panes").scrollTop] = [view.zoomed, "", 0];
  draw();
}

/** @param {Partial<State>} change @param {"push" | "replace"} step Whether Back is to undo this change by itself. */
function update(change, step = "push") {
  const next = { ...state, ...change };
  if (addressOf(next) !== addressOf(state)) history[`${step}State`](null, "", addressOf(next));
  show(next);
}

/** @param {TreeNode | null | undefined} node */
function zoomTo(node) {
  if (node) update({ [pathKey()]: pathTo(node).map((step) => step.frame).join(".") });
}

function draw() {
  keepingFocus(() => {
    drawControls();
    drawFigures();
    drawDetails();
    if (duration) drawTimeline(state);
    (state.tab === "table" ? drawTable : state.tab === "waits" ? drawWaits : drawGraph)();
  });
}

/** @param {boolean} isDark */
function setTheme(isDark) {
  document.documentElement.classList.toggle("dark", isDark);
  draw();
}

const systemTheme = matchMedia("(prefers-color-scheme: dark)");
systemTheme.onchange = () => setTheme(systemTheme.matches);
addEventListener("popstate", () => show(readAddress()));
addEventListener("resize", draw);
cursor = view.zoomed;
drawHeading();
chooseControls();
watchControls();
watchGraph();
watchTimeline();
setTheme(systemTheme.matches);
