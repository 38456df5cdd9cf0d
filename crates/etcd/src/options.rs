//! The settings that concern etcd, checked.

use std::time::Duration;

use dist_core::auth::Credentials;
use dist_core::{Error, ErrorKind, Result};
use dist_env::{Endpoint, Rendezvous, Settings};
use dist_net::Keepalive;
use etcd_client::{Certificate, ConnectOptions, Identity, TlsOptions};

/// An election takes up to 2 s with etcd's defaults, and a split vote takes another.
const LEAST_PATIENCE: Duration = Duration::from_secs(4);
/// etcd hangs up on a client that pings more often than every 5 s.
const PING: Duration = Duration::from_secs(10);

/// It has no `Debug`, which would show the password.
pub(crate) struct Options {
    pub(crate) members: Vec<Endpoint>,
    pub(crate) credentials: Credentials,
    /// How long etcd gets to come up.
    pub(crate) timeout: Duration,
    /// How long it may then stay silent.
    pub(crate) patience: Duration,
    /// The seconds for which a lease lasts.
    pub(crate) ttl: u32,
    tls: Option<TlsOptions>,
    login: Option<(String, String)>,
}

impl Options {
    pub(crate) fn new(url: &str, credentials: &Credentials, settings: &Settings) -> Result<Self> {
        let members = Rendezvous::etcd_members(url)?;
        let read = |key: &str| {
            let unreadable = |path, cause| refuse(format!("cannot read {key} ({path}): {cause}"));
            let read = |path| std::fs::read(path).map_err(|cause| unreadable(path, cause));
            settings.get(key).map(read).transpose()
        };
        let identity = both(read("etcd.cert")?, read("etcd.key")?, "etcd.cert and etcd.key")?;
        let (user, password) = (settings.get("etcd.user"), settings.etcd_password());
        let login = both(user, password, "etcd.user and etcd.password")?;
        let trust = |pem| TlsOptions::new().ca_certificate(Certificate::from_pem(pem));
        let tls = match (read("etcd.ca_cert")?.map(trust), identity) {
            (Some(tls), Some((cert, key))) => Some(tls.identity(Identity::from_pem(cert, key))),
            (tls, None) => tls,
            (None, Some(_)) => {
                return Err(refuse(
                    "etcd.cert needs etcd.ca_cert, the authority that signed etcd's",
                ));
            }
        };
        if let Some(remote) = members.iter().find(|it| !dist_net::means_loopback(&it.host)) {
            if login.is_some() && tls.is_none() && credentials.encrypt {
                return Err(refuse(format!(
                    "etcd.password would go to {remote} unencrypted; set etcd.ca_cert for TLS, or \
                     DIST_ENCRYPT=false on a trusted network"
                )));
            }
            if credentials.token.is_none() && !credentials.insecure {
                return Err(refuse(format!(
                    "cannot use the etcd at {remote} with no token, since whoever reads it could \
                     join; give the credentials a token, or set their `insecure`"
                )));
            }
        }
        let keepalive = settings.duration("keepalive").map_or(Keepalive::DEFAULT, Keepalive::new);
        Ok(Self {
            members,
            credentials: credentials.clone(),
            timeout: settings.timeout(),
            patience: keepalive.within().max(LEAST_PATIENCE),
            // The rest is for etcd to notice. By default it grants no less than 2 s.
            ttl: (keepalive.within().as_secs() as u32 * 5 / 6).max(2),
            tls,
            login: login.map(|(user, password)| (user.into(), password.into())),
        })
    }

    pub(crate) fn url(&self) -> String {
        format!("etcd://{}", Vec::from_iter(self.members.iter().map(Endpoint::to_string)).join(","))
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub(crate) fn for_member(&self, member: &Endpoint) -> ConnectOptions {
        // Pings and the limit on connecting replace a connection that a cut has left backing off.
        let mut options = ConnectOptions::new()
            .with_connect_timeout(LEAST_PATIENCE)
            .with_keep_alive(PING, PING)
            .with_keep_alive_while_idle(false)
            .with_require_leader(true)
            .with_auto_token_refresh(true);
        if let Some(tls) = &self.tls {
            options = options.with_tls(tls.clone().domain_name(&member.host));
        }
        if let Some((user, password)) = &self.login {
            options = options.with_user(user, password);
        }
        options
    }
}

fn both<T>(first: Option<T>, second: Option<T>, names: &str) -> Result<Option<(T, T)>> {
    if first.is_some() != second.is_some() {
        return Err(refuse(format!("only one of {names} is set; set both, or neither")));
    }
    Ok(first.zip(second))
}

fn refuse(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}
