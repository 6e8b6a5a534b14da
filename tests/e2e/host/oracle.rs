//! Compares the symbols of sampled addresses in real binaries with llvm-symbolizer's.

use bpfprof_tests::programs::{Go, Program};
use bpfprof_tests::{record, scratch, sh, text};
use serde_json::Value;

use super::stored::{self, proto};

/// The frames at one address, innermost first. Each is a function's full name, its file's name and
/// its line.
type Chain = Vec<(String, String, i64)>;

fn file_name(path: &str) -> String {
    path.rsplit('/').next().unwrap().to_owned()
}

/// Records a program. Returns the path of the file that ends in `module`, and the frames at each
/// linked address that was sampled in it.
fn sampled(program: Program, module: &str) -> (String, Vec<(u64, Chain)>) {
    let recorded = record(&["-e", "cpu-clock", "-F", "10000", "--", &program.path()]);
    let profile = stored::read(&recorded);
    let string = |index: u64| text(&profile.strings[index as usize]);
    let mapping = profile
        .mappings
        .iter()
        .find(|mapping| string(mapping.file_name).ends_with(module))
        .unwrap();
    let path = string(mapping.file_name);
    let code = sh("/", "readelf -lW $0 | grep 'LOAD.* R E '", &[&path]);
    let field =
        |index| u64::from_str_radix(&code.split_whitespace().nth(index).unwrap()[2..], 16).unwrap();
    let frame = |line: &proto::Line| {
        let function = &profile.functions[line.function as usize - 1];
        (string(function.system_name), file_name(&string(function.file)), line.number)
    };
    let locations = profile.locations.iter().filter(|location| location.mapping == mapping.id);
    (
        path,
        locations
            .map(|location| {
                (location.address - field(1) + field(2), location.lines.iter().map(frame).collect())
            })
            .collect(),
    )
}

fn by_llvm(path: &str, addresses: &[(u64, Chain)]) -> Vec<Chain> {
    let folder = scratch();
    let list: String = addresses.iter().map(|(address, _)| format!("{address:#x}\n")).collect();
    std::fs::write(folder.path().join("list"), list).unwrap();
    let answers = sh(
        &folder,
        "llvm-symbolizer --output-style=JSON --functions=short --obj=$0 < list",
        &[path],
    );
    let frame = |symbol: &Value| {
        let field = |key: &str| symbol[key].as_str().unwrap().to_owned();
        (field("FunctionName"), file_name(&field("FileName")), symbol["Line"].as_i64().unwrap())
    };
    let chain = |line| {
        serde_json::from_str::<Value>(line).unwrap()["Symbol"]
            .as_array()
            .unwrap()
            .iter()
            .map(frame)
            .collect()
    };
    answers.lines().map(chain).collect()
}

/// Whether two names mean one function. llvm-symbolizer's short name is the last part of ours,
/// apart from type arguments.
fn is_same_function(ours: &str, theirs: &str, aliases: &str) -> bool {
    let bare = |name: &str| {
        name.replace(' ', "").trim_start_matches("__GI_").trim_start_matches('_').to_owned()
    };
    let last = bare(theirs.split('<').next().unwrap());
    let address = |name: &str| {
        aliases
            .lines()
            .find(|line| line.split([' ', '@']).nth(2) == name.split('@').next())
            .map(|line| line[..16].to_owned())
    };
    bare(ours).contains(&last)
        // DWARF numbers Rust's closures, and their symbols do not.
        || last.starts_with("{closure") && ours.contains("closure")
        || address(ours).is_some_and(|ours| Some(ours) == address(theirs))
}

#[test]
fn ten_thousand_sampled_addresses_agree_with_llvm_symbolizer() {
    let (mut agreed, mut differences) = (0, Vec::new());
    for (program, module) in [
        (Program::new("varied-c", "varied.c", ""), "/libc.so.6"),
        (Program::new("varied-cpp", "varied.cpp", "-O2 -g"), "/varied-cpp"),
        (Program::new("varied-rust", "varied.rs", "-g"), "/varied-rust"),
        (Program::new("varied-go", "varied.go", ""), "/varied-go"),
        (Program::new("varied-go", "varied.go", "").built_by(Go::New), "/varied-go"),
    ] {
        let (path, ours) = sampled(program, module);
        let symbols = "id=$(readelf -n $0 | sed -n 's/.*Build ID: \\(..\\)/\\1\\//p' | tail -1); nm /usr/lib/debug/.build-id/$id.debug 2>&1 || true";
        let aliases = sh("/", symbols, &[&path]);
        let mut compared = 0;
        for ((address, ours), theirs) in ours.iter().zip(by_llvm(&path, &ours)) {
            // PLT stubs and start-up code have no DWARF, so there is nothing to compare.
            if theirs.iter().all(|(function, ..)| function.is_empty()) {
                continue;
            }
            compared += 1;
            let same = |(ours, theirs): (&(String, String, i64), &(String, String, i64))| {
                // File names are compared only where there is a line.
                ours.2 == theirs.2
                    && (ours.2 == 0 || ours.1 == theirs.1)
                    && is_same_function(&ours.0, &theirs.0, &aliases)
            };
            // Go's two line tables disagree at a few instructions, and we read the one that Go itself uses.
            let go_agrees = || {
                let answer = sh(
                    "/",
                    "echo $1 | $2 tool addr2line $0",
                    &[&path, &format!("{address:#x}"), &program.go.path()],
                );
                answer.ends_with(&format!("{}:{}\n", ours[0].1, ours[0].2))
                    && ours[1..].iter().zip(&theirs[1..]).all(same)
            };
            if ours.len() == theirs.len()
                && (ours.iter().zip(&theirs).all(same) || module == "/varied-go" && go_agrees())
            {
                agreed += 1;
            } else {
                differences
                    .push(format!("{module} {address:#x}\n  ours {ours:?}\n  llvm {theirs:?}"));
            }
        }
        println!("{module}: {compared} addresses");
    }
    let some = differences
        .iter()
        .step_by(differences.len() / 12 + 1)
        .map(|difference| format!("{difference:.900}"));
    println!("{} differ:\n{}", differences.len(), Vec::from_iter(some).join("\n"));
    // Each run samples other addresses, and may meet an oddity of llvm-symbolizer's.
    assert!(differences.len() <= 3);
    assert!(agreed >= 10_000, "{agreed}");
}
