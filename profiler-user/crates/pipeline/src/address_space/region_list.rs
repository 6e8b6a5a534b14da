//! Regions in the order of their addresses, in a form that is cheap to copy and then change.
//!
//! Each sample that waits for its walk keeps the address space of its own moment, and a process may
//! have 65,000 regions and add one between any two samples. So copies share their chunks. A
//! persistent tree would do that too, but each frame of each sample is looked up here, and two binary
//! searches are quicker than following a tree's pointers.

use std::sync::Arc;

use super::Region;

const MAX_CHUNK_LENGTH: usize = 128;

#[derive(Clone, Debug)]
pub struct RegionList<F> {
    /// No chunk is empty.
    chunks: Vec<Arc<Vec<Region<F>>>>,
    length: usize,
}

impl<F> Default for RegionList<F> {
    fn default() -> Self {
        Self { chunks: Vec::new(), length: 0 }
    }
}

impl<F: Clone> RegionList<F> {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn iter(&self) -> impl Iterator<Item = &Region<F>> {
        self.chunks.iter().flat_map(|chunk| chunk.iter())
    }

    /// Returns the chunk and the index of the last region that starts at or before `address`.
    fn position(&self, address: u64) -> Option<(usize, usize)> {
        let chunk =
            self.chunks.partition_point(|chunk| chunk[0].start <= address).checked_sub(1)?;
        Some((chunk, self.chunks[chunk].partition_point(|region| region.start <= address) - 1))
    }

    /// Returns the last region that starts at or before `address`.
    pub fn floor(&self, address: u64) -> Option<&Region<F>> {
        self.position(address).map(|(chunk, index)| &self.chunks[chunk][index])
    }

    /// Removes the region that [`Self::floor`] returns.
    pub fn remove_floor(&mut self, address: u64) -> Option<Region<F>> {
        let (chunk, index) = self.position(address)?;
        let region = Arc::make_mut(&mut self.chunks[chunk]).remove(index);
        if self.chunks[chunk].is_empty() {
            self.chunks.remove(chunk);
        }
        self.length -= 1;
        Some(region)
    }

    /// The caller makes sure that no other region has the same start.
    pub fn insert(&mut self, region: Region<F>) {
        let after = |(chunk, index)| (chunk, index + 1);
        let (chunk, index) = self.position(region.start).map_or((0, 0), after);
        if self.chunks.is_empty() {
            self.chunks.push(Arc::default());
        }
        let regions = Arc::make_mut(&mut self.chunks[chunk]);
        regions.insert(index, region);
        if regions.len() >= MAX_CHUNK_LENGTH {
            let upper = regions.split_off(MAX_CHUNK_LENGTH / 2);
            regions.shrink_to_fit();
            self.chunks.insert(chunk + 1, Arc::new(upper));
        }
        self.length += 1;
    }
}
