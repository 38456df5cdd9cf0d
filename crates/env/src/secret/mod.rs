//! What a job's connections prove when no launcher has made a token.

mod file;

use std::path::{Path, PathBuf};

use dist_core::auth::{Credentials, Token};
use dist_core::{Result, limits, log};

use self::file::Failure;
use crate::{Environment, Settings, config_error};

/// A job's secret: the `token` setting, or else the user's own, or none if `insecure` is set.
///
/// ```no_run
/// use dist_env::{Environment, Secret, Settings};
///
/// let env = Environment::current();
/// let secret = Secret::load(&env, &Settings::load(&env)?)?;
/// let credentials = secret.credentials("job-7");
/// # Ok::<(), dist_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Secret {
    token: Option<Token>,
    file: Option<PathBuf>,
    insecure: bool,
    encrypt: bool,
    /// Why the user has no secret that other hosts could share.
    missing: Option<String>,
}

impl Secret {
    /// Finds the secret, and makes the user's on first use.
    ///
    /// A user who has nowhere to keep one gets one in this host's temporary directory, which
    /// [`check`](Self::check) accepts on loopback only. A file that is there but unfit is an error.
    pub fn load(env: &Environment, settings: &Settings) -> Result<Self> {
        let token = settings.token();
        let insecure = token.is_none() && settings.is_on("insecure");
        let encrypt = settings.is_on("encrypt");
        let mut this = Self { token, file: None, insecure, encrypt, missing: None };
        if this.token.is_some() || insecure {
            return Ok(this);
        }
        this.missing = match Self::path(env, settings) {
            Some(path) => this.read(path)?,
            None => Some("neither XDG_CONFIG_HOME nor HOME is set".into()),
        };
        if this.missing.is_some() {
            let user = rustix::process::geteuid().as_raw();
            this.read(std::env::temp_dir().join(format!("dist-secret-{user}")))?;
        }
        Ok(this)
    }

    /// Takes the secret in `path`, or returns why none can be kept there.
    fn read(&mut self, path: PathBuf) -> Result<Option<String>> {
        match file::read_or_create(&path) {
            Ok(token) => {
                (self.token, self.file) = (Some(token), Some(path));
                Ok(None)
            }
            Err(Failure::NoPlace(why)) => {
                Ok(Some(format!("{}: {}", path.display(), limits::describe(&why))))
            }
            Err(Failure::Unfit(why)) => Err(config_error(format!(
                "the secret file {} {why}, or set DIST_TOKEN to the same secret on every node",
                path.display()
            ))),
        }
    }

    /// Where the user's secret is kept: `secret_file`, or `dist/secret` in their configuration
    /// directory. If `env` names no such directory, this process's own variables do.
    pub fn path(env: &Environment, settings: &Settings) -> Option<PathBuf> {
        if let Some(path) = settings.get("secret_file") {
            return std::path::absolute(path).ok();
        }
        // A snapshot respells a path that is not UTF-8.
        let given = |name: &str| Some(env.get(name).filter(|it| !it.contains('\u{fffd}'))?.into());
        let own = |name: &str| std::env::var_os(name).map(PathBuf::from);
        let directory = configuration_directory(given).or_else(|| configuration_directory(own))?;
        Some(directory.join("dist/secret"))
    }

    /// The file that the secret was read from, unless it is a setting or there is none.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Call this before listening: it fails if the secret will not do beyond loopback.
    pub fn check(&self, loopback_only: bool) -> Result<()> {
        match &self.missing {
            Some(why) if !loopback_only => Err(config_error(format!(
                "this job listens beyond loopback, but has no token and nowhere to keep a secret \
                 ({why}); set DIST_TOKEN to the same secret on every node\n  \
                 DIST_INSECURE=1 runs it open to whoever reaches it"
            ))),
            _ => Ok(()),
        }
    }

    /// Whether there is a token that other hosts can have too.
    pub fn guards_network(&self) -> bool {
        self.token.is_some() && self.missing.is_none()
    }

    /// Warns if a job on loopback goes without a secret that it did not waive. One process calls it.
    pub fn warn_if_absent(&self) {
        if let (Some(why), None) = (&self.missing, &self.token) {
            log::warn!(
                "this job has no token and nowhere to keep a secret ({why}), so every user of this \
                 host can join it; set DIST_TOKEN"
            );
        }
    }

    /// What a process of the job `job_id` proves.
    pub fn credentials(&self, job_id: impl Into<String>) -> Credentials {
        let mut credentials = Credentials::new(job_id, self.token.clone());
        (credentials.insecure, credentials.encrypt) = (self.insecure, self.encrypt);
        credentials
    }
}

/// As the XDG Base Directory Specification has it, a relative path counts as not set.
fn configuration_directory(variable: impl Fn(&str) -> Option<PathBuf>) -> Option<PathBuf> {
    let absolute = |name| variable(name).filter(|path| path.is_absolute());
    absolute("XDG_CONFIG_HOME").or_else(|| Some(absolute("HOME")?.join(".config")))
}
