//! The stack that a snapshot must give, as written from its program's source.

use anyhow::{Result, bail, ensure};

use crate::Stack;

/// A line that stands for all native frames up to the next of a runtime, if there are any.
const ANY_NATIVE: &str = "...";
/// A line that stands for all frames up to the function of the next line.
const ANY: &str = "***";

/// The columns of each line, in the form of [`Stack::lines`].
pub struct ExpectedStack(Vec<Vec<String>>);

impl ExpectedStack {
    /// Columns are two or more spaces apart, since a C++ name may hold one. Blank lines and lines that
    /// start with `#` are skipped.
    pub fn parse(text: &str) -> Self {
        let columns = |line: &str| {
            let columns = line.split("  ").map(str::trim).filter(|column| !column.is_empty());
            columns.map(str::to_owned).collect()
        };
        let lines = text.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
        Self(lines.map(columns).collect())
    }

    /// Fails unless `stack` has exactly these frames and this end. A frame's source is compared only
    /// where one is expected, because the lines of a runtime's own code change with its version.
    pub fn check(&self, stack: &Stack) -> Result<()> {
        let lines = stack.lines();
        let mut actual = lines.iter().peekable();
        for (index, expected) in self.0.iter().enumerate() {
            if expected == &[ANY] {
                let next = self.0.get(index + 1).and_then(|line| line.first());
                while actual.next_if(|line| line.first() != next).is_some() {}
            } else if expected == &[ANY_NATIVE] {
                let is_native = |line: &&Vec<String>| {
                    line.get(1).is_some_and(|module| module != "[interpreted]" && module != "[jit]")
                };
                while actual.next_if(is_native).is_some() {}
            } else if !actual
                .next()
                .is_some_and(|line| line == expected || line.get(..2) == Some(expected))
            {
                bail!("expected {expected:?}, but the replay gave:\n{stack}");
            }
        }
        ensure!(actual.next().is_none(), "the replay gave more:\n{stack}");
        Ok(())
    }
}

#[test]
fn only_the_source_of_a_frame_may_be_left_out() {
    let frame = |function: Option<&str>, source| crate::Frame {
        function: function.map(str::to_owned),
        module: "app".into(),
        source,
    };
    let frames = vec![frame(Some("operator new"), Some(("app.c".into(), 3))), frame(None, None)];
    let stack = Stack { frames, positions: Vec::new(), is_complete: true };
    let matches = |text: &str| ExpectedStack::parse(text).check(&stack).is_ok();
    assert!(matches(&stack.to_string()));
    assert!(matches("# A comment.\n\noperator new   app\n?  app\ncomplete"));
    assert!(matches("operator new  app\n...\ncomplete"));
    assert!(matches("***\n?  app\ncomplete"));
    for wrong in [
        "***\nmain  app\ncomplete",
        "...\nmain  [interpreted]\ncomplete",
        "",
        "operator new\n?  app\ncomplete",
        "operator new  app  app.c:4\n?  app\ncomplete",
        "operator new  app\nmain  app\ncomplete",
        "operator new  app\n?  app  app.c:9\ncomplete",
        "operator new  app\ncomplete",
        "operator new  app\n?  app",
        "operator new  app\n?  app\nincomplete",
        "operator new  app\n?  app\ncomplete\n?  app",
    ] {
        assert!(!matches(wrong), "{wrong}");
    }
}
