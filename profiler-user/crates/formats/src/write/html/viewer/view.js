// Works out all that the page shows from its state, and repeats only the steps that a change affects.

/** Returns a function that runs `work` again only when its first argument, a list of plain values, has changed.
 * @template T @returns {(inputs: unknown[], work: () => T) => T} */
function cache() {
  /** @type {{key: string, result: T} | undefined} */
  let last;
  return (inputs, work) => {
    const key = JSON.stringify(inputs);
    if (last?.key !== key) last = { key, result: work() };
    return last.result;
  };
}

/** @type {{stacks: ReturnType<typeof cache<Stacks>>, shown: ReturnType<typeof cache<Stack[]>>, root: ReturnType<typeof cache<TreeNode>>, found: ReturnType<typeof cache<View["found"]>>, changes: ReturnType<typeof cache<View["changes"]>>}} */
const cached = { stacks: cache(), shown: cache(), root: cache(), found: cache(), changes: cache() };

/** @param {string} text */
const pathOf = (text) => text.split(".").filter(Boolean).map(Number);

/** A zoom into the callees stays in force among the callers, and the other way round. @param {State} state @returns {View} */
function viewOf(state) {
  const { from, to, reverse } = state;
  const [valueIndex, hasRange] = [Math.max(indexOfValue(state.value), 0), to > from];
  const [value, down, up] = [data.values[valueIndex], pathOf(state.zoom), pathOf(state.callers)];
  const shape = [state.split, state.interrupts, state.inlined, state.frames, state.hide, state.half, state.group];
  const stacks = cached.stacks(shape, () => stacksOf(state));
  const weighed = [shape, valueIndex, from, to];
  const shown = cached.shown(weighed, () => {
    weigh(stacks, valueIndex, from, to);
    return stacks.all.filter((stack) => stack.weight > 0);
  });

  const [path, otherPath] = reverse ? [up, down] : [down, up];
  const rooted = [weighed, reverse, otherPath];
  const root = cached.root(rooted, () => {
    const name = otherPath.length === 0 ? "all" : reverse ? `all under ${nameOf(down[down.length - 1])}` : `all that end in ${nameOf(up[0])}`;
    return rootOf(label(name, GROUP), shown.filter((stack) => startsWith(stack, otherPath, !reverse)), reverse);
  });
  const found = cached.found([rooted, state.search], () => {
    const pattern = state.search ? patternOf(state.search, state.search === state.search.toLowerCase()) : null;
    return pattern && { ...pattern, places: placesOf(root, pattern) };
  });

  const zoomed = follow(root, path);
  const whole = { name: hasRange ? "the range" : "all", weight: weightOf(shown) };
  const isInZoom = (/** @type {Stack} */ stack) => startsWith(stack, down, false) && startsWith(stack, up, true);
  const comparesRange = state.compare && hasRange && to - from < duration;
  const changes = cached.changes(comparesRange ? [weighed, down, up] : [], () => {
    if (comparesRange) return changesInRange(stacks.all.filter(isInZoom), value, to - from, duration - (to - from));
    return data.changes && storedChanges();
  });
  const scope = down.length + up.length === 0 ? whole : { name: "the zoom", weight: zoomed.weight };
  return { value, shape, stacks, shown, whole, scope, root, zoomed, otherPath, isInZoom, found, changes };
}
