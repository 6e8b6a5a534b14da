//! The code in the jitdump file of a stored profile.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use bpfprof_profile::{Listing, Module};

use super::entry::Entry;
use super::names;
use super::reading::{self, Cursor};
use super::table::Table;
use crate::os::files::{locate, open_regular};
use crate::process::Runtime;

const MAX_BYTES: usize = 512 << 20;

pub struct Dump {
    file: File,
    entries: Vec<Entry>,
    table: Table,
}

impl Dump {
    /// Looks where it was, and in the folders. Another process's file of that name is not used.
    pub fn open(module: &Module, folders: &[PathBuf]) -> Option<Self> {
        let elsewhere = folders.iter().map(|folder| folder.join(module.file_name()));
        elsewhere
            .chain([module.path.clone().into()])
            .find_map(|path| Self::read(&path, &module.build_id))
    }

    fn read(path: &Path, id: &str) -> Option<Self> {
        let located = locate(path).ok()?;
        let file = open_regular(located.as_fd()).ok()?;
        let (mut dump, mut cursor) =
            (Self { file, entries: Vec::new(), table: Table::default() }, Cursor::default());
        loop {
            let batch = reading::dump(&dump.file, cursor).filter(|it| it.cursor.id == id)?;
            dump.entries.extend(
                batch.entries.iter().filter(|it| !it.name.is_empty() && it.source != 0).cloned(),
            );
            batch.entries.into_iter().for_each(|entry| dump.table.add(entry));
            if !batch.has_more || dump.table.bytes > MAX_BYTES {
                return Some(dump);
            }
            cursor = batch.cursor;
        }
    }

    /// Each compilation of that name.
    pub fn listings(&self, full_name: &str) -> impl Iterator<Item = Listing> {
        self.entries.iter().filter(move |it| it.name == full_name).filter_map(|entry| {
            let code = reading::bytes_at(&self.file, entry.source, entry.size)?;
            Some(Listing { address: entry.start, full_name: entry.name.clone(), code })
        })
    }

    pub fn name_at(&self, address: u64) -> Option<String> {
        let name = &self.table.get(self.table.find(address, u64::MAX)?).name;
        let runtime = if name.contains('(') { Runtime::DotNet } else { Runtime::Erlang };
        Some(names::function(name, Some(runtime)).name)
    }
}
