//! Meeting under an `mpirun` that started every rank on this node and gave no address.
//!
//! Rank 0 listens on a free loopback port, and passes that and a fresh token through a private
//! file that is named after the launcher.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use dist_core::auth::Token;
use dist_core::{Error, Result};
use dist_env::{Endpoint, Identity, StoreHost};
use dist_store::FileStore;

use super::{Meeting, Met};
use crate::config_error;

impl Meeting<'_> {
    pub(super) fn on_this_node(&mut self) -> Result<Met> {
        let job =
            self.me.job_id.clone().unwrap_or_else(|| format!("mpirun-{}", launcher_pid(self.me)));
        let name = format!("{}-{job}", dist_launch::host_name()).replace('/', "_");
        let file = FileStore::join(private_directory()?.join(name), self.settings.timeout())?;

        let mut at = Endpoint { host: "127.0.0.1".into(), port: 0 };
        let token = self.credentials.token.clone().map_or_else(Token::generate, Ok)?;
        self.credentials.token = Some(token.clone());
        let server = (self.me.rank == 0).then(|| self.host_store(&at)).transpose()?;
        let offer = (server.as_ref().map_or(0, |server| server.port), token.expose().to_owned());
        let (_, (port, token)) = self.roll_call(&file).run((), |all| Ok(vec![offer; all.len()]))?;
        drop(file);

        at.port = port;
        self.credentials.token = Some(Token::new(token));
        self.over_tcp(&at, StoreHost::Rank0)
    }
}

fn private_directory() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let path = std::env::temp_dir().join(format!("dist-{user}"));
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
    let found = made.and_then(|()| fs::symlink_metadata(&path));
    let found = found.map_err(|cause| Error::io(format!("create {}", path.display()), cause))?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
        return Err(config_error(format!(
            "{} is not private to this user; remove it, or set TMPDIR to another directory",
            path.display()
        )));
    }
    Ok(path)
}

/// Some launchers give no job id, but all ranks of a node descend from one proxy: the nearest
/// ancestor that is no rank itself, as a wrapper script would be.
fn launcher_pid(me: &Identity) -> u32 {
    let mark = format!("{}=", me.origin("local_rank").or(me.origin("rank")).unwrap_or_default());
    let parent_of_rank = |pid: &u32| {
        let variables = fs::read(format!("/proc/{pid}/environ")).ok()?;
        variables.split(|&byte| byte == 0).find(|entry| entry.starts_with(mark.as_bytes()))?;
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    let parent = std::os::unix::process::parent_id();
    std::iter::successors(Some(parent), parent_of_rank).last().unwrap_or(parent)
}
