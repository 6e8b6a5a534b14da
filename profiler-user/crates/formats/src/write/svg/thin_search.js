// Makes the share that inferno's search reports include the frames that are too thin to draw.
// `search`, `searching`, `searchbtn` and `matchedtxt` are globals of inferno's script.
"use strict";
const searchDrawnFrames = search;
search = function (term) {
  searchDrawnFrames(term);
  const pattern = new RegExp(term);
  // A zoom hides the boxes outside it and marks those beneath it, so the widest box left is its root.
  const boxes = [...document.querySelectorAll("#frames > g:not(.hide):not(.parent)")].map((group) => {
    const rect = group.querySelector("rect");
    const [start, weight] = ["fg:x", "fg:w"].map((name) => Number(rect.getAttribute(name)));
    return { start, weight, matches: pattern.test(group.querySelector("title").textContent) };
  });
  const root = boxes.reduce((widest, box) => (box.weight > widest.weight ? box : widest));

  const thin = JSON.parse(document.getElementById("thin-frames").textContent);
  // inferno searches whole tooltips, in which " (" follows the name.
  const nameMatches = thin.names.map((name) => pattern.test(`${name} (`));
  const thinMatches = thin.stacks
    .filter(([start, , names]) => start >= root.start && start < root.start + root.weight && names.some((name) => nameMatches[name]))
    .map(([start, weight]) => ({ start, weight }));
  if (thinMatches.length === 0) return;

  // Matches may be nested, so the result is the length of their union.
  const matches = boxes.filter((box) => box.matches).concat(thinMatches);
  let [matched, end] = [0, 0];
  for (const { start, weight } of matches.sort((left, right) => left.start - right.start)) {
    matched += Math.max(start + weight - Math.max(start, end), 0);
    end = Math.max(end, start + weight);
  }
  const percent = (100 * matched) / root.weight;
  searching = 1;
  searchbtn.classList.add("show");
  searchbtn.textContent = "Reset Search";
  matchedtxt.classList.remove("hide");
  matchedtxt.textContent = `Matched: ${percent < 0.1 ? percent.toPrecision(1) : percent.toFixed(1)}%`;
};
