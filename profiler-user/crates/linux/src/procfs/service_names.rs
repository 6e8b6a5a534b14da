//! Reads the one variable of a process's environment that names its service, and its systemd unit.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::{SyncSender, sync_channel};

use bpfprof_pipeline::{ServiceFacts, ServiceName};

use crate::os::limits::Limit;
use crate::os::{capabilities, threads};

const PREFIX: &[u8] = b"OTEL_SERVICE_NAME=";
const MAX_NAME_BYTES: usize = 255;
const MAX_ENVIRONMENT_BYTES: u64 = 2 << 20;
const MAX_WAITING: usize = 1024;

/// The environment is a process's memory, and reading it can hang, so a thread of its own does that.
pub struct ServiceNameReader(SyncSender<(u32, ServiceName)>);

impl ServiceNameReader {
    pub fn start() -> Result<Self, Limit> {
        let (sender, requests) = sync_channel::<(u32, ServiceName)>(MAX_WAITING);
        let is_v1 = systemd_cgroup("self").is_some();
        let serve = move || {
            for (pid, name) in requests {
                let _raised = capabilities::raise();
                let file = File::open(format!("/proc/{pid}/environ")).ok();
                let own_name = file.and_then(find).unwrap_or_default();
                let systemd_cgroup =
                    is_v1.then(|| systemd_cgroup(pid)).flatten().unwrap_or_default();
                name.set(ServiceFacts { own_name, systemd_cgroup });
            }
        };
        threads::spawn_detached("service-names", serve).or(Err(Limit::Processes))?;
        Ok(Self(sender))
    }

    /// Returns `None` while too many processes are waiting.
    pub fn read(&self, pid: u32) -> Option<ServiceName> {
        let name = ServiceName::default();
        self.0.try_send((pid, name.clone())).ok().map(|()| name)
    }
}

fn systemd_cgroup(task: impl std::fmt::Display) -> Option<String> {
    let lines = super::read(&format!("/proc/{task}/cgroup"))?;
    lines
        .lines()
        .find_map(|line| Some(line.split_once(':')?.1.strip_prefix("name=systemd:")?.into()))
}

fn find(environment: impl Read) -> Option<String> {
    let variables = BufReader::new(environment.take(MAX_ENVIRONMENT_BYTES)).split(0);
    let variable = variables.map_while(Result::ok).find(|variable| variable.starts_with(PREFIX))?;
    let name = &variable[PREFIX.len()..];
    Some(String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).trim().into())
}

#[test]
fn only_the_whole_name_of_the_variable_counts() {
    let others = b"X=OTEL_SERVICE_NAME=a\0MY_OTEL_SERVICE_NAME=b\0OTEL_SERVICE_NAMES=c\0";
    assert_eq!(find(&others[..]), None);
    assert_eq!(find(others.chain(&b"OTEL_SERVICE_NAME=shop\0"[..])).unwrap(), "shop");
}
