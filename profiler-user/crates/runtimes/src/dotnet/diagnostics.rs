//! .NET's diagnostics socket, through which version 8 and later turn their perf map and jitdump
//! file on and off.

use std::io::{Read, Write};

use super::DotNet;
use crate::Runtime;
use crate::attach::{AttachMode, AttachOutcome, AttachTarget, Attacher, RuntimeFlags};

const MAGIC: &[u8; 14] = b"DOTNET_IPC_V1\0";
const HEADER_BYTES: usize = 20;
/// Each of these three is a command set and a command id.
const ENABLE_PERF_MAP: [u8; 2] = [0x04, 0x05];
const DISABLE_PERF_MAP: [u8; 2] = [0x04, 0x06];
const RESPONSE_OK: [u8; 2] = [0xff, 0x00];
/// The argument of [`ENABLE_PERF_MAP`] that asks for both files.
const PERF_MAP_AND_JITDUMP: u32 = 1;

pub struct DiagnosticsClient;

impl Attacher for DiagnosticsClient {
    fn mode(&self) -> AttachMode {
        // The socket opens while .NET starts, or never, so a few tries are enough.
        AttachMode::Streaming { max_tries: 3 }
    }

    fn attach(&self, target: &dyn AttachTarget, _flags: Option<&RuntimeFlags>) -> AttachOutcome {
        if target.writes_jit_symbols() {
            return AttachOutcome::Unneeded;
        }
        send(target, ENABLE_PERF_MAP, &PERF_MAP_AND_JITDUMP.to_le_bytes())
    }

    fn detach(&self, target: &dyn AttachTarget) -> AttachOutcome {
        send(target, DISABLE_PERF_MAP, &[])
    }
}

fn send(target: &dyn AttachTarget, command: [u8; 2], payload: &[u8]) -> AttachOutcome {
    let folder = target.variable("TMPDIR").filter(|folder| !folder.is_empty());
    let (pid, started) = (target.namespace_pid(), target.namespace_start_ticks());
    let name = format!("dotnet-diagnostic-{pid}-{started}-socket");
    let Some(mut socket) = target.connect(folder.as_deref(), &name) else {
        return AttachOutcome::NotReady;
    };
    let size = ((HEADER_BYTES + payload.len()) as u16).to_le_bytes();
    let mut response = [0; HEADER_BYTES + 4];
    let sent = socket.write_all(&[MAGIC, &size[..], &command, &[0; 2], payload].concat());
    match sent.and_then(|()| socket.read_exact(&mut response)) {
        Ok(()) if response[16..18] == RESPONSE_OK && response[HEADER_BYTES..] == [0; 4] => {
            AttachOutcome::Done
        }
        _ => AttachOutcome::Refused(DotNet.jit_symbols_advice().into()),
    }
}
