//! The store's calls, as reads and conditional writes.

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use dist_core::auth::Credentials;
use dist_core::{Error, ErrorKind, Result, Store};
use dist_env::Settings;
use dist_net::Deadline;
use dist_store::limits::KEY_BYTES;
use etcd_client::{Compare, CompareOp, KeyValue, TxnOp};

use crate::cipher::random;
use crate::cluster::Cluster;
use crate::driver::Driver;
use crate::options::Options;
use crate::route;
use crate::run::put;
use crate::session::Session;

/// The most bytes in a value. By default etcd takes requests of 1.5 MiB.
pub const VALUE_BYTES: usize = 1 << 20;
/// Keys in one request. By default etcd takes 128 operations, and a few are our own.
const KEYS_PER_BATCH: usize = 120;
/// Or a call that has lost often would starve beside those that have just begun.
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

/// A client of a job's keys in an etcd cluster.
///
/// Calls are linearizable and take effect once, whichever member is lost meanwhile. They block,
/// also inside an async runtime. A client that has had no answer for `keepalive` (at least 4 s), or
/// whose lease has lapsed, fails from then on with [`ErrorKind::PeerLost`].
///
/// A request that has no answer in 200 ms also goes to the next member. Names are HMACs, and values
/// are encrypted and bound to their key with ChaCha20-Poly1305, under keys that HKDF derives from
/// the token and a random salt.
pub struct EtcdStore {
    driver: Driver,
    local_ip: IpAddr,
}

/// What a call makes of a key, once it has seen its value.
enum Change {
    Keep,
    Set(Vec<u8>),
    Lease(Vec<u8>),
}

impl EtcdStore {
    /// Connects to the members in `etcd://HOST:PORT,...`, of which one must answer within `timeout`.
    ///
    /// It also reads the settings `keepalive` and `etcd.*`. If the job id is in use with another
    /// token, it fails with [`ErrorKind::Unauthorized`].
    pub fn connect(url: &str, credentials: &Credentials, settings: &Settings) -> Result<Self> {
        let driver = Driver::start(Cluster::new(Options::new(url, credentials, settings)?))?;
        let cluster = &driver.session.cluster;
        let local_ip = driver.block_on(async { Ok(route::local_ip(cluster).await) })?;
        Ok(Self { driver, local_ip })
    }

    /// This host's address on the route to etcd.
    ///
    /// It is loopback only if all members are on loopback as seen from here, both those in the URL
    /// and those that etcd lists.
    pub fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    fn session(&self) -> &Session {
        &self.driver.session
    }

    fn path(&self, key: &str) -> Result<String> {
        check_size("a key", key.len(), KEY_BYTES).map(|()| self.session().run.path(key))
    }

    fn open(&self, key: &str, path: &str, entry: Option<&KeyValue>) -> Result<Option<Vec<u8>>> {
        let changed = || {
            let message = format!("key {key:?} was changed in etcd by someone without the token");
            Error::new(ErrorKind::Unauthorized, message)
        };
        let open = |entry: &KeyValue| self.session().run.cipher.open(path, entry.value());
        entry.map(|entry| open(entry).ok_or_else(changed)).transpose()
    }

    fn put(&self, path: &str, value: &[u8], lease: i64) -> Result<TxnOp> {
        Ok(put(path, self.session().run.cipher.seal(path, value)?, lease))
    }

    /// Has `decide` look at the value, and makes its change if no other has come in between.
    fn update<T>(
        &self,
        key: &str,
        decide: impl Fn(Option<Vec<u8>>) -> Result<(Change, T)>,
    ) -> Result<T> {
        let (session, path) = (self.session(), self.path(key)?);
        let limit = session.cluster.options.timeout;
        let (deadline, mut has_lost) = (Deadline::after(limit), false);
        self.driver.block_on(async {
            loop {
                let entry = session.read_one(&path).await?;
                let (change, reply) = decide(self.open(key, &path, entry.as_ref())?)?;
                let change = match change {
                    Change::Keep => return Ok(reply),
                    Change::Set(value) => self.put(&path, &value, session.run.shared_lease)?,
                    Change::Lease(value) => self.put(&path, &value, session.run.own_lease)?,
                };
                let seen = entry.map_or(0, |entry| entry.mod_revision());
                let is_unchanged = Compare::mod_revision(&*path, CompareOp::Equal, seen);
                if session.write(vec![is_unchanged], vec![change]).await? {
                    return Ok(reply);
                }
                if deadline.is_over() {
                    let message = format!("others kept changing key {key:?} for {limit:?}");
                    return Err(Error::new(ErrorKind::Timeout, message));
                }
                // Most losers find nothing left to do. If the others all tried again at once, n
                // of them would make n² requests.
                if std::mem::replace(&mut has_lost, true) {
                    let share = f64::from(u8::from_be_bytes(random()?)) / 256.0;
                    tokio::time::sleep(deadline.spent().min(LONGEST_BACKOFF).mul_f64(share)).await;
                }
            }
        })
    }
}

fn check_size(what: impl fmt::Display, bytes: usize, limit: usize) -> Result<()> {
    if bytes <= limit {
        return Ok(());
    }
    let message = format!("{what} has {bytes} bytes, over the etcd store's limit of {limit}");
    Err(Error::new(ErrorKind::LimitExceeded, message))
}

fn check_value(key: &str, value: &[u8]) -> Result<()> {
    check_size(format_args!("the value for key {key:?}"), value.len(), VALUE_BYTES)
}

impl Store for EtcdStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.multi_write(&[(key.into(), Some(value.into()))])
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        let path = self.path(key)?;
        let entry = self.driver.block_on(self.session().wait(&path, Deadline::after(timeout)))?;
        self.open(key, &path, entry.as_ref())?.ok_or_else(|| {
            Error::new(ErrorKind::Timeout, format!("key {key:?} was not set within {timeout:?}"))
        })
    }

    fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.update(key, |value| Ok((Change::Keep, value)))
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.update(key, |value| {
            let parse = |text: Vec<u8>| String::from_utf8(text).ok()?.parse::<i64>().ok();
            let count = value.map_or(Some(0), parse).ok_or_else(|| {
                let message = format!("cannot add to key {key:?}, whose value is no number");
                Error::new(ErrorKind::InvalidArgument, message)
            })?;
            let total = count.wrapping_add(delta);
            Ok((Change::Set(total.to_string().into()), total))
        })
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Option<Vec<u8>>> {
        check_value(key, desired)?;
        self.update(key, |value| match value.as_deref().unwrap_or_default() == expected {
            true => Ok((Change::Set(desired.into()), Some(desired.into()))),
            false => Ok((Change::Keep, value)),
        })
    }

    fn delete(&self, key: &str) -> Result<bool> {
        let path = self.path(key)?;
        let exists = Compare::create_revision(&*path, CompareOp::Greater, 0);
        self.driver.block_on(self.session().write(vec![exists], vec![TxnOp::delete(path, None)]))
    }

    fn lease(&self, key: &str, value: &[u8]) -> Result<Option<Vec<u8>>> {
        check_value(key, value)?;
        self.update(key, |held| match held {
            None => Ok((Change::Lease(value.into()), None)),
            held => Ok((Change::Keep, held)),
        })
    }

    fn multi_get(&self, keys: &[String]) -> Result<Vec<Vec<u8>>> {
        let mut values = Vec::with_capacity(keys.len());
        for keys in keys.chunks(KEYS_PER_BATCH) {
            let paths = keys.iter().map(|key| self.path(key)).collect::<Result<Vec<_>>>()?;
            let entries = self.driver.block_on(self.session().read(&paths))?;
            for ((key, path), entry) in keys.iter().zip(&paths).zip(entries) {
                values.push(self.open(key, path, entry.as_ref())?.unwrap_or_default());
            }
        }
        Ok(values)
    }

    fn multi_write(&self, changes: &[(String, Option<Vec<u8>>)]) -> Result<()> {
        let check = |(key, value): &(String, Option<Vec<u8>>)| {
            check_value(key, value.as_deref().unwrap_or_default()).and(self.path(key))
        };
        let paths = changes.iter().map(check).collect::<Result<Vec<_>>>()?;
        let (session, mut rest) = (self.session(), paths.iter().zip(changes).peekable());
        while rest.peek().is_some() {
            let (mut batch, mut changed, mut bytes) = (Vec::new(), HashSet::new(), 0);
            // A transaction may change a key only once.
            while let Some((path, (_, value))) = rest.next_if(|&(path, (_, value))| {
                bytes += value.as_ref().map_or(0, Vec::len);
                batch.len() < KEYS_PER_BATCH && bytes <= VALUE_BYTES && changed.insert(path)
            }) {
                batch.push(match value {
                    Some(value) => self.put(path, value, session.run.shared_lease)?,
                    None => TxnOp::delete(&**path, None),
                });
            }
            self.driver.block_on(session.write(Vec::new(), batch))?;
        }
        Ok(())
    }
}

impl fmt::Debug for EtcdStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EtcdStore").field(&self.session().cluster.options.url()).finish()
    }
}
