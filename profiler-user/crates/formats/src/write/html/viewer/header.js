// The title, the notes, and the figures of what is shown in the range of time.

const unnamed = new Set(data.unnamed);
/** @type {ReturnType<typeof cache<string[][]>>} */
const cachedFigures = cache();

/** Returns each figure's title and text. Another tool's profile says nothing of the CPU's mode or of how its walks ended. */
function figuresOf() {
  const { shown, whole, value } = view;
  const total = [value.name, withUnit(whole.weight, value)];
  if (!data.recording) return data.changes ? [] : [total];
  /** @param {(stack: Data["stacks"][0]) => unknown} holds */
  const share = (holds) => bareShare(weightOf(shown.filter((stack) => holds(data.stacks[stack.id]))), whole);
  const inMode = (/** @type {number} */ wanted) => share(({ 3: mode = 0, 7: blocked }) => mode === wanted && !blocked);
  const onCpu = [["user", inMode(0)], ["kernel", inMode(1)], ["softirq", inMode(2)], ["hardirq", data.recording.seesHardirqs ? inMode(3) : "unseen"]];
  /** @param {string[]} markers */
  const inState = (...markers) => share(({ 7: blocked }) => markers.includes(blocked?.[0][0] ?? ""));
  const offCpu = [["asleep", inState("[sleeping]")], ["waiting for CPU", inState("[waiting for CPU]")]];
  const byValue = { cpu: onCpu, "off-cpu": offCpu, wall: [...onCpu, ...offCpu] }[value.name] ?? [];
  return [
    total,
    ...byValue,
    // An interrupt's own stack is complete, even if the stack of the code that it interrupted is not.
    ["complete stacks", share(({ 3: mode = 0, 5: gap, 6: isKernelTruncated }) => mode > 1 || !(gap || isKernelTruncated))],
    ["symbolized leaves", share(([locations]) => locations.length > 0 && !unnamed.has(locations[0]))],
  ];
}

function drawFigures() {
  const figures = cachedFigures([view.shape, state.value, state.from, state.to], figuresOf);
  part("figures").replaceChildren(...figures.map(([title, text]) => make("div", make("dt", title), make("dd", text))));
  const range = state.to > state.from ? `the range, ${secondsOf(state.from)} to ${secondsOf(state.to)}` : "all that is shown";
  part("figures-of").textContent = figures.length > 1 ? `Shares of ${range}` : "";
}

function drawHeading() {
  document.title = part("title").textContent = data.title;
  part("about").textContent = data.about + (data.recording ? ` · ${data.recording.lost.toLocaleString("en")} samples lost` : "");
  const notes = element("notes", HTMLDetailsElement);
  notes.hidden = data.notes.length === 0;
  notes.children[0].textContent = `${data.notes.length} ${data.notes.length === 1 ? "note" : "notes"}: ${data.notes[0]}`;
  notes.children[1].append(...data.notes.map((note) => make("li", note)));
}
