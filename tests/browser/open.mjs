// Opens the pages of a folder in a real browser. Usage: node SUITE chrome|firefox FOLDER
import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { test } from "node:test";

const viewer = new URL("../../profiler-user/crates/formats/src/write/html/viewer/", import.meta.url);
const puppeteer = createRequire(viewer)("puppeteer-core");
export const [name, folder] = process.argv.slice(2);

// Neither browser may reach the network. Chromium refuses to start as root unless its sandbox is off.
export function launch(preferences = {}) {
  const options = {
    chrome: { executablePath: "/usr/bin/chromium", args: ["--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND"] },
    firefox: { executablePath: "/usr/bin/firefox-esr", extraPrefsFirefox: { "network.dns.disabled": true, "network.proxy.type": 0, ...preferences } },
  };
  return puppeteer.launch({ browser: name, timeout: 120_000, ...options[name] });
}

const browser = await launch();
const page = await browser.newPage();
const errors = [];
page.on("pageerror", (error) => errors.push(error.message));

/** What a user can do with the open page. */
export const user = {
  page,
  async open(file, width = 1280, height = 800) {
    await page.goto("about:blank");
    await page.setViewport({ width, height });
    await page.goto(`file://${folder}/${file}`);
  },
  text: (selector) => page.$eval(selector, (found) => found.textContent),
  texts: (selector) => page.$$eval(selector, (all) => all.map((found) => found.textContent)),
  rows: (table) => page.$$eval(`${table} tr`, (rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent))),
  box: (selector) => page.$eval(selector, (found) => found.getBoundingClientRect().toJSON()),
  crumbs: async () => (await user.texts("#crumbs button")).join(" "),
  figures: () => page.$$eval("#figures div", (all) => Object.fromEntries(all.map((each) => [...each.children].map((cell) => cell.textContent)))),
  async press(...keys) {
    for (const key of keys) await page.keyboard.press(key);
  },
  async search(text) {
    await page.$eval("#search", (box) => box.select());
    await page.focus("#search");
    await page.keyboard.press("Backspace");
    await page.keyboard.type(text);
  },
  /** Moves the pointer to the widest box of a frame, and returns its tooltip. */
  async hover(frame) {
    const [x, y] = await page.evaluate((wanted) => {
      const { node, x, width } = boxes.flat().filter((box) => foldedOf(box.node.frame) === wanted).sort((a, b) => b.width - a.width)[0];
      const { left, top } = graph.getBoundingClientRect();
      return [left + x + width / 2, top + (node.depth - view.zoomed.depth + 0.5) * ROW];
    }, frame);
    await page.mouse.move(x, y);
    return user.text("#tip");
  },
  async click(frame, button = "left") {
    await user.hover(frame);
    await page.mouse.down({ button });
    await page.mouse.up({ button });
  },
  /** Drags over the time line between two times, in milliseconds. */
  async drag(from, to) {
    const [{ left, top, width }, length] = [await user.box("#timeline"), await page.evaluate("duration")];
    await page.mouse.move(left + (width * from) / length, top + 5);
    await page.mouse.down();
    await page.mouse.move(left + (width * to) / length, top + 5);
    await page.mouse.up();
  },
  /** Goes through the history, and waits until the page has followed. */
  go: (steps) => page.evaluate((steps) => new Promise((done) => (addEventListener("popstate", () => done(), { once: true }), history.go(steps))), steps),
};

/** Runs each function as a test, which also fails if the page's script throws. */
export async function run(tests) {
  for (const [title, body] of Object.entries(tests)) {
    await test(title, async () => {
      errors.length = 0;
      await body();
      assert.deepEqual(errors, []);
    });
  }
  await browser.close();
}
