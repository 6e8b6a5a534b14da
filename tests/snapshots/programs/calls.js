// Dumps core under an interpreted function, a baseline one, a builtin, and an optimized one with another inlined in it.
function interpreted(stops) {
  // A stack trace has V8 work out the lines of these functions.
  if (stops && new Error().stack) process.abort();
  return 1;
}

function baseline(stops) {
  return interpreted(stops) + 1;
}

function inlined(list) {
  return Reflect.apply(baseline, null, list) + 1;
}

function optimized(list) {
  return inlined(list) + 1;
}

%NeverOptimizeFunction(interpreted);
%NeverOptimizeFunction(baseline);
%PrepareFunctionForOptimization(inlined);
%PrepareFunctionForOptimization(optimized);
optimized([false]);
%CompileBaseline(baseline);
%OptimizeFunctionOnNextCall(optimized);
optimized([false]);
// A microtask has none of Node's own scripts under it, whose text would make the snapshot large.
Promise.resolve([true]).then(optimized);
