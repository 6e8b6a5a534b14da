// The heat map of time, with one lane for each mode of the CPU.

const duration = data.changes ? 0 : data.rows.reduce((end, row) => Math.max(end, row[3] + row[4]), 0);

/** Returns each lane's time slices, with their weight per millisecond. @param {string} value */
const lanesOf = (value) => [USER, KERNEL, INTERRUPT].map((kind, lane) => {
  /** @type {Map<number, {length: number, rate: number}>} */
  const slices = new Map();
  for (const row of duration ? data.rows : []) {
    const [[stack, , , start, length], weight] = [row, amountOf(row, value)];
    if (Math.min(data.stacks[stack][3], 2) !== lane || weight === 0) continue;
    // A recording's last slice may be too short to have a rate.
    slices.set(start, { length, rate: (slices.get(start)?.rate ?? 0) + weight / Math.max(length, 50) });
  }
  return { colour: KINDS[kind][1], slices };
});
const lanesByValue = new Map(data.values.map((value) => [value, lanesOf(value)]));

/** @param {number} from @param {number} to @param {string} value */
function drawTimeline(from, to, value) {
  const lanes = lanesByValue.get(value) ?? [];
  const canvas = element("timeline", HTMLCanvasElement);
  const [context, scale] = [prepare(canvas, 60), canvas.clientWidth / duration];
  const style = getComputedStyle(canvas);
  const hottest = lanes.flatMap((lane) => [...lane.slices.values()]).reduce((most, slice) => Math.max(most, slice.rate), 0);
  context.fillStyle = style.getPropertyValue("--panel");
  context.fillRect(0, 0, canvas.clientWidth, 44);
  lanes.forEach(({ colour, slices }, lane) => {
    context.fillStyle = colour;
    for (const [start, { length, rate }] of slices) {
      context.globalAlpha = 0.12 + (0.88 * rate) / hottest;
      context.fillRect(start * scale, lane * 15, Math.max(length * scale - 0.5, 1), 14);
    }
  });
  context.globalAlpha = 1;
  // Ticks are 1, 2 or 5 times a power of ten, and at least 70 pixels apart.
  const power = 10 ** Math.floor(Math.log10(70 / scale));
  const step = power * ([1, 2, 5].find((times) => times * power * scale >= 70) ?? 10);
  [context.fillStyle, context.font] = [style.getPropertyValue("--faint"), "11px system-ui, sans-serif"];
  for (let time = 0; time < duration; time += step) {
    context.fillRect(time * scale, 45, 1, 12);
    const text = `${Number((time / 1000).toPrecision(6))} s`;
    if (time * scale + 4 + context.measureText(text).width <= canvas.clientWidth) context.fillText(text, time * scale + 4, 57);
  }
  [context.strokeStyle, context.lineWidth] = [style.getPropertyValue("--accent"), 2];
  if (to > from) context.strokeRect(from * scale, 1, (to - from) * scale, 42);
  /** @param {number} time */
  const seconds = (time) => (time / 1000).toFixed(1);
  element("range", HTMLElement).textContent = to > from ? `${seconds(from)} s to ${seconds(to)} s` : `${seconds(duration)} s. Drag to select a range.`;
  element("all-time", HTMLElement).hidden = !(to > from);
}

/** @param {(range: {from: number, to: number}) => void} select @param {() => string} value */
function watchTimeline(select, value) {
  const canvas = element("timeline", HTMLCanvasElement);
  /** @param {PointerEvent} event */
  const time = ({ clientX }) => Math.round(duration * Math.min(Math.max((clientX - canvas.getBoundingClientRect().left) / canvas.clientWidth, 0), 1));
  canvas.onpointerdown = (first) => {
    /** @param {PointerEvent} event */
    const range = (event) => ({ from: Math.min(time(first), time(event)), to: Math.max(time(first), time(event)) });
    window.onpointermove = (event) => drawTimeline(range(event).from, range(event).to, value());
    window.onpointerup = (event) => {
      window.onpointermove = window.onpointerup = null;
      select(range(event));
    };
  };
}
