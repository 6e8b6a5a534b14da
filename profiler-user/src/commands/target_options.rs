//! The command-line options that select what to sample.

use std::path::PathBuf;

use bpfprof_linux::filter::TargetRequest;
use bpfprof_linux::filter::cpus::CpuList;

#[derive(clap::Args)]
#[command(next_help_heading = "What to sample")]
pub struct TargetOptions {
    /// These processes, with their threads; a recording also follows the children that they start
    #[arg(short, long = "pid", value_name = "LIST", value_delimiter = ',', value_parser = task_id_parser())]
    pids: Vec<u32>,
    /// These threads
    #[arg(short, long = "tid", value_name = "LIST", value_delimiter = ',', value_parser = task_id_parser())]
    tids: Vec<u32>,
    /// Processes with this exact process or executable name, whenever they start (repeatable)
    #[arg(long = "name", value_name = "NAME", value_parser = parse_name)]
    names: Vec<String>,
    /// This container, by name, id or id prefix (repeatable)
    #[arg(long = "container", value_name = "ID_OR_NAME", value_parser = parse_name)]
    containers: Vec<String>,
    /// This Kubernetes pod (repeatable)
    #[arg(long = "pod", value_name = "[NAMESPACE/]NAME", value_parser = parse_name)]
    pods: Vec<String>,
    /// This cgroup and those beneath it (repeatable)
    #[arg(long = "cgroup", value_name = "PATH")]
    cgroups: Vec<PathBuf>,
    /// These CPUs, as in 0,2-3
    #[arg(short = 'C', long = "cpu", value_name = "LIST")]
    cpus: Vec<CpuList>,
}

impl TargetOptions {
    pub fn request(&self) -> TargetRequest {
        TargetRequest {
            pids: self.pids.clone(),
            tids: self.tids.clone(),
            names: self.names.clone(),
            containers: self.containers.clone(),
            pods: self.pods.clone(),
            cgroups: self.cgroups.clone(),
            cpus: self.cpus.clone(),
            children: false,
        }
    }
}

fn task_id_parser() -> impl clap::builder::TypedValueParser<Value = u32> {
    clap::value_parser!(u32).range(1..=i64::from(i32::MAX))
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    if !(1..=255).contains(&text.len()) {
        return Err("a name has 1 to 255 bytes");
    }
    Ok(text.to_owned())
}
