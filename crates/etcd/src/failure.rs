//! What an error of the etcd client means for the request that met it.

use std::error::Error as _;
use std::iter::successors;

use dist_core::{Error, ErrorKind};
use tonic::{Code, ConnectError, Status};

pub(crate) enum Failure {
    /// Asking again will not help. The kind is `PeerLost` for a lease that has lapsed.
    Final(Error),
    /// The member is down, out of reach, busy or without a leader.
    Passing(String),
    /// The port is open, but no conversation came about.
    HungUp(String),
}

impl From<etcd_client::Error> for Failure {
    fn from(error: etcd_client::Error) -> Self {
        match error {
            etcd_client::Error::GRpcStatus(status) => match status.source() {
                Some(cause) => of_transport(cause),
                None => of_answer(&status),
            },
            // Connections open on first use, so this one arose while TLS was set up.
            etcd_client::Error::TransportError(cause) => {
                let message = format!(
                    "cannot set up TLS for etcd: {}; etcd.ca_cert, etcd.cert and etcd.key must be \
                     PEM files, and the key the certificate's",
                    root_cause(&cause)
                );
                Self::Final(Error::new(ErrorKind::Config, message))
            }
            other => Self::Passing(other.to_string()),
        }
    }
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    successors(Some(error), |it| (*it).source()).last().unwrap_or(error).to_string()
}

fn of_transport(error: &(dyn std::error::Error + 'static)) -> Failure {
    // hyper's own error for a connection that did not open is private, and known by its words.
    let is_unopened = |cause: &(dyn std::error::Error + 'static)| {
        let words = cause.to_string();
        let is_of_tcp = ["tcp ", "dns "].iter().any(|start| words.starts_with(start));
        cause.is::<ConnectError>() && (is_of_tcp || words.contains("deadline"))
    };
    match successors(Some(error), |it| (*it).source()).any(is_unopened) {
        true => Failure::Passing(root_cause(error)),
        false => Failure::HungUp(root_cause(error)),
    }
}

/// Whether logging in again will help: a signed token goes stale when any user or role changes.
pub(crate) fn is_stale_login(error: &etcd_client::Error) -> bool {
    says(error, "revision of auth store is old")
}

pub(crate) fn says(error: &etcd_client::Error, words: &str) -> bool {
    matches!(error, etcd_client::Error::GRpcStatus(status) if status.message().contains(words))
}

fn of_answer(status: &Status) -> Failure {
    let said = status.message();
    let (kind, advice) = match status.code() {
        Code::NotFound => (ErrorKind::PeerLost, "the lease has lapsed"),
        Code::PermissionDenied => {
            (ErrorKind::Unauthorized, "give this user readwrite on the prefix dist/")
        }
        Code::FailedPrecondition if said.contains("authentication") => {
            (ErrorKind::Config, "unset etcd.user and etcd.password")
        }
        Code::InvalidArgument if said.contains("user") => {
            (ErrorKind::Unauthorized, "check etcd.user and etcd.password")
        }
        Code::ResourceExhausted if said.contains("space") => {
            (ErrorKind::LimitExceeded, "compact and defragment etcd, and disarm its alarm")
        }
        Code::InvalidArgument | Code::ResourceExhausted
            if said.contains("large") || said.contains("operations") =>
        {
            let advice =
                "etcd's --max-request-bytes and --max-txn-ops must be their defaults or more";
            (ErrorKind::LimitExceeded, advice)
        }
        Code::Unimplemented => {
            (ErrorKind::Protocol, "is this the client port of etcd 3.4 or later?")
        }
        _ => return Failure::Passing(said.into()),
    };
    Failure::Final(Error::new(kind, format!("etcd refused a request ({said}); {advice}")))
}
