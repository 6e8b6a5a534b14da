// Turns the profile's rows into stacks of frames, as the profile crate's `view` does.

const isManaged = new Uint8Array(data.locations.length);
for (const location of data.managed) isManaged[location] = 1;

/** Adds the frames of a stack's code, from the outermost location before `to` down to the one at `from`.
 * @param {number[]} frames @param {number} stack @param {Shape} shape @param {number} from @param {number} to @param {number} kind */
function addCode(frames, stack, shape, from, to, kind) {
  if (from >= to) return frames;
  const { 0: locations, 1: kernel, 8: dispatchFrames } = data.stacks[stack];
  const leftOut = shape.frames === "mixed" && dispatchFrames?.length ? new Set(dispatchFrames) : null;
  const onlyScripts = kind !== INTERRUPT && isScriptOnly(stack, shape);
  for (let at = to - 1; at >= from; at--) {
    const location = locations[at];
    if (leftOut?.has(at - kernel) || (onlyScripts && !isManaged[location])) continue;
    const names = data.locations[location];
    frames.push(names[0] * 8 + (isManaged[location] ? MANAGED : kind));
    for (let depth = 1; shape.inlined && depth < names.length; depth++) frames.push(names[depth] * 8 + (kind === USER ? INLINED : kind));
  }
  return frames;
}

/** @param {number} stack @param {Shape} shape */
function isScriptOnly(stack, shape) {
  return shape.frames === "script" && shape.half !== "kernel" && data.stacks[stack][0].some((location) => isManaged[location]);
}

/** Adds a stack's user and kernel frames, down to the location at `first`.
 * @param {number[]} frames @param {number} stack @param {Shape} shape @param {number} first */
function addTaskCode(frames, stack, shape, first) {
  const { 0: locations, 1: kernel, 5: gap, 6: isKernelTruncated } = data.stacks[stack];
  if (shape.half !== "kernel") {
    if (gap) frames.push(label(gap, GAP));
    addCode(frames, stack, shape, Math.max(kernel, first), locations.length, USER);
  }
  if (shape.half === "user") return frames;
  if (isKernelTruncated && !isScriptOnly(stack, shape)) frames.push(label("[truncated]", GAP));
  return addCode(frames, stack, shape, first, kernel, KERNEL);
}

/** @param {number | null} waker @param {Shape} shape */
function wakerFrames(waker, shape) {
  if (waker === null) return [];
  const [name, stack] = data.wakers[waker];
  const [[locations, , , mode = 0], marker] = [data.stacks[stack], [name * 8 + WAITING]];
  if (mode <= 1) return addTaskCode(marker, stack, shape, 0);
  return shape.half === "user" ? marker : addCode(marker, stack, shape, 0, locations.length, INTERRUPT);
}

/** Returns a row's frames, without those of its waker. `groups` has the index of each in `GROUPS`, or -1 for the CPU.
 * @param {Row} row @param {Shape} shape @param {number[]} groups */
function framesOf({ 0: stack, 1: task, 2: cpu }, shape, groups) {
  const { 0: locations, 1: kernel, 2: handler = 0, 3: mode = 0, 4: vector, 7: blocked } = data.stacks[stack];
  const isInterrupt = mode > 1;
  if (isInterrupt && (shape.interrupts === "hide" || shape.half === "user")) return null;
  if (shape.half === "user" ? kernel === locations.length : shape.half === "kernel" && kernel === 0) return null;
  const apart = isInterrupt && shape.interrupts === "split";
  const frames = shape.split ? [label(blocked ? "[off-cpu]" : MODES[mode], GROUP)] : [];
  for (const group of groups) {
    const name = apart ? null : (data.tasks[task][group] ?? null);
    if (group < 0) frames.push(cpuLabel(cpu));
    else if (name !== null) frames.push(name * 8 + GROUP);
  }
  if (apart && !shape.split) frames.push(label(MODES[mode], GROUP));
  if (apart && vector) frames.push(label(vector, GROUP));
  if (!apart) addTaskCode(frames, stack, shape, handler);
  if (blocked) frames.push(...blocked[0].map((marker) => label(marker, WAITING)));
  return addCode(frames, stack, shape, 0, handler, INTERRUPT);
}

/** @param {Row} row @param {Shape} shape @param {number[]} groups @param {(frames: number[]) => number[]} shown @returns {Stack | null} */
function stackOf(row, shape, groups, shown) {
  const all = framesOf(row, shape, groups);
  if (!all) return null;
  const [frames, blocked] = [shown(all), data.stacks[row[0]][7]];
  const stack = { id: row[0], frames, own: frames.length, self: -1, weight: 0, rest: 0 };
  if (blocked) {
    // A function of libc has others inlined in it.
    const inlined = shape.inlined && (shape.frames === "script" || !blocked[2]);
    stack.self = shown(addTaskCode([], row[0], { ...shape, inlined }, blocked[1])).findLast(isCode) ?? -1;
    frames.push(...shown(wakerFrames(wakerOf(row), shape)));
  } else {
    stack.self = frames.findLast(isCode) ?? -1;
  }
  return stack;
}

/** Returns a filter that leaves out the frames that `--hide` would. @param {string} text @returns {(frames: number[]) => number[]} */
function withoutHidden(text) {
  if (!text) return (frames) => frames;
  const given = new Set(data.hidden);
  const isHidden = text === data.start.hide ? remembered((frame) => given.has(foldedOf(frame))) : patternOf(text, false).matches;
  return (frames) => frames.filter((frame) => !isCode(frame) || !isHidden(frame));
}

/** Returns the distinct stacks, and the stack of each row. They have no weights yet. @param {Shape} shape @returns {Stacks} */
function stacksOf(shape) {
  const named = shape.group.split(",").filter((group) => group === "cpu" || GROUPS.includes(group));
  const [groups, shown] = [named.map((group) => GROUPS.indexOf(group)), withoutHidden(shape.hide)];
  // Rows share a stack if they also share its groups and its waker. Most stacks have only one such variant.
  const taskKeys = data.tasks.map((task) => groups.map((group) => task[group]).join());
  /** @type {({variant: string, stack: Stack | null} | undefined)[]} */
  const first = new Array(data.stacks.length);
  /** @type {Map<string, Stack | null>} */
  const others = new Map();
  /** @type {Stack[]} */
  const all = [];
  const add = (/** @type {Row} */ row) => {
    const stack = stackOf(row, shape, groups, shown);
    if (stack) all.push(stack);
    return stack;
  };
  const isByTaskAlone = !groups.includes(-1) && data.wakers.length === 0;
  const byRow = data.rows.map((row) => {
    const variant = isByTaskAlone ? taskKeys[row[1]] : `${taskKeys[row[1]]} ${groups.includes(-1) ? row[2] : ""} ${wakerOf(row)}`;
    const known = (first[row[0]] ??= { variant, stack: add(row) });
    if (known.variant === variant) return known.stack;
    const key = `${row[0]} ${variant}`;
    if (!others.has(key)) others.set(key, add(row));
    return others.get(key) ?? null;
  });
  return { all, byRow };
}

/** Returns how much of a row lies in a range of time. @param {Row} row @param {number} from @param {number} to */
function partInRange(row, from, to) {
  if (!(to > from)) return 1;
  const { 3: start, 4: length } = row;
  if (isSingleWait(row) && length > 0) return Math.max(Math.min(to, start + length) - Math.max(from, start), 0) / length;
  return Number(start + length / 2 >= from && start + length / 2 < to);
}

/** Gives each stack its weight in a range of time, and in the rest of the recording.
 * @param {Stacks} stacks @param {number} value @param {number} from @param {number} to */
function weigh({ all, byRow }, value, from, to) {
  for (const stack of all) stack.weight = stack.rest = 0;
  data.rows.forEach((row, index) => {
    const stack = byRow[index];
    if (!stack) return;
    const amount = Math.round(amountOf(row, value) * partInRange(row, from, to));
    stack.weight += amount;
    stack.rest += amountOf(row, value) - amount;
  });
}
