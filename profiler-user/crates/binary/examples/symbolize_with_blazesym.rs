//! Does what the example `symbolize` does with blazesym's DWARF reader, and without demangling.

use anyhow::{Context, Result};
use blazesym::helper::ElfResolver;
use blazesym::symbolize::{CodeInfo, FindSymOpts, Symbolize};

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().context("usage: symbolize_with_blazesym FILE ADDRESS...")?;
    let resolver = ElfResolver::open(path)?;
    let line = |place: Option<&CodeInfo>| place.and_then(|place| place.line).unwrap_or(0);
    for address in arguments {
        let address = u64::from_str_radix(&address, 16)?;
        let Ok(symbol) = resolver.find_sym(address, &FindSymOpts::CodeInfoAndInlined)? else {
            continue;
        };
        for inlined in symbol.inlined.iter().rev() {
            println!("{} {}", inlined.name, line(inlined.code_info.as_ref()));
        }
        println!("{} {}", symbol.name, line(symbol.code_info.as_deref()));
    }
    Ok(())
}
