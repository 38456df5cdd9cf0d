//! A child's standard output and error, kept in one file so that it never blocks on a pipe.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::process::Command;

use dist_core::{Error, Result};
use tempfile::NamedTempFile;

/// How much of the end of the output is shown.
const MOST_BYTES: u64 = 64 << 10;

#[derive(Debug)]
pub(crate) struct Output(NamedTempFile);

impl Output {
    pub(crate) fn capture(command: &mut Command) -> Result<Self> {
        let mut redirect = || -> io::Result<Self> {
            let file = tempfile::Builder::new().prefix("dist-test-").append(true).tempfile()?;
            command.stdout(file.as_file().try_clone()?).stderr(file.as_file().try_clone()?);
            Ok(Self(file))
        };
        redirect().map_err(|cause| Error::io("make a temporary file for a child's output", cause))
    }

    /// What has been written so far, or the end of it.
    pub(crate) fn text(&self) -> String {
        let read = |mut file: File| -> io::Result<String> {
            let skipped = file.metadata()?.len().saturating_sub(MOST_BYTES);
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(skipped))?;
            file.take(MOST_BYTES).read_to_end(&mut bytes)?;
            let text = String::from_utf8_lossy(&bytes);
            Ok(match skipped {
                0 => text.into_owned(),
                _ => format!("({skipped} earlier bytes left out)\n{text}"),
            })
        };
        self.0.reopen().and_then(read).unwrap_or_else(|cause| format!("(unreadable: {cause})"))
    }
}
