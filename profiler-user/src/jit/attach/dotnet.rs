//! .NET's diagnostics channel, through which version 8 and later turn their maps on and off.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use super::{Outcome, connect, on_own_thread};
use crate::jit::home::{Home, Identity};
use crate::target::procfs::{self, ClockOffsets};

const MAGIC: &[u8; 14] = b"DOTNET_IPC_V1\0";
const HEADER_BYTES: usize = 20;
const ENABLE: [u8; 2] = [0x04, 0x05];
const DISABLE: [u8; 2] = [0x04, 0x06];
const OK: [u8; 2] = [0xff, 0x00];
const MAP_AND_DUMP: u32 = 1;
pub const REMEDY: &str = "start .NET with DOTNET_PerfMapEnabled=1";

pub fn set_maps(home: &Arc<Home>, on: bool) -> Outcome {
    on_own_thread(home, move |home| request(home, on)).unwrap_or(Outcome::NotYet)
}

/// A process's start, as it reads that in its own time namespace.
fn own_start_ticks(home: &Home) -> u64 {
    let tick = 1_000_000_000 / rustix::param::clock_ticks_per_second() as i64;
    let ahead = home.clocks.boot - ClockOffsets::of("self").boot;
    home.identity.start_ticks.wrapping_add_signed(ahead / tick)
}

fn request(home: &Home, on: bool) -> Outcome {
    let owner = &home.identity;
    if on && writes_names(owner) {
        return Outcome::Needless;
    }
    let socket = || {
        let variables = procfs::read(&format!("/proc/{}/environ", owner.pid))?;
        let folder = variables
            .split('\0')
            .find_map(|it| it.strip_prefix("TMPDIR="))
            .filter(|it| !it.is_empty());
        let folder = home.root.locate(Path::new(folder.unwrap_or("/tmp"))).ok()?;
        connect(
            owner,
            &folder,
            &format!("dotnet-diagnostic-{}-{}-socket", owner.inner_pid, own_start_ticks(home)),
        )
    };
    let Some(mut socket) = socket() else { return Outcome::NotYet };
    let (command, payload) =
        if on { (ENABLE, &MAP_AND_DUMP.to_le_bytes()[..]) } else { (DISABLE, &[][..]) };
    let size = ((HEADER_BYTES + payload.len()) as u16).to_le_bytes();
    let mut reply = [0; HEADER_BYTES + 4];
    let sent = socket.write_all(&[MAGIC, &size[..], &command, &[0; 2], payload].concat());
    match sent.and_then(|()| socket.read_exact(&mut reply)) {
        Ok(()) if reply[16..18] == OK && reply[HEADER_BYTES..] == [0; 4] => Outcome::Done,
        _ => Outcome::Refused(REMEDY.into()),
    }
}

fn writes_names(owner: &Identity) -> bool {
    let names = [owner.map_name(), owner.dump_name()];
    let open = std::fs::read_dir(format!("/proc/{}/fd", owner.pid)).into_iter().flatten().flatten();
    open.filter_map(|entry| entry.path().read_link().ok())
        .any(|path| names.iter().any(|name| path.ends_with(name)))
}
