//! Opens a page in headless Chromium.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::{scratch, succeed};

/// Runs `script`, the body of a function, after the page's own, and returns what it returns.
/// `fragment` is the part of the address after `#`.
#[track_caller]
pub fn evaluate(page: &Path, fragment: &str, script: &str) -> Value {
    let folder = scratch();
    let probe = format!(
        "<script>let result; try {{ result = (() => {{ {script} }})(); }} catch (error) {{ result = {{ error: error.stack }}; }}
         document.documentElement.textContent = `result:${{encodeURIComponent(JSON.stringify(result))}}:`;</script></body>"
    );
    let copy = folder.path().join("page.html");
    std::fs::write(&copy, std::fs::read_to_string(page).unwrap().replace("</body>", &probe))
        .unwrap();
    let mut chromium = Command::new("chromium");
    chromium.args(
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
            .split(' '),
    );
    chromium.args([
        "--disable-component-update",
        "--disable-sync",
        "--window-size=1200,800",
        "--dump-dom",
    ]);
    // Chromium refuses to start as root unless its sandbox is off.
    chromium.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}/data", folder.path().display()));
    let dom = succeed(chromium.arg(format!("file://{}#{fragment}", copy.display())));
    let mut parts =
        dom.split_once(">result:").expect("the page ran").1.split(':').next().unwrap().split('%');
    let mut json = parts.next().unwrap().as_bytes().to_vec();
    for part in parts {
        json.push(u8::from_str_radix(&part[..2], 16).unwrap());
        json.extend(part[2..].bytes());
    }
    let result: Value = serde_json::from_slice(&json).unwrap();
    assert!(result.get("error").is_none(), "{result}");
    result
}
