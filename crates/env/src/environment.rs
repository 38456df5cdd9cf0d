use std::collections::BTreeMap;
use std::fmt;

use dist_core::Result;

use crate::config_error;

/// A snapshot of environment variables. Its `Debug` shows names only, since values hold secrets.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Environment(BTreeMap<String, String>);

impl Environment {
    /// This process's variables.
    pub fn current() -> Self {
        std::env::vars_os()
            .map(|(name, value)| (name.display().to_string(), value.display().to_string()))
            .collect()
    }

    /// The value of `name` without the spaces around it, unless it is unset or empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.raw(name).map(str::trim).filter(|value| !value.is_empty())
    }

    /// A copy that lacks the variables in `names`.
    #[must_use]
    pub fn without(&self, names: &[&str]) -> Self {
        self.0.iter().filter(|(name, _)| !names.contains(&name.as_str())).collect()
    }

    pub(crate) fn raw(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The whole number in `name`, if it is set.
    ///
    /// An empty value is an error: `RANK=$TYPO` must not pass for a process that runs alone.
    pub fn number(&self, name: &str) -> Result<Option<usize>> {
        let parse = |value: &str| {
            value.trim().parse().map_err(|_| {
                config_error(format!(
                    "{name}={value:?} is not a number; set it to a whole number, 0 or more"
                ))
            })
        };
        self.raw(name).map(parse).transpose()
    }
}

/// Later values replace earlier ones.
impl<K: Into<String>, V: Into<String>> Extend<(K, V)> for Environment {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, variables: I) {
        self.0.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(variables: I) -> Self {
        let mut this = Self::default();
        this.extend(variables);
        this
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.names()).finish()
    }
}
