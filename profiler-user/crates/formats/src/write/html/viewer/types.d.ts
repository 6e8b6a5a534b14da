/** What `html/data.rs` puts in the page. Times are in milliseconds. */
interface Data {
  title: string;
  about: string;
  /** The choices of `--value` that the profile can show. The first is the event's. */
  values: Value[];
  notes: string[];
  duration: number;
  /** This is null for a comparison, and for another tool's profile. */
  recording: { lost: number; seesHardirqs: boolean } | null;
  /** The change in each function. It is null unless the page shows a comparison. */
  /** The cost that a change is of: "self cost" or "inclusive cost". */
  comparedCost: string;
  changes: Change[] | null;
  start: Shape & { value: string; reverse: boolean };
  names: string[];
  /** Each location's names, outermost first. All but the first were inlined. */
  locations: number[][];
  /** For each of those names, the name of its source file and its line. The list is empty if none is known. */
  lines: number[][];
  /** The locations that are JIT or interpreted functions, and those that have no symbol. */
  managed: number[];
  unnamed: number[];
  /** The folded names that `start.hide` matches. */
  hidden: string[];
  /** What tasks can be grouped by, as `--group-by` spells it. */
  groups: string[];
  /** Each task's name in each of those groups. */
  tasks: (number | null)[][];
  /** The members at the end are left out if they are all empty. */
  stacks: [
    innermostFirst: number[],
    kernelFrames: number,
    interruptFrames?: number,
    mode?: number,
    vector?: string | null,
    gap?: string | null,
    isKernelTruncated?: boolean,
    /** For a wait, the frames that say its state, and the index of the call that blocked. */
    blocked?: [markers: string[], call: number, isCallInLibc: boolean] | null,
    /** The indexes among the user frames of those that `--frames mixed` leaves out. */
    dispatchFrames?: number[],
  ][];
  wakers: [name: number, stack: number][];
  rows: Row[];
  /** The longest waits. All but their span is ready to be shown. */
  waits: { start: number; end: number; began: string; length: string; state: string; thread: string; stack: string; waker: string }[];
}

/** A row has one weight for each of the values. A wait then has 1 if it is a single one, which lasts for all of its
 * slice, and the index of its waker or null. */
type Row = [stack: number, task: number, cpu: number | null, start: number, length: number, ...weights: number[]];

interface Value {
  name: string;
  unit: string;
  /** The weight that counts as one sample in a comparison. */
  period: number;
  isOfHeap: boolean;
}

interface Change {
  name: string;
  change: number | null;
  low: number | null;
  high: number | null;
  significant: boolean;
  share_before: number;
  share_after: number;
}

/** The options that decide which stacks there are. */
interface Shape {
  split: boolean;
  interrupts: string;
  inlined: boolean;
  frames: string;
  hide: string;
  half: string;
  group: string;
}

/** A range of time. It is the whole recording unless `to` is greater. */
interface Span {
  from: number;
  to: number;
}

/** The state that the fragment of the page's URL keeps. */
interface State extends Shape, Span {
  value: string;
  reverse: boolean;
  /** Whether the range is compared with the rest. */
  compare: boolean;
  search: string;
  /** The frames of the zoom from the root, and those of the zoom among the callers from the leaf, joined by dots. */
  zoom: string;
  callers: string;
  /** The function whose details are shown, or -1. */
  picked: number;
  tab: string;
  sort: string;
}

/** A frame is its name's index times eight, plus its kind. */
interface Stack {
  /** An index into the profile's stacks. */
  id: number;
  /** Outermost first. */
  frames: number[];
  /** How many of the frames are the thread's and not its waker's. */
  own: number;
  /** The frame that has the weight as its self cost, or -1. For a wait, it is the call that blocked. */
  self: number;
  /** The weight in the range of time, and in the rest. */
  weight: number;
  rest: number;
}

interface Stacks {
  all: Stack[];
  byRow: (Stack | null)[];
}

interface TreeNode {
  frame: number;
  depth: number;
  /** Whether the tree grows from the stacks' leaves. */
  reverse: boolean;
  weight: number;
  stacks: Stack[];
  parent: TreeNode | null;
  children: TreeNode[] | null;
}

/** What a share is a share of. */
interface Whole {
  name: string;
  weight: number;
}

interface Pattern {
  matches: (frame: number) => boolean;
  isInvalid: boolean;
}

interface View {
  value: Value;
  /** The options that `stacks` came from, as a key for caches. */
  shape: unknown[];
  stacks: Stacks;
  /** The stacks that have weight in the range of time, and their sum. */
  shown: Stack[];
  whole: Whole;
  /** The zoom. Without one, this is `whole` itself. */
  scope: Whole;
  root: TreeNode;
  zoomed: TreeNode;
  /** The zoom in the direction that is not drawn, which limits the root. */
  otherPath: number[];
  isInZoom: (stack: Stack) => boolean;
  found: (Pattern & { places: string[] }) | null;
  changes: Map<string, Change> | null;
}

/** A function's key is the frame that it has when it is neither inlined nor in an interrupt. */
interface Cost {
  key: number;
  self: number;
  total: number;
}

interface Box {
  node: TreeNode;
  x: number;
  width: number;
}

/** The weight per millisecond in each slice of time: all of it, and that in the zoom and the search. */
interface Lane {
  name: string;
  kind: number;
  scale: string;
  all: Float64Array;
  selected: Float64Array;
}

type Keys = Record<string, ((event: KeyboardEvent) => void) | undefined>;
