//! Counts the reasons why an engine's state could not be used, each of which can cost a container
//! its name.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StateError {
    PermissionDenied,
    /// A file in a user's state folder belongs to someone else.
    WrongOwner,
    /// A file, or all the files of a folder together, exceed the size limit.
    TooLarge,
    /// A file is not the JSON or TOML that its name promises.
    Malformed,
    /// A file system did not answer in time.
    TimedOut,
    /// Any other I/O error occurred, or the scanning thread could not be started.
    Unreadable,
}

/// The number of errors of each kind. Counting needs only `&self`, so that lazy iterators over a
/// folder can share one counter.
#[derive(Clone, Default)]
pub struct StateErrorCounts(RefCell<BTreeMap<StateError, u64>>);

impl StateErrorCounts {
    pub fn count(&self, error: StateError) {
        *self.0.borrow_mut().entry(error).or_default() += 1;
    }

    /// Returns the value of `result`, or counts its error. A path that does not exist is not counted,
    /// because a scan tries the paths of every engine and most are not installed.
    pub fn check<T>(&self, result: Result<T, impl Into<io::Error>>) -> Option<T> {
        match result.map_err(Into::into) {
            Ok(value) => return Some(value),
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {}
                io::ErrorKind::PermissionDenied => self.count(StateError::PermissionDenied),
                _ => self.count(StateError::Unreadable),
            },
        }
        None
    }

    pub fn add(&self, other: &Self) {
        for (error, count) in other.0.borrow().iter() {
            *self.0.borrow_mut().entry(*error).or_default() += count;
        }
    }

    /// Lists the counts for a message, or returns `None` if there are no errors.
    pub fn describe(&self) -> Option<String> {
        let describe_one = |(error, count): (&StateError, &u64)| {
            let reason = match error {
                StateError::PermissionDenied => "permission denied",
                StateError::WrongOwner => "wrong owner",
                StateError::TooLarge => "too large",
                StateError::Malformed => "malformed",
                StateError::TimedOut => "timed out",
                StateError::Unreadable => "unreadable",
            };
            format!("{reason}: {count}")
        };
        let parts = Vec::from_iter(self.0.borrow().iter().map(describe_one));
        (!parts.is_empty()).then(|| parts.join(", "))
    }
}
