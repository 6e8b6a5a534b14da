//! A copy of `/proc/kallsyms`, for a kernel that cannot be asked about one address.

use std::fs::File;
use std::io::{BufRead, BufReader};

#[derive(Default)]
pub struct Kallsyms {
    /// The address of each symbol of code, and where its line starts in `names`, in order of address.
    symbols: Vec<(u64, u32)>,
    /// A line for each symbol: its name, and then perhaps a tab and its module in brackets.
    names: String,
}

impl Kallsyms {
    /// If the file cannot be read, kernel frames are counted as unsymbolized.
    pub fn read() -> Self {
        File::open("/proc/kallsyms")
            .map(|file| Self::parse(BufReader::new(file)))
            .unwrap_or_default()
    }

    pub fn parse(mut file: impl BufRead) -> Self {
        let (mut table, mut line) = (Self::default(), String::new());
        while file.read_line(&mut line).is_ok_and(|length| length > 0) {
            if let Some((address, rest)) = line.split_once(' ')
                && let Some(("t" | "T" | "w" | "W", name)) = rest.split_once(' ')
                && let Ok(address @ 1..) = u64::from_str_radix(address, 16)
            {
                table.symbols.push((address, table.names.len() as u32));
                table.names.push_str(name);
            }
            line.clear();
        }
        // Of the symbols at one address, the kernel prints the first that it lists.
        table.symbols.sort_by_key(|(address, _)| *address);
        table.symbols.dedup_by_key(|(address, _)| *address);
        table.symbols.shrink_to_fit();
        table.names.shrink_to_fit();
        table
    }

    /// Returns what the kernel prints for the address with `%pS`. The file has no sizes, so the size is
    /// given as 0, and the caller checks that the address is within the symbol's module.
    pub fn look_up(&self, address: u64) -> Option<String> {
        let &(start, line) =
            self.symbols[..self.symbols.partition_point(|(start, _)| *start <= address)].last()?;
        let (line, offset) = (self.names[line as usize..].lines().next()?, address - start);
        Some(match line.split_once('\t') {
            Some((name, "[bpf]")) => format!("{name}+{offset:#x}/0x0"),
            Some((name, module)) => format!("{name}+{offset:#x}/0x0 {module}"),
            None => format!("{line}+{offset:#x}/0x0"),
        })
    }
}

#[test]
fn an_address_reads_as_the_kernel_would_print_it() {
    let text = "0000000000000000 A fixed_percpu_data\n1000 T startup_64\n1000 T _stext\n1200 t vfs_read\n\
        1280 D jiffies\n9000 t bpf_prog_0123456789abcdef_old\t[bpf]\n5000 t nvme_irq\t[nvme]\n";
    let table = Kallsyms::parse(text.as_bytes());
    let found = [0xfff, 0x1004, 0x1290, 0x5010, 0x9001]
        .map(|address| table.look_up(address).unwrap_or_default());
    assert_eq!(
        found,
        [
            "",
            "startup_64+0x4/0x0",
            "vfs_read+0x90/0x0",
            "nvme_irq+0x10/0x0 [nvme]",
            "bpf_prog_0123456789abcdef_old+0x1/0x0"
        ]
    );
}
