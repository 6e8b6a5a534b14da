//! Writes pages whose contents are known, and runs `tests/browser/pages.mjs` on them in each browser.

use std::path::Path;
use std::process::Command;

use bpfprof_tests::container::{Bundle, Runtime};
use bpfprof_tests::programs::{ALPHA, BETA, INLINED, UDP};
use bpfprof_tests::{bpfprof, random_id, record, scratch, succeed};

const KNOWN: &str = "web;main;parse;memcpy 300
web;main;render;memcpy 100
web;main;render;operator() 200
web;main;send;tcp_sendmsg_[k] 250
gzip;[gzip] 150
";
const MARKUP: &str = "main;</script><script>document.title='x'</script> 1
main;<img src=x onerror=\"document.title='x'\"> 1
main;<!-- 1
";

fn write_pages(folder: &Path) {
    let run = |words: &str| {
        succeed(bpfprof(&Vec::from_iter(words.split(' '))).current_dir(folder));
    };
    let tower = String::from_iter((0..300).map(|depth| format!(";deep{depth}")));
    for (name, text) in [
        ("known", KNOWN.into()),
        ("markup", MARKUP.into()),
        ("tower", KNOWN.replace('\n', "0\n") + &format!("web{tower} 2\n")),
        ("wide", String::from_iter((0..1000).map(|number| format!("web;f{number};g;<h> 1\n")))),
        ("dense", String::from_iter((0..5000).map(|number| format!("web;f{};g{number} 1\n", number / 100)))),
        ("before", "web;a 4000\nweb;b 5000\nweb;same 5000\nweb;rises 1000\nweb;falls 3000\nbackup;f 2000\n".into()),
        ("after", "web;a 4000\nweb;b 5000\nweb;same 5003\nweb;rises 5000\nweb;falls 1000\n".into()),
    ] {
        std::fs::write(folder.join(format!("{name}.folded")), text).unwrap();
    }
    run("report known.folded -o known.html");
    run("report markup.folded -o markup.html");
    run("report tower.folded -o tower.svg");
    run("report wide.folded -o wide.svg");
    run("report dense.folded -o dense.svg");
    run("diff before.folded after.folded -o diff.html");

    // `inlined` is a spike in the middle of the recording.
    let script = "$0 0.7; $1 0.5; $0 0.7";
    let (udp, inlined) = (UDP.path(), INLINED.path());
    let timed = record(&["-e", "cpu-clock", "--off-cpu", "--", "sh", "-c", script, &udp, &inlined]);
    std::fs::copy(timed.profile(), folder.join("timed.pb.gz")).unwrap();
    run("report timed.pb.gz -o timed.html -o timed.folded --summary timed.json");
    run("report timed.pb.gz --to 0.4 -o start.folded");
    run("report timed.pb.gz -U -o user.folded");
    run("report timed.pb.gz -K -o kernel.folded");
    run("report timed.pb.gz --focus digest -o focused.html");
    run("report timed.pb.gz --focus no_such_function -o empty.html");
    run("--alloc=4096 -o heap.html -- /usr/bin/perl -e @a=map{'x'x99999}1..3000");

    let runtime = Runtime::default();
    let bundle = |program| Bundle::new(program, "600", &random_id()[..12]);
    let _running = [runtime.run("web", bundle(ALPHA)), runtime.run("db", bundle(BETA))];
    run(&format!(
        "-d 1 --runtime-root {} --container web --container db --interrupts hide -o containers.html",
        runtime.root()
    ));
}

#[test]
fn the_page_and_the_svg_work_in_chromium_and_firefox() {
    let folder = scratch();
    write_pages(folder.path());
    let suite = concat!(env!("CARGO_MANIFEST_DIR"), "/browser/pages.mjs");
    for browser in ["chrome", "firefox"] {
        let mut node = Command::new("/usr/bin/node");
        node.args([suite, browser]).arg(folder.path()).env("HOME", folder.path());
        let output = node.output().unwrap();
        let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && report.contains("# fail 0"), "{browser}: {report}");
    }
}
