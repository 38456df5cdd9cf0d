//! Reads each source of settings into checked values that remember where they came from.

use std::collections::BTreeMap;
use std::path::Path;

use dist_core::{Error, Result};
use figment::providers::{Format, Toml};
use figment::value::{Dict, Value};
use serde::{Deserialize, Serialize};

use super::table::{Kind, SETTINGS};
use crate::values::nearest;
use crate::{Environment, config_error};

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) value: String,
    pub(super) origin: String,
}

pub(super) type Layer = BTreeMap<String, Entry>;

pub(super) fn defaults() -> Layer {
    let entry = |value: &str| Entry { value: value.into(), origin: "default".into() };
    SETTINGS.iter().filter_map(|&(key, _, value)| Some((key.into(), entry(value?)))).collect()
}

pub(super) fn variable_of(key: &str) -> String {
    format!("DIST_{}", key.replace('.', "_").to_uppercase())
}

/// Finds a setting, in any letter case and with `-` for `_`.
fn look_up(typed: &str, origin: &str) -> Result<(&'static str, Kind)> {
    let word = typed.trim().to_lowercase().replace('-', "_");
    if let Some(&(key, kind, _)) = SETTINGS.iter().find(|(key, ..)| *key == word) {
        return Ok((key, kind));
    }
    let keys = || SETTINGS.iter().map(|(key, ..)| *key);
    let last_part = word.rsplit('.').next().unwrap_or(&word).trim_start_matches("dist_");
    let hint = match (nearest(&word, keys()), nearest(last_part, keys())) {
        (Some(near), _) => format!("did you mean {near}?"),
        (_, Some(near)) if word.contains('.') => format!("did you mean {near}, above any [table]?"),
        (_, Some(near)) => format!("did you mean {near}?"),
        _ => format!("the settings are {}", keys().collect::<Vec<_>>().join(", ")),
    };
    Err(config_error(format!("{origin}: there is no setting {typed:?}; {hint}")))
}

/// Checks one value and adds it to `layer`. An empty one counts as not given.
pub(super) fn insert(layer: &mut Layer, key: &str, text: &str, origin: &str) -> Result<()> {
    let (key, kind) = look_up(key, origin)?;
    if !text.trim().is_empty() {
        let value = kind.normalise(text).map_err(|cause| {
            let named = origin == variable_of(key);
            config_error(if named {
                format!("{origin}={cause}")
            } else {
                format!("{origin}: {key} = {cause}")
            })
        })?;
        layer.insert(key.into(), Entry { value, origin: origin.into() });
    }
    Ok(())
}

/// Other programs use `DIST_*` names too, so only a near miss of one of ours is an error.
pub(super) fn from_variables(env: &Environment) -> Result<Layer> {
    let mut layer = Layer::new();
    let known = || SETTINGS.iter().map(|(key, ..)| variable_of(key));
    for ((key, ..), name) in SETTINGS.iter().zip(known()) {
        insert(&mut layer, key, env.get(&name).unwrap_or_default(), &name)?;
    }
    let stems = || known().chain([super::FILE_VARIABLE.into()]).map(|name| name[5..].to_owned());
    for name in env.names().filter(|name| env.get(name).is_some()) {
        let Some(stem) = name.strip_prefix("DIST_") else { continue };
        if let Some(near) = nearest(&stem.to_uppercase(), stems()).filter(|near| near != stem) {
            return Err(config_error(format!(
                "{name} is not a setting; did you mean DIST_{near}?"
            )));
        }
    }
    Ok(layer)
}

pub(super) fn from_file(path: &Path) -> Result<Layer> {
    let origin = path.display().to_string();
    let text = std::fs::read_to_string(path)
        .map_err(|cause| config_error(format!("cannot read the settings in {origin}: {cause}")))?;
    let table: Dict = Toml::from_str(&text)
        .map_err(|cause| syntax_error(&origin, &text, cause.span(), cause.message()))?;
    let mut layer = Layer::new();
    flatten(&mut layer, "", &table, &origin)?;
    Ok(layer)
}

/// The parser's own message quotes the line, which may hold the token.
fn syntax_error(
    origin: &str,
    text: &str,
    span: Option<std::ops::Range<usize>>,
    message: &str,
) -> Error {
    let before = text.bytes().take(span.map_or(0, |span| span.start));
    let line = 1 + before.filter(|&byte| byte == b'\n').count();
    config_error(
        format!(
            "{origin}, line {line} is not valid TOML; write each setting once, on its own line, as \
         key = \"value\" with plain spaces and straight quotes\n{}",
            message.trim().replace('\n', ", ")
        )
        .trim_end(),
    )
}

fn flatten(layer: &mut Layer, prefix: &str, table: &Dict, origin: &str) -> Result<()> {
    for (name, value) in table {
        let typed = format!("{prefix}{name}");
        if let Value::Dict(_, inner) = value {
            flatten(layer, &format!("{typed}."), inner, origin)?;
            continue;
        }
        let (key, kind) = look_up(&typed, origin)?;
        let text = match value {
            Value::String(_, text) => Some(text.clone()),
            // A token that looks like a number must not be respelt.
            _ if kind == Kind::Secret => None,
            Value::Bool(_, switch) => Some(switch.to_string()),
            Value::Num(_, number) => match number.to_i128() {
                Some(whole) => Some(whole.to_string()),
                None => number.to_f64().map(|real| real.to_string()),
            },
            _ => None,
        };
        let Some(text) = text else {
            return Err(config_error(format!("{origin}: {key} takes one value, in quotes")));
        };
        if layer.contains_key(key) {
            return Err(config_error(format!("{origin}: {key} is set twice; remove one")));
        }
        insert(layer, key, &text, origin)?;
    }
    Ok(())
}
