//! How much memory this process has resident, cheaply enough to ask after each request.

use std::fs::File;
use std::os::unix::fs::FileExt;

pub struct ResidentMemory(File);

impl ResidentMemory {
    /// A worker must call this before it enters its sandbox.
    pub fn open() -> std::io::Result<Self> {
        File::open("/proc/self/statm").map(Self)
    }

    pub fn bytes(&self) -> Option<u64> {
        self.field(1)
    }

    /// Returns the part that is pages of files, or shared memory.
    pub fn bytes_of_files(&self) -> Option<u64> {
        self.field(2)
    }

    fn field(&self, index: usize) -> Option<u64> {
        let mut text = [0; 128];
        let length = self.0.read_at(&mut text, 0).ok()?;
        let pages: u64 =
            str::from_utf8(&text[..length]).ok()?.split(' ').nth(index)?.parse().ok()?;
        Some(pages * rustix::param::page_size() as u64)
    }
}
