//! Finding plugins by name.

use std::collections::BTreeMap;
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::PathBuf;

use dist_core::{Error, ErrorKind, Result};

/// The directories in which plugin `NAME` is looked for, as `libdist_NAME_plugin.so`.
///
/// Relative entries are never searched, so the current directory cannot supply code by accident.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SearchPath {
    directories: Vec<PathBuf>,
    relative: Vec<PathBuf>,
}

impl SearchPath {
    /// Reads a list separated by `:`, as in `DIST_PLUGIN_PATH`.
    pub fn new(list: &str) -> Self {
        let entries = list.split(':').map(str::trim).filter(|entry| !entry.is_empty());
        let (directories, relative) = entries.map(PathBuf::from).partition(|it| it.is_absolute());
        Self { directories, relative }
    }

    /// The first file for the plugin `name`. The error says where it was looked for.
    pub fn find(&self, name: &str) -> Result<PathBuf> {
        if !is_name(name) {
            let message =
                format!("{name:?} is no plugin's name; for a file, write its directory too");
            return Err(Error::new(ErrorKind::Config, message));
        }
        let file = format!("{DLL_PREFIX}dist_{}_plugin{DLL_SUFFIX}", name.replace('-', "_"));
        let mut candidates = self.directories.iter().map(|directory| directory.join(&file));
        // A dangling link counts, so that loading it says what is wrong.
        candidates.find(|path| path.symlink_metadata().is_ok()).ok_or_else(|| {
            let searched: Vec<_> = self.directories.iter().map(|it| it.to_string_lossy()).collect();
            let place = match searched.join(", ") {
                none if none.is_empty() => "which names no directory".to_owned(),
                some => format!("which names {some}"),
            };
            let problems: String = self.problems().iter().map(|it| format!("\n  {it}")).collect();
            let message = format!("there is no {file} in DIST_PLUGIN_PATH, {place}{problems}");
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    /// The file that [`find`](Self::find) gives for each name that it knows.
    pub fn list(&self) -> BTreeMap<String, PathBuf> {
        let entries = self.directories.iter().flat_map(std::fs::read_dir).flatten().flatten();
        let named = entries.filter_map(|entry| {
            let file = entry.file_name().into_string().ok()?;
            let stem = file.strip_prefix(DLL_PREFIX)?.strip_suffix(DLL_SUFFIX)?;
            let name = stem.strip_prefix("dist_")?.strip_suffix("_plugin")?;
            Some((name.to_owned(), self.find(name).ok()?))
        });
        named.collect()
    }

    /// A sentence for each entry that cannot be searched.
    pub fn problems(&self) -> Vec<String> {
        let relative = self.relative.iter().map(|entry| {
            format!("{} is not searched, because it is not an absolute path", entry.display())
        });
        let unreadable = self.directories.iter().filter_map(|directory| {
            Some(format!("{} cannot be read: {}", directory.display(), directory.read_dir().err()?))
        });
        relative.chain(unreadable).collect()
    }
}

fn is_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'))
}
