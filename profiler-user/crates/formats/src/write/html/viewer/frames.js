// The embedded profile, and the frames that stand for its names.

/** @type {Data} */
const data = JSON.parse(element("data", HTMLScriptElement).text);
const [GROUP, GAP, USER, INLINED, KERNEL, INTERRUPT, MANAGED, WAITING] = [0, 1, 2, 3, 4, 5, 6, 7];
const SUFFIXES = ["", "", "", "_[i]", "_[k]", "_[k]", "_[j]", ""];
const MODES = ["[user]", "[kernel]", "[softirq]", "[hardirq]"];
const GROUPS = data.groups;

/** @type {Map<string, number>} */
const labels = new Map();

/** @param {string} text @param {number} kind */
function label(text, kind) {
  if (!labels.has(text)) labels.set(text, data.names.push(text) - 1);
  return (labels.get(text) ?? 0) * 8 + kind;
}

/** @param {number | null} cpu */
const cpuLabel = (cpu) => label(cpu === null ? "[all cpus]" : `[cpu ${cpu}]`, GROUP);

// The page's URL refers to frames by number, so these names are numbered in a fixed order.
for (const text of ["all", ...MODES, "[truncated]", "[broken stack]", "[off-cpu]", "[sleeping]", "[waiting for CPU]", "[uninterruptible]", "[throttled]"]) label(text, GROUP);
for (const stack of data.stacks) if (stack[4]) label(stack[4], GROUP);
for (const cpu of new Set(data.rows.map((row) => row[2]))) cpuLabel(cpu);

/** @param {number} frame */
const nameOf = (frame) => data.names[frame >> 3] ?? "";
/** Returns a frame as a folded stack spells it. @param {number} frame */
const foldedOf = (frame) => nameOf(frame) + SUFFIXES[frame & 7];
/** @param {number} frame */
const isCode = (frame) => (frame & 7) >= USER && (frame & 7) !== WAITING;
/** A function is the same whether it was inlined or not, and in a task or an interrupt. Other frames have -1. @param {number} frame */
const functionOf = (frame) => (isCode(frame) ? frame & ~1 : -1);

/** Returns a row's weight under a choice of `--value`, given that choice's index. @param {Row} row @param {number} value */
const amountOf = (row, value) => row[5 + value] ?? 0;
/** @param {Row} row */
const isSingleWait = (row) => row[5 + data.values.length] === 1;
/** @param {Row} row @returns {number | null} */
const wakerOf = (row) => row[6 + data.values.length] ?? null;
/** Returns -1 for a value that the profile lacks. @param {string} name */
const indexOfValue = (name) => data.values.findIndex((value) => value.name === name);
const hasWaits = indexOfValue("off-cpu") >= 0;
