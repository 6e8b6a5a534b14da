// busy.js SECONDS: caller spends its time in hot.
// V8 inlines what it can, but not through a call site that has seen several functions.
/** @param {number} x */
function hot(x) {
  for (let round = 0; round < 200000; round++) x = (Math.imul(x, 31) + (x >> 3)) | 0;
  return x;
}

/** @param {(x: number) => number} work @param {number} x */
function caller(work, x) {
  return work(x) + 1;
}

let sink = [Math.abs, Math.sign, Math.ceil, hot].reduce((x, work) => caller(work, x), 1);
for (let round = 0; round < 100000; round++) sink = caller(Math.abs, sink);
console.log("ready");
for (const end = Date.now() + Number(process.argv[2]) * 1000; Date.now() < end; ) sink = caller(hot, sink);
