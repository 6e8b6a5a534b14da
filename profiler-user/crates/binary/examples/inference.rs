//! Prints how well unwind rules are inferred for each file on the command line: its number of instructions, and the
//! shares of them that get the true rule and a wrong one. With `-v` it lists the addresses that do not get the true one.

use anyhow::{Context, Result};
use bpfprof_binary::Image;
use bpfprof_binary::unwind::Accuracy;

fn main() -> Result<()> {
    let (flags, paths): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word == "-v");
    for path in paths {
        // The reason is of no use here.
        let image = Image::map(std::fs::File::open(&path)?).ok().context("not an ELF file")?;
        let accuracy = Accuracy::of(&image).context("the file has no tables")?;
        let share = |count: usize| count as f64 / accuracy.instructions() as f64;
        println!(
            "{} {:.5} {:.5} {path}",
            accuracy.instructions(),
            share(accuracy.right),
            share(accuracy.wrong.len())
        );
        for (kind, addresses) in [("missed", &accuracy.missed), ("wrong", &accuracy.wrong)] {
            addresses
                .iter()
                .filter(|_| !flags.is_empty())
                .for_each(|address| println!("{kind} {address:x}"));
        }
    }
    Ok(())
}
