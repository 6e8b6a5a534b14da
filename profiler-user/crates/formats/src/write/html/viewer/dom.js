// Finds and makes elements. Names are untrusted, so they are only ever set as text.
"use strict";

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 */
function element(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`no element ${id}`);
  return found;
}

/** @param {string} id */
const part = (id) => element(id, HTMLElement);

/** @param {string} tag @param {...(string | Node)} content */
function make(tag, ...content) {
  const made = document.createElement(tag);
  made.append(...content);
  return made;
}

/** `key` tells the button from its neighbours, so that its successor gets the focus after a redraw.
 * @param {string} text @param {string} key @param {() => void} onclick */
function button(text, key, onclick) {
  const made = Object.assign(make("button", text), { onclick });
  made.dataset.key = key;
  return made;
}

/** @param {string} tag @param {(string | Node)[]} cells */
const tableRow = (tag, cells) => make("tr", ...cells.map((cell) => make(tag, cell)));

/** Runs a redraw that may replace the focused button, and keeps the focus in its place. @param {() => void} redraw */
function keepingFocus(redraw) {
  const before = document.activeElement;
  redraw();
  if (!(before instanceof HTMLElement) || before === document.body || before.checkVisibility()) return;
  const shown = [...document.querySelectorAll("button")].filter((each) => each.checkVisibility());
  const successor = shown.find((each) => before.dataset.key !== undefined && each.dataset.key === before.dataset.key);
  (successor ?? shown.find((each) => each.ariaPressed === "true"))?.focus({ preventScroll: true });
}

/** Sizes a canvas for the screen's pixels, and clears it. @param {HTMLCanvasElement} canvas @param {number} height */
function prepare(canvas, height) {
  canvas.style.height = `${height}px`;
  const scale = Math.min(devicePixelRatio, 2);
  [canvas.width, canvas.height] = [canvas.clientWidth * scale, height * scale];
  const context = canvas.getContext("2d");
  if (!context) throw new Error("no canvas");
  context.scale(scale, scale);
  return context;
}

/** Returns one of the theme's colours. @param {string} name */
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

/** `navigator.clipboard` is missing from a page that is served without TLS, so this uses the older command. @param {string} text */
function copy(text) {
  document.oncopy = (event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  const isCopied = document.execCommand("copy");
  document.oncopy = null;
  part("status").textContent = isCopied ? `Copied ${text}` : "The browser did not allow copying.";
}
