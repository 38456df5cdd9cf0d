//! The store against real etcd members.

/// Leaves a test that has no etcd to start.
macro_rules! needs_etcd {
    () => {
        if !crate::cluster::is_installed() {
            dist_test::skip!("{}", crate::cluster::NEEDS);
        }
    };
}

mod access;
mod calls;
mod cluster;
#[path = "../../../store/tests/store/contract.rs"]
mod contract;
mod failover;
mod init;
mod leases;
mod retries;
#[allow(dead_code)]
#[path = "../../../store/tests/store/system.rs"]
mod system;

use std::time::Duration;

use dist_core::auth::{Credentials, Token};
use dist_core::{ErrorKind, Result};
use dist_env::Settings;
use dist_etcd::EtcdStore;
use dist_net::Deadline;

const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(30);
/// The shortest that there is.
const BRIEF: [(&str, &str); 1] = [("keepalive", "2")];

fn connect_as(url: &str, job: &str, token: &str, given: &[(&str, &str)]) -> Result<EtcdStore> {
    let mut settings = Settings::default();
    settings.set("timeout", "60")?;
    given.iter().try_for_each(|(key, value)| settings.set(key, value))?;
    EtcdStore::connect(url, &Credentials::new(job, Some(Token::new(token))), &settings)
}

fn connect(url: &str, settings: &[(&str, &str)]) -> Result<EtcdStore> {
    connect_as(url, "job", "the token", settings)
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Deadline::after(LONG);
    while !condition() {
        assert!(deadline.pause(), "the condition never came to hold");
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.message().contains(words), "{error:?}");
}
