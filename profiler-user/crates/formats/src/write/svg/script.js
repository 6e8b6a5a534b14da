// Adds to inferno's script. The thin boxes are drawn, search counts those that are too thin even for that and follows the
// zoom, and the picture is only as tall as what can be seen. `init`, `search`, `zoom`, `unzoom`, `reset_search`, `searching`,
// `searchbtn`, `matchedtxt`, `frames` and `inverted` are inferno's.
"use strict";
const inferno = { init, search, zoom, unzoom, reset_search };
const thin = JSON.parse(document.getElementById("thin-frames").textContent);
let searchTerm = null;

/** Puts boxes like inferno's in the place of their outline. */
function drawThinBoxes() {
  const graph = document.getElementById("frames");
  const total = Number(graph.getAttribute("total_samples"));
  const rows = [...graph.querySelectorAll("rect")].map((rect) => Number(rect.getAttribute("y")));
  const [rootY, step] = [rows.reduce((a, b) => (inverted ? Math.min(a, b) : Math.max(a, b))), inverted ? 16 : -16];
  const model = graph.firstElementChild;
  for (const [start, weight, depth, names, amount] of thin.runs) {
    const [x, width] = [start, weight].map((part) => (100 * part) / total);
    for (const [index, name] of amount ? names.entries() : []) {
      const [box, y] = [model.cloneNode(true), rootY + step * (depth + index + 1)];
      const [title, rect, text] = box.children;
      title.textContent = `${thin.names[name]} (${amount}, ${width.toFixed(2)}%)`;
      const attributes = { x: `${x}%`, y, width: `${width}%`, fill: thin.colors[name], "fg:x": start, "fg:w": weight };
      for (const [key, value] of Object.entries(attributes)) rect.attributes[key].value = value;
      [text.attributes.x.value, text.attributes.y.value, text.textContent] = [`${x + 0.25}%`, y + 10.5, ""];
      graph.append(box);
    }
  }
  document.getElementById("outline")?.remove();
}

init = function (event) {
  drawThinBoxes();
  inferno.init(event);
};

/** Returns the boxes in the zoom, which hides those outside it and marks those beneath it. The widest is its root. */
function zoomedBoxes() {
  const boxes = [...document.querySelectorAll("#frames > g:not(.hide):not(.parent)")].map((group) => {
    const rect = group.querySelector("rect");
    const [start, weight, y] = ["fg:x", "fg:w", "y"].map((name) => Number(rect.getAttribute(name)));
    return { start, weight, y, title: group.querySelector("title").textContent };
  });
  return { boxes, root: boxes.reduce((widest, box) => (box.weight > widest.weight ? box : widest)) };
}

/** As on the page, text in brackets or text that is a part of a name is taken as it stands. Returns null if it is neither
 * that nor a regular expression. The picture's names have no suffix for their kind. */
function patternOf(term) {
  const text = term.replace(/_\[[kij]\]$/, "");
  const names = [...frames.querySelectorAll("title")].map((title) => title.textContent.slice(0, title.textContent.lastIndexOf(" (")));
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
  // inferno searches whole tooltips, in which " (" follows the name.
  const nameMatches = thin.names.map((name) => pattern.test(`${name} (`));
  const thinMatches = thin.runs
    .filter(([start, , , names, amount]) => !amount && start >= root.start && start < root.start + root.weight && names.some((name) => nameMatches[name]))
    .map(([start, weight]) => ({ start, weight }));

  // Matches may be nested, so the result is the length of their union.
  const matches = boxes.filter((box) => pattern.test(box.title)).concat(thinMatches);
  let [matched, end] = [0, 0];
  for (const { start, weight } of matches.sort((left, right) => left.start - right.start)) {
    matched += Math.max(start + weight - Math.max(start, end), 0);
    end = Math.max(end, start + weight);
  }
  const [percent, isZoomed] = [(100 * matched) / root.weight, root.weight < Number(frames.getAttribute("total_samples"))];
  [searching, searchTerm] = [1, term];
  searchbtn.classList.add("show");
  searchbtn.textContent = "Reset Search";
  matchedtxt.classList.remove("hide");
  matchedtxt.textContent = `Matched: ${percent > 0 && percent < 0.1 ? percent.toPrecision(1) : percent.toFixed(1)}% of ${isZoomed ? "the zoom" : "all"}`;
};

reset_search = function () {
  inferno.reset_search();
  searchTerm = null;
};

/** Cuts off the rows at the top in which no box is two pixels wide, and brings the root into view. */
function fitHeight() {
  const [picture, { boxes, root }] = [frames.ownerSVGElement, zoomedBoxes()];
  if (inverted) return;
  const top = (least) => boxes.reduce((y, box) => (box.weight >= least ? Math.min(y, box.y) : y), Infinity);
  const yOf = (group) => Number(group.querySelector("rect").getAttribute("y"));
  const highest = [...frames.children].reduce((y, group) => Math.min(y, yOf(group)), Infinity);
  const cut = Math.min(top((2 * root.weight) / frames.width.baseVal.value), root.y) - highest;
  for (const group of frames.children) group.style.visibility = yOf(group) < highest + cut ? "hidden" : "";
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
    inferno[name](node);
    if (searchTerm !== null) search(searchTerm);
    fitHeight();
  };
}
