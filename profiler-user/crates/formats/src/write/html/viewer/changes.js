// The change in each function: between the two sides of a comparison, or between a range of time and the rest.

/** The accepted probability of any false alarm, as in `bpfprof diff`. */
const FALSE_POSITIVE_RATE = 0.01;
const NO_CHANGE = "within noise";

/** Returns the changes of a comparison, by the name of their functions. */
const storedChanges = () => new Map(data.changes?.map((change) => [change.name, change]));

/** Compares each function's self cost per second in the range with that in the rest, taking samples to be independent.
 * @param {Stack[]} stacks @param {Value} value @param {number} inRange @param {number} inRest @returns {Map<string, Change>} */
function changesInRange(stacks, { period }, inRange, inRest) {
  /** @type {Map<number, number>[]} */
  const [before, after] = [new Map(), new Map()];
  for (const stack of stacks.filter((each) => each.self >= 0 && each.weight + each.rest > 0)) {
    addTo(before, functionOf(stack.self), stack.rest);
    addTo(after, functionOf(stack.self), stack.weight);
  }
  const [rest, range] = [stacks.reduce((sum, stack) => sum + stack.rest, 0), weightOf(stacks)].map((weight) => ({ name: "", weight }));
  // A normal tail is less than exp(-z² / 2), and each function gets an equal part of the false alarms.
  const surprise = Math.log((2 * before.size) / FALSE_POSITIVE_RATE);
  /** @param {number} key @param {number} old @param {number} recent @returns {Change} */
  const changeOf = (key, old, recent) => {
    const known = { name: foldedOf(key), share_before: shareOf(old, rest), share_after: shareOf(recent, range) };
    if (old === 0 || recent === 0) {
      const significant = ((old + recent) / period) * Math.log((inRange + inRest) / (old ? inRest : inRange)) > surprise;
      return { ...known, change: old ? -1 : null, low: null, high: null, significant };
    }
    const [log, margin] = [Math.log(recent / inRange / (old / inRest)), Math.sqrt(2 * surprise * (period / old + period / recent))];
    return { ...known, change: Math.expm1(log), low: Math.expm1(log - margin), high: Math.expm1(log + margin), significant: Math.abs(log) > margin };
  };
  return new Map([...before].map(([key, old]) => [foldedOf(key), changeOf(key, old, after.get(key) ?? 0)]));
}

/** @param {number} frame @param {View} view */
const changeAt = (frame, view) => (isCode(frame) ? view.changes?.get(foldedOf(functionOf(frame))) : undefined);

/** @param {number} change */
const signed = (change) => (change > 99 ? "far more" : (change < 0 ? "-" : "+") + percent(Math.abs(change)));

/** @param {Change} change */
const sizeOf = ({ change, share_after }) => (change === null ? "new" : share_after === 0 ? "gone" : signed(change));

/** @param {Change} change */
const intervalOf = ({ low, high }) => (low === null || high === null ? "" : `${signed(low)} to ${signed(high)}`);

/** @param {Change} change */
const verdictOf = ({ significant, change }) => (!significant ? NO_CHANGE : (change ?? 1) > 0 ? "rose" : "fell");

/** The estimate is left out unless it is significant, so that noise does not read as a change. @param {Change} change */
function describeChange(change) {
  const interval = intervalOf(change) && `, interval ${intervalOf(change)}`;
  return `${data.comparedCost.replace(/^./, (letter) => letter.toUpperCase())} ${verdictOf(change)}${change.significant ? `: ${sizeOf(change)}` : ""}${interval}`;
}
