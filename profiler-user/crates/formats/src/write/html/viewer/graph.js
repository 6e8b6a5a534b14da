// Draws the flame graph, from the root at the top, and takes its pointer and keys.

const ROW = 19;
/** Browsers limit the height of a canvas. */
const MAX_ROWS = 800;
const [MATCH, INK] = ["#ff9cf0", "#16191d"];
/** The legend for each kind of frame. These hues stay distinct under the common kinds of colour blindness. */
const KINDS = [
  ["process or group", "#cdd0d4"],
  ["missing frames", "#eb8a75"],
  ["user", "#f5b850"],
  ["inlined", "#f0de6e"],
  ["kernel", "#7dbcee"],
  ["interrupt", "#db90bd"],
  ["JIT or interpreted", "#6ccaa9"],
  ["waiting", "#a99fd2"],
];
const VERDICTS = [
  [`${NO_CHANGE}, or no ${data.comparedCost}`, "#d5d8db"],
  [`${data.comparedCost} rose, or new`, "#ee8468"],
  ["fell, or gone", "#72b2ea"],
];

const graph = element("graph", HTMLCanvasElement);
/** The boxes that were drawn, row by row. @type {Box[][]} */
let boxes = [];
/** The frame that the keys and the buttons above the graph act on. @type {TreeNode} */
let cursor;

/** @param {number} frame */
function colourOf(frame) {
  if (view.found?.matches(frame) || (state.picked >= 0 && functionOf(frame) === state.picked)) return MATCH;
  if (!view.changes) return KINDS[frame & 7][1];
  const change = changeAt(frame, view);
  return VERDICTS[change?.significant ? ((change.change ?? 1) > 0 ? 1 : 2) : 0][1];
}

/** @param {TreeNode} node */
function captionOf(node) {
  const change = changeAt(node.frame, view);
  if (change?.significant) return `${nameOf(node.frame)} ${sizeOf(change)}`;
  return nameOf(node.frame) + (state.split && node.depth === 1 && !node.reverse ? ` ${namedShare(node.weight, view.whole)}` : "");
}

/** Shortens a caption to `room` letters. Packages and namespaces go first, since many frames share them.
 * @param {string} text @param {number} room */
function fitted(text, room) {
  if (text.length <= room) return text;
  const qualifiers = [...text.matchAll(/\w+(\.|::)(?=[A-Za-z_])/gy)].map((match) => match.index + match[0].length);
  const start = qualifiers.find((at) => text.length - at < room) ?? qualifiers.at(-1);
  // A name with one dot, as `parse.cold` has, may not be qualified at all.
  const shorter = start && (qualifiers.length > 1 || text[start - 1] === ":") ? `…${text.slice(start)}` : text;
  return shorter.length > room ? `${shorter.slice(0, room - 1)}…` : shorter;
}

/** @param {TreeNode} node */
function describeNode(node) {
  const change = changeAt(node.frame, view);
  return [foldedOf(node.frame), describeWeight(node.weight, view), ...(change ? [describeChange(change)] : view.changes ? [`No ${data.comparedCost} to compare`] : [])];
}

/** Returns the boxes of a box's children. @param {Box} parent @param {number} least The width below which they are left out. */
function boxesBeneath(parent, least) {
  const [row, fullWidth] = [/** @type {Box[]} */ ([]), boxes[0][0].width];
  let x = parent.x;
  for (const node of childrenOf(parent.node)) {
    const width = fullWidth * shareOf(node.weight, view.scope);
    if (!(width >= least)) break;
    row.push({ node, x, width });
    x += width;
  }
  return row;
}

function drawGraph() {
  boxes = [[{ node: view.zoomed, x: 0, width: graph.clientWidth }]];
  while (boxes.length < MAX_ROWS) {
    const row = boxes[boxes.length - 1].flatMap((parent) => boxesBeneath(parent, 0.4));
    if (row.length === 0) break;
    boxes.push(row);
  }
  const context = prepare(graph, boxes.length * ROW);
  context.font = "12px ui-monospace, monospace";
  const letter = context.measureText("m").width;
  boxes.forEach((row, depth) => {
    for (const { node, x, width } of row) {
      context.fillStyle = colourOf(node.frame);
      context.fillRect(x, depth * ROW, width > 2 ? width - 1 : width, ROW - 1);
      const room = Math.floor((width - 8) / letter);
      if (room < 3) continue;
      context.fillStyle = INK;
      context.fillText(fitted(captionOf(node), room), x + 4, depth * ROW + 13);
    }
  });
  placeCursor();
}

/** Puts the cursor's outline on its frame, even if that is too thin to draw. */
function placeCursor() {
  const steps = pathTo(cursor).slice(view.zoomed.depth);
  const { x, width } = steps.reduce((box, step) => boxesBeneath(box, 0).find(({ node }) => node === step) ?? box, boxes[0][0]);
  Object.assign(part("cursor").style, { left: `${Math.min(x, graph.clientWidth - 4)}px`, top: `${steps.length * ROW}px`, width: `${Math.max(width, 4)}px`, height: `${ROW - 1}px` });
  part("cursor").classList.toggle("moved", cursor !== view.zoomed);
  part("pick").toggleAttribute("disabled", !isCode(cursor.frame));
}

/** Moving above the zoomed frame zooms out. @param {TreeNode | null | undefined} node */
function moveCursor(node) {
  if (!node) return;
  if (node.depth <= view.zoomed.depth && node !== view.zoomed && node.depth + view.zoomed.depth > 0) zoomTo(node);
  else cursor = node;
  if (cursor.depth === view.zoomed.depth) cursor = view.zoomed;
  placeCursor();
  part("cursor").scrollIntoView({ block: "nearest" });
  part("status").textContent = describeNode(cursor).join(" · ");
}

/** Returns the frames from the stack's root to the cursor, as a folded stack. */
function stackAtCursor() {
  const names = pathTo(cursor).map((node) => foldedOf(node.frame));
  return (cursor.reverse ? names.reverse() : names).join(";");
}

/** @param {number} step */
function neighbourOfCursor(step) {
  const siblings = cursor.parent ? childrenOf(cursor.parent) : [];
  return siblings[siblings.indexOf(cursor) + step];
}

/** @type {Keys} */
const GRAPH_KEYS = {
  ArrowUp: () => moveCursor(cursor.parent),
  ArrowDown: () => moveCursor(childrenOf(cursor)[0]),
  ArrowLeft: () => moveCursor(neighbourOfCursor(-1)),
  ArrowRight: () => moveCursor(neighbourOfCursor(1)),
  Enter: () => zoomTo(cursor),
  Backspace: () => zoomTo(view.zoomed.parent),
};

function watchGraph() {
  const tip = part("tip");
  /** @param {MouseEvent} event */
  const nodeAt = ({ offsetX, offsetY }) => boxes[Math.floor(offsetY / ROW)]?.find(({ x, width }) => offsetX >= x && offsetX < x + width)?.node;
  /** @param {MouseEvent} event */
  const pickAt = (event) => {
    const node = nodeAt(event);
    if (!node) return;
    event.preventDefault();
    moveCursor(node);
    pickCursor();
  };
  graph.oncontextmenu = pickAt;
  graph.onclick = (event) => {
    tip.hidden = true;
    if (event.shiftKey) pickAt(event);
    else zoomTo(nodeAt(event) === view.zoomed ? view.zoomed.parent : nodeAt(event));
  };
  graph.onmouseleave = () => (tip.hidden = true);
  graph.onmousemove = (event) => {
    const node = nodeAt(event);
    tip.hidden = !node;
    tip.textContent = node ? describeNode(node).join("\n") : "";
    tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8), 0)}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
  };
}
