//! A stored profile as any pprof reader sees it.

use std::io::Read;

pub use bpfprof_tests::pyroscope::proto;
use prost::Message;

pub fn read(recorded: &bpfprof_tests::Recorded) -> proto::Profile {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(recorded.profile()).unwrap();
    flate2::read::GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
    proto::Profile::decode(&*bytes).unwrap()
}
