//! End-to-end tests. Those in `core` also run in every guest; those in `host` need its tools.

mod guest;
mod packages;

mod core {
    mod containers;
    mod interrupts;
    mod java;
    mod kernel;
    mod labels;
    mod off_cpu;
    mod php;
    mod probes;
    mod scripts;
    mod stacks;
    mod targets;
    mod threads;
    mod unwind_errors;
    mod unwinding;
}

mod host {
    mod agent;
    mod agent_folders;
    mod agent_limits;
    mod allocations;
    mod annotate;
    mod browsers;
    mod command;
    mod comparing;
    mod compilers;
    mod container_state;
    mod debug_files;
    mod debuginfod;
    mod dotnet;
    mod endings;
    mod erlang;
    mod events;
    mod features;
    mod growth;
    mod hostile_files;
    mod inside_container;
    mod interrupts;
    mod java;
    mod java_programs;
    mod jit;
    mod keep_last;
    mod labels;
    mod large_stacks;
    mod limits;
    mod manual;
    mod mappings;
    mod names;
    mod node;
    mod off_cpu;
    mod oracle;
    mod other_tools;
    mod otlp;
    mod outputs;
    mod page;
    mod perf_data;
    mod perl;
    mod php;
    mod privilege;
    mod promises;
    mod proxies;
    mod python;
    mod reading;
    mod real_programs;
    mod refusals;
    mod report;
    mod ruby;
    mod runtimes;
    mod sandbox;
    mod script_servers;
    mod scripts;
    mod servers;
    mod signals;
    mod stored;
    mod top;
    mod unwinding;
    mod waits;
    mod without_tables;
}
