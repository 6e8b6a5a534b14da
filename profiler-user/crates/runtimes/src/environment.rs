//! The environment variables that make a command's runtime write its JIT symbols.

use std::ffi::{OsStr, OsString};

use crate::RuntimeId;

/// A variable's name and the value that bpfprof wants it to have.
#[derive(Clone, Copy)]
pub enum Variable {
    /// A single setting. If the user has set the variable, it is left alone.
    Setting(&'static str, &'static str),
    /// A list of options. The user's own options are put after ours, so that they win.
    Options(&'static str, &'static str),
}

/// Returns the variables to set for a command, for all runtimes, since nobody knows beforehand which
/// of them the command will start. `inherited` gives the user's value of a variable.
pub fn for_command(
    walks_runtimes: bool,
    inherited: impl Fn(&str) -> Option<OsString>,
) -> Vec<(&'static str, OsString)> {
    // The runtimes that have variables have steps only for x86-64.
    if walks_runtimes && cfg!(target_arch = "x86_64") {
        return Vec::new();
    }
    let resolve = |variable: &Variable| match *variable {
        Variable::Setting(name, value) => inherited(name).is_none().then(|| (name, value.into())),
        Variable::Options(name, options) => {
            let lists = Vec::from_iter([options.into()].into_iter().chain(inherited(name)));
            Some((name, lists.join(OsStr::new(" "))))
        }
    };
    let wanted = RuntimeId::all().flat_map(|runtime| runtime.environment());
    wanted.filter_map(resolve).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value<'a>(variables: &'a [(&str, OsString)], wanted: &str) -> Option<&'a str> {
        variables.iter().find(|(name, _)| *name == wanted).and_then(|(_, value)| value.to_str())
    }

    #[test]
    fn the_users_own_variables_win() {
        let is_set = |name: &str| ["ERL_FLAGS", "DOTNET_PerfMapStubGranularity"].contains(&name);
        let variables = for_command(false, |name| is_set(name).then(|| "0".into()));
        assert_eq!(value(&variables, "ERL_FLAGS"), Some("+JPperf true 0"));
        assert_eq!(value(&variables, "DOTNET_PerfMapStubGranularity"), None);
        assert_eq!(value(&variables, "DOTNET_PerfMapEnabled"), Some("1"));
    }
}
