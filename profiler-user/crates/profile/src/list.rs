//! Lists with typed indices.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Index, IndexMut};

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

/// The position of a `T` in its [`List`] or [`Interner`].
pub struct Id<T>(u32, PhantomData<fn() -> T>);

impl<T> Id<T> {
    pub fn at(index: usize) -> Self {
        Self(u32::try_from(index).expect("memory runs out before ids do"), PhantomData)
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

// Deriving these traits would require them of `T` too.
impl<T> Copy for Id<T> {}
impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Eq for Id<T> {}
impl<T> PartialEq for Id<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}
impl<T> Hash for Id<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}
impl<T> fmt::Debug for Id<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "#{}", self.0)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct List<T>(Vec<T>);

impl<T> List<T> {
    pub fn push(&mut self, item: T) -> Id<T> {
        self.0.push(item);
        Id::at(self.0.len() - 1)
    }

    pub fn with_ids(&self) -> impl Iterator<Item = (Id<T>, &T)> {
        self.0.iter().enumerate().map(|(index, item)| (Id::at(index), item))
    }

    /// Returns, for each item, the position that it would have if the items were sorted by `key`.
    pub fn ranks<'a, K: Ord>(&'a self, key: impl Fn(&'a T) -> K) -> Vec<u32> {
        let mut sorted = Vec::from_iter(self.0.iter().map(key).zip(0u32..));
        sorted.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let mut ranks = vec![0; sorted.len()];
        sorted.iter().zip(0..).for_each(|((_, index), rank)| ranks[*index as usize] = rank);
        ranks
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().collect())
    }
}

impl<T> IntoIterator for List<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;
    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<T> Deref for List<T> {
    type Target = [T];
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for List<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Index<Id<T>> for List<T> {
    type Output = T;
    fn index(&self, id: Id<T>) -> &T {
        &self.0[id.index()]
    }
}

impl<T> IndexMut<Id<T>> for List<T> {
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        &mut self.0[id.index()]
    }
}

/// A list under construction that holds each distinct item once.
pub struct Interner<T>(IndexSet<T, FxBuildHasher>);

impl<T: Hash + Eq> Interner<T> {
    pub fn starting_with(first: T) -> Self {
        Self(IndexSet::from_iter([first]))
    }

    pub fn intern(&mut self, item: T) -> Id<T> {
        Id::at(self.0.insert_full(item).0)
    }

    /// Makes a copy of `item` only if it is new.
    pub fn intern_borrowed<Borrowed>(&mut self, item: &Borrowed) -> Id<T>
    where
        Borrowed: ToOwned<Owned = T> + Hash + Eq + ?Sized,
        T: std::borrow::Borrow<Borrowed>,
    {
        self.0.get_index_of(item).map_or_else(|| self.intern(item.to_owned()), Id::at)
    }

    pub fn contains(&self, item: &T) -> bool {
        self.0.contains(item)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn into_list(self) -> List<T> {
        self.0.into_iter().collect()
    }
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(IndexSet::default())
    }
}

impl<T> Index<Id<T>> for Interner<T> {
    type Output = T;
    fn index(&self, id: Id<T>) -> &T {
        &self.0[id.index()]
    }
}
