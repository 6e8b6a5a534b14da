use bpfprof_tests::programs::UDP;
use bpfprof_tests::record;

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
    assert!(recorded.summary["shares"]["hardirq"].is_null());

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
