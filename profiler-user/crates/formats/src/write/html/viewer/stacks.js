// Turns the embedded profile into stacks of frames, as the profile crate's `view` does, and those into a tree.
"use strict";

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 */
function element(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`no element ${id}`);
  return found;
}

/** Creates an element. Names are untrusted, so they are only ever set as text. @param {string} tag @param {string} text */
function withText(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

/** @type {Data} */
const data = JSON.parse(element("data", HTMLScriptElement).text);
const [GROUP, GAP, USER, INLINED, KERNEL, INTERRUPT, MANAGED, WAITING] = [0, 1, 2, 3, 4, 5, 6, 7];
const managed = new Set(data.managed);
const MODES = ["[user]", "[kernel]", "[softirq]", "[hardirq]"];
const GROUPS = ["pod", "container", "process", "pid", "thread"];

/** @type {Map<string, number>} */
const labels = new Map();

/** @param {string} text @param {number} kind */
function label(text, kind) {
  if (!labels.has(text)) labels.set(text, data.names.push(text) - 1);
  return (labels.get(text) ?? 0) * 8 + kind;
}

/** Returns a row's weight under a choice of `--value`, or 0 if the profile lacks that value.
 * @param {Data["rows"][number]} row @param {string} value */
function amountOf(row, value) {
  const index = data.values.indexOf(value);
  return index < 0 ? 0 : (row[5 + index] ?? 0);
}

// The page's URL refers to frames by number, so these names are numbered in a fixed order.
for (const text of ["all", ...MODES, "[truncated]", "[broken stack]", "[off-cpu]", "[sleeping]", "[waiting for CPU]", "[uninterruptible]", "[throttled]"]) label(text, GROUP);
for (const stack of data.stacks) if (stack[4]) label(stack[4], GROUP);
/** @param {number | null} cpu */
const cpuLabel = (cpu) => label(cpu === null ? "[all cpus]" : `[cpu ${cpu}]`, GROUP);
for (const cpu of new Set(data.rows.map((row) => row[2]))) cpuLabel(cpu);

/** @param {number} frame */
const nameOf = (frame) => data.names[frame >> 3];
/** @param {number} frame */
const isCode = (frame) => (frame & 7) >= USER && (frame & 7) !== WAITING;
/** @param {Data["rows"][number]} row */
const isSingleWait = (row) => row[5 + data.values.length] === 1;
/** @param {Data["rows"][number]} row @returns {number | null} */
const wakerOf = (row) => row[6 + data.values.length] ?? null;
/** Returns a frame's function as a comparison's list spells it. @param {number} frame */
const functionOf = (frame) => nameOf(frame) + ((frame & 7) === MANAGED ? "_[j]" : [KERNEL, INTERRUPT].includes(frame & 7) ? "_[k]" : "");
const changes = new Map(data.changes?.map((change) => [change.name, change]));

/** @param {number} share */
function percent(share) {
  const value = share * 100;
  return `${value > 0 && value < 0.1 ? value.toPrecision(1) : value.toFixed(1)}%`;
}

/** Formats a weight with its unit. @param {number} weight @param {string} value */
function withUnit(weight, value) {
  const index = data.values.indexOf(value);
  if (data.units[index] === "bytes") {
    const power = [1, 2, 3, 4].filter((power) => weight >= 999.5 * 1024 ** (power - 1)).length;
    return `${(weight / 1024 ** power).toLocaleString("en", { maximumSignificantDigits: 3 })} ${["B", "KiB", "MiB", "GiB", "TiB"][power] ?? ""}`;
  }
  if (!data.microseconds[index]) return `${weight.toLocaleString("en")} ${data.units[index] ?? ""}`;
  const [number, unit] = weight >= 999500 ? [weight / 1e6, "s"] : weight >= 999.5 ? [weight / 1e3, "ms"] : [weight, "µs"];
  return `${number.toLocaleString("en", number < 1000 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 })} ${unit}`;
}

/** @param {Change} change */
function inWords(change) {
  /** @param {number} value */
  const signed = (value) => (value < 0 ? "-" : "+") + percent(Math.abs(value));
  if (change.change === null) return "new";
  if (change.share_after === 0) return "gone";
  const interval = change.low === null || change.high === null ? "" : ` (${signed(change.low)} to ${signed(change.high)})`;
  return signed(change.change) + interval;
}

/** Returns the frames of a stack's code, from the outermost location before `to` down to the one at `from`.
 * @param {number} stack @param {Shape} shape @param {number} from @param {number} to @param {number} kind */
function codeOf(stack, shape, from, to, kind) {
  const [locations, kernel, , , , , , , dispatchFrames] = data.stacks[stack];
  const leftOut = shape.frames === "mixed" && dispatchFrames.length ? new Set(dispatchFrames) : null;
  const [frames, onlyScripts] = [/** @type {number[]} */ ([]), kind !== INTERRUPT && isScriptOnly(stack, shape)];
  for (let at = to - 1; at >= from; at--) {
    if (leftOut?.has(at - kernel) || (onlyScripts && !managed.has(locations[at]))) continue;
    const names = data.locations[locations[at]];
    frames.push(names[0] * 8 + (managed.has(locations[at]) ? MANAGED : kind));
    for (let depth = 1; shape.inlined && depth < names.length; depth++) frames.push(names[depth] * 8 + (kind === USER ? INLINED : kind));
  }
  return frames;
}

/** @param {number} stack @param {Shape} shape */
function isScriptOnly(stack, shape) {
  return shape.frames === "script" && shape.half !== "kernel" && data.stacks[stack][0].some((location) => managed.has(location));
}

/** Returns a stack's user and kernel frames, down to the location at `first`. @param {number} stack @param {Shape} shape @param {number} first */
function taskCodeOf(stack, shape, first) {
  const [locations, kernel, , , , gap, kernelTruncated] = data.stacks[stack];
  const user = shape.half === "kernel" ? [] : (gap ? [label(gap, GAP)] : []).concat(codeOf(stack, shape, Math.max(kernel, first), locations.length, USER));
  if (shape.half === "user") return user;
  return user.concat(kernelTruncated && !isScriptOnly(stack, shape) ? [label("[truncated]", GAP)] : [], codeOf(stack, shape, first, kernel, KERNEL));
}

/** @param {number | null} waker @param {Shape} shape */
function wakerFrames(waker, shape) {
  if (waker === null) return [];
  const [name, stack] = data.wakers[waker];
  const [locations, , , mode] = data.stacks[stack];
  return [name * 8 + WAITING].concat(mode <= 1 ? taskCodeOf(stack, shape, 0) : shape.half === "user" ? [] : codeOf(stack, shape, 0, locations.length, INTERRUPT));
}

/** Returns a row's frames, without those of its waker. @param {Data["rows"][0]} row @param {Shape} shape @param {string[]} groups */
function framesOf([stack, task, cpu], shape, groups) {
  const [locations, kernel, handler, mode, vector, , , blocked] = data.stacks[stack];
  const isInterrupt = mode > 1;
  if (isInterrupt && (shape.interrupts === "hide" || shape.half === "user")) return null;
  if (shape.half === "user" ? kernel === locations.length : shape.half === "kernel" && kernel === 0) return null;
  const apart = isInterrupt && shape.interrupts === "split";
  const frames = shape.split ? [label(blocked ? "[off-cpu]" : MODES[mode], GROUP)] : [];
  for (const group of groups) {
    const name = apart ? null : (data.tasks[task][GROUPS.indexOf(group)] ?? null);
    if (group === "cpu") frames.push(cpuLabel(cpu));
    else if (name !== null) frames.push(name * 8 + GROUP);
  }
  if (apart && !shape.split) frames.push(label(MODES[mode], GROUP));
  if (apart && vector) frames.push(label(vector, GROUP));
  const markers = blocked ? blocked[0].map((marker) => label(marker, WAITING)) : [];
  return frames.concat(apart ? [] : taskCodeOf(stack, shape, handler), markers, handler ? codeOf(stack, shape, 0, handler, INTERRUPT) : []);
}

/** @param {Data["rows"][0]} row @param {Shape} shape @param {string[]} groups @param {(frame: number) => boolean | undefined} isShown @returns {Stack | null} */
function stackOf(row, shape, groups, isShown) {
  /** @param {number[]} frames */
  const shown = (frames) => (shape.hide ? frames.filter(isShown) : frames);
  const [all, blocked] = [framesOf(row, shape, groups), data.stacks[row[0]][7]];
  if (!all) return null;
  const own = shown(all);
  if (!blocked) return { frames: shape.reverse ? own.reverse() : own, weight: 0, own: own.length };
  // A function of libc has others inlined in it.
  const inlined = shape.inlined && (shape.frames === "script" || !blocked[2]);
  const call = shown(taskCodeOf(row[0], { ...shape, inlined }, blocked[1])).filter(isCode).pop();
  const frames = own.concat(shown(wakerFrames(wakerOf(row), shape)));
  return { frames: shape.reverse ? frames.reverse() : frames, weight: 0, own: own.length, call };
}

/** Returns the share of a row that lies in the selected range of time. @param {Data["rows"][0]} row @param {State} state */
function shareInRange(row, { from, to }) {
  const [, , , start, length] = row;
  if (!(to > from)) return 1;
  if (isSingleWait(row) && length > 0) return Math.max(Math.min(to, start + length) - Math.max(from, start), 0) / length;
  return Number(start + length / 2 >= from && start + length / 2 < to);
}

/** Returns a test of names. An invalid pattern, such as one that is still being typed, counts as plain text.
 * @param {string} text @param {string} flags @returns {(name: string) => boolean} */
function matcher(text, flags) {
  try {
    const pattern = new RegExp(text, flags);
    return (name) => pattern.test(name) || name.includes(text);
  } catch {
    return (name) => name.includes(text);
  }
}

/** Returns a test of whether a frame is shown, as under `--hide`. @param {string} text */
function shownUnder(text) {
  const [test, given] = [matcher(text, ""), text === data.start.hide ? new Set(data.hidden) : null];
  /** @type {Map<number, boolean>} */
  const known = new Map();
  return (/** @type {number} */ frame) => {
    if (!known.has(frame)) {
      const folded = functionOf(frame) + ((frame & 7) === INLINED ? "_[i]" : "");
      known.set(frame, !isCode(frame) || !(given ? given.has(folded) : test(nameOf(frame)) || test(folded)));
    }
    return known.get(frame);
  };
}

/** @param {State} state @returns {TreeNode} */
function treeOf(state) {
  const groups = state.group.split(",");
  const [byCpu, isShown] = [groups.includes("cpu"), shownUnder(state.hide)];
  /** @type {Map<string, Stack | null>} */
  const known = new Map();
  /** @type {Stack[]} */
  const stacks = [];
  let weight = 0;
  for (const row of data.rows) {
    const amount = Math.round(amountOf(row, state.value) * shareInRange(row, state));
    if (amount === 0) continue;
    const key = `${row[0]} ${row[1]} ${byCpu ? row[2] : ""} ${wakerOf(row) ?? ""}`;
    let stack = known.get(key);
    if (stack === undefined) {
      stack = stackOf(row, state, groups, isShown);
      known.set(key, stack);
      if (stack) stacks.push(stack);
    }
    if (stack) stack.weight += amount;
    if (stack) weight += amount;
  }
  return { frame: label("all", GROUP), depth: 0, weight, stacks, parent: null, children: null };
}

/** Returns a node's children. They are computed on first use, so that only what is drawn costs time. @param {TreeNode} node */
function childrenOf(node) {
  if (node.children) return node.children;
  /** @type {Map<number, TreeNode>} */
  const children = new Map();
  for (const stack of node.stacks) {
    if (stack.frames.length <= node.depth) continue;
    const frame = stack.frames[node.depth];
    let child = children.get(frame);
    if (!child) children.set(frame, (child = { frame, depth: node.depth + 1, weight: 0, stacks: [], parent: node, children: null }));
    child.weight += stack.weight;
    child.stacks.push(stack);
  }
  return (node.children = [...children.values()].sort((a, b) => b.weight - a.weight));
}

/** Returns the path from the root to `node`. @param {TreeNode} node */
function pathTo(node) {
  const path = [node];
  for (let above = node.parent; above; above = above.parent) path.push(above);
  return path.reverse();
}

/** Returns the deepest node of the tree along `frames`. @param {TreeNode} root @param {number[]} frames */
function follow(root, frames) {
  let node = root;
  for (const frame of frames) {
    const next = childrenOf(node).find((child) => child.frame === frame);
    if (!next) break;
    node = next;
  }
  return node;
}

/** Searches every frame, however thin. The places that it returns are the outermost matches, the widest first.
 * @param {TreeNode} root @param {string} text */
function search(root, text) {
  const test = matcher(text, text === text.toLowerCase() ? "i" : "");
  const names = data.names.map((name) => text !== "" && test(name));
  /** @type {Map<string, number>} */
  const places = new Map();
  let weight = 0;
  for (const stack of text ? root.stacks : []) {
    const depth = stack.frames.findIndex((frame) => names[frame >> 3]);
    if (depth < 0) continue;
    const place = stack.frames.slice(0, depth + 1).join(".");
    places.set(place, (places.get(place) ?? 0) + stack.weight);
    weight += stack.weight;
  }
  return { names, weight, places: [...places].sort((a, b) => b[1] - a[1]).map(([place]) => place) };
}
