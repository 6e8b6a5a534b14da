//! A process that a test started, and that is killed when the test ends.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

pub struct Running {
    pub child: Child,
    output: BufReader<ChildStdout>,
    /// The line that the program printed when it was ready.
    pub first_line: String,
}

impl Running {
    /// Starts a program, and waits for its first line.
    pub fn start(program: &str, arguments: &[&str]) -> Self {
        Self::spawn(Command::new(program).args(arguments))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child =
            child.unwrap_or_else(|error| panic!("CANNOT RUN HERE: {command:?}: {error}"));
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut running = Self { child, output, first_line: String::new() };
        running.first_line = running.read_line();
        running
    }

    pub fn read_line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.output.read_line(&mut line).unwrap() > 0, "the program ended early");
        line.trim_end().to_owned()
    }

    pub fn pid(&self) -> String {
        self.child.id().to_string()
    }

    /// Writes a line to a program that is waiting for one.
    pub fn release(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    /// Kills the program, which must still be running, and returns the rest of its output.
    pub fn kill_and_read(&mut self) -> String {
        assert_eq!(self.child.try_wait().unwrap(), None, "it has ended");
        self.child.kill().unwrap();
        std::io::read_to_string(&mut self.output).unwrap()
    }

    pub fn wait(&mut self) {
        assert!(self.child.wait().unwrap().success());
    }
}

pub fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
