//! The file that holds a user's secret.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use dist_core::auth::Token;

const MOST_BYTES: u64 = 4096;
/// An NFS client may remember for a moment that a file was absent which another host has made.
const ATTEMPTS: usize = 20;
const PAUSE: Duration = Duration::from_millis(100);
const RENEW: &str = "remove it to have a new one made";

pub(super) enum Failure {
    /// There is no file, and none can be made.
    NoPlace(io::Error),
    /// What is wrong with the file that is there, and the fix.
    Unfit(String),
}

pub(super) fn read_or_create(path: &Path) -> Result<Token, Failure> {
    for attempt in 0..ATTEMPTS {
        match fs::metadata(path) {
            Ok(metadata) => return read(path, &metadata).map_err(Failure::Unfit),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) => return Err(Failure::NoPlace(cause)),
        }
        if attempt > 1 {
            std::thread::sleep(PAUSE);
        }
        match create(path) {
            // Another process came first, and its secret counts.
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            made => made.map_err(Failure::NoPlace)?,
        }
    }
    Err(Failure::Unfit(format!("is behind a broken link; {RENEW}")))
}

/// The file appears whole or not at all, and never replaces another. That needs no lock: where
/// renaming cannot promise it, as on NFS, `persist_noclobber` makes a hard link.
fn create(path: &Path) -> io::Result<()> {
    let directory = path.parent().ok_or(ErrorKind::InvalidInput)?;
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    if check_private(&draft.as_file().metadata()?).is_err() {
        return Err(io::Error::other("its file system cannot keep a file private"));
    }
    let token = Token::generate().map_err(io::Error::other)?;
    let line = format!("{}\n", token.expose());
    dist_core::limits::check_file_size(line.len() as u64)?;
    draft.write_all(line.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist_noclobber(path)?;
    Ok(())
}

fn check_private(metadata: &Metadata) -> Result<(), String> {
    let (owner, user) = (metadata.uid(), rustix::process::geteuid().as_raw());
    let mode = metadata.mode() & 0o777;
    if !metadata.is_file() {
        Err(format!("is not a regular file; {RENEW}"))
    } else if owner != user {
        Err(format!("belongs to user {owner}, and this is user {user}; {RENEW}"))
    } else if mode & 0o077 != 0 {
        Err(format!("is open to other users (mode {mode:04o}); chmod it to 600, {RENEW}"))
    } else {
        Ok(())
    }
}

fn read(path: &Path, found: &Metadata) -> Result<Token, String> {
    let unreadable = |cause| format!("cannot be read ({cause}); {RENEW}");
    // Before opening, since a pipe would block; and after, since the file may have been swapped.
    check_private(found)?;
    let file = File::open(path).map_err(unreadable)?;
    check_private(&file.metadata().map_err(unreadable)?)?;
    let mut text = String::new();
    let length = file.take(MOST_BYTES + 1).read_to_string(&mut text).map_err(unreadable)?;
    let secret = text.trim_start_matches('\u{feff}').trim();
    if secret.is_empty() {
        Err(format!("is empty; {RENEW}"))
    } else if length as u64 > MOST_BYTES || secret.contains(char::is_control) {
        Err(format!("is not one line of UTF-8 text, of at most {MOST_BYTES} bytes; {RENEW}"))
    } else {
        Ok(Token::new(secret))
    }
}
