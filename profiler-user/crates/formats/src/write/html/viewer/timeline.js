// The heat map of time, with one lane for each mode of the CPU, and one for waiting.

const duration = data.changes ? 0 : data.rows.reduce((end, row) => Math.max(end, row[3] + row[4]), 0);
const hasWaits = data.values.includes("off-cpu");
const LANE_HEIGHT = 15;

/** Returns the time slices of one mode of the CPU, with their weight per millisecond. @param {number} lane */
function slicesOnCpu(lane) {
  /** @type {Map<number, {length: number, rate: number}>} */
  const slices = new Map();
  for (const row of duration ? data.rows : []) {
    const [[stack, , , start, length], weight] = [row, amountOf(row, "cpu")];
    if (Math.min(data.stacks[stack][3], 2) !== lane || weight === 0) continue;
    // A recording's last slice may be too short to have a rate.
    slices.set(start, { length, rate: (slices.get(start)?.rate ?? 0) + weight / Math.max(length, 50) });
  }
  return slices;
}

/** The same for waits. Each has a span of its own, so they are spread over slices of one length. */
function slicesOffCpu() {
  const length = 100 * 2 ** Math.max(Math.ceil(Math.log2(duration / 100_000)), 0);
  const rates = new Float64Array(Math.ceil(duration / length) + 1);
  for (const row of duration ? data.rows : []) {
    const [start, end, weight] = [row[3], row[3] + Math.max(row[4], 1), amountOf(row, "off-cpu")];
    for (let at = Math.floor(start / length); weight > 0 && at * length < end; at++) {
      const overlap = Math.min(end, (at + 1) * length) - Math.max(start, at * length);
      rates[at] += (weight * overlap) / (end - start) / Math.max(Math.min(length, duration - at * length), 50);
    }
  }
  return new Map([...rates.entries()].filter(([, rate]) => rate > 0).map(([at, rate]) => [at * length, { length, rate }]));
}

/** @param {Map<number, {rate: number}>[]} lanes */
const highestRate = (lanes) => lanes.flatMap((slices) => [...slices.values()]).reduce((most, slice) => Math.max(most, slice.rate), 0);
const cpuLanes = [0, 1, 2].map(slicesOnCpu);
// Waiting has a scale of its own, since any number of threads can wait at once.
const lanes = [
  ...[USER, KERNEL, INTERRUPT].map((kind, lane) => ({ kind, slices: cpuLanes[lane], hottest: highestRate(cpuLanes) })),
  ...(hasWaits ? [slicesOffCpu()] : []).map((slices) => ({ kind: WAITING, slices, hottest: highestRate([slices]) })),
];

/** @param {number} from @param {number} to */
function drawTimeline(from, to) {
  const [canvas, height] = [element("timeline", HTMLCanvasElement), lanes.length * LANE_HEIGHT];
  const [context, scale] = [prepare(canvas, height + 15), canvas.clientWidth / duration];
  const style = getComputedStyle(canvas);
  context.fillStyle = style.getPropertyValue("--panel");
  context.fillRect(0, 0, canvas.clientWidth, height - 1);
  lanes.forEach(({ kind, slices, hottest }, lane) => {
    context.fillStyle = KINDS[kind][1];
    for (const [start, { length, rate }] of slices) {
      context.globalAlpha = 0.12 + (0.88 * rate) / hottest;
      context.fillRect(start * scale, lane * LANE_HEIGHT, Math.max(length * scale - 0.5, 1), LANE_HEIGHT - 1);
    }
  });
  context.globalAlpha = 1;
  // Ticks are 1, 2 or 5 times a power of ten, and at least 70 pixels apart.
  const power = 10 ** Math.floor(Math.log10(70 / scale));
  const step = power * ([1, 2, 5].find((times) => times * power * scale >= 70) ?? 10);
  [context.fillStyle, context.font] = [style.getPropertyValue("--faint"), "11px system-ui, sans-serif"];
  for (let time = 0; time < duration; time += step) {
    context.fillRect(time * scale, height, 1, 12);
    const text = `${Number((time / 1000).toPrecision(6))} s`;
    if (time * scale + 4 + context.measureText(text).width <= canvas.clientWidth) context.fillText(text, time * scale + 4, height + 12);
  }
  [context.strokeStyle, context.lineWidth] = [style.getPropertyValue("--accent"), 2];
  if (to > from) context.strokeRect(from * scale, 1, (to - from) * scale, height - 3);
  /** @param {number} time */
  const seconds = (time) => (time / 1000).toFixed(1);
  element("range", HTMLElement).textContent = to > from ? `${seconds(from)} s to ${seconds(to)} s` : `${seconds(duration)} s. Drag to select a range.`;
  element("all-time", HTMLElement).hidden = !(to > from);
}

/** @param {(range: {from: number, to: number}) => void} select */
function watchTimeline(select) {
  const canvas = element("timeline", HTMLCanvasElement);
  /** @param {PointerEvent} event */
  const time = ({ clientX }) => Math.round(duration * Math.min(Math.max((clientX - canvas.getBoundingClientRect().left) / canvas.clientWidth, 0), 1));
  canvas.onpointerdown = (first) => {
    /** @param {PointerEvent} event */
    const range = (event) => ({ from: Math.min(time(first), time(event)), to: Math.max(time(first), time(event)) });
    window.onpointermove = (event) => drawTimeline(range(event).from, range(event).to);
    window.onpointerup = (event) => {
      window.onpointermove = window.onpointerup = null;
      select(range(event));
    };
  };
}
