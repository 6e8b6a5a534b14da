use std::borrow::Cow;

use bpfprof_profile::view::{FoldedStacks, ViewOptions};
use bpfprof_profile::{Profile, example};
use roxmltree::{Document, Node, ParsingOptions};

use super::*;

fn svg_of(profile: &Profile) -> String {
    let drawing = Drawing::new(Cow::Borrowed(profile), ViewOptions::default(), Some("<b> & co"));
    let mut svg = Vec::new();
    write(&drawing, &mut svg).unwrap();
    String::from_utf8(svg).unwrap()
}

fn parse(svg: &str) -> Document<'_> {
    Document::parse_with_options(svg, ParsingOptions { allow_dtd: true, ..Default::default() })
        .unwrap()
}

/// Returns each box's tooltip and fill, as an XML parser reads them, in the order of the tooltips.
fn boxes(svg: &str) -> Vec<(String, String)> {
    let document = parse(svg);
    let titles = document.descendants().filter(|node| node.has_tag_name("title"));
    let fill = |title: Node| title.next_sibling().unwrap().attribute("fill").unwrap().to_owned();
    let mut boxes =
        Vec::from_iter(titles.map(|title| (title.text().unwrap().to_owned(), fill(title))));
    boxes.sort();
    boxes
}

fn tooltips(svg: &str) -> Vec<String> {
    boxes(svg).into_iter().map(|(tooltip, _)| tooltip).collect()
}

#[test]
fn one_name_has_a_box_and_a_color_for_each_kind_of_frame() {
    let mut view = FoldedStacks { frames: Default::default(), stacks: Vec::new(), reverse: false };
    for kind in KINDS_IN_LEGEND {
        view.stacks.push((vec![view.frames.push(Frame { name: "f".into(), kind })], 1));
    }
    let drawing = Drawing::new(Cow::Owned(example::mixed()), ViewOptions::default(), None);
    assert!(drawing.view.set(view).is_ok());
    let mut svg = Vec::new();
    write(&drawing, &mut svg).unwrap();
    let mut fills = Vec::from_iter(boxes(str::from_utf8(&svg).unwrap()).into_iter().filter_map(
        |(tooltip, fill)| {
            tooltip.split_whitespace().eq(["f", "(1", "samples,", "12.50%)"]).then_some(fill)
        },
    ));
    let mut expected = KINDS_IN_LEGEND.map(|kind| shade(legend_item(kind).1, "f").to_string());
    fills.sort();
    expected.sort();
    assert_eq!(fills, expected);
}

#[test]
fn nothing_that_infernos_parser_acts_on_changes_a_name_a_count_or_a_color() {
    for (name, shown) in [
        ("f_[k]", "f_[k]"),
        ("f_[w]", "f_[w]"),
        ("f_[i]", "f_[i]"),
        ("f_[j]", "f_[j]"),
        ("é_[é", "é_[é"),
        ("lambda 12", "lambda 12"),
        ("version 1.5", "version 1.5"),
        ("12", "12"),
        ("-", "-"),
        ("--", "--"),
        ("all", "all"),
        ("</script><x y=\"&amp;", "</script><x y=\"&amp:"),
        // Every output spells the names below in this way.
        ("# comment", "#_comment"),
        ("#", "_#"),
        ("[u8; 32]", "[u8: 32]"),
        ("two\nlines\x01", "two?lines?"),
    ] {
        // The name is both the first frame of its line and the last.
        let mut profile = example::profile(&[("p;f", 3)]);
        profile.tasks.iter_mut().for_each(|task| task.process = name.into());
        profile.functions.iter_mut().for_each(|function| function.name = name.into());
        let tooltip = format!("{shown} (3 samples, 100.00%)");
        let mut expected = vec![
            ("all (3 samples, 100%)".to_owned(), GREY.to_string()),
            (tooltip.clone(), shade(GREY, shown).to_string()),
            (tooltip, shade(legend_item(FrameKind::User).1, shown).to_string()),
        ];
        expected.sort();
        assert_eq!(boxes(&svg_of(&profile)), expected);
    }
}

#[test]
fn a_name_that_starts_like_its_neighbors_label_does_not_split_that_box() {
    let svg = svg_of(&example::profile(&[("p;a", 1), ("p;a_[w] b", 1), ("p;a;c", 2)]));
    assert_eq!(tooltips(&svg)[..2], ["a (3 samples, 75.00%)", "a_[w] b (1 samples, 25.00%)"]);
}

#[test]
fn thin_frames_are_not_drawn_but_keep_their_weight_and_can_be_searched() {
    let stacks = [("p;a;x;<y>;x", 2), ("p;a;z", 999_897), ("p;b", 100), ("rare;x", 1)];
    let svg = svg_of(&example::profile(&stacks));
    assert_eq!(
        tooltips(&svg),
        [
            "a (999,899 samples, 99.99%)",
            "all (1,000,000 samples, 100%)",
            "b (100 samples, 0.01%)",
            "p (999,999 samples, 100.00%)",
            "z (999,897 samples, 99.99%)",
        ]
    );
    let document = parse(&svg);
    let thin = document.descendants().find(|node| node.attribute("id") == Some("thin-frames"));
    let (names, runs) = thin.unwrap().text().unwrap().split_once(r#""runs":["#).unwrap();
    assert!(names.starts_with(r#"{"names":["x","<y>","rare"]"#), "{names}");
    assert_eq!(runs, r#"[0,2,2,[0,1],""],[999999,1,0,[0,2],""]]}"#);
}

#[test]
fn a_graph_past_the_size_limit_loses_its_thinnest_boxes() {
    let profile = example::profile(&[("p;wide", 90), ("p;a;b;c;d", 5), ("p;e;f;g;h", 5)]);
    let view = FoldedStacks::of(&profile, &ViewOptions::default());
    let style = |frame: &Frame| BoxStyle { text: frame.name.clone(), color: GREY, hue: GREY };
    let boxes = Boxes::within(1000, &view).unwrap();
    assert_eq!(
        FoldedInput::new(&view, &boxes, style).unwrap().lines,
        "p_[w] 10\np_[w];wide_[w] 90\n"
    );
    assert_eq!((boxes.min_drawn, boxes.rows(boxes.min_drawn)), (8, 2));
    assert!(Boxes::within(100, &view).is_err());
}

#[test]
fn past_two_thousand_boxes_the_thinnest_have_an_outline_and_rows_of_their_own() {
    let names = Vec::from_iter((0..1000).map(|number| format!("p;thin;f{number};g;h")));
    let stacks = Vec::from_iter(names.iter().map(|name| (&**name, 1)).chain([("p;wide", 1000)]));
    let svg = svg_of(&example::profile(&stacks));
    assert_eq!(tooltips(&svg).len(), 4);
    let document = parse(&svg);
    let outline =
        document.descendants().find(|node| node.attribute("id") == Some("outline")).unwrap();
    let path = outline.first_element_child().unwrap().attribute("d").unwrap();
    assert!(path.starts_with("M0 3H6v3H0z") && path.ends_with("M5994 3H6000v3H5994z"), "{path}");
    // A picture of the same depth, all of whose boxes are written, has its root in the same place.
    let root_y = |svg: &str| {
        let document = parse(svg);
        let root = document
            .descendants()
            .find(|node| node.text().is_some_and(|text| text.starts_with("all (")));
        root.unwrap().next_sibling().unwrap().attribute("y").unwrap().parse::<u32>().unwrap()
    };
    assert_eq!(root_y(&svg), root_y(&svg_of(&example::profile(&stacks[..1]))));
    assert!(
        outline
            .attribute("transform")
            .unwrap()
            .starts_with(&format!("translate(10 {})", root_y(&svg) + 15))
    );
}

#[test]
fn an_inverted_graph_gets_its_further_rows_at_the_bottom() {
    let names = Vec::from_iter((0..1000).map(|number| format!("p;f{number};g;h")));
    let stacks = Vec::from_iter(names.iter().map(|name| (&**name, 1)));
    let [thin, written] = [&stacks[..], &stacks[..1]].map(|stacks| {
        let mut drawing =
            Drawing::new(Cow::Owned(example::profile(stacks)), ViewOptions::default(), None);
        drawing.inverted = true;
        let mut svg = Vec::new();
        write(&drawing, &mut svg).unwrap();
        let document = parse(str::from_utf8(&svg).unwrap());
        let y_of = |node: Node| node.attribute("y").unwrap().parse::<f64>().unwrap();
        let root = document
            .descendants()
            .find(|node| node.text().is_some_and(|text| text.starts_with("all (")));
        let texts = ["details", "matched"].map(|id| {
            y_of(document.descendants().find(|node| node.attribute("id") == Some(id)).unwrap())
        });
        (y_of(root.unwrap().next_sibling().unwrap()), texts)
    });
    assert_eq!(thin, written);
}

#[test]
fn the_legend_has_a_strip_of_its_own_beneath_the_graph() {
    let svg = svg_of(&example::mixed());
    let document = parse(&svg);
    let root = document.root_element();
    let legend = root.children().find(|node| node.attribute("id") == Some("legend"));
    let strip = legend.unwrap().first_element_child().unwrap();
    let number = |node: Node, name| node.attribute(name).unwrap().parse::<u32>().unwrap();
    let height = number(strip, "y") + number(strip, "height");
    assert_eq!(number(root, "height"), height);
    assert_eq!(root.attribute("viewBox").unwrap(), format!("0 0 1200 {height}"));
    assert!(svg.ends_with("</svg>\n"));
}

#[test]
fn each_tower_of_a_split_graph_says_its_share() {
    let options = ViewOptions { split: true, ..ViewOptions::default() };
    let mut svg = Vec::new();
    write(&Drawing::new(Cow::Owned(example::mixed()), options, None), &mut svg).unwrap();
    let tooltips = tooltips(str::from_utf8(&svg).unwrap());
    for root in ["[user] 56.0% (", "[kernel] 24.0% (", "[softirq] 15.0% (", "[hardirq] 5.0% ("] {
        assert!(tooltips.iter().any(|tooltip| tooltip.starts_with(root)), "{root} in {tooltips:?}");
    }
}

#[test]
fn an_empty_profile_is_still_a_picture() {
    let svg = svg_of(&example::profile(&[]));
    assert!(boxes(&svg).is_empty() && svg.contains("No samples"));
}
