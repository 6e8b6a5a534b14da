//! The interactive page: one file that holds the viewer and the whole profile.

mod data;

use std::io::Write;

use anyhow::Result;

use super::{Difference, Drawing, FormatWriter};

const PAGE: &str = include_str!("viewer/page.html");
const STYLE: &str = include_str!("viewer/style.css");

macro_rules! joined {
    ($($file:literal)+) => {
        concat!($(include_str!(concat!("viewer/", $file, ".js"))),+)
    };
}

/// The files share one scope. The first nine compute, and the rest draw.
const SCRIPT: &str = joined!(
    "dom" "frames" "figures" "stacks" "tree" "search" "costs" "changes" "view"
    "graph" "table" "details" "waits" "timeline" "header" "controls" "app"
);

pub const WRITER: FormatWriter = FormatWriter {
    write_diff: Some(|diff, out| write(&diff.drawing, Some(diff), out)),
    is_picture: true,
    keeps_debug_info: true,
    ..FormatWriter::new("html", ".html", |drawing, out| write(drawing, None, out))
};

fn write(drawing: &Drawing, difference: Option<&Difference>, out: &mut dyn Write) -> Result<()> {
    // With `<` escaped, no name can end the script element or open a comment in it.
    let data = serde_json::to_string(&data::of(drawing, difference))?.replace('<', "\\u003c");
    let page = PAGE.replace("/* style */", STYLE).replace("/* script */", SCRIPT);
    let page = page.replacen("\"data\"></script>", &format!("\"data\">{data}</script>"), 1);
    Ok(out.write_all(page.as_bytes())?)
}
