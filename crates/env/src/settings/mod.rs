//! Settings: defaults, then `dist.toml`, then `DIST_*` variables, then code.

mod layers;
mod table;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use dist_core::auth::Token;
use dist_core::{PortRange, Result};
use figment::Figment;
use figment::providers::Serialized;

use self::layers::Layer;
use self::table::{Kind, SETTINGS};
use crate::{Environment, config_error};

const FILE_VARIABLE: &str = "DIST_CONFIG";

/// A checked set of settings. Each value is kept in one spelling: durations in seconds, sizes in
/// bytes, switches as `true` or `false`, and names in lower case.
#[derive(Clone, PartialEq, Eq)]
pub struct Settings(Layer);

/// One setting, for showing to people.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting<'a> {
    /// The key, as in `dist.toml`.
    pub key: &'static str,
    /// The value, if there is one. A secret's reads `(hidden)`.
    pub value: Option<&'a str>,
    /// `default`, the file's path, the variable's name, or `code`.
    pub origin: &'a str,
}

impl Default for Settings {
    fn default() -> Self {
        Self(layers::defaults())
    }
}

impl Settings {
    /// Reads the file that `DIST_CONFIG` names, or else `dist.toml` in the working directory if
    /// there is one, and then the `DIST_*` variables of `env`.
    pub fn load(env: &Environment) -> Result<Self> {
        let file = match env.get(FILE_VARIABLE) {
            Some(path) => Some(Path::new(path)),
            None => Some(Path::new("dist.toml")).filter(|path| path.exists()),
        };
        Figment::from(Serialized::defaults(layers::defaults()))
            .merge(Serialized::defaults(
                file.map(layers::from_file).transpose()?.unwrap_or_default(),
            ))
            .merge(Serialized::defaults(layers::from_variables(env)?))
            .extract()
            .map(Self)
            .map_err(|cause| config_error(format!("cannot merge the settings: {cause}")))
    }

    /// Overrides a setting, with a value spelt in any way that the file accepts.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        layers::insert(&mut self.0, key, value, "code")
    }

    /// The value of `key`, if it has one. The token and etcd's password are never given here.
    pub fn get(&self, key: &str) -> Option<&str> {
        let shown = SETTINGS.iter().any(|&(known, kind, _)| known == key && kind != Kind::Secret);
        self.0.get(key).filter(|_| shown).map(|entry| entry.value.as_str())
    }

    /// Whether the switch `key` is on.
    pub fn is_on(&self, key: &str) -> bool {
        self.get(key) == Some("true")
    }

    /// The value of the duration `key`, if it has one.
    pub fn duration(&self, key: &str) -> Option<Duration> {
        Duration::try_from_secs_f64(self.get(key)?.parse().ok()?).ok()
    }

    /// How long the rendezvous, or any one call, may wait.
    pub fn timeout(&self) -> Duration {
        self.duration("timeout").expect("the timeout has a default")
    }

    /// The ports on which to listen, where any would do.
    pub fn port_range(&self) -> Option<PortRange> {
        self.get("port_range")?.parse().ok()
    }

    /// Makes a `log` that was set the level of what this process prints with no subscriber.
    pub fn apply_log_level(&self) {
        let given = self.0.get("log").filter(|entry| entry.origin != "default");
        if let Some(level) = given.and_then(|entry| entry.value.parse().ok()) {
            dist_core::log::set_level(level);
        }
    }

    /// The `token` setting. [`Secret`](crate::Secret) also covers a job that has none.
    pub fn token(&self) -> Option<Token> {
        self.0.get("token").map(|entry| Token::new(&entry.value))
    }

    /// The `etcd.password` setting.
    pub fn etcd_password(&self) -> Option<&str> {
        self.0.get("etcd.password").map(|entry| entry.value.as_str())
    }

    /// Every value but the secrets, as backends receive them.
    pub fn params(&self) -> BTreeMap<String, String> {
        self.0.keys().filter_map(|key| Some((key.clone(), self.get(key)?.to_owned()))).collect()
    }

    /// Every setting, whether or not it has a value.
    pub fn iter(&self) -> impl Iterator<Item = Setting<'_>> {
        SETTINGS.iter().map(|&(key, ..)| {
            let entry = self.0.get(key);
            Setting {
                key,
                value: entry.map(|_| self.get(key).unwrap_or("(hidden)")),
                origin: entry.map_or("default", |entry| &entry.origin),
            }
        })
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let given = self.iter().filter_map(|setting| Some((setting.key, setting.value?)));
        f.debug_map().entries(given).finish()
    }
}
