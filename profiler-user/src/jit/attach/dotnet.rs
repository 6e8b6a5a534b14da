//! .NET's diagnostics channel, through which version 8 and later turn their maps on and off.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use super::{Outcome, connect};
use crate::jit::home::Identity;
use crate::process::Root;
use crate::target::procfs;

const MAGIC: &[u8; 14] = b"DOTNET_IPC_V1\0";
const HEADER_BYTES: usize = 20;
const ENABLE: [u8; 2] = [0x04, 0x05];
const DISABLE: [u8; 2] = [0x04, 0x06];
const OK: [u8; 2] = [0xff, 0x00];
const MAP_AND_DUMP: u32 = 1;
pub const REMEDY: &str = "start .NET with DOTNET_PerfMapEnabled=1";

pub fn set_maps(owner: &Identity, root: &OwnedFd, on: bool) -> Outcome {
    if on && writes_names(owner) {
        return Outcome::Needless;
    }
    let socket = || {
        let variables = procfs::read(&format!("/proc/{}/environ", owner.pid))?;
        let folder = variables
            .split('\0')
            .find_map(|it| it.strip_prefix("TMPDIR="))
            .filter(|it| !it.is_empty());
        let folder =
            Root(root.try_clone().ok()?).locate(Path::new(folder.unwrap_or("/tmp"))).ok()?;
        connect(
            owner,
            &folder,
            &format!("dotnet-diagnostic-{}-{}-socket", owner.inner_pid, owner.start_ticks),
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
