//! A stored profile as any pprof reader sees it.

#[path = "../../../profiler-user/src/formats/pprof/proto.rs"]
pub mod proto;

use std::io::Read;

use prost::Message;

pub fn read(recorded: &bpfprof_tests::Recorded) -> proto::Profile {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(recorded.profile()).unwrap();
    flate2::read::GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
    proto::Profile::decode(&*bytes).unwrap()
}
