//! Finds text in a snapshot that would tell of the machine that saved it.

use anyhow::{Result, bail};

use crate::Snapshot;

/// No snapshot may hold these, whichever machine saved it: a URL, and the usual folders of checkouts
/// and package caches.
const NEVER_ALLOWED: [&str; 6] = ["://", "/home/", "/root/", "/tmp/", "/.cargo/", "/.rustup/"];

/// Fails if a path or a kept byte of `snapshot` has one of `private_texts`, or what is never allowed.
/// Compressed sections of a file are not looked into.
pub fn check(snapshot: &Snapshot, private_texts: &[String]) -> Result<()> {
    let search = |place: &str, start: u64, bytes: &[u8]| {
        for text in private_texts.iter().map(String::as_str).chain(NEVER_ALLOWED) {
            if let Some(index) = memchr::memmem::find(bytes, text.as_bytes()) {
                bail!("the snapshot has {text:?} in {place}, at {:#x}", start + index as u64);
            }
        }
        Ok(())
    };
    let mapped = snapshot.mappings.iter().flat_map(|mapping| &mapping.path);
    for path in mapped.chain(snapshot.files.keys()) {
        search(&format!("the path {path}"), 0, path.as_bytes())?;
    }
    let files = snapshot.files.iter().map(|(path, file)| (path.as_str(), &file.blocks));
    for (place, blocks) in files.chain([("memory", &snapshot.memory)]) {
        for (start, bytes) in blocks.runs() {
            search(place, start, &bytes)?;
        }
    }
    Ok(())
}

/// Returns the paths of the checkout and the home folder, and the host of each URL in `variables`,
/// which is where a machine names its registries and proxies.
pub fn private_texts(variables: impl Iterator<Item = (String, String)>) -> Vec<String> {
    let mut texts = vec![env!("CARGO_MANIFEST_DIR").trim_end_matches("tests/snapshots").to_owned()];
    for (name, value) in variables {
        if name == "HOME" && value.len() > 1 {
            texts.push(format!("{}/", value.trim_end_matches('/')));
        }
        for after_scheme in value.split("://").skip(1) {
            let authority = after_scheme.split(['/', ',', '|', ' ']).next().unwrap_or_default();
            let host_and_port = authority.rsplit('@').next().unwrap_or_default();
            // A host without a dot, such as `proxy`, is a word that any program may have.
            texts.extend(host_and_port.split(':').find(|host| host.contains('.')).map(Into::into));
        }
    }
    texts
}

#[test]
fn the_private_texts_are_the_checkout_the_home_folder_and_the_hosts_of_urls() {
    let variables = [
        ("HOME", "/users/ada"),
        ("INDEX", "https://ada:secret@packages.example:8443/simple,http://proxy/,direct"),
        ("LANG", "C.UTF-8"),
    ];
    let texts =
        private_texts(variables.map(|(name, value)| (name.into(), value.into())).into_iter());
    assert!(std::path::Path::new(&texts[0]).join("Cargo.lock").exists());
    assert_eq!(texts[1..], ["/users/ada/", "packages.example"]);
}
