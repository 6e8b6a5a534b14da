//! Reads a task and a stack from one sample's labels.

use std::borrow::Cow;

use bpfprof_profile::interrupts::{Context, Interrupt, Vector};
use bpfprof_profile::{
    Blocked, Container, Id, Location, Pod, SingleWait, Stack, StackEnd, Task, Waits,
};
use rustc_hash::FxHashMap;

use crate::pprof::{BLOCKED, SINGLE_WAIT, label, proto};

const TASK_LABELS: [&str; 11] = [
    label::PID,
    label::TID,
    label::PROCESS,
    label::THREAD,
    label::EXECUTABLE,
    label::CGROUP,
    label::CONTAINER_ID,
    label::CONTAINER,
    label::POD,
    label::NAMESPACE,
    label::SERVICE_NAME,
];

pub type TaskKey = ([u64; TASK_LABELS.len()], Vec<[u64; 2]>);

pub struct SampleLabels<'a> {
    pub labels: &'a [proto::Label],
    pub strings: &'a [Cow<'a, str>],
    /// Another tool's labels may have our keys and other meanings, so they all count as the process's own.
    pub is_ours: bool,
}

impl SampleLabels<'_> {
    fn string(&self, index: u64) -> &str {
        self.strings.get(index as usize).map_or("", |text| text)
    }

    fn find(&self, key: &str) -> Option<&proto::Label> {
        self.labels.iter().find(|label| self.is_ours && self.string(label.key) == key)
    }

    /// Returns the process's own labels, each with its key.
    fn own(&self) -> impl Iterator<Item = (&str, &proto::Label)> {
        self.labels.iter().filter(|label| label.text != 0).filter_map(|label| {
            let key = self.string(label.key);
            Some((if self.is_ours { label::own_key(key)? } else { key }, label))
        })
    }

    pub fn text(&self, key: &str) -> &str {
        self.find(key).map_or("", |label| self.string(label.text))
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.find(key).map(|label| label.number)
    }

    /// Returns a key that identifies the sample's task, made of string indices so that no text is
    /// copied.
    pub fn task_key(&self) -> TaskKey {
        let ours = TASK_LABELS
            .map(|key| self.find(key).map_or(0, |label| label.text ^ label.number.rotate_left(32)));
        (ours, self.own().map(|(_, label)| [label.key, label.text]).collect())
    }

    pub fn task_bytes(&self) -> usize {
        let own = self.own().flat_map(|(key, label)| [key, self.string(label.text)]);
        let texts = TASK_LABELS.iter().map(|key| self.text(key)).chain(own);
        texts.map(|text| size_of::<String>() + text.len()).sum()
    }

    pub fn task(&self) -> Task {
        let text = |key| self.text(key).to_owned();
        let pod = Pod { namespace: text(label::NAMESPACE), name: text(label::POD) };
        let pod = Some(pod).filter(|pod| !pod.name.is_empty());
        let container =
            Container { id: text(label::CONTAINER_ID), name: text(label::CONTAINER), pod };
        Task {
            pid: self.number(label::PID).unwrap_or(0) as u32,
            tid: self.number(label::TID).unwrap_or(0) as u32,
            process: text(label::PROCESS),
            thread: text(label::THREAD),
            executable: text(label::EXECUTABLE),
            cgroup: text(label::CGROUP),
            container: Some(container).filter(|container| !container.id.is_empty()),
            service_name: text(label::SERVICE_NAME),
            labels: self
                .own()
                .map(|(key, label)| (key.into(), self.string(label.text).into()))
                .collect(),
        }
    }

    pub fn stack(&self, ids: &[u64], locations: &FxHashMap<u64, Id<Location>>) -> Option<Stack> {
        let (end, ids) = match self.text(label::STACK_END) {
            "" => (StackEnd::Root, ids),
            "truncated" => (StackEnd::Truncated, ids.split_last()?.1),
            _ => (StackEnd::Broken, ids.split_last()?.1),
        };
        let count = |key| self.number(key).unwrap_or(0) as usize;
        let (kernel_frames, frames) = (count(label::KERNEL_FRAMES), count(label::INTERRUPT_FRAMES));
        if kernel_frames > ids.len() || frames > kernel_frames {
            return None;
        }
        let context = match self.text(label::CONTEXT) {
            "softirq" => Some(Context::Softirq(Vector::from_name(self.text(label::VECTOR)))),
            "hardirq" => Some(Context::Hardirq),
            "nmi" => Some(Context::Nmi),
            _ => None,
        };
        Some(Stack {
            frames: ids.iter().map(|id| locations.get(id).copied()).collect::<Option<_>>()?,
            kernel_frames,
            kernel_truncated: !self.text(label::KERNEL_END).is_empty(),
            end,
            interrupt: context.map(|context| Interrupt { context, frames }),
            exact: None,
            blocked: self.state(),
        })
    }

    /// A state that a later release has added counts as the one that it is a part of.
    fn state(&self) -> Option<Blocked> {
        let blocked = Some(self.text(label::BLOCKED)).filter(|text| !text.is_empty())?;
        let find =
            |labels| Blocked::ALL.into_iter().find(|state| BLOCKED[*state as usize] == labels);
        find([blocked, self.text(label::WAIT_STATE)]).or_else(|| find([blocked, ""]))
    }

    pub fn time(&self, key: &str) -> u64 {
        self.number(key).unwrap_or(0).min(i64::MAX as u64)
    }

    /// Returns the sample's waits, without their waker.
    pub fn waits(&self) -> Option<Waits> {
        let (count, extent) = (self.number(label::WAITS)?, self.text(label::SINGLE_WAIT));
        let single =
            SINGLE_WAIT.as_flattened().iter().position(|known| *known == extent).map(|index| {
                SingleWait {
                    before_slice: self.time(label::WAIT_BEFORE_SLICE),
                    began_earlier: index / 2 == 1,
                    is_unfinished: index % 2 == 1,
                }
            });
        Some(Waits { count, longest: self.time(label::LONGEST_WAIT), single, waker: None })
    }
}
