// The table of the longest waits.

function drawWaits() {
  const [table, { from, to }] = [element("waits", HTMLTableElement), state];
  const inRange = data.waits.filter((wait) => !(to > from) || (wait.start < to && wait.end > from));
  const rows = inRange.map((wait) => {
    const show = button(wait.began, `wait ${data.waits.indexOf(wait)}`, () => update({ from: wait.start, to: wait.end, value: "off-cpu", tab: "graph" }));
    const stack = make("div", make("div", wait.stack), ...(wait.waker ? [make("small", wait.waker)] : []));
    return tableRow("td", [show, wait.length, wait.state, wait.thread, stack]);
  });
  const which = to > from ? "that overlap the range" : "of the recording";
  table.createCaption().textContent = `The longest waits ${which}, whatever the zoom and the search. Choose a time to see that wait's span in the graph.`;
  table.tHead?.replaceChildren(tableRow("th", ["began", "length", "state", "thread", "stack, and who ended the wait"]));
  table.tBodies[0].replaceChildren(...rows);
}
