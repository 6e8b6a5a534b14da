// The time line, with a lane for each mode of the CPU and for each of the busiest processes or threads.

const [LANE_HEIGHT, AXIS_HEIGHT] = [14, 15];
const MAX_TASK_LANES = 4;
const MAX_SLICES = 2000;
const timeline = element("timeline", HTMLCanvasElement);
const lastEnd = data.rows.reduce((end, row) => Math.max(end, row[3] + row[4]), 0);
/** This is 0 if the rows have no times. */
const duration = data.changes || lastEnd === 0 ? 0 : Math.max(data.duration, lastEnd);
const longestSlice = data.rows.reduce((most, row) => (isSingleWait(row) ? most : Math.max(most, row[4] < duration ? row[4] : 0)), 100);
const sliceLength = longestSlice * Math.max(Math.ceil(duration / longestSlice / MAX_SLICES), 1);
const sliceCount = Math.ceil(duration / sliceLength);

/** @type {ReturnType<typeof cache<Lane[]>>} */
const cachedLanes = cache();

/** Returns the lanes that the rows of a value go in, and for a row the index of its lane. Lanes of one `scale` share it.
 * @param {string} scale @param {number} value @param {[string, number][]} namesAndKinds @param {(row: Row) => number | undefined} laneOf
 * @param {(index: number) => boolean} isSelected Tells by its index whether a row is in the zoom and the search. @returns {Lane[]} */
function fillLanes(scale, value, namesAndKinds, laneOf, isSelected) {
  const lanes = namesAndKinds.map(([name, kind]) => ({ name, kind, scale, all: new Float64Array(sliceCount), selected: new Float64Array(sliceCount) }));
  data.rows.forEach((row, index) => {
    const weight = amountOf(row, value);
    const lane = weight > 0 ? lanes[laneOf(row) ?? -1] : undefined;
    if (!lane) return;
    const [start, end, counts] = [row[3], row[3] + Math.max(row[4], 1), isSelected(index)];
    for (let at = Math.floor(start / sliceLength); at * sliceLength < end && at < sliceCount; at++) {
      const overlap = Math.min(end, (at + 1) * sliceLength) - Math.max(start, at * sliceLength);
      // A recording's last slice may be too short to have a rate.
      const rate = (weight * overlap) / (end - start) / Math.max(Math.min(sliceLength, duration - at * sliceLength), sliceLength / 2);
      lane.all[at] += rate;
      if (counts) lane.selected[at] += rate;
    }
  });
  return lanes;
}

/** Returns the names of the busiest processes, or of the threads if there is one process or the graph groups by them.
 * @param {number} value */
function busiestTasks(value) {
  /** @param {string} group */
  const busiest = (group) => {
    /** @type {Map<number | null, number>} */
    const sums = new Map();
    for (const row of data.rows) if (isOfTask(row) && amountOf(row, value) > 0) addTo(sums, data.tasks[row[1]][GROUPS.indexOf(group)], amountOf(row, value));
    return { group: GROUPS.indexOf(group), names: [...sums].sort((a, b) => b[1] - a[1]).map(([name]) => name ?? -1) };
  };
  const processes = busiest("process");
  return processes.names.length > 1 && !state.group.includes("thread") ? processes : busiest("thread");
}

/** An interrupt's work is not that of the task that it landed on. @param {Row} row */
const isOfTask = (row) => (data.stacks[row[0]][3] ?? 0) <= 1;

function lanesOf() {
  const { stacks, found, isInZoom } = view;
  const isWanted = (/** @type {Stack} */ stack) => isInZoom(stack) && (found ? stack.frames.some(found.matches) : state.picked < 0 || hasFunction(stack, state.picked));
  /** @type {Set<Stack | null>} */
  const selected = new Set(stacks.all.filter(isWanted));
  const isSelected = (/** @type {number} */ index) => selected.has(stacks.byRow[index]);
  const value = data.values.indexOf(view.value);
  const { group, names } = busiestTasks(value);
  const tasks = names.length > 1 ? names.slice(0, MAX_TASK_LANES) : [];
  const titles = tasks.map((name) => /** @type {[string, number]} */ ([nameOf(name * 8).replace(/^\[thread (.*)\]$/, "$1"), GROUP]));
  const ofTasks = fillLanes("tasks", value, titles, (row) => (isOfTask(row) ? tasks.indexOf(data.tasks[row[1]][group] ?? -1) : undefined), isSelected);
  if (view.value.isOfHeap) return [...fillLanes("heap", value, [[view.value.name, USER]], () => 0, isSelected), ...ofTasks];
  const modes = fillLanes("cpu", 0, [["user", USER], ["kernel", KERNEL], ["interrupt", INTERRUPT]], (row) => Math.min(data.stacks[row[0]][3] ?? 0, 2), isSelected);
  // Waiting has a scale of its own, since any number of threads can wait at once.
  const waiting = hasWaits ? fillLanes("waits", indexOfValue("off-cpu"), [["waiting", WAITING]], () => 0, isSelected) : [];
  return [...modes, ...waiting].filter((lane) => lane.all.some(Boolean)).concat(ofTasks);
}

const currentLanes = () => cachedLanes([view.shape, state.value, state.zoom, state.callers, state.search, state.picked], lanesOf);

/** A bar is as high as its slice was busy, and is in colour as far as that is in the zoom and the search. @param {Span} range */
function drawTimeline({ from, to }) {
  const lanes = currentLanes();
  part("lanes").replaceChildren(...lanes.map(({ name }) => Object.assign(make("span", name), { title: name })));
  const height = lanes.length * LANE_HEIGHT;
  const [context, scale] = [prepare(timeline, height + AXIS_HEIGHT), timeline.clientWidth / duration];
  const isMarked = view.found !== null || state.picked >= 0;
  lanes.forEach((lane, index) => {
    const highest = Math.max(...lanes.filter((other) => other.scale === lane.scale).flatMap((other) => Math.max(...other.all)));
    context.fillStyle = themed("--panel");
    context.fillRect(0, index * LANE_HEIGHT, timeline.clientWidth, LANE_HEIGHT - 1);
    const colour = isMarked ? themed("--match") : lane.kind === GROUP ? themed("--faint") : KINDS[lane.kind][1];
    for (const [rates, fill] of /** @type {const} */ ([[lane.all, themed("--line")], [lane.selected, colour]])) {
      context.fillStyle = fill;
      rates.forEach((rate, at) => {
        const tall = rate > 0 ? Math.max(((LANE_HEIGHT - 1) * rate) / highest, 1.5) : 0;
        context.fillRect(at * sliceLength * scale, (index + 1) * LANE_HEIGHT - 1 - tall, Math.max(sliceLength * scale, 1), tall);
      });
    }
  });
  drawAxis(context, scale, height);
  [context.strokeStyle, context.lineWidth] = [themed("--accent"), 2];
  if (to > from) context.strokeRect(from * scale, 1, (to - from) * scale, height - 3);
  part("range").textContent = to > from ? `${secondsOf(from)} to ${secondsOf(to)}` : `${secondsOf(duration)}. Drag to select a range.`;
}

/** Ticks are 1, 2 or 5 times a power of ten, and at least 70 pixels apart.
 * @param {CanvasRenderingContext2D} context @param {number} scale @param {number} top */
function drawAxis(context, scale, top) {
  const power = 10 ** Math.floor(Math.log10(70 / scale));
  const step = power * ([1, 2, 5].find((times) => times * power * scale >= 70) ?? 10);
  [context.fillStyle, context.font] = [themed("--faint"), "11px system-ui, sans-serif"];
  for (let time = 0; time < duration; time += step) {
    context.fillRect(time * scale, top, 1, 12);
    if (time * scale + 4 + context.measureText(secondsOf(time)).width <= timeline.clientWidth) context.fillText(secondsOf(time), time * scale + 4, top + 12);
  }
}

/** Returns the range of the whole slices between two positions, which are counted in slices. It has at least one.
 * @param {number} one @param {number} other @returns {Span} */
function slicesBetween(one, other) {
  const [low, high] = [Math.min(one, other), Math.max(one, other)];
  const first = Math.min(Math.max(Math.round(low) < Math.round(high) ? Math.round(low) : Math.floor((low + high) / 2), 0), sliceCount - 1);
  return { from: first * sliceLength, to: Math.min(Math.max(Math.round(high), first + 1) * sliceLength, duration) };
}

/** Moves the range by a slice, or with Shift only its end. @param {number} step @returns {(event: KeyboardEvent) => void} */
const moveRange = (step) => (event) => {
  const [first, end] = [Math.floor(state.from / sliceLength), Math.ceil(state.to / sliceLength)];
  if (end <= first) update(slicesBetween(0, 1));
  else if (event.shiftKey) update(slicesBetween(first, Math.max(end + step, first + 1)), "replace");
  else if (first + step >= 0 && end + step <= sliceCount) update(slicesBetween(first + step, end + step), "replace");
};

/** @type {Keys} */
const TIMELINE_KEYS = { ArrowLeft: moveRange(-1), ArrowRight: moveRange(1), Escape: () => update({ from: 0, to: 0, compare: false }) };

function watchTimeline() {
  /** @param {PointerEvent} event */
  const position = ({ clientX }) => (duration / sliceLength) * Math.min(Math.max((clientX - timeline.getBoundingClientRect().left) / timeline.clientWidth, 0), 1);
  timeline.onpointerdown = (first) => {
    window.onpointermove = (event) => drawTimeline(slicesBetween(position(first), position(event)));
    window.onpointerup = window.onpointercancel = (event) => {
      window.onpointermove = window.onpointerup = window.onpointercancel = null;
      update(event.type === "pointerup" ? slicesBetween(position(first), position(event)) : {});
    };
  };
}
