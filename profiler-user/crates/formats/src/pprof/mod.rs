//! What the reader and the writer of the stored profile share. A stored profile is gzipped pprof,
//! with bpfprof's metadata in labels and comments. `docs/profile-format.md` describes it. Whatever
//! a release wrote must stay readable.

pub mod proto;
mod strings;

use bpfprof_profile::{Listing, Module, ModuleKind, Recording, Segment, Unnamed};
use serde::{Deserialize, Serialize};
pub(crate) use strings::Strings;

pub const VERSION: u32 = 1;
pub const VERSION_COMMENT: &str = "bpfprof format ";
pub const METADATA_COMMENT: &str = "bpfprof recording ";

/// The pprof system name of `[truncated]` and `[broken stack]`. No real symbol can have it.
pub const GAP_NAME: &str = "\0gap";

/// The values of the labels `blocked` and `wait_state`, in the order of `Blocked`.
pub const BLOCKED: [[&str; 2]; 4] =
    [["sleeping", ""], ["sleeping", "uninterruptible"], ["waiting", ""], ["waiting", "throttled"]];

/// The values of the `single_wait` label, by whether the wait began before the recording and whether it had not ended.
pub const SINGLE_WAIT: [[&str; 2]; 2] = [["whole", "unfinished"], ["began_earlier", "throughout"]];

/// The data that pprof has no field for. It is stored as JSON in a comment.
#[derive(Serialize, Deserialize)]
pub struct Metadata {
    #[serde(flatten)]
    pub recording: Recording,
    pub modules: Vec<ModuleMetadata>,
}

/// The metadata of one module. It is matched by path and build id, since a tool that rewrites a
/// profile renumbers its mappings.
#[derive(Clone, Serialize, Deserialize)]
pub struct ModuleMetadata {
    pub path: String,
    pub build_id: String,
    pub kind: ModuleKind,
    pub segments: Vec<Segment>,
    pub unnamed: Unnamed,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub remedy: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listings: Vec<Listing>,
}

impl ModuleMetadata {
    pub fn of(module: &Module) -> Self {
        let Module { kind, path, build_id, segments, unnamed, remedy, listings, .. } =
            module.clone();
        Self { path, build_id, kind, segments, unnamed, remedy, listings }
    }

    /// Estimates how much memory a copy of this takes.
    pub fn bytes(&self) -> usize {
        let listings = self.listings.iter().map(|listing| {
            size_of_val(listing)
                + listing.full_name.len()
                + listing.code.len()
                + listing.inlined.bytes()
        });
        size_of_val(&self.segments[..]) + self.remedy.len() + listings.sum::<usize>()
    }

    pub fn module(&self) -> Module {
        let Self { path, build_id, kind, segments, unnamed, remedy, listings } = self.clone();
        Module { kind, path, build_id, segments, unnamed, remedy, listings, ..Module::default() }
    }
}

pub mod label {
    pub use bpfprof_profile::task_key::*;

    pub const CPU: &str = "cpu";
    pub const SLICE_START: &str = "slice_start";
    pub const SLICE_LENGTH: &str = "slice_length";
    pub const BLOCKED: &str = "blocked";
    pub const WAIT_STATE: &str = "wait_state";
    pub const WAITS: &str = "waits";
    pub const LONGEST_WAIT: &str = "longest_wait";
    pub const SINGLE_WAIT: &str = "single_wait";
    pub const WAIT_BEFORE_SLICE: &str = "wait_before_slice";
    pub const WAKER: &str = "waker";
    pub const CONTEXT: &str = "context";
    pub const VECTOR: &str = "softirq";
    pub const INTERRUPT_FRAMES: &str = "interrupt_frames";
    pub const KERNEL_FRAMES: &str = "kernel_frames";
    pub const KERNEL_END: &str = "kernel_end";
    pub const STACK_END: &str = "stack_end";
    pub const EXACT_FILE: &str = "exact_file";
    pub const EXACT_ADDRESS: &str = "exact_address";

    /// Every other key is of a process's own label. So a key that is added later must start with [`RESERVED`].
    const OURS: [&str; 29] = [
        PID,
        TID,
        PROCESS,
        THREAD,
        EXECUTABLE,
        CGROUP,
        CONTAINER_ID,
        CONTAINER,
        POD,
        NAMESPACE,
        CPU,
        SLICE_START,
        SLICE_LENGTH,
        BLOCKED,
        WAIT_STATE,
        WAITS,
        LONGEST_WAIT,
        SINGLE_WAIT,
        WAIT_BEFORE_SLICE,
        WAKER,
        CONTEXT,
        VECTOR,
        INTERRUPT_FRAMES,
        KERNEL_FRAMES,
        KERNEL_END,
        STACK_END,
        EXACT_FILE,
        EXACT_ADDRESS,
        SERVICE_NAME,
    ];
    const RESERVED: &str = "bpfprof.";
    /// This is put before a process's own key that could be taken for one of ours.
    const ESCAPE: &str = "bpfprof.own.";

    fn is_ours(key: &str) -> bool {
        OURS.contains(&key) || key.starts_with(RESERVED)
    }

    pub fn stored_key(own: &str) -> String {
        if is_ours(own) { format!("{ESCAPE}{own}") } else { own.into() }
    }

    /// Returns the process's key of a stored label, unless the label is ours.
    pub fn own_key(stored: &str) -> Option<&str> {
        stored.strip_prefix(ESCAPE).or((!is_ours(stored)).then_some(stored))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use bpfprof_profile::view::ViewOptions;
    use bpfprof_profile::{Blocked, Id, Pod, SampleType, SingleWait, Value, Values, example};
    use proptest::prelude::*;

    use super::*;
    use crate::stored as write;
    use crate::summary::Summary;
    use crate::{Drawing, Format, TableView};

    fn read(bytes: &[u8]) -> anyhow::Result<bpfprof_profile::Profile> {
        crate::read::profile(bytes, u64::MAX)
    }

    fn plain(profile: &bpfprof_profile::Profile) -> Vec<u8> {
        let mut bytes = Vec::new();
        flate2::read::GzDecoder::new(&write(profile).unwrap()[..]).read_to_end(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn periods_that_a_timer_overran_leave_the_unit_as_it_was_recorded() {
        let unit_with = |more_nanoseconds: u64, foreign| {
            let mut profile = example::profile(&[("p;a", 60), ("p;b", 40)]);
            profile.rows[0].values[bpfprof_profile::SampleType::Cpu] += more_nanoseconds;
            profile.recording.foreign = foreign;
            read(&write(&profile).unwrap()).unwrap().recording.unit().to_owned()
        };
        let units = [(20_000_000, false), (600_000_000, false), (600_000_000, true)];
        assert_eq!(
            units.map(|(more, foreign)| unit_with(more, foreign)),
            ["samples", "samples", "nanoseconds"]
        );
    }

    #[test]
    fn a_profile_survives_a_round_trip() {
        let mut profile = example::mixed();
        profile.stacks[Id::at(1)].exact = Some(Id::at(0));
        profile.stacks[Id::at(1)].kernel_truncated = true;
        profile.locations[Id::at(0)].function_start = 0x1a40;
        profile.rows[2].cpu = None;
        profile.recording.sample_types = SampleType::ALL.into_iter().collect();
        profile.rows[3].values = Values::of(SampleType::OffCpu, 1234);
        profile.rows[3].samples = 0;
        profile.recording.unwind_errors.insert("no_rule".into(), 6);
        profile.modules[Id::at(0)].unnamed = Unnamed::FileGone;
        let pod = Pod { namespace: "prod".into(), name: "shop-1".into() };
        profile.tasks[Id::at(0)].container.as_mut().unwrap().pod = Some(pod);
        assert_eq!(read(&write(&profile).unwrap()).unwrap(), profile);
    }

    #[test]
    fn waits_and_their_wakers_survive_a_round_trip() {
        let wakers =
            [None, Some("q;[broken stack];write;sys_write_[k]"), None, Some("q;nvme_irq_[k]")];
        let waits = Blocked::ALL
            .into_iter()
            .zip(wakers)
            .map(|(state, waker)| ("p;main;read", state, 1..9, waker));
        let mut profile = example::waits(&Vec::from_iter(waits));
        profile.waits[Id::at(0)].single = None;
        profile.waits[Id::at(2)].single =
            Some(SingleWait { before_slice: 7, began_earlier: true, is_unfinished: false });
        profile.waits[Id::at(3)].waker.as_mut().unwrap().task = None;
        assert_eq!(read(&write(&profile).unwrap()).unwrap(), profile);
    }

    #[test]
    fn a_later_format_is_refused_by_its_number() {
        let mut bytes = plain(&example::mixed());
        let comment = VERSION_COMMENT.as_bytes();
        let at = bytes.windows(comment.len()).position(|window| window == comment).unwrap();
        bytes[at + comment.len()] = b'9';
        assert!(format!("{:#}", read(&bytes).unwrap_err()).contains("format 9"));
    }

    #[test]
    fn a_profile_with_another_tools_part_in_it_survives_a_round_trip() {
        let mut profile = read(&write(&example::mixed()).unwrap()).unwrap();
        profile.recording.foreign = true;
        assert_eq!(read(&write(&profile).unwrap()).unwrap(), profile);
    }

    #[test]
    fn inlined_frames_count_towards_the_limit_of_a_stack() {
        let mut profile = example::profile(&[(&format!("p{}", ";f".repeat(300)), 1)]);
        profile
            .locations
            .iter_mut()
            .for_each(|location| location.lines = location.lines.repeat(300));
        let error = read(&write(&profile).unwrap()).unwrap_err();
        assert!(error.to_string().contains("limit of 65536 frames"), "{error}");
    }

    #[test]
    fn no_part_of_a_file_passes_for_the_whole() {
        let bytes = write(&example::mixed()).unwrap();
        assert!((1..bytes.len()).all(|length| read(&bytes[..length]).is_err()));
    }

    #[test]
    fn deep_recursion_on_many_threads_is_within_the_budget() {
        let mut profile = example::profile(&[(&format!("p{}", ";f".repeat(1024)), 1)]);
        profile.locations.iter_mut().for_each(|location| location.lines = location.lines.repeat(4));
        let (row, task) = (profile.rows[0], profile.tasks[Id::at(0)].clone());
        for tid in 0..20_000 {
            let task = profile.tasks.push(bpfprof_profile::Task { tid: 100 + tid, ..task.clone() });
            profile.rows.push(bpfprof_profile::Row { task, ..row });
        }
        assert_eq!(read(&write(&profile).unwrap()).unwrap().rows.len(), 20_001);
    }

    proptest! {
        #![proptest_config(example::seeded())]

        #[test]
        fn damage_gives_an_error_or_a_profile_that_can_be_drawn(
            changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
            has_waits: bool,
        ) {
            let waits = example::waits(&[("p;main;read", Blocked::Sleeping, 1..9, Some("q;write"))]);
            let mut bytes = plain(&if has_waits { waits } else { example::mixed() });
            for (place, byte) in changes {
                *place.get_mut(&mut bytes) = byte;
            }
            if let Ok(profile) = read(&bytes) {
                prop_assert!(Summary::new(&profile, &[]).complete_stacks.is_none_or(|share| share <= 1.0));
                let value = if has_waits { Value::OFF_CPU } else { Value::CPU };
                let mut drawing = Drawing::new(std::borrow::Cow::Owned(profile), ViewOptions { value, ..ViewOptions::default() }, None);
                drawing.table = TableView::Waits;
                for format in [Format::Svg, Format::Text, Format::Firefox] {
                    prop_assert!(format.write(&drawing, &mut std::io::sink()).is_ok());
                }
            }
        }
    }
}
