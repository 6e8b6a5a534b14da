// Turns weights into the figures that are shown.

/** @param {number} fraction */
function percent(fraction) {
  const value = fraction * 100;
  if (value >= 99.95 && value < 100) return ">99.9%";
  return `${value > 0 && value < 0.1 ? Number(value.toPrecision(1)).toLocaleString("en", { maximumFractionDigits: 20 }) : value.toFixed(1)}%`;
}

/** Every share on the page is computed here. @param {number} weight @param {Whole} whole */
const shareOf = (weight, whole) => (whole.weight > 0 ? weight / whole.weight : 0);

/** For a table, whose caption names the whole. @param {number} weight @param {Whole} whole */
const bareShare = (weight, whole) => percent(shareOf(weight, whole));

/** @param {number} weight @param {Whole} whole */
const namedShare = (weight, whole) => `${bareShare(weight, whole)} of ${whole.name}`;

/** Gives a weight within the zoom, and its share of both that and the whole. @param {number} weight @param {View} view */
function describeWeight(weight, view) {
  const wholes = view.scope === view.whole ? [view.whole] : [view.scope, view.whole];
  // The weights of a comparison's two sides have been scaled, and have no unit.
  return [...(data.changes ? [] : [withUnit(weight, view.value)]), ...wholes.map((whole) => namedShare(weight, whole))].join(", ");
}

/** @param {number} number */
const threeDigits = (number) => number.toLocaleString("en", number < 1000 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });

/** @param {number} microseconds */
function timeOf(microseconds) {
  if (microseconds >= 999500) return `${threeDigits(microseconds / 1e6)} s`;
  return microseconds >= 999.5 ? `${threeDigits(microseconds / 1e3)} ms` : `${threeDigits(microseconds)} µs`;
}

/** @param {number} weight @param {Value} value */
function withUnit(weight, { unit }) {
  if (unit === "microseconds") return timeOf(weight);
  if (unit !== "bytes") return `${weight.toLocaleString("en")} ${unit}`;
  const power = [1, 2, 3, 4].filter((power) => weight >= 999.5 * 1024 ** (power - 1)).length;
  return `${threeDigits(weight / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} milliseconds */
const secondsOf = (milliseconds) => `${Number((milliseconds / 1000).toFixed(3))} s`;

/** Says what the shares of a table are of. @param {View} view */
function describeScope({ scope, whole, value }) {
  const about = [...(data.changes ? [] : [withUnit(scope.weight, value)]), ...(scope === whole ? [] : [namedShare(scope.weight, whole)])];
  return `Shares are of ${scope.name}${about.length ? ` (${about.join(", ")})` : ""}.`;
}
