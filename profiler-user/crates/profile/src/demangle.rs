//! Symbol names as people write them.

use cpp_demangle::{DemangleOptions, Symbol};

use super::text::MAX_NAME_BYTES;

/// A name longer than this loses its type arguments.
const READABLE_BYTES: usize = 60;

/// Compilers add one of these, and then a number, to the name of a function's specialized copy.
const CLONE_KINDS: [&str; 6] = [".llvm", ".isra", ".constprop", ".part", ".lto_priv", ".__uniq"];

/// Returns a symbol's short name for a graph, and its full demangled name.
pub fn demangle(symbol: &str) -> (String, String) {
    let symbol = &symbol[..symbol.floor_char_boundary(MAX_NAME_BYTES)];
    // glibc calls its own functions by hidden aliases.
    let plain = without_suffixes(symbol.strip_prefix("__GI_").unwrap_or(symbol));
    let (short, full) = rust(plain).or_else(|| cpp(plain)).unwrap_or((plain.into(), symbol.into()));
    let short = if short.len() > READABLE_BYTES { without_type_arguments(&short) } else { short };
    (short, full[..full.floor_char_boundary(MAX_NAME_BYTES)].to_owned())
}

/// Returns a name that another tool has demangled without the suffixes that differ between builds.
pub fn stable_name(name: &str) -> &str {
    let name = without_suffixes(name);
    let is_hash =
        |hash: &str| hash.len() == 16 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    name.rsplit_once("::h").filter(|(_, hash)| is_hash(hash)).map_or(name, |(path, _)| path)
}

pub fn is_mangled(symbol: &str) -> bool {
    symbol.starts_with("_Z") || symbol.starts_with("_R")
}

fn without_suffixes(symbol: &str) -> &str {
    let version = symbol.find("@@").or_else(|| symbol.find("@GLIBC"));
    let mut name = &symbol[..version.unwrap_or(symbol.len())];
    while let Some(rest) = name.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix('.')
        && let Some(shorter) = CLONE_KINDS.iter().find_map(|kind| rest.strip_suffix(kind))
    {
        name = shorter;
    }
    name
}

/// Returns `None` for a symbol that is not Rust's, which is then tried as C++ or shown as it is.
fn rust(symbol: &str) -> Option<(String, String)> {
    // The alternate format leaves out the symbol's hash.
    let name = format!("{:#}", rustc_demangle::try_demangle(symbol).ok()?);
    Some((name.clone(), name))
}

fn cpp(symbol: &str) -> Option<(String, String)> {
    // A symbol that does not parse is shown as it is, so no name is lost.
    let parsed = Symbol::new(symbol.starts_with("_Z").then_some(symbol)?).ok()?;
    let short = parsed.demangle_with_options(&DemangleOptions::new().no_params().no_return_type());
    Some((short.ok()?, parsed.demangle().ok()?))
}

/// Removes type arguments, but leaves `operator<`, `->` and Rust's `<Type as Trait>` as they are.
fn without_type_arguments(name: &str) -> String {
    let mut kept = String::new();
    let mut depth = 0usize;
    let mut previous = ' ';
    for c in name.chars() {
        let after_name = previous.is_alphanumeric() || "_:}]".contains(previous);
        match c {
            '<' if depth > 0 => depth += 1,
            '<' if after_name && !kept.ends_with("operator") && !kept.ends_with("<impl") => {
                depth = 1
            }
            '>' if depth > 0 && previous != '-' => {
                depth -= 1;
                if depth == 0 && kept.ends_with("::") {
                    kept.truncate(kept.len() - 2);
                }
            }
            _ if depth > 0 => {}
            _ => kept.push(c),
        }
        previous = c;
    }
    if depth == 0 { kept } else { name.to_owned() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_are_short_and_the_full_name_is_kept() {
        for (symbol, short, full) in [
            ("main", "main", "main"),
            ("parse.isra.0.constprop.12", "parse", "parse.isra.0.constprop.12"),
            (
                "main.(*Server).part.func1.1",
                "main.(*Server).part.func1.1",
                "main.(*Server).part.func1.1",
            ),
            ("memcpy@@GLIBC_2.14", "memcpy", "memcpy@@GLIBC_2.14"),
            ("_ZN4shop4Cart5totalEi", "shop::Cart::total", "shop::Cart::total(int)"),
            (
                "_ZN4shop4cart5total17h0123456789abcdefE.llvm.42",
                "shop::cart::total",
                "shop::cart::total",
            ),
            ("_RNvNtCs1234_4shop4cart5total", "shop::cart::total", "shop::cart::total"),
            ("_Znot", "_Znot", "_Znot"),
        ] {
            assert_eq!(demangle(symbol), (short.to_owned(), full.to_owned()));
        }
        let push = "_ZNSt6vectorINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESaIS5_EE9push_backERKS5_";
        assert_eq!(demangle(push).0, "std::vector::push_back");
        assert!(demangle(push).1.contains("std::char_traits<char>"));
    }

    #[test]
    fn only_type_arguments_are_dropped() {
        for (name, short) in [
            (
                "<alloc::vec::Vec<T, A> as core::ops::Drop>::drop",
                "<alloc::vec::Vec as core::ops::Drop>::drop",
            ),
            ("core::ptr::drop_in_place::<fn(u8) -> Vec<u8>>", "core::ptr::drop_in_place"),
            ("a::sort::<[u8; 32]>::{closure#0}", "a::sort::{closure#0}"),
            ("std::ostream<char>::operator<<", "std::ostream::operator<<"),
            ("Ptr<T>::operator->", "Ptr::operator->"),
            ("odd<name", "odd<name"),
        ] {
            assert_eq!(without_type_arguments(name), short);
        }
    }

    proptest! {
        #![proptest_config(crate::example::seeded())]

        #[test]
        fn no_symbol_gives_a_name_past_the_limit(symbol in "(_Z|_ZN|_R)?[0-9A-Za-z_.<>é$]{0,80}") {
            let (short, full) = demangle(&symbol);
            prop_assert!(short.len() <= MAX_NAME_BYTES && full.len() <= MAX_NAME_BYTES);
        }
    }
}
