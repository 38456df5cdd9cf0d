//! Meeting with the help of MPI: rank 0 listens on a free port, and broadcasts that, its
//! addresses and a fresh token. The ranks then go on over TCP, with any backend.

use std::sync::Arc;
use std::time::Duration;

use dist_core::auth::Token;
use dist_core::{Error, ErrorKind, Result};
use dist_env::{Endpoint, Environment, Identity, Launcher, Settings, StoreHost};
use dist_store::TcpStore;
use serde::{Deserialize, Serialize};

use super::hosted::{HostedStore, StoreHandle};
use super::{Meeting, Met, address};
use crate::config_error;
use crate::registry::Choice;

const LOOPBACK: &str = "127.0.0.1";
const MOST_ADDRESSES: usize = 32;
/// How long each address gets: briefly, since a firewall may swallow some, and then at length.
const PATIENCE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(20)];

#[derive(Serialize, Deserialize)]
struct StoreAddress {
    hosts: Vec<String>,
    port: u16,
    token: String,
}

#[cfg(feature = "mpi")]
mod mpi {
    use super::{Result, Settings};

    pub(super) fn identify(settings: &Settings) -> Result<(usize, usize)> {
        dist_mpi::identify(settings.timeout())
    }

    pub(super) fn broadcast(settings: &Settings, message: &[u8]) -> Result<Vec<u8>> {
        dist_mpi::broadcast(message, settings.timeout())
    }
}

#[cfg(all(feature = "plugin", not(feature = "mpi")))]
mod mpi {
    use dist_plugin::{Bootstrap, Plugin};

    use super::{Result, Settings, without_mpi};
    use crate::plugins::{load, locate};
    use crate::registry::Memory;

    fn plugin(settings: &Settings) -> Result<Plugin> {
        let file = locate("mpi", settings).map_err(|absent| without_mpi(absent.message()))?;
        load(Memory::Any, &file, settings)
    }

    pub(super) fn identify(settings: &Settings) -> Result<(usize, usize)> {
        plugin(settings)?.identify(settings.timeout())
    }

    pub(super) fn broadcast(settings: &Settings, message: &[u8]) -> Result<Vec<u8>> {
        plugin(settings)?.broadcast(message, settings.timeout())
    }
}

#[cfg(not(any(feature = "mpi", feature = "plugin")))]
mod mpi {
    use super::{Result, Settings, without_mpi};

    pub(super) fn identify(_: &Settings) -> Result<(usize, usize)> {
        Err(without_mpi("loading one takes the cargo feature `plugin`"))
    }

    pub(super) fn broadcast(settings: &Settings, _: &[u8]) -> Result<Vec<u8>> {
        identify(settings).map(|_| Vec::new())
    }
}

#[cfg(not(feature = "mpi"))]
fn without_mpi(no_plugin: &str) -> Error {
    config_error(format!(
        "this job has no address to meet at; export MASTER_ADDR as rank 0's host, or meet over \
         MPI, with the cargo feature `mpi` or the mpi plugin\n  {no_plugin}"
    ))
}

/// With `launcher = mpi` and none of `mpirun`'s variables: who `srun`, or else MPI, says we are.
pub(crate) fn identity_from_mpi(
    env: &Environment,
    settings: &Settings,
) -> Result<Option<Identity>> {
    if !launcher_is_mpi(settings) {
        return Ok(None);
    }
    let mut any_launcher = settings.clone();
    any_launcher.set("launcher", "auto")?;
    if let Ok(me @ Identity { launcher: Some(_), .. }) = Identity::detect(env, &any_launcher) {
        return Ok(Some(me));
    }
    match mpi::identify(settings)? {
        // That is also what MPI says to each process of a launcher that it cannot talk to.
        (_, 1) => Ok(None),
        (rank, size) => Identity::resolve(env, settings, Some(rank), Some(size)).map(Some),
    }
}

/// Whether a job that has been given no address has said that MPI works in it.
///
/// That is never guessed: where it does not work, `MPI_Init` ends the process.
pub(super) fn is_asked_for(env: &Environment, settings: &Settings, me: &Identity) -> bool {
    let has_address = env.get("MASTER_ADDR").is_some()
        || settings.get("init_method").is_some_and(|url| !url.eq_ignore_ascii_case("env://"));
    let backend = Choice::parse(settings.get("backend").unwrap_or_default());
    let mpi_backend = backend.is_ok_and(|choice| choice.host == "mpi")
        && me.launcher.is_some_and(|it| it != Launcher::Torchrun);
    me.world_size > 1 && !has_address && (mpi_backend || launcher_is_mpi(settings))
}

fn launcher_is_mpi(settings: &Settings) -> bool {
    settings.get("launcher") == Some("mpi") && crate::find_backend("mpi", settings).is_ok()
}

impl Meeting<'_> {
    pub(super) fn over_mpi(&mut self) -> Result<Met> {
        let (ours, mpis) = ((self.me.rank, self.me.world_size), mpi::identify(self.settings)?);
        if ours != mpis {
            return Err(config_error(format!(
                "this process is rank {} of {} to its launcher, but rank {} of {} to MPI; use the \
                 mpirun of the MPI that dist was built with, or give srun its --mpi option",
                ours.0, ours.1, mpis.0, mpis.1
            )));
        }
        // If rank 0 cannot listen, the others get its reason instead.
        let (server, offer) = match (self.me.rank == 0).then(|| self.host_on_free_port()) {
            Some(Ok((server, address))) => (Some(server), Some(Ok(address))),
            other => (None, other.and_then(Result::err).map(Err)),
        };
        let garbled = |cause: String| {
            Error::new(ErrorKind::Protocol, format!("bad store address from rank 0: {cause}"))
        };
        let offer = dist_core::codec::encode(&offer).map_err(|cause| garbled(cause.to_string()))?;
        let offer = mpi::broadcast(self.settings, &offer)?;
        let StoreAddress { hosts, port, token } = dist_core::codec::decode::<Result<_>>(&offer)
            .map_err(|cause| garbled(cause.to_string()))??;
        self.credentials.token = Some(Token::new(token));
        let at = self.find_rank_0(hosts, port)?;
        let client = TcpStore::connect(&at.host, port, &self.client_options())?;
        self.meet_on(Arc::new(StoreHandle { client, server }), &at, StoreHost::Rank0)
    }

    fn host_on_free_port(&mut self) -> Result<(Arc<HostedStore>, StoreAddress)> {
        // Loopback comes first, so that only ranks on other hosts vouch for an outward address.
        let mut hosts = vec![LOOPBACK.to_owned()];
        if self.me.nnodes != Some(1) {
            let outward = self.chosen_address.map_or_else(address::outward, |it| Ok(vec![it]))?;
            hosts.extend(outward.iter().take(MOST_ADDRESSES).map(ToString::to_string));
        }
        // MPI sends it in the clear, so it is never the user's own, which outlives the job.
        let token = Token::generate()?;
        self.credentials.token = Some(token.clone());
        let server =
            self.host_store(&Endpoint { host: hosts[hosts.len() - 1].clone(), port: 0 })?;
        let address = StoreAddress { hosts, port: server.port, token: token.expose().to_owned() };
        Ok((server, address))
    }

    /// The first of `hosts` at which a store proves the job's token.
    fn find_rank_0(&self, hosts: Vec<String>, port: u16) -> Result<Endpoint> {
        let (mut options, mut reasons) = (self.client_options(), String::new());
        for patience in PATIENCE {
            options.timeout = patience.min(self.settings.timeout());
            reasons.clear();
            for host in &hosts {
                match TcpStore::connect_within(host, port, &options, Duration::ZERO) {
                    Ok(_) => return Ok(Endpoint { host: host.clone(), port }),
                    Err(reason) => reasons += &format!("\n  {reason}"),
                }
            }
        }
        let message = format!(
            "rank {} on {} cannot reach rank 0 over TCP at any of its addresses{reasons}",
            self.me.rank, self.host
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }
}
