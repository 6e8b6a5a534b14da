// calls.js MODE [ADDON]: runs one mode for ever, and prints a line once it is warm.
// A comment at the end of a line is a mark by which the tests find that line.
const fs = require("node:fs");
const { Worker, isMainThread, workerData } = require("node:worker_threads");

let sink = 1;

function spin(x, rounds) {
  // V8 works out the lines of the functions on the stack only for a stack trace, or when it optimizes.
  if (rounds === 0) return new Error().stack.length;
  // A sample in the builtin for a call may have no line, so each round does much besides its call.
  do { x = Math.imul(x & 255, 31); x ^= x << 3; x ^= x >> 5; x ^= x << 2; x ^= x >> 7; x ^= x << 1; x ^= x >> 2; x ^= x << 4; x ^= x >> 6; x ^= rounds; } while (--rounds > 0); // spin
  return x;
}

class Shop {
  total(x, rounds) {
    return spin(x, rounds) + 1; // total
  }

  report(x, rounds) {
    return this.total(x, rounds) + 1; // report
  }
}

const shop = new Shop();

function chain(rounds) {
  sink = shop.report(sink, rounds) | 0; // chain
}

function left(x) { return x + 1; }
function right(x) { return x ^ 5; }
function lefts(x) { return left(left(x)) | 0; }
function rights(x) { return right(right(x, 1, 2)) | 0; }

// Its callees are so short that most samples are in a prologue, an epilogue or a builtin.
function edges(rounds) {
  while (rounds-- > 0) sink = rights(lefts(sink)) & 0xffff;
}

const words = "profile ".repeat(2000);

function match(rounds) {
  if (rounds > 1000) sink += /(\w+)\s\1\s+x\d/.test(words) ? 1 : 0;
}

const numbers = Array.from({ length: 5000 }, (_, index) => (index * 7919) % 5003);

function compare(one, other) { return one - other; }

function sort(rounds) {
  if (rounds > 1000) sink += numbers.slice().sort(compare).length;
}

let kept = [];

function allocate(rounds) {
  if (kept.length > 300000) kept = [];
  while (rounds-- > 0) kept.push({ rounds });
}

function callback(x) { return spin(x, 20000) | 0; }

let addon;

function native(rounds) {
  if (!addon) process.dlopen((addon = { exports: {} }), process.argv[3]);
  if (rounds > 1000) addon.exports.visit(callback);
}

// The module's one function counts its argument down, and then calls the function that it imports.
const bytes = Buffer.from(
  "0061736d01000000" + "01060160017f017f" + "020b01026a73046261636b0000" + "03020100" + "0707010372756e0001" +
    "0a20011e01017f" + "0340" + "2001411f6c20006a2101" + "200041016b22000d00" + "0b" + "200110000b",
  "hex",
);
const instance = new WebAssembly.Instance(new WebAssembly.Module(bytes), { js: { back: callback } });

function assembly(rounds) {
  if (rounds > 1000) sink = instance.exports.run(40000);
}

let generation = 0;

function even(work) { return work(sink, performance.now() + 10); }
function odd(work) { return work(sink, performance.now() + 10); }

// Each function runs for 10 ms. It is then freed, and the next one may get its addresses.
function churn(rounds) {
  if (rounds < 1000) return;
  const number = String(++generation).padStart(6, "0");
  const body = "do { for (let n = 0; n < 2000; n++) x = (x * 31 + [n, x].length) | 0; } while (performance.now() < end); return x;";
  sink = (generation % 2 ? odd : even)(new Function(`return function made${number}(x, end) { ${body} }`)());
  if (generation % 7 === 0) globalThis.gc();
}

function main(mode) {
  const work = { chain, edges, match, sort, allocate, native, assembly, churn }[mode];
  for (let round = 0; round < 20000; round++) work(round % 1000 === 0 ? 0 : 20);
  for (let end = Date.now() + 600; ; ) {
    work(20000); // top
    if (Date.now() > end) end = fs.writeSync(1, "ready\n") * Infinity;
  }
}

if (process.argv[2] === "worker" && isMainThread) new Worker(__filename, { workerData: "chain" });
else main(workerData ?? process.argv[2]);
