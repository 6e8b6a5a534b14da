// Adds to inferno's script. The thin boxes are drawn, search counts those that are too thin even for that and follows the
// zoom, and the picture is only as tall as what can be seen. `init`, `search`, `zoom`, `unzoom`, `reset_search`, `searching`,
// `searchbtn`, `matchedtxt`, `frames`, `inverted`, `xpad`, `searchcolor` and the functions in snake case are inferno's.
"use strict";
const inferno = { init, search, zoom, unzoom, reset_search };
const thin = JSON.parse(document.getElementById("thin-frames").textContent);
/** A browser is slow with many elements, so a run gets its boxes only once it is a pixel wide or under the pointer. */
const runs = thin.runs.map(([start, weight, depth, names, amount]) => ({ start, weight, depth, names, amount, hasBoxes: false }));
/** A box to copy, the `y` of the root's row and of the top row, and the distance from one row to the next. */
let model, rootY, topY, step;
/** The zoom's start and weight, and how many pixels are cut off the top. */
let shown;
/** The search's text, and whether it matches each of `thin.names`. */
let found = null;

const yOf = (group) => Number(group.querySelector("rect").getAttribute("y"));
const rowOf = (run, index) => rootY + step * (run.depth + index + 1);
const isInZoom = ({ start }, root) => start >= root.start && start < root.start + root.weight;
const outlinedRuns = () => runs.filter((run) => run.amount && !run.hasBoxes && isInZoom(run, shown));
const pixelWeight = (root) => root.weight / frames.width.baseVal.value;
const hideIfCut = (group) => (group.style.visibility = yOf(group) < topY + shown.cut ? "hidden" : "");

// inferno would search the whole tooltip, so that `$` could never match the end of a name.
g_to_func = (group) => {
  const tooltip = g_to_text(group);
  return tooltip.slice(0, tooltip.lastIndexOf(" (")).trimEnd();
};

/** Gives boxes like inferno's to the runs that are `wanted`, and returns them. */
function addBoxes(wanted) {
  const added = [];
  for (const run of runs.filter((run) => run.amount && !run.hasBoxes && wanted(run))) {
    const [x, width] = [run.start, run.weight].map((part) => (100 * part) / total_samples);
    run.hasBoxes = true;
    for (const [index, name] of run.names.entries()) {
      const [box, y] = [model.cloneNode(true), rowOf(run, index)];
      const [title, rect, text] = box.children;
      title.textContent = `${thin.names[name]} (${run.amount}, ${width.toFixed(2)}%)`;
      const attributes = { x: `${x}%`, y, width: `${width}%`, fill: thin.colors[name], "fg:x": run.start, "fg:w": run.weight };
      for (const [key, value] of Object.entries(attributes)) rect.attributes[key].value = value;
      [text.attributes.x.value, text.attributes.y.value, text.textContent] = [`${x + 0.25}%`, y + 10.5, ""];
      if (found?.matches[name]) {
        orig_save(rect, "fill");
        rect.setAttribute("fill", searchcolor);
      }
      added.push(frames.appendChild(box));
    }
  }
  return added;
}

/** Draws the runs that have no boxes as one path for each colour. */
function drawOutline() {
  const [outline, paths, unit] = [document.getElementById("outline"), new Map(), pixelWeight(shown)];
  if (!outline) return;
  for (const run of outlinedRuns()) {
    const [left, right] = [run.start, run.start + run.weight].map((edge) => ((edge - shown.start) / unit).toFixed(2));
    for (const [index, name] of run.names.entries()) {
      const [y, color] = [rowOf(run, index), found?.matches[name] ? searchcolor : thin.colors[name]];
      if (y >= topY + shown.cut) paths.set(color, `${paths.get(color) ?? ""}M${left} ${y}H${right}v15H${left}z`);
    }
  }
  outline.replaceChildren();
  for (const [fill, data] of paths) {
    const path = outline.appendChild(document.createElementNS(outline.namespaceURI, "path"));
    path.setAttribute("fill", fill);
    path.setAttribute("d", data);
  }
  outline.setAttribute("transform", `translate(${xpad} ${-shown.cut})`);
  outline.removeAttribute("opacity");
}

init = function (event) {
  inferno.init(event);
  const rows = [...frames.children].map(yOf);
  [model, step] = [frames.firstElementChild.cloneNode(true), inverted ? 16 : -16];
  rootY = rows.reduce((a, b) => (inverted ? Math.min(a, b) : Math.max(a, b)));
  topY = runs.filter((run) => run.amount).map((run) => rowOf(run, run.names.length - 1)).concat(rows).reduce((a, b) => Math.min(a, b));
  shown = { start: 0, weight: total_samples, cut: 0 };
  // The address may name a box to zoom to. inferno goes on to call `unzoom`, which draws the rest.
  const zoomStart = Number(get_params().x);
  addBoxes((run) => run.start <= zoomStart && zoomStart < run.start + run.weight);
  addEventListener("resize", drawOutline);
  addEventListener("mousemove", ({ clientX }) => {
    const unit = pixelWeight(shown);
    const at = shown.start + (clientX - frames.ownerSVGElement.getBoundingClientRect().left - xpad) * unit;
    for (const box of addBoxes((run) => isInZoom(run, shown) && run.start < at + unit && at < run.start + run.weight)) {
      zoom_child(box, shown.start, shown.weight);
      hideIfCut(box);
    }
  });
};

/** Returns the boxes in the zoom, which hides those outside it and marks those beneath it. The widest is its root. */
function zoomedBoxes() {
  const boxes = [...document.querySelectorAll("#frames > g:not(.hide):not(.parent)")].map((group) => {
    const rect = group.querySelector("rect");
    const [start, weight, y] = ["fg:x", "fg:w", "y"].map((name) => Number(rect.getAttribute(name)));
    return { start, weight, y, name: g_to_func(group) };
  });
  return { boxes, root: boxes.reduce((widest, box) => (box.weight > widest.weight ? box : widest)) };
}

/** As on the page, text in brackets or text that is a part of a name is taken as it stands. Returns null if it is neither
 * that nor a regular expression. The picture's names have no suffix for their kind. */
function patternOf(term) {
  const text = term.replace(/_\[[kij]\]$/, "");
  const names = [...frames.children].map(g_to_func);
  const isPlain = /^\[[^\]]*\]$/.test(text) || names.concat(thin.names).some((name) => name.includes(text));
  try {
    return new RegExp(isPlain ? text.replace(/\W/g, "\\$&") : text);
  } catch {
    return null;
  }
}

search = function (term) {
  const [pattern, { boxes, root }] = [patternOf(term), zoomedBoxes()];
  if (!pattern) {
    matchedtxt.classList.remove("hide");
    matchedtxt.textContent = "Not a valid regular expression";
    return;
  }
  inferno.search(pattern.source);
  found = { term, matches: thin.names.map((name) => pattern.test(name)) };
  const thinMatches = runs.filter((run) => !run.hasBoxes && isInZoom(run, root) && run.names.some((name) => found.matches[name]));
  drawOutline();

  // Matches may be nested, so the result is the length of their union.
  const matches = boxes.filter((box) => pattern.test(box.name)).concat(thinMatches);
  let [matched, end] = [0, 0];
  for (const { start, weight } of matches.sort((left, right) => left.start - right.start)) {
    matched += Math.max(start + weight - Math.max(start, end), 0);
    end = Math.max(end, start + weight);
  }
  const [percent, isZoomed] = [(100 * matched) / root.weight, root.weight < Number(frames.getAttribute("total_samples"))];
  searching = 1;
  searchbtn.classList.add("show");
  searchbtn.textContent = "Reset Search";
  matchedtxt.classList.remove("hide");
  matchedtxt.textContent = `Matched: ${percent > 0 && percent < 0.1 ? percent.toPrecision(1) : percent.toFixed(1)}% of ${isZoomed ? "the zoom" : "all"}`;
};

reset_search = function () {
  inferno.reset_search();
  found = null;
  drawOutline();
};

/** Cuts off the rows at the top whose boxes together are under two pixels wide, and brings the root into view. */
function fitHeight() {
  const [picture, { boxes, root }] = [frames.ownerSVGElement, zoomedBoxes()];
  if (inverted) return;
  const weights = new Map();
  const add = (y, weight) => weights.set(y, (weights.get(y) ?? 0) + weight);
  for (const { y, weight } of boxes) add(y, weight);
  for (const run of outlinedRuns()) run.names.forEach((_, index) => add(rowOf(run, index), run.weight));
  const cut = [...weights].reduce((top, [y, weight]) => (weight >= 2 * pixelWeight(root) ? Math.min(top, y) : top), root.y) - topY;
  shown.cut = cut;
  [...frames.children].forEach(hideIfCut);
  const height = Number(picture.dataset.height ??= picture.getAttribute("height"));
  picture.setAttribute("height", height - cut);
  frames.setAttribute("y", -cut);
  frames.setAttribute("height", height);
  for (const id of ["details", "matched", "legend"]) document.getElementById(id).setAttribute("transform", `translate(0 ${-cut})`);
  // A picture that is a part of another page does not scroll it.
  if (picture === document.documentElement) scrollTo(0, height);
}

// The buttons stay in view in a tall picture.
addEventListener("scroll", () => {
  if (frames.ownerSVGElement !== document.documentElement) return;
  for (const id of ["unzoom", "search"]) document.getElementById(id).setAttribute("transform", `translate(0 ${scrollY})`);
});

for (const name of ["zoom", "unzoom"]) {
  window[name] = function (node) {
    const edge = (key) => Number(node.querySelector("rect").getAttribute(key));
    shown = name === "zoom" ? { start: edge("fg:x"), weight: edge("fg:w"), cut: 0 } : { start: 0, weight: total_samples, cut: 0 };
    const least = pixelWeight(shown);
    addBoxes((run) => isInZoom(run, shown) && run.weight >= least);
    inferno[name](node);
    fitHeight();
    if (found) search(found.term);
    else drawOutline();
  };
}
