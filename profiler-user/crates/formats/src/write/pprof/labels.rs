//! Writes what pprof has no field for as the labels of a sample.

use super::{WAKER_FIELD, encoded, location_ids};
use crate::pprof::Strings;
use crate::pprof::{BLOCKED, SINGLE_WAIT, label, proto};
use bpfprof_profile::interrupts::Context;
use bpfprof_profile::{Profile, Row, Stack, StackEnd, Task, Waits, Waker};
use prost::encoding::message;

impl Strings {
    pub(super) fn task_labels(&mut self, task: &Task) -> Vec<proto::Label> {
        let mut labels = self.texts(&task.texts());
        for (key, value) in task.labels.iter() {
            labels.extend(self.texts(&[(&label::stored_key(key), value)]));
        }
        labels.push(self.number(label::PID, task.pid.into(), "id"));
        labels.push(self.number(label::TID, task.tid.into(), "id"));
        labels
    }

    pub(super) fn stack_labels(&mut self, stack: &Stack, profile: &Profile) -> Vec<proto::Label> {
        let (context, vector) = match stack.interrupt.map(|interrupt| interrupt.context) {
            None => ("task", None),
            Some(Context::Softirq(vector)) => ("softirq", vector),
            Some(Context::Hardirq) => ("hardirq", None),
            Some(Context::Nmi) => ("nmi", None),
        };
        let end = match stack.end {
            StackEnd::Root => "",
            StackEnd::Truncated => "truncated",
            StackEnd::Broken => "broken",
        };
        let [blocked, state] = stack.blocked.map_or([""; 2], |state| BLOCKED[state as usize]);
        let mut labels = self.texts(&[
            (label::CONTEXT, context),
            (label::VECTOR, vector.map_or("", |vector| vector.name())),
            (label::BLOCKED, blocked),
            (label::WAIT_STATE, state),
            (label::STACK_END, end),
            (label::KERNEL_END, if stack.kernel_truncated { "truncated" } else { "" }),
        ]);
        for (key, count, unit) in [
            (label::KERNEL_FRAMES, stack.kernel_frames as u64, "frames"),
            (
                label::INTERRUPT_FRAMES,
                stack.interrupt.map_or(0, |interrupt| interrupt.frames as u64),
                "frames",
            ),
        ] {
            labels.extend((count > 0).then(|| self.number(key, count, unit)));
        }
        if let Some(exact) = stack.exact.map(|id| &profile.locations[id]) {
            let file = exact.module.map_or("", |id| &profile.modules[id].path);
            labels.extend(self.texts(&[(label::EXACT_FILE, file)]));
            labels.push(self.number(label::EXACT_ADDRESS, exact.offset, "address"));
        }
        labels
    }

    pub(super) fn wait_labels(&mut self, waits: &Waits) -> Vec<proto::Label> {
        let mut labels = vec![
            self.number(label::WAITS, waits.count, "count"),
            self.number(label::LONGEST_WAIT, waits.longest, "nanoseconds"),
        ];
        if let Some(single) = waits.single {
            let extent =
                SINGLE_WAIT[usize::from(single.began_earlier)][usize::from(single.is_unfinished)];
            labels.extend(self.texts(&[(label::SINGLE_WAIT, extent)]));
            labels.extend((single.before_slice > 0).then(|| {
                self.number(label::WAIT_BEFORE_SLICE, single.before_slice, "nanoseconds")
            }));
        }
        labels
    }

    /// Returns a sample's encoded waker, and a label with its name for other tools.
    pub(super) fn waker_fields(&mut self, waker: Waker, profile: &Profile) -> Vec<u8> {
        let (stack, mut bytes) = (
            &profile.stacks[waker.stack],
            encoded(&self.texts(&[(label::WAKER, waker.name(profile))])),
        );
        let mut labels = self.stack_labels(stack, profile);
        labels
            .extend(waker.task.into_iter().flat_map(|task| self.task_labels(&profile.tasks[task])));
        message::encode(
            WAKER_FIELD,
            &proto::Waker { locations: location_ids(profile, stack).collect(), labels },
            &mut bytes,
        );
        bytes
    }

    pub(super) fn row_labels(&mut self, row: &Row) -> Vec<proto::Label> {
        let mut labels =
            Vec::from_iter(row.cpu.map(|cpu| self.number(label::CPU, cpu.into(), "id")));
        labels.push(self.number(label::SLICE_START, row.slice.start, "nanoseconds"));
        labels.push(self.number(label::SLICE_LENGTH, row.slice.length, "nanoseconds"));
        labels
    }
}
