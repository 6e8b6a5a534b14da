// Draws the flame graph, from the root at the top.

const ROW = 19;
/** Browsers limit the height of a canvas. */
const MAX_ROWS = 800;
const MATCH = "#ff9cf0";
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
  ["within noise", "#d5d8db"],
  ["self cost rose, or new", "#ee8468"],
  ["fell, or gone", "#72b2ea"],
];

/** @param {number} frame */
function significantChange(frame) {
  const change = isCode(frame) ? changes.get(functionOf(frame)) : undefined;
  return change?.significant ? change : undefined;
}

/** @param {number} frame */
function colourOf(frame) {
  if (!data.changes) return KINDS[frame & 7][1];
  const change = significantChange(frame);
  return VERDICTS[change ? ((change.change ?? 1) > 0 ? 1 : 2) : 0][1];
}

/** Sizes a canvas for the screen's pixels, and clears it. @param {HTMLCanvasElement} canvas @param {number} height */
function prepare(canvas, height) {
  canvas.style.height = `${height}px`;
  const scale = Math.min(devicePixelRatio, 2);
  [canvas.width, canvas.height] = [canvas.clientWidth * scale, height * scale];
  const context = canvas.getContext("2d");
  if (!context) throw new Error("no canvas");
  context.scale(scale, scale);
  return context;
}

/** Draws the graph, and returns a function that finds the box at a point. @param {HTMLCanvasElement} canvas @param {TreeNode} focus @param {boolean[]} matching */
function drawGraph(canvas, focus, matching) {
  const fullWidth = canvas.clientWidth;
  const rows = [[{ node: focus, x: 0, width: fullWidth }]];
  while (rows.length < MAX_ROWS) {
    const row = [];
    for (const parent of rows[rows.length - 1]) {
      let x = parent.x;
      for (const node of childrenOf(parent.node)) {
        const width = (fullWidth * node.weight) / focus.weight;
        if (!(width >= 0.4)) break;
        row.push({ node, x, width });
        x += width;
      }
    }
    if (row.length === 0) break;
    rows.push(row);
  }

  const context = prepare(canvas, rows.length * ROW);
  context.font = "12px ui-monospace, monospace";
  const letter = context.measureText("m").width;
  rows.forEach((row, depth) => {
    for (const { node, x, width } of row) {
      context.fillStyle = matching[node.frame >> 3] ? MATCH : colourOf(node.frame);
      context.fillRect(x, depth * ROW, width > 2 ? width - 1 : width, ROW - 1);
      const room = Math.floor((width - 8) / letter);
      if (room < 3) continue;
      const change = significantChange(node.frame);
      const text = nameOf(node.frame) + (change ? ` ${inWords(change)}` : "");
      context.fillStyle = "#16191d";
      context.fillText(text.length > room ? `${text.slice(0, room - 1)}…` : text, x + 4, depth * ROW + 13);
    }
  });
  /** @param {MouseEvent} event */
  return ({ offsetX, offsetY }) => rows[Math.floor(offsetY / ROW)]?.find(({ x, width }) => offsetX >= x && offsetX < x + width)?.node;
}
