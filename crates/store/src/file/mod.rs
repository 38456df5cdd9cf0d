//! A store in a file that every process can reach.

mod locked;
mod log;

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;
use std::{fmt, mem};

use dist_core::auth::random_id;
use dist_core::fork::{Owner, lock};
use dist_core::limits::check_file_size;
use dist_core::{Error, ErrorKind, Result, Store};
use dist_net::Deadline;

use crate::limits::{self, STORE_BYTES};
use crate::{never_set, not_a_counter, parse_counter};
use locked::{Locked, beside, private};
use log::{Contents, Header};

/// Dead records are left alone until they pass both this size and that of the live ones.
const SLACK: usize = 64 << 10;
/// Names the file on which every process that joined holds a shared lock.
const USERS: &str = ".users";
/// Names the rewritten log until it takes the store's place.
const REWRITE: &str = ".rewrite";

/// A store in one file, on a file system whose locks reach every process that uses it.
///
/// The file is private to the user, survives a writer that is killed, and stays within about
/// twice the size of its live keys. Waiting polls, at first often and then ten times a second.
pub struct FileStore {
    owner: Owner,
    path: PathBuf,
    timeout: Duration,
    seen: Mutex<(Header, Contents)>,
    membership: Option<Locked>,
}

impl FileStore {
    /// Opens or creates the store at `path`. Its keys outlive every process that uses it.
    ///
    /// `timeout` bounds each wait for the file's lock. A file that holds anything else is
    /// refused and left as it is.
    pub fn open(path: impl AsRef<Path>, timeout: Duration) -> Result<Self> {
        Self::start(path.as_ref(), timeout, false)
    }

    /// Opens a store that lasts only while some process has joined it, as a rendezvous should.
    ///
    /// Keys left by a run that crashed are discarded, and the last to leave removes the file.
    pub fn join(path: impl AsRef<Path>, timeout: Duration) -> Result<Self> {
        Self::start(path.as_ref(), timeout, true)
    }

    fn start(given: &Path, timeout: Duration, join: bool) -> Result<Self> {
        let failed = |cause| io_failure(given, cause);
        let file = Locked::exclusive(given, true, Deadline::after(timeout)).map_err(failed)?;
        // A rewrite must replace the file, not a link to it, whatever the working directory is.
        let path = fs::canonicalize(given).map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        if !metadata.is_file() {
            return Err(unusable(given, ErrorKind::Config, "is not a regular file"));
        }
        let mut header = (metadata.len() > 0).then(|| read_header(&file, &path)).transpose()?;
        let mut membership = None;
        if join {
            let users = beside(&path, USERS);
            if Locked::try_exclusive(&users, true).map_err(failed)?.is_some() {
                header = None;
            }
            membership = Some(Locked::shared(&users).map_err(failed)?);
        }
        let header = match header {
            Some(header) => header,
            None => {
                let id = random_id()?;
                let header =
                    Header { id: std::array::from_fn(|i| id.as_bytes()[i]), generation: 0 };
                file.set_permissions(Permissions::from_mode(0o600))
                    .and_then(|()| check_file_size(Header::BYTES as u64))
                    .and_then(|()| file.set_len(0))
                    .and_then(|()| file.write_all_at(&header.encode(), 0))
                    .map_err(failed)?;
                header
            }
        };
        let seen = Mutex::new((header, Contents::default()));
        Ok(Self { owner: Owner::current(), path, timeout, seen, membership })
    }

    /// Runs `action` on the current contents, with the file locked.
    fn transact<T>(&self, action: impl FnOnce(&mut Transaction<'_>) -> Result<T>) -> Result<T> {
        self.owner.check()?;
        let path = &self.path;
        let failed = |cause| io_failure(path, cause);
        let (seen, contents) = &mut *lock(&self.seen);
        let file = Locked::exclusive(path, false, Deadline::after(self.timeout)).map_err(failed)?;
        let header = read_header(&file, path)?;
        if header.id != seen.id {
            return Err(unusable(path, ErrorKind::PeerLost, "was replaced by another run's"));
        }
        if mem::replace(seen, header) != header {
            *contents = Contents::default();
        }
        let mut news = Vec::new();
        (&*file)
            .seek(SeekFrom::Start((Header::BYTES + contents.logged) as u64))
            .and_then(|_| (&*file).read_to_end(&mut news))
            .map_err(failed)?;
        contents.replay(&news).map_err(|_| damaged(path))?;
        let logged = contents.logged;
        let mut transaction = Transaction { path, file: &file, header, contents };
        let outcome = action(&mut transaction);
        if transaction.contents.logged > logged {
            transaction.compact();
        }
        outcome
    }

    fn leave(&self, membership: Locked) -> io::Result<()> {
        let _file = Locked::exclusive(&self.path, false, Deadline::after(self.timeout))?;
        drop(membership);
        let users = beside(&self.path, USERS);
        if Locked::try_exclusive(&users, false)?.is_some() {
            fs::remove_file(&users)?;
            fs::remove_file(&self.path)?;
        }
        Ok(())
    }
}

struct Transaction<'a> {
    path: &'a Path,
    file: &'a File,
    header: Header,
    contents: &'a mut Contents,
}

impl Transaction<'_> {
    fn get(&self, key: &str) -> Option<&[u8]> {
        self.contents.values.get(key).map(Vec::as_slice)
    }

    /// Sets or deletes one key.
    fn write(&mut self, key: &str, value: Option<&[u8]>) -> Result<()> {
        let record = log::record(key, value);
        if self.contents.live - self.contents.size_of(key) + record.len() > STORE_BYTES {
            return Err(limits::full(key));
        }
        // Cutting first removes what a killed writer left of its record.
        let end = (Header::BYTES + self.contents.logged) as u64;
        check_file_size(end + record.len() as u64)
            .and_then(|()| self.file.set_len(end))
            .and_then(|()| self.file.write_all_at(&record, end))
            .map_err(|cause| io_failure(self.path, cause))?;
        self.contents.replay(&record).map_err(|_| damaged(self.path))
    }

    fn compact(self) {
        let Contents { logged, live, .. } = *self.contents;
        // The write has happened, so a failure here must not be reported as the write's.
        if logged - live > live.max(SLACK)
            && let Err(cause) = self.rewrite()
        {
            dist_core::log::warn!("cannot compact the store file {}: {cause}", self.path.display());
        }
    }

    fn rewrite(&self) -> io::Result<()> {
        let header = Header { generation: self.header.generation.wrapping_add(1), ..self.header };
        let draft = beside(self.path, REWRITE);
        // A killed writer may have left one. Creating it anew never follows a planted link.
        _ = fs::remove_file(&draft);
        let mut file = private().create_new(true).open(&draft)?;
        file.write_all(&header.encode())?;
        file.write_all(&self.contents.live_records())?;
        drop(file);
        fs::rename(&draft, self.path)
    }
}

impl Store for FileStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        limits::check(key, &[value])?;
        self.transact(|store| store.write(key, Some(value)))
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        let deadline = Deadline::after(timeout);
        loop {
            if let Some(value) = self.try_get(key)? {
                return Ok(value);
            }
            if !deadline.pause() {
                return Err(never_set(key, timeout));
            }
        }
    }

    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        limits::check(key, &[])?;
        self.transact(|store| Ok(store.get(key).map(<[u8]>::to_vec)))
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        limits::check(key, &[])?;
        self.transact(|store| {
            let current = store.get(key).map_or(Some(0), parse_counter);
            let total = current.ok_or_else(|| not_a_counter(key))?.wrapping_add(delta);
            store.write(key, Some(total.to_string().as_bytes()))?;
            Ok(total)
        })
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Option<Vec<u8>>> {
        limits::check(key, &[expected, desired])?;
        self.transact(|store| {
            if store.get(key).unwrap_or_default() == expected {
                store.write(key, Some(desired))?;
            }
            Ok(store.get(key).map(<[u8]>::to_vec))
        })
    }

    fn delete(&self, key: &str) -> Result<bool> {
        limits::check(key, &[])?;
        self.transact(|store| match store.get(key) {
            Some(_) => store.write(key, None).map(|()| true),
            None => Ok(false),
        })
    }

    fn multi_get(&self, keys: &[String]) -> Result<Vec<Vec<u8>>> {
        keys.iter().try_for_each(|key| limits::check(key, &[]))?;
        self.transact(|store| {
            Ok(keys.iter().map(|key| store.get(key).unwrap_or_default().to_vec()).collect())
        })
    }

    fn multi_write(&self, changes: &[(String, Option<Vec<u8>>)]) -> Result<()> {
        limits::check_changes(changes)?;
        self.transact(|store| {
            changes.iter().try_for_each(|(key, value)| store.write(key, value.as_deref()))
        })
    }
}

impl fmt::Debug for FileStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileStore").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Drop for FileStore {
    fn drop(&mut self) {
        if let Some(membership) = self.membership.take()
            && !self.owner.is_inherited()
            && let Err(cause) = self.leave(membership)
        {
            tracing::debug!("cannot remove the store file {}: {cause}", self.path.display());
        }
    }
}

fn read_header(file: &File, path: &Path) -> Result<Header> {
    let mut bytes = Vec::new();
    let read = file.take(Header::BYTES as u64).read_to_end(&mut bytes);
    read.map_err(|cause| io_failure(path, cause))?;
    Header::decode(&bytes).map_err(|problem| unusable(path, ErrorKind::Config, &problem))
}

fn unusable(path: &Path, kind: ErrorKind, problem: &str) -> Error {
    Error::new(kind, format!("the store file {} {problem}", path.display()))
}

fn damaged(path: &Path) -> Error {
    unusable(path, ErrorKind::Protocol, "is damaged; remove it and start the job again")
}

fn io_failure(path: &Path, cause: io::Error) -> Error {
    Error::io(format_args!("use the store file {}", path.display()), cause)
}
