//! How to reach the ranks of a job.

use std::net::SocketAddr;

use dist_core::auth::{Credentials, Token, digest};
use dist_core::{Error, ErrorKind, Process, Result, Store};
use dist_net::{Keepalive, Options};
use serde::{Deserialize, Serialize};

/// Where one rank's monitor listens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) process: Process,
    pub(crate) address: SocketAddr,
}

/// A way into a running job: some of its ranks, and the key that they all accept.
#[derive(Clone, Serialize, Deserialize)]
pub struct Contact {
    /// Of the job's rendezvous.
    pub(crate) session: String,
    /// Made from the job's token. It admits to the monitors of this session, and to nothing else.
    pub(crate) key: Option<String>,
    pub(crate) encrypt: bool,
    /// First that of the rank which gave it.
    pub(crate) cards: Vec<Card>,
    /// Whether that rank has a `flight_dir`.
    pub(crate) saves: bool,
    /// Anyone may have written it, and may relay the handshake unless that is bound to TLS.
    #[serde(skip)]
    pub(crate) is_from_store: bool,
}

impl std::fmt::Debug for Contact {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Contact").field("session", &self.session).finish_non_exhaustive()
    }
}

/// In a job's TCP store, a contact with no key. Where jobs share a store, the first has `None`.
pub(crate) fn store_key(job_id: Option<&str>) -> String {
    job_id.map_or("dist/status".into(), |job| format!("dist/{job}/status"))
}

pub(crate) fn key_for(credentials: &Credentials, session: &str) -> Option<String> {
    let text = format!("status {session} {}", credentials.token.as_ref()?.expose());
    Some(format!("{:032x}", u128::from_le_bytes(digest(text))))
}

impl Contact {
    /// That of the job with this id, or else the first, on a `store` that `credentials` have opened.
    pub fn from_store(
        store: &dyn Store,
        credentials: &Credentials,
        job_id: Option<&str>,
    ) -> Result<Self> {
        let stored = store.try_get(&store_key(job_id))?.ok_or_else(|| {
            let message =
                "no job has formed its world on this store; if several share it, give the job's id";
            Error::new(ErrorKind::Unavailable, message)
        })?;
        let contact: Self = serde_json::from_slice(&stored).map_err(|cause| {
            Error::new(
                ErrorKind::Protocol,
                format!("the job runs another version of dist ({cause})"),
            )
        })?;
        Ok(Self { key: key_for(credentials, &contact.session), is_from_store: true, ..contact })
    }

    /// One for each job among `contacts`, with the ranks that they all know.
    pub fn by_job(contacts: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut jobs: Vec<Self> = Vec::new();
        for contact in contacts {
            match jobs.iter_mut().find(|job| job.session == contact.session) {
                Some(job) => job.cards.extend(contact.cards),
                None => jobs.push(contact),
            }
        }
        jobs
    }

    /// The purpose names the rank, since the port of one that has ended may be another's now.
    pub(crate) fn options(&self, rank: usize) -> Options {
        let mut credentials = Credentials::new("", self.key.clone().map(Token::new));
        credentials.encrypt = self.encrypt || self.is_from_store;
        credentials.distrusts_loopback = self.is_from_store;
        Options::new(
            credentials,
            format!("status of rank {rank} in {:.12}", self.session),
            Keepalive::DEFAULT,
        )
    }
}
