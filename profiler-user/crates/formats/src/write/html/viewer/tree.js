// Merges stacks into the tree that the graph draws, from their roots or from their leaves.

/** @param {Stack[]} stacks */
const weightOf = (stacks) => stacks.reduce((sum, stack) => sum + stack.weight, 0);

/** @param {Stack} stack @param {number} depth @param {boolean} reverse @returns {number | undefined} */
const frameAt = ({ frames }, depth, reverse) => frames[reverse ? frames.length - 1 - depth : depth];

/** @param {Stack} stack @param {number[]} path @param {boolean} reverse */
const startsWith = (stack, path, reverse) => path.every((frame, depth) => frameAt(stack, depth, reverse) === frame);

/** @param {number} frame @param {Stack[]} stacks @param {boolean} reverse @returns {TreeNode} */
const rootOf = (frame, stacks, reverse) => ({ frame, depth: 0, reverse, weight: weightOf(stacks), stacks, parent: null, children: null });

/** @param {TreeNode} parent @param {number} frame @returns {TreeNode} */
const emptyChild = (parent, frame) => ({ frame, depth: parent.depth + 1, reverse: parent.reverse, weight: 0, stacks: [], parent, children: null });

/** Returns a node's children, the widest first. They are computed on first use, so that only what is drawn costs time.
 * @param {TreeNode} node */
function childrenOf(node) {
  if (node.children) return node.children;
  /** @type {Map<number, TreeNode>} */
  const children = new Map();
  for (const stack of node.stacks) {
    if (stack.frames.length <= node.depth) continue;
    const frame = frameAt(stack, node.depth, node.reverse) ?? 0;
    let child = children.get(frame);
    if (!child) children.set(frame, (child = emptyChild(node, frame)));
    child.weight += stack.weight;
    child.stacks.push(stack);
  }
  return (node.children = [...children.values()].sort((a, b) => b.weight - a.weight));
}

/** Returns the nodes from the root's child to `node`. @param {TreeNode} node */
function pathTo(node) {
  const path = [];
  for (let step = node; step.parent; step = step.parent) path.push(step);
  return path.reverse();
}

/** Returns the node at the end of `path`, which is empty if no stack goes there. @param {TreeNode} root @param {number[]} path */
const follow = (root, path) => path.reduce((node, frame) => childrenOf(node).find((child) => child.frame === frame) ?? emptyChild(node, frame), root);
