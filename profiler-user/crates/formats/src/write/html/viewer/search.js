// Matches frames against what the user has typed.

/** @param {(frame: number) => boolean} test @returns {(frame: number) => boolean} */
function remembered(test) {
  // An entry is 0 until it is known.
  const known = new Uint8Array(8 * data.names.length);
  return (frame) => (known[frame] ||= test(frame) ? 1 : 2) === 1;
}

/** Text in brackets, as `[gzip]` is, and text that is a part of some frame's name are not read as a regular expression.
 * @param {string} text @param {boolean} ignoresCase @returns {Pattern} */
function patternOf(text, ignoresCase) {
  const fold = (/** @type {string} */ name) => (ignoresCase ? name.toLowerCase() : name);
  const suffix = SUFFIXES.find((each) => each !== "" && text.endsWith(each));
  const isPlain = /^\[[^\]]*\]$/.test(text) || data.names.some((name) => (suffix ? fold(name).endsWith(text.slice(0, -suffix.length)) : fold(name).includes(text)));
  if (isPlain) return { matches: remembered((frame) => fold(suffix ? foldedOf(frame) : nameOf(frame)).includes(text)), isInvalid: false };
  try {
    const expression = new RegExp(text, ignoresCase ? "i" : "");
    // A plain word is not looked for in the suffixes, so that "k" does not match the whole kernel.
    const test = (/** @type {number} */ frame) => expression.test(nameOf(frame)) || (/\W/.test(text) && expression.test(foldedOf(frame)));
    return { matches: remembered(suffix ? (frame) => expression.test(nameOf(frame)) : test), isInvalid: false };
  } catch {
    return { matches: () => false, isInvalid: true };
  }
}

/** Returns the paths of the outermost matches in a tree, however thin, the widest first. @param {TreeNode} root @param {Pattern} pattern */
function placesOf(root, { matches }) {
  /** @type {Map<string, number>} */
  const places = new Map();
  for (const stack of root.stacks) {
    const at = root.reverse ? stack.frames.findLastIndex(matches) : stack.frames.findIndex(matches);
    if (at < 0) continue;
    const place = (root.reverse ? stack.frames.slice(at).reverse() : stack.frames.slice(0, at + 1)).join(".");
    places.set(place, (places.get(place) ?? 0) + stack.weight);
  }
  return [...places].sort((a, b) => b[1] - a[1]).map(([place]) => place);
}
