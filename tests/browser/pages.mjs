// Uses the page and the SVG with a real pointer and keyboard. `tests/e2e/host/browsers.rs` writes the files.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

import { folder, launch, name, run, user } from "./open.mjs";

const { page } = user;
const [same, matches] = [assert.deepEqual, assert.match];
const rowOf = async (table, last) => (await user.rows(table)).find((row) => row.at(-1) === last);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
/** Returns the times, in milliseconds, of the slices that the time line has in colour. */
const colouredTimes = () => page.evaluate(() => [...Array(sliceCount).keys()].filter((at) => currentLanes().some((lane) => lane.selected[at] > 0)).map((at) => at * sliceLength));
/** Pastes into the search box, as a user would paste elsewhere. */
async function pasted() {
  await user.search("");
  await page.keyboard.down("Control");
  await user.press("v");
  await page.keyboard.up("Control");
  const text = await page.$eval("#search", (box) => box.value);
  await user.search("");
  return text;
}

await run({
  async "the graph, the table and the callers agree, zoomed or not"() {
    await user.open("known.html");
    same(await user.hover("memcpy"), "memcpy\n300 samples, 30.0% of all");
    await user.click("memcpy", "right");
    same((await user.texts("#relatives p")).slice(0, 2), ["Total: 400 samples, 40.0% of all", "Self: 400 samples, 40.0% of all"]);
    same(await user.rows("#callers"), [["30.0%", "parse"], ["10.0%", "render"]]);
    await user.click("render");
    const zoomed = "100 samples, 33.3% of the zoom, 10.0% of all";
    same([await user.hover("memcpy"), await user.text("#relatives p")], [`memcpy\n${zoomed}`, `Total: ${zoomed}`]);
    await page.select("#reverse", "true");
    same([await user.crumbs(), await user.hover("memcpy")], ["all all under render", `memcpy\n${zoomed}`]);
    await page.click("#tab-table");
    same(await rowOf("#table", "memcpy"), ["33.3%", "33.3%", "memcpy"]);
    same(await user.text("#table caption"), "Shares are of the zoom (300 samples, 30.0% of all).");
  },

  async "a function has its callers, its callees and its lines together"() {
    await user.open("known.html");
    await user.click("render", "right");
    same([await user.rows("#callers"), await user.rows("#callees")], [[["30.0%", "main"]], [["20.0%", "operator()"], ["10.0%", "memcpy"]]]);
    await user.open("timed.html");
    await user.click("mix_[i]", "right");
    matches((await user.rows("#lines"))[0][1], /^inlined\.c:5, self /);
  },

  async "Back goes one step out, and Forward and reload keep the view"() {
    await user.open("known.html");
    await user.click("main");
    await user.click("render");
    await user.go(-1);
    same(await user.crumbs(), "all web main");
    await user.go(1);
    await page.reload();
    same(await user.crumbs(), "all web main render");
  },

  async "a name matches as it is shown, and a bad expression says so"() {
    await user.open("known.html");
    const expected = { "tcp_sendmsg_[k]": "25.0%", "[gzip]": "15.0%", "operator()": "20.0%", "^(parse|send)$": "55.0%" };
    for (const [text, share] of Object.entries(expected)) {
      await user.search(text);
      matches(await user.text("#matched"), new RegExp(`^${share} of all`));
    }
    await user.search("[xz]");
    same(await user.text("#matched"), "no match");
    await user.search("(pars");
    same(await user.text("#matched"), "not a valid regular expression");
  },

  async "the header follows the range and the value"() {
    await user.open("timed.html");
    const whole = await user.figures();
    await user.drag(10, 400);
    const range = await user.figures();
    same(await user.text("#figures-of"), "Shares of the range, 0 s to 0.4 s");
    same([whole.cpu, range.cpu], ["timed", "start"].map((file) => `${weightOf(file).toLocaleString("en")} samples`));
    assert.ok(parseFloat(range.user) < parseFloat(whole.user));
    await page.select("#value", "off-cpu");
    same(Object.keys(await user.figures()).slice(0, 2), ["off-cpu", "asleep"]);
  },

  async "a drag of a few pixels selects a slice"() {
    await user.open("timed.html");
    await user.drag(220, 223);
    same(await user.text("#range"), "0.2 s to 0.3 s");
    assert.ok(await page.evaluate("boxes.length > 3"));
  },

  async "a page written with --focus has the whole axis"() {
    await user.open("timed.html");
    const whole = await user.text("#range");
    await user.open("focused.html");
    same(await user.text("#range"), whole);
    assert.ok((await colouredTimes())[0] >= 500);
  },

  async "the graph comes first in a narrow window"() {
    for (const width of [720, 360]) {
      await user.open("timed.html", width, 640);
      const [graph, time] = [await user.box("#graph"), await user.box("#timeline")];
      assert.ok(graph.top < 320 && graph.width > width - 50 && graph.top < time.top, JSON.stringify(graph));
      assert.ok(await page.evaluate("document.documentElement.scrollWidth <= innerWidth"));
      await user.click("udp");
      same(await user.crumbs(), "all udp");
    }
  },

  async "the keyboard reaches every frame, and copies its name and its stack"() {
    await user.open("known.html");
    await user.press("ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight", "ArrowDown");
    same(await user.text("#status"), "tcp_sendmsg_[k] · 250 samples, 25.0% of all");
    assert.ok((await user.box("#cursor")).width > 100);
    await user.press("c");
    same(await pasted(), "tcp_sendmsg");
    await page.click("#copy-stack");
    same(await pasted(), "web;main;send;tcp_sendmsg_[k]");
    await page.focus("#graph");
    await user.press("ArrowUp", "Enter");
    same(await user.crumbs(), "all web main send");
  },

  async "Tab reaches every control, and its focus shows"() {
    await user.open("timed.html#from=0&to=400");
    const controls = await page.$$eval("button:enabled, select, input, summary, canvas", (all) => all.filter((each) => each.checkVisibility()).length);
    await page.evaluate("window.reached = new Set()");
    for (let step = 0; step < controls + 3 && (await page.evaluate("reached.size")) < controls; step++) {
      await user.press("Tab");
      await page.evaluate(() => {
        const focused = document.activeElement;
        const shows = focused === graph ? part("cursor").checkVisibility() : getComputedStyle(focused).outlineStyle === "solid";
        if (shows && focused.matches("button, select, input, summary, canvas")) reached.add(focused);
      });
    }
    same(await page.evaluate("reached.size"), controls);
    await page.focus("#timeline");
    await user.press("ArrowRight");
    same(await user.text("#range"), "0.1 s to 0.5 s");
  },

  async "a diff gives the interval and the verdict, both sides, and what only one has"() {
    await user.open("diff.html");
    matches(await user.hover("same"), /Self cost within noise, interval -[\d.]+% to \+[\d.]+%$/);
    matches(await user.hover("falls"), /Self cost fell: -66\.7%, interval -[\d.]+% to -[\d.]+%$/);
    await page.click("#tab-table");
    const [head, ...rows] = await user.rows("#table");
    same(head.slice(0, 3), ["before", "after", "change"]);
    const shown = Object.fromEntries(rows.map(([before, after, , , verdict, name]) => [name, [before, after, verdict].join(" ")]));
    same([shown.rises, shown.falls, shown.same], ["5.0% 25.0% rose", "15.0% 5.0% fell", "25.0% 25.0% within noise"]);
    matches(await user.text("#notes summary"), /Only before has backup \(10\.0%\)/);
  },

  async "the switch of user and kernel code gives what -U and -K give"() {
    await user.open("timed.html");
    for (const half of ["user", "kernel"]) {
      await page.select("#half", half);
      const stacks = await page.evaluate(() => view.shown.map(({ frames, weight }) => [frames.map(foldedOf).join(";"), weight]));
      const added = {};
      for (const [stack, weight] of stacks) added[stack] = (added[stack] ?? 0) + weight;
      same(added, Object.fromEntries(foldedStacks(half)));
    }
    await user.click("udp");
    await page.select("#half", "user");
    same(await user.crumbs(), "all udp");
  },

  async "the time line shows when a function ran, and one click compares that time with the rest"() {
    await user.open("timed.html");
    assert.ok((await user.texts("#lanes span")).join().match(/^user,kernel,.*udp,inlined/));
    const all = await colouredTimes();
    await user.click("inlined");
    const ofZoom = await colouredTimes();
    await user.press("Escape");
    await user.search("digest");
    const ofSearch = await colouredTimes();
    for (const times of [ofZoom, ofSearch]) assert.ok(times[0] >= 500 && times.at(-1) <= all.at(-1) - 500, `${times} of ${all}`);
    await user.search("");
    await user.drag(ofSearch[0], ofSearch.at(-1) + 100);
    await page.click("#compare");
    await page.click("#tab-table");
    same((await user.rows("#table"))[1].slice(-2), ["rose", "mix"]);
  },

  async "every value, the longest waits and the warnings are there"() {
    await user.open("timed.html");
    same(await user.texts("#value option"), ["cpu", "off-cpu", "wall"]);
    const summary = JSON.parse(readFileSync(`${folder}/timed.json`));
    same(await user.texts("#notes li"), summary.warnings.map((warning) => warning.message));
    await page.click("#tab-waits");
    matches((await user.rows("#waits"))[1].join(), /^[\d.]+s,[\d.]+m?s,sleeping,sh \d+,wait4 /);
    await page.click("#waits button");
    matches(await user.text("#range"), / s to /);
    await user.open("heap.html");
    matches(await user.hover("all"), /^all\n[\d.,]+ [KMG]iB, 100\.0% of all$/);
    assert.ok((await user.texts("#value option")).includes("retained"));
  },

  async "the theme follows the system's"() {
    const brightness = (of) => of.evaluate(() => Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]));
    await user.open("known.html");
    assert.ok((await brightness(page)) > 200);
    if (name === "chrome") {
      await page.emulateMediaFeatures([{ name: "prefers-color-scheme", value: "dark" }]);
      await page.reload();
      assert.ok((await brightness(page)) < 50);
      return page.emulateMediaFeatures([]);
    }
    // Firefox takes the system's theme only as it starts.
    const dark = await launch({ "ui.systemUsesDarkTheme": 1, "layout.css.prefers-color-scheme.content-override": 2 });
    const [other] = await dark.pages();
    const seen = await other.goto(page.url()).then(() => brightness(other)).finally(() => dark.close());
    assert.ok(seen < 50);
  },

  async "an empty profile says so, and its controls do no harm"() {
    await user.open("empty.html");
    assert.ok((await user.box("#empty")).height > 0);
    await user.press("ArrowDown", "Enter", "n", "d", "r", "s", "t");
    await user.search("x");
    same(await user.text("#matched"), "no match");
  },

  async "containers are roots, and can be taken apart"() {
    await user.open("containers.html");
    const roots = () => page.evaluate(() => childrenOf(view.root).map((node) => nameOf(node.frame)).sort());
    same(await roots(), ["[container db]", "[container web]"]);
    await page.select("#group", "process");
    same(await roots(), ["app"]);
  },

  async "names that are markup stay text"() {
    const names = foldedStacks("markup").map(([stack]) => stack.slice("main;".length));
    await user.open("markup.html");
    for (const each of names) {
      same((await user.hover(each)).split("\n")[0], each);
      await user.click(each, "right");
      same(await user.text("#picked"), each);
    }
    await user.click(names[0]);
    await page.click("#tab-table");
    same([await user.crumbs(), await page.title(), await page.evaluate("document.images.length")], [`all main ${names[0]}`, "Flame graph of folded stacks", 0]);
  },

  async "the SVG opens on its graph in spite of a thin tower, and its search follows the zoom"() {
    await user.open("tower.svg");
    const boxOf = (frame) => page.$$eval("#frames > g", (all, frame) => all.find((each) => each.textContent.startsWith(`${frame} (`)).querySelector("rect").getBoundingClientRect().toJSON(), frame);
    for (const frame of ["all", "memcpy"]) {
      const { top, bottom } = await boxOf(frame);
      assert.ok(top > 0 && bottom < 800, `${frame} is at ${top}`);
    }
    await page.evaluate("search('memcpy')");
    same(await user.text("#matched"), "Matched: 40.0% of all");
    const { left, top } = await boxOf("render");
    await page.mouse.click(left + 5, top + 5);
    same(await user.text("#matched"), "Matched: 33.3% of the zoom");
    await page.click("#unzoom");
    same(await user.text("#matched"), "Matched: 40.0% of all");
    const expected = { "[gzip]": "Matched: 15.0% of all", "tcp_sendmsg_[k]": "Matched: 25.0% of all", "^memcpy$": "Matched: 40.0% of all", samples: "Matched: 0.0% of all", "(pars": "Not a valid regular expression" };
    for (const [term, text] of Object.entries(expected)) same(await page.evaluate((term) => (search(term), matchedtxt.textContent), term), text);
  },

  async "the SVG draws the boxes that it holds only as data, and they zoom like the others"() {
    await user.open("wide.svg");
    same(await page.evaluate("[frames.children.length, document.getElementById('outline').children.length]"), [3002, 0]);
    const widths = await page.evaluate(() => {
      const boxOf = (start) => [...frames.children].find((each) => each.textContent.startsWith(start));
      zoom(boxOf("f0 (1 samples, 0.10%)"));
      const shown = ["web (", "f0 (", "g (", "<h> ("].map((start) => boxOf(start).querySelector("rect").getBoundingClientRect());
      return shown.map(({ top, width }) => [Math.round(shown[0].top - top), width > 1000, top > 0]);
    });
    same(widths, [0, 16, 32, 48].map((height) => [height, true, true]));
  },

  async "a box of the SVG that is thinner than a pixel can be searched, pointed at and zoomed to"() {
    await user.open("dense.svg");
    const outlined = (fill) => page.evaluate((fill) => [...document.querySelectorAll("#outline path")]
      .filter((path) => !fill || path.getAttribute("fill") === searchcolor)
      .reduce((boxes, path) => boxes + path.getAttribute("d").split("M").length - 1, 0), fill);
    const rectOf = (start) => page.evaluate((start) => [...frames.children].find((each) => each.textContent.startsWith(start))?.querySelector("rect").getBoundingClientRect().toJSON(), start);
    same(await rectOf("g0 ("), undefined);
    await page.evaluate("search('^g[0-9]$')");
    same([await user.text("#matched"), await outlined(true)], ["Matched: 0.2% of all", 10]);

    const { left, top, width } = await rectOf("f0 (");
    await page.mouse.click(left + width / 2, top + 5);
    same([await user.text("#matched"), await outlined(false)], ["Matched: 10.0% of the zoom", 0]);
    assert.ok((await rectOf("g0 (")).width > 10);

    await page.click("#unzoom");
    const other = await rectOf("f1 (");
    await page.mouse.move(Math.round(other.left + other.width / 2), other.top + 5);
    const thin = (await Promise.all([148, 149, 150, 151, 152, 153].map((number) => rectOf(`g${number} (`)))).filter(Boolean);
    assert.ok(thin.length > 0 && thin.every((box) => box.width < 1 && Math.round(other.top - box.top) === 16), JSON.stringify(thin));
  },
});

function foldedStacks(file) {
  const lines = readFileSync(`${folder}/${file}.folded`, "utf8").trimEnd().split("\n");
  return lines.map((line) => [line.slice(0, line.lastIndexOf(" ")), Number(line.slice(line.lastIndexOf(" ")))]);
}

function weightOf(file) {
  return sum(foldedStacks(file).map(([, weight]) => weight));
}
