//! Finds the thread-local variables and pthread keys of real programs, which print where those are.
//! Each runs under musl and under an old and a new glibc, on both architectures.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use bpfprof_binary::Image;
use bpfprof_runtimes::inspect::{InspectedProcess, MappedBinary, Walkable, is_libc};
use profiler_ebpf::unwind::Memory;

/// qemu-user gives an emulated program the same addresses as its own process, so this reads either.
struct Process {
    child: Child,
    libc_files: Vec<PathBuf>,
}

impl Memory for Process {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        File::open(format!("/proc/{}/mem", self.child.id()))
            .unwrap()
            .read_exact_at(into, address)
            .ok()
    }
}

impl InspectedProcess for Process {
    fn libc_files(&mut self) -> Vec<Image> {
        self.libc_files.iter().map(|path| image(path)).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn image(path: &Path) -> Image {
    Image::map(File::open(path).unwrap()).unwrap()
}

/// Builds and starts the program, with a library for each way to reach a thread-local variable.
fn start(architecture: &str, libc: &str, folder: &Path) -> Process {
    let root = std::env::var(format!("BPFPROF_TEST_{libc}_{architecture}"));
    let root = PathBuf::from(root.expect("CANNOT RUN HERE: use `cargo xtask test --matrix`"));
    let libraries = root
        .join(format!("lib/{architecture}-linux-{}", if libc == "MUSL" { "musl" } else { "gnu" }));
    let files = Vec::from_iter(libraries.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    let named = |matches: fn(&str) -> bool| {
        let is_wanted = |path: &&PathBuf| {
            !path.is_symlink() && matches(&path.file_name().unwrap().to_string_lossy())
        };
        Vec::from_iter(files.iter().filter(is_wanted).cloned())
    };
    let (libc_files, loader) = (
        named(|name| is_libc(name.as_ref())),
        named(|name| name.starts_with("ld-") || name == "libc.so"),
    );
    let compile = |output: &str, source: &str, flags: &str| {
        let mut gcc = Command::new(format!("{architecture}-linux-gnu-gcc"));
        gcc.args(["-O1", "-nostdlib", "-o", output]).args(flags.split(' ')).current_dir(folder);
        gcc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(source));
        gcc.arg(format!(
            "-Wl,--dynamic-linker={},-rpath={}",
            loader[0].display(),
            libraries.display()
        ));
        let status = gcc
            .args(&libc_files)
            .args(&loader)
            .args(named(|name| name.starts_with("libdl")))
            .status();
        assert!(status.unwrap().success());
    };
    let (call, descriptor) =
        if architecture == "aarch64" { ("trad", "desc") } else { ("gnu", "gnu2") };
    let mut command = Command::new(if architecture == std::env::consts::ARCH {
        "env".into()
    } else {
        format!("qemu-{architecture}")
    });
    command.arg(folder.join("main"));
    for (name, flags) in [
        ("linked.so", format!("-DPADDING=8 -mtls-dialect={descriptor}")),
        ("initial_exec.so", "-DPADDING=8 -ftls-model=initial-exec".into()),
        ("call.so", format!("-DPADDING=9000 -mtls-dialect={call}")),
        ("descriptor.so", format!("-DPADDING=9000 -mtls-dialect={descriptor}")),
    ] {
        // Each library's references are to its own variable, and not to the first of that name.
        compile(name, "library.c", &format!("-shared -fPIC -Wl,-Bsymbolic {flags}"));
        command.arg(folder.join(name));
    }
    compile("main", "main.c", "-pie -fPIE -Wl,--no-as-needed ./linked.so ./initial_exec.so");
    Process {
        child: command.current_dir(folder).stdout(Stdio::piped()).spawn().unwrap(),
        libc_files,
    }
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn each_path_leads_to_what_its_own_thread_sees() {
    for architecture in ["x86_64", "aarch64"] {
        for libc in ["MUSL", "GLIBC", "OLD_GLIBC"] {
            let folder = tempfile::tempdir().unwrap();
            let mut process = start(architecture, libc, folder.path());
            let output = BufReader::new(process.child.stdout.take().unwrap());
            let lines =
                Vec::from_iter(output.lines().map(Result::unwrap).take_while(|line| line != "end"));
            assert_eq!(lines.len(), 2 * (5 + 2), "{architecture} {libc}: {lines:?}");
            for line in lines {
                let words = Vec::from_iter(line.split(' '));
                let [thread_pointer, base_or_key, expected] =
                    [1, 3, 4].map(|index| words[index].parse::<u64>().unwrap());
                let image = image(Path::new(words[2]));
                let mut binary = MappedBinary::new(&image, base_or_key, 0, &mut process).unwrap();
                let path = match words[0] {
                    "key" => match binary.pthread_key(base_or_key as u32) {
                        Walkable::Yes(value) => Some(value.follow()),
                        _ => None,
                    },
                    _ => binary.thread_local("variable"),
                };
                let found = path.map(|path| path.address(0, thread_pointer, &mut process));
                assert_eq!(found, Some(Ok(Some(expected))), "{architecture} {libc}: {line}");
            }
        }
    }
}
