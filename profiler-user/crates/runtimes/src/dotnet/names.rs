//! Makes a method's name from the metadata, as `Namespace.Type.Method`.

use profiler_ebpf::unwind::Memory;

use super::metadata::{GENERIC_PARAM, METHOD_DEF, Metadata, NESTED_CLASS, TYPE_DEF};

const MAX_NESTING: usize = 16;
const MAX_PARAMETERS: u32 = 32;

/// Returns the row of a method's type.
pub fn type_of(metadata: &Metadata, method: u32, memory: &mut dyn Memory) -> Option<u32> {
    metadata.last_row_up_to(TYPE_DEF, 5, method, memory)
}

pub fn method_name(metadata: &Metadata, method: u32, memory: &mut dyn Memory) -> Option<String> {
    let own = readable(&metadata.string(METHOD_DEF, method, 3, memory)?);
    let mut parts = vec![own + &parameters(metadata, 2 * method + 1, MAX_PARAMETERS, memory)?];
    let mut row = type_of(metadata, method, memory)?;
    for _ in 0..MAX_NESTING {
        // A nested type repeats the parameters of the outer ones, and its name ends with the number of its own.
        let name = metadata.string(TYPE_DEF, row, 1, memory)?;
        let (name, count) = name.rsplit_once('`').unwrap_or((&name, ""));
        let name = readable(name);
        if !name.is_empty() {
            parts.push(
                name + &parameters(
                    metadata,
                    row.checked_mul(2)?,
                    count.parse().unwrap_or(0),
                    memory,
                )?,
            );
        }
        let nesting = metadata.last_row_up_to(NESTED_CLASS, 0, row, memory)?;
        if metadata.cell(NESTED_CLASS, nesting, 0, memory) != Some(row) {
            break;
        }
        row = metadata.cell(NESTED_CLASS, nesting, 1, memory)?;
    }
    parts.extend(
        metadata.string(TYPE_DEF, row, 2, memory).filter(|namespace| !namespace.is_empty()),
    );
    parts.reverse();
    Some(parts.join("."))
}

/// Returns the last `limit` generic parameters of a type or a method, in angle brackets if there are any.
fn parameters(
    metadata: &Metadata,
    owner: u32,
    limit: u32,
    memory: &mut dyn Memory,
) -> Option<String> {
    let last = metadata.last_row_up_to(GENERIC_PARAM, 2, owner, memory)?;
    let name = |row| {
        metadata.cell(GENERIC_PARAM, row, 2, memory).filter(|found| *found == owner)?;
        metadata.string(GENERIC_PARAM, row, 3, memory)
    };
    let mut names =
        Vec::from_iter((1..=last).rev().take(limit.min(MAX_PARAMETERS) as usize).map_while(name));
    names.reverse();
    Some(if names.is_empty() { String::new() } else { format!("<{}>", names.join(",")) })
}

/// Rewrites a name that the C# compiler has made up. Those have the name of the method that they come from in angle
/// brackets, a letter for their kind, and numbers that change with every edit.
fn readable(name: &str) -> String {
    let Some((origin, kind)) = name.strip_prefix('<').and_then(|rest| rest.rsplit_once('>')) else {
        return name.into();
    };
    match kind.split_at_checked(1) {
        // This is the class of the variables that lambdas share.
        Some(("c", _)) if origin.is_empty() => String::new(),
        // These are the state machine of an async method or an iterator, and the body of top-level statements.
        Some(("d" | "$", _)) => readable(origin),
        Some(("b", _)) => format!("{}.<lambda>", readable(origin)),
        Some(("g", local)) => {
            format!(
                "{}.{}",
                readable(origin),
                local.trim_start_matches('_').split('|').next().unwrap_or_default()
            )
        }
        _ => name.into(),
    }
}

#[test]
fn the_compilers_names_are_made_readable() {
    for (name, expected) in [
        ("<LoadAsync>d__3", "LoadAsync"),
        ("<Main>b__0_1", "Main.<lambda>"),
        ("<<Main>$>g__Sum|0_0", "Main.Sum"),
        ("<<Run>b__2>d", "Run.<lambda>"),
        ("<>c__DisplayClass4_0", ""),
        ("<Module>", "<Module>"),
        ("System.IComparable<T>.CompareTo", "System.IComparable<T>.CompareTo"),
    ] {
        assert_eq!(readable(name), expected);
    }
}
