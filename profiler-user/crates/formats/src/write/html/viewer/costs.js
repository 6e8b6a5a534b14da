// Adds up what each function costs, and for one function, its callers, its callees and its lines.

/** A waker's functions cost nothing. @param {Stack[]} stacks */
function costsOf(stacks) {
  /** @type {Map<number, Cost & {seenIn: Stack | null}>} */
  const costs = new Map();
  for (const stack of stacks) {
    for (let depth = 0; depth < stack.own; depth++) {
      const key = functionOf(stack.frames[depth]);
      if (key < 0) continue;
      let cost = costs.get(key);
      if (!cost) costs.set(key, (cost = { key, self: 0, total: 0, seenIn: null }));
      // A recursive function counts once in each stack.
      if (cost.seenIn === stack) continue;
      cost.seenIn = stack;
      cost.total += stack.weight;
      if (key === functionOf(stack.self)) cost.self += stack.weight;
    }
  }
  return [...costs.values()];
}

/** @param {Stack} stack @param {number} key */
const hasFunction = (stack, key) => stack.frames.some((frame, depth) => depth < stack.own && functionOf(frame) === key);

/** Returns the source line of a function's innermost frame in a stack, or "" if that is not known. @param {Stack} stack @param {number} key */
function lineOf(stack, key) {
  const [locations, kernel] = data.stacks[stack.id];
  for (const location of (key & 7) === KERNEL ? locations.slice(0, kernel) : locations.slice(kernel)) {
    const depth = data.locations[location].lastIndexOf(key >> 3);
    if (depth < 0) continue;
    const [file, line] = data.lines[location]?.slice(2 * depth) ?? [];
    return line ? `${data.names[file]}:${line}` : "";
  }
  return "";
}

/** @template K @param {Map<K, number>} sums @param {K} key @param {number} weight */
const addTo = (sums, key, weight) => sums.set(key, (sums.get(key) ?? 0) + weight);

/** In a recursion, the caller is that of the outermost call and the callee that of the innermost, so that each list adds up.
 * @param {Stack[]} stacks @param {number} key */
function relativesOf(stacks, key) {
  /** @type {{self: number, total: number, callers: Map<number, number>, callees: Map<number, number>, lines: Map<string, number>, selfByLine: Map<string, number>}} */
  const found = { self: 0, total: 0, callers: new Map(), callees: new Map(), lines: new Map(), selfByLine: new Map() };
  const neighbour = (/** @type {number} */ frame) => (isCode(frame) ? functionOf(frame) : frame);
  for (const stack of stacks.filter((each) => hasFunction(each, key))) {
    const [own, line] = [stack.frames.slice(0, stack.own), lineOf(stack, key)];
    const keys = own.map(functionOf);
    found.total += stack.weight;
    addTo(found.callers, neighbour(own[keys.indexOf(key) - 1] ?? label("all", GROUP)), stack.weight);
    addTo(found.lines, line, stack.weight);
    const callee = own.at(keys.lastIndexOf(key) + 1);
    if (functionOf(stack.self) === key) {
      found.self += stack.weight;
      addTo(found.selfByLine, line, stack.weight);
    } else if (callee !== undefined) {
      addTo(found.callees, neighbour(callee), stack.weight);
    }
  }
  return found;
}
