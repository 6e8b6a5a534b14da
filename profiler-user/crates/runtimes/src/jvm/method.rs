//! Names a Java method as Java programmers write it, and reads its lines.

use bpfprof_profile::Function;
use profiler_ebpf::abi::Spans;
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::hotspot::Offsets;
use profiler_ebpf::unwind::runtimes::hotspot::method::span;

use super::numbers::Numbers;
use crate::{ScriptFunction, script};

pub fn from_spans(at: &Offsets, spans: &Spans, memory: &mut dyn Memory) -> Option<ScriptFunction> {
    let [class, name, signature, source] =
        [span::CLASS, span::NAME, span::SIGNATURE, span::SOURCE_FILE]
            .map(|index| script::text_bytes(spans[index], memory).map(|bytes| text(&bytes)));
    let table = script::table_bytes(spans[span::LINES], memory);
    let numbers = |bytes| Numbers { bytes, skips_zero_bytes: at.skips_zero_bytes != 0 };
    Some(ScriptFunction {
        is_partial: table.is_none(),
        lines: Some(numbers(&table.unwrap_or_default()).lines()),
        ..ScriptFunction::by_line(function(&class?, &name?, &signature?, &source?))
    })
}

/// A class file writes a character outside the basic plane as two surrogates.
fn text(bytes: &[u8]) -> String {
    cesu8::from_java_cesu8(bytes).unwrap_or_else(|_| String::from_utf8_lossy(bytes)).into_owned()
}

/// A class file has only the name of its source, which by convention is in the folder of its package.
fn function(class: &str, method: &str, signature: &str, source: &str) -> Function {
    let name = format!("{}.{method}", class_name(class));
    let file = match class.rsplit_once('/') {
        Some((package, _)) if !source.is_empty() => format!("{package}/{source}"),
        _ => source.into(),
    };
    Function {
        full_name: format!("{name}({})", parameters(signature).join(", ")),
        name,
        file,
        start_line: 0,
    }
}

/// The name of a hidden class ends in its address, and that of a lambda's may end in a count. Neither is the
/// same in two runs.
fn class_name(internal: &str) -> String {
    let name = match internal.rsplit_once("+0x") {
        Some((name, address)) if address.bytes().all(|byte| byte.is_ascii_hexdigit()) => name,
        _ => internal,
    };
    let uncounted = name.trim_end_matches(|last: char| last.is_ascii_digit()).strip_suffix('$');
    uncounted.filter(|name| name.ends_with("$$Lambda")).unwrap_or(name).replace('/', ".")
}

/// Returns the types of the parameters in a descriptor such as `([ILjava/lang/String;)V`.
fn parameters(signature: &str) -> Vec<String> {
    let (mut letters, mut types, mut dimensions) = (signature.chars().skip(1), Vec::new(), 0);
    while let Some(letter) = letters.next() {
        let name = match letter {
            '[' => {
                dimensions += 1;
                continue;
            }
            'L' => class_name(&String::from_iter(letters.by_ref().take_while(|at| *at != ';'))),
            'B' => "byte".into(),
            'C' => "char".into(),
            'D' => "double".into(),
            'F' => "float".into(),
            'I' => "int".into(),
            'J' => "long".into(),
            'S' => "short".into(),
            'Z' => "boolean".into(),
            _ => break,
        };
        types.push(name + &"[]".repeat(std::mem::take(&mut dimensions)));
    }
    types
}

#[test]
fn a_method_reads_as_in_its_source() {
    let found = function("java/util/Map$Entry", "put", "([[ILjava/lang/String;J)V", "Map.java");
    assert_eq!(found.name, "java.util.Map$Entry.put");
    assert_eq!(found.full_name, "java.util.Map$Entry.put(int[][], java.lang.String, long)");
    assert_eq!(found.file, "java/util/Map.java");
    assert_eq!(text(b"\xed\xa0\x81\xed\xb0\x80\xc3\xa9"), "\u{10400}é");
}

#[test]
fn no_name_has_what_differs_between_two_runs() {
    for (internal, shown) in [
        ("app/Shop$$Lambda$12", "app.Shop$$Lambda"),
        ("app/Shop$$Lambda$12+0x0000000800c01000", "app.Shop$$Lambda"),
        ("app/Shop$$Lambda+0x00007f3a", "app.Shop$$Lambda"),
        ("java/lang/invoke/LambdaForm$MH+0x0000000800c04400", "java.lang.invoke.LambdaForm$MH"),
        ("app/Shop$1", "app.Shop$1"),
    ] {
        assert_eq!(class_name(internal), shown);
    }
}
