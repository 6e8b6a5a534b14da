//! The page's own computations, held against the command line's. `browsers` tests its use.

use std::path::PathBuf;

use bpfprof_tests::browser::evaluate;
use bpfprof_tests::programs::{INLINED, UDP};
use bpfprof_tests::{Folded, bpfprof, record, scratch, succeed};
use serde_json::json;
use tempfile::TempDir;

const ACTIONS: &str = "
    const get = (id) => document.getElementById(id);
    const press = (key) => document.body.dispatchEvent(new KeyboardEvent('keydown', { key, bubbles: true }));
    const crumbs = () => [...get('crumbs').children].map((crumb) => crumb.textContent).join(' ');
    const at = (id, share, y) => { const box = get(id).getBoundingClientRect(); return { clientX: box.left + share * box.width, clientY: box.top + y, bubbles: true }; };";

fn page_of(folded: &str) -> (TempDir, PathBuf) {
    let folder = scratch();
    std::fs::write(folder.path().join("in"), folded).unwrap();
    succeed(bpfprof(&["report", "in", "-o", "page.html"]).current_dir(&folder));
    let page = folder.path().join("page.html");
    (folder, page)
}

#[test]
fn search_finds_one_sample_in_a_million_and_the_address_keeps_the_view() {
    let (_folder, page) = page_of(
        "main;parse 600000\nmain;render;draw 399998\nmain;render;needle 1\nmain;parse;needle 1\n",
    );
    let script = "const seen = [];
        get('search').value = 'NEEDLE|needle'; get('search').dispatchEvent(new Event('input')); seen.push(get('matched').textContent);
        press('n'); seen.push(crumbs()); press('n'); seen.push(crumbs(), get('matched').textContent); press('ArrowUp');
        const address = location.hash.slice(1);
        press('Escape'); get('graph').dispatchEvent(new MouseEvent('click', at('graph', 0.9, 45))); seen.push(crumbs());
        press('t'); seen.push(get('table').tBodies[0].textContent); press('Escape'); press('Escape');
        get('table').tHead.querySelectorAll('button')[1].click(); seen.push(get('table').tBodies[0].rows[0].textContent);
        return { seen, address };";
    let result = evaluate(&page, "", &format!("{ACTIONS}{script}"));
    let expected = [
        "0.0002% of all, 2 places",
        "all main render needle",
        "all main parse needle",
        "100.0% of the zoom, place 2 of 2",
        "all main render",
        "0.0003%0.0003%needle",
        "0.0%100.0%main",
    ];
    assert_eq!(result["seen"], json!(expected));
    let restored = evaluate(
        &page,
        result["address"].as_str().unwrap(),
        &format!("{ACTIONS} return [crumbs(), get('search').value]"),
    );
    assert_eq!(restored, json!(["all main parse", "NEEDLE|needle"]));
}

/// Defines `fold`, which adds the stacks that the page shows to `all`, and `choose`.
const FOLDING: &str = "const all = [];
    const fold = () => { const lines = {}; for (const { frames, weight } of view.root.stacks) {
        const line = (state.reverse ? frames.toReversed() : frames).map(foldedOf).join(';');
        lines[line] = (lines[line] ?? 0) + weight; } all.push(lines); };
    const choose = (id, value, event = 'change') => { get(id).value = value; get(id).dispatchEvent(new Event(event)); fold(); };";

fn as_json(folded: &Folded) -> serde_json::Value {
    assert!(folded.total() > 0);
    folded.stacks().map(|(frames, weight)| (frames.join(";"), weight)).collect()
}

#[test]
fn the_choice_of_frames_and_hiding_give_the_stacks_that_their_options_give() {
    let folder = scratch();
    let script = "import os, time\ndef ask(_): return os.urandom(9999)\nwhile time.process_time() < 0.5: sorted([1, 2], key=ask)";
    let recorded = record(&["--", "/usr/bin/python3.11", "-c", script]);
    // A browser does not know this way to ignore case.
    let (page, given) = (folder.path().join("page.html"), "--hide=(?i)^PY_");
    succeed(bpfprof(&["report", &recorded.profile(), given, "-o"]).arg(&page));
    let script = r"fold(); choose('frames', 'all'); choose('hide', '^ask|_\\[k\\]', 'input'); choose('hide', '', 'input');
        choose('frames', 'script'); return all;";
    let shown = evaluate(&page, "", &format!("{ACTIONS}{FOLDING}{script}"));
    let all = "--frames=all";
    let options: [&[&str]; 5] =
        [&[given], &[given, all], &[r"--hide=^ask|_\[k\]", all], &[all], &["--frames=script"]];
    let expected = options.map(|options| as_json(&recorded.view(options)));
    assert!(expected.windows(2).all(|pair| pair[0] != pair[1]));
    assert_eq!(shown, json!(expected));
}

#[test]
fn each_switch_gives_the_stacks_that_its_option_gives() {
    let recorded = record(&[
        "-e",
        "cpu-clock",
        "--",
        "sh",
        "-c",
        "$0 0.5; $1 0.9",
        &UDP.path(),
        &INLINED.path(),
    ]);
    let page = recorded.folder.path().join("page.html");
    succeed(bpfprof(&["report", &recorded.profile(), "-o"]).arg(&page));
    let script = "fold(); get('split').click(); fold(); get('inlined').click(); fold();
        choose('interrupts', 'inline'); choose('group', 'cpu'); choose('reverse', 'true');
        get('timeline').dispatchEvent(new PointerEvent('pointerdown', at('timeline', 0, 5)));
        dispatchEvent(new PointerEvent('pointerup', at('timeline', 400 / duration, 5))); fold();
        return all;";
    let shown = evaluate(&page, "", &format!("{ACTIONS}{FOLDING}{script}"));
    let mut options = Vec::new();
    for (index, more) in [
        "",
        "--split",
        "--no-inline",
        "--interrupts=inline",
        "--group-by=cpu",
        "--reverse",
        "--to=0.4",
    ]
    .into_iter()
    .enumerate()
    {
        options.extend(more.split_whitespace());
        assert!(shown[index] == as_json(&recorded.view(&options)), "{options:?}");
    }
}

#[test]
fn odd_names_stay_text_in_every_output() {
    let names = [
        "</script><script>document.title='x'</script>",
        "<img src=x onerror=\"document.title='x'\">",
        "<!--",
        "a\x1b[2Jb",
    ];
    let (folder, page) = page_of(&names.map(|name| format!("main;{name} 1\n")).concat());
    let script = "press('t'); return [document.title, document.images.length, ...[...get('table').tBodies[0].rows].slice(0, 4).map((row) => row.cells[2].textContent)]";
    let shown = evaluate(&page, "", &format!("{ACTIONS}{script}"));
    assert_eq!((&shown[0], &shown[1]), (&json!("Flame graph of folded stacks"), &json!(0)));
    assert!(
        names
            .iter()
            .all(|name| shown.as_array().unwrap().contains(&name.replace('\x1b', "?").into())),
        "{shown}"
    );
    for format in ["svg", "markdown", "text", "folded", "speedscope"] {
        let text = succeed(bpfprof(&["report", "in", "--format", format]).current_dir(&folder));
        assert!(!text.contains('\x1b') && text.contains("2Jb"), "{format}");
        assert!(!(["svg", "markdown"].contains(&format) && text.contains("<img")), "{format}");
    }
}

#[test]
fn search_in_the_svg_counts_the_frames_that_are_too_thin_to_draw() {
    let (folder, page) = page_of(
        "main;parse 799000\nmain;needle;needle 1000\nmain;render;draw 199940\nmain;render;needle;pin 60\n",
    );
    let svg = succeed(bpfprof(&["report", "in", "--format", "svg"]).current_dir(&folder));
    assert!(!svg.contains("<title>pin"));
    std::fs::write(&page, format!("<body>{svg}</body>")).unwrap();
    let script = "init();
        const matched = (term) => { search(term); return matchedtxt.textContent; };
        const seen = ['pin', 'needle', 'main|pin'].map(matched);
        const zoomTo = (name) => zoom([...frames.children].find((box) => box.textContent.startsWith(name)));
        zoomTo('render'); seen.push(matched('needle'));
        unzoom(); zoomTo('parse'); seen.push(matched('parse|pin'));
        return seen;";
    let expected = [
        "0.006% of all",
        "0.1% of all",
        "100.0% of all",
        "0.03% of the zoom",
        "100.0% of the zoom",
    ]
    .map(|share| format!("Matched: {share}"));
    assert_eq!(evaluate(&page, "", script), json!(expected));
}
