// The panel of the picked function: its callers, its callees and its hottest lines.

const MAX_RELATIVES = 12;

/** Lists the heaviest entries of `sums`, and then the rest as one.
 * @template K @param {string} title @param {Map<K, number>} sums @param {(key: K) => (string | Node)[]} cells */
function listOf(title, sums, cells) {
  const sorted = [...sums].sort((a, b) => b[1] - a[1]);
  const rows = sorted.slice(0, MAX_RELATIVES).map(([key, weight]) => tableRow("td", [bareShare(weight, view.scope), ...cells(key)]));
  const others = sorted.slice(MAX_RELATIVES);
  if (others.length) rows.push(tableRow("td", [bareShare(others.reduce((sum, [, weight]) => sum + weight, 0), view.scope), `${others.length} more`]));
  return Object.assign(make("table", make("caption", rows.length ? title : `${title}: none`), ...rows), { id: title.split(" ").pop()?.toLowerCase() });
}

function drawDetails() {
  part("details").hidden = state.picked < 0;
  if (state.picked < 0) return;
  const { self, total, callers, callees, lines, selfByLine } = relativesOf(view.zoomed.stacks, state.picked);
  const change = changeAt(state.picked, view);
  const relative = (/** @type {number} */ frame) => [isCode(frame) ? pickButton(frame) : nameOf(frame)];
  const line = (/** @type {string} */ text) => {
    const own = selfByLine.get(text) ?? 0;
    return [(text || "no line") + (own > 0 ? `, self ${bareShare(own, view.scope)}` : "")];
  };
  part("picked").textContent = foldedOf(state.picked);
  part("relatives").replaceChildren(
    make("p", `Total: ${describeWeight(total, view)}`),
    make("p", `Self: ${describeWeight(self, view)}`),
    ...(change ? [make("p", describeChange(change))] : []),
    make("p", describeScope(view)),
    listOf("Callers", callers, relative),
    listOf("Callees", callees, relative),
    [...lines.keys()].some(Boolean) ? listOf("Hottest lines", lines, line) : make("p", "Its source lines are not known."),
  );
}
