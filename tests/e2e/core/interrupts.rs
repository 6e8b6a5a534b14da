use bpfprof_tests::programs::{ALPHA, UDP};
use bpfprof_tests::{in_guest, record};

#[test]
fn softirq_work_is_not_charged_to_the_sender() {
    let recorded = record(&["-e", "cpu-clock", "--", &UDP.path(), "2"]);
    let folded = &recorded.folded;
    assert!(folded.share_under(&["[softirq]", "NET_RX", "net_rx_action_[k]"]) > 0.05, "{folded}");
    assert!(folded.share_under(&["udp", "main", "udp_sendmsg_[k]"]) > 0.05, "{folded}");
    for softirq_frame in
        ["net_rx_action_[k]", "udp_rcv_[k]", "handle_softirqs_[k]", "__do_softirq_[k]"]
    {
        assert_eq!(folded.under(&["udp", softirq_frame]), 0, "{softirq_frame}");
    }
    assert!((recorded.figure("shares/softirq") - folded.share_under(&["[softirq]"])).abs() < 1e-9);
    assert!(
        recorded.summary["shares"]["hardirq"].is_null()
            && recorded.warning("hardirq-not-visible").is_some()
    );

    let inline = recorded.view(&["--interrupts", "inline"]);
    assert_eq!(inline.total(), folded.total());
    assert_eq!(inline.under(&["udp", "net_rx_action_[k]"]), folded.under(&["net_rx_action_[k]"]));
    assert!(
        inline.share_under(&["main", "udp_sendmsg_[k]", "net_rx_action_[k]"]) > 0.05,
        "{inline}"
    );
    let hidden = recorded.view(&["--interrupts", "hide"]);
    assert_eq!(
        hidden.total(),
        folded.total() - folded.under(&["[softirq]"]) - folded.under(&["[hardirq]"])
    );
}

#[test]
fn timed_and_sampled_softirq_shares_agree() {
    let recorded = record(&["-e", "cpu-clock", "--irq-times", "--", &UDP.path(), "4"]);
    let handlers = recorded.summary["interrupts"].as_array().unwrap();
    let receive = handlers
        .iter()
        .find(|handler| handler["kind"] == "softirq" && handler["name"] == "NET_RX")
        .unwrap();
    let figure = |key: &str| receive[key].as_f64().unwrap();
    let timed = figure("seconds") / 4.0;
    let sampled = recorded.folded.share_under(&["[softirq]", "NET_RX"]);
    // The timing includes a part of the two tracepoints' own work. That is little on real hardware,
    // but much under emulation, and its samples are in the softirq without being in its handler.
    let with_probes =
        if in_guest() { recorded.folded.share_under(&["[softirq]"]) } else { sampled };
    println!("NET_RX: {timed:.3} timed, {sampled:.3} sampled, {with_probes:.3} with the probes");
    assert!((0.8 * sampled..1.2 * with_probes).contains(&timed), "{}", recorded.folded);
    assert!(
        figure("count") > 1000.0
            && figure("longest_seconds") >= figure("seconds") / figure("count")
    );
    assert!(
        handlers.iter().any(|handler| handler["kind"] == "hardirq"),
        "the timer ticks on a busy CPU"
    );
    assert!(recorded.warning("hardirq-not-visible").is_none());
    assert!(
        recorded.figure("target_interrupt_share") >= sampled
            && recorded.messages.contains("of its time on the CPU went to")
    );
}

#[test]
fn the_samplers_own_interrupt_never_shows() {
    let recorded =
        record(&["-e", "cpu-clock", "-F", "2500", "--irq-times", "--", &ALPHA.path(), "1"]);
    let whole = recorded.view(&["--interrupts", "inline"]).text;
    assert!(
        ["perf_swevent_hrtimer", "hrtimer_interrupt", "__perf_event_overflow"]
            .iter()
            .all(|name| !whole.contains(name)),
        "{whole}"
    );
    let hard = recorded.summary["interrupts"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|handler| handler["kind"] == "hardirq");
    let count: u64 = hard
        .filter(|handler| handler["name"].as_str().unwrap().contains("timer"))
        .map(|handler| handler["count"].as_u64().unwrap())
        .sum();
    // The samples are those of one second on a CPU, and the ticks go on while the target waits for one.
    let in_a_second = count as f64 / recorded.figure("duration_seconds");
    assert!(in_a_second < recorded.samples() as f64 / 2.0, "{}", recorded.messages);
}
