/** What `html/mod.rs` puts in the page. */
interface Data {
  title: string;
  about: string;
  /** The choices of `--value` that the profile can show. */
  values: string[];
  /** The unit of each of `values`. */
  units: string[];
  /** Whether each of `values` is a time, which is shown in the unit that fits it. */
  microseconds: boolean[];
  notes: string[];
  summary: {
    samples: number;
    lost_samples: number;
    shares: Record<string, number | null>;
    complete_stacks: number | null;
    symbolized_leaves: number | null;
    named_frames: number | null;
  } | null;
  /** The change in each function. It is null unless the page shows a comparison. */
  changes: Change[] | null;
  start: Shape;
  names: string[];
  /** Each location's names, outermost first. All but the first were inlined. */
  locations: number[][];
  /** The locations that are JIT or interpreted functions. */
  managed: number[];
  /** The folded names that `start.hide` matches. */
  hidden: string[];
  /** The names of each task's pod, container, process, pid and thread. */
  tasks: (number | null)[][];
  stacks: [
    innermostFirst: number[],
    kernelFrames: number,
    interruptFrames: number,
    mode: number,
    vector: string | null,
    gap: string | null,
    kernelTruncated: boolean,
    /** For a wait, the frames that say its state, and the index of the call that blocked. */
    blocked: [markers: string[], call: number, isCallInLibc: boolean] | null,
    /** The indexes among the user frames of those that `--frames mixed` leaves out. */
    dispatchFrames: number[],
  ][];
  wakers: [name: number, stack: number][];
  /** Times are in milliseconds. A row has one weight for each of `values`. A wait then has 1 if it is a single one, which
   * lasts for all of its slice, and the index of its waker or null. */
  rows: [stack: number, task: number, cpu: number | null, start: number, length: number, ...weights: number[]][];
}

interface Change {
  name: string;
  change: number | null;
  low: number | null;
  high: number | null;
  significant: boolean;
  share_after: number;
}

/** The options that decide which stacks there are. */
interface Shape {
  value: string;
  split: boolean;
  interrupts: string;
  inlined: boolean;
  frames: string;
  hide: string;
  half: string;
  group: string;
  reverse: boolean;
}

/** The state that the fragment of the page's URL keeps. */
interface State extends Shape {
  from: number;
  to: number;
  search: string;
  /** The frames from the root to the zoomed box, joined by dots. */
  zoom: string;
  tab: string;
  sort: string;
}

/** A frame is its name's index times eight, plus its kind. */
interface Stack {
  frames: number[];
  weight: number;
  /** How many of the frames, from the outermost, are the thread's and not its waker's. */
  own: number;
  /** For a wait, the frame that has it as its self time. */
  call?: number;
}

interface TreeNode {
  frame: number;
  depth: number;
  weight: number;
  stacks: Stack[];
  parent: TreeNode | null;
  children: TreeNode[] | null;
}
