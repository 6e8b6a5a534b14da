//! Names the formats that are not read, and says how to convert each.

/// A format's first bytes, its name, and what to do.
const FORMATS: [(&[u8], &str, &str); 11] = [
    (b"PERFILE2", "a gzipped perf.data file", "run `gzip -dc FILE | bpfprof report -`"),
    (b"2ELIFREP", "a big-endian perf.data file", "run `perf script -i FILE | bpfprof report -`"),
    (
        b"FLR\0",
        "a Java Flight Recording",
        "run async-profiler's `jfrconv -o collapsed FILE out.folded`",
    ),
    (
        b"\0\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0",
        "a gperftools profile",
        "run `google-pprof --collapsed PROGRAM FILE | bpfprof report -`",
    ),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", "run `zstd -dc FILE | bpfprof report -`"),
    (b"\xfd7zXZ\0", "compressed with xz", "run `xz -dc FILE | bpfprof report -`"),
    (b"BZh", "compressed with bzip2", "run `bzip2 -dc FILE | bpfprof report -`"),
    (b"<?xml ", "a picture or other XML", GIVE_THE_SOURCE),
    (b"<!doctype html", "a web page", GIVE_THE_SOURCE),
    (b"<!DOCTYPE html", "a web page", GIVE_THE_SOURCE),
    (b"{\"", "JSON, as speedscope's, Firefox's and V8's profiles are", GIVE_THE_SOURCE),
];
const GIVE_THE_SOURCE: &str = "have the tool that made it write pprof or folded stacks";

/// Returns the error for a file of a known format.
pub fn refusal(bytes: &[u8]) -> Option<anyhow::Error> {
    let (_, name, fix) = FORMATS.iter().find(|(start, ..)| bytes.starts_with(start))?;
    Some(anyhow::anyhow!("it is {name}, which bpfprof does not read\n  {fix}"))
}
