//! Values as people type them.

use std::time::Duration;

use dist_core::Result;

use crate::config_error;

/// Far enough to mean "never", near enough to add to any clock.
const MAX_SECONDS: f64 = 3650.0 * 86_400.0;

/// Reads a duration such as `30` (seconds), `30s`, `250ms`, `5m`, `1.5h` or `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let bad = || config_error(format!("{text:?} is not a duration; write it as 30, 30s, 5m or 2h"));
    let lower = text.to_lowercase();
    let terms = terms(&lower).ok_or_else(bad)?;
    let mut seconds = 0.0;
    for &(number, unit) in &terms {
        let scale = match unit {
            "" if terms.len() == 1 => 1.0,
            "us" | "µs" | "usec" => 1e-6,
            "ms" | "msec" | "millisecond" | "milliseconds" => 1e-3,
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86_400.0,
            _ => return Err(bad()),
        };
        seconds += number * scale;
    }
    if seconds > MAX_SECONDS {
        return Err(config_error(format!("{text:?} is too long; the most is 3650d")));
    }
    Ok(Duration::from_secs_f64(seconds))
}

/// Reads a number of bytes such as `4096`, `64K`, `64M` or `1.5GiB`. Units are powers of 1024.
pub fn parse_size(text: &str) -> Result<u64> {
    let bad = || config_error(format!("{text:?} is not a size; write it as 4096, 64K or 64MiB"));
    let lower = text.to_lowercase();
    let [(number, unit)] = terms(&lower).ok_or_else(bad)?[..] else { return Err(bad()) };
    let power = match unit {
        "" | "b" | "byte" | "bytes" => 0,
        "k" | "kb" | "ki" | "kib" => 1,
        "m" | "mb" | "mi" | "mib" => 2,
        "g" | "gb" | "gi" | "gib" => 3,
        "t" | "tb" | "ti" | "tib" => 4,
        _ => return Err(bad()),
    };
    let bytes = number * (1u64 << (10 * power)) as f64;
    if power == 0 && bytes.fract() != 0.0 {
        return Err(bad());
    }
    if bytes > (1u64 << 52) as f64 {
        return Err(config_error(format!("{text:?} is too large; the most is 4096T")));
    }
    Ok(bytes.round() as u64)
}

/// Splits `1h 30m` into numbers and their units. Never returns an empty list.
fn terms(text: &str) -> Option<Vec<(f64, &str)>> {
    fn take<'a>(rest: &mut &'a str, wanted: fn(char) -> bool) -> &'a str {
        let (taken, after) = rest.split_at(rest.find(|c| !wanted(c)).unwrap_or(rest.len()));
        *rest = after.trim_start();
        taken
    }
    let mut rest = text.trim();
    let mut terms = Vec::new();
    while terms.is_empty() || !rest.is_empty() {
        let number = take(&mut rest, |c| c.is_ascii_digit() || c == '.' || c == '_');
        terms.push((number.replace('_', "").parse().ok()?, take(&mut rest, char::is_alphabetic)));
    }
    Some(terms)
}

pub(crate) fn parse_switch(text: &str) -> Result<bool> {
    match text.trim().to_lowercase().as_str() {
        "1" | "true" | "yes" | "y" | "on" => Ok(true),
        "0" | "false" | "no" | "n" | "off" => Ok(false),
        _ => Err(config_error(format!("{text:?} is not true or false; 1, yes, 0 and no work too"))),
    }
}

/// The candidate that `word` is most likely a misspelling of.
pub(crate) fn nearest<T: AsRef<str>>(
    word: &str,
    candidates: impl IntoIterator<Item = T>,
) -> Option<T> {
    let allowed = if word.len() <= 5 { 1 } else { 2 };
    candidates
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(word, candidate.as_ref()), candidate))
        .filter(|(distance, _)| *distance <= allowed)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

/// The name among `choices` that `text` spells, in any letter case.
pub(crate) fn parse_choice(text: &str, choices: &[&'static str]) -> Result<&'static str> {
    let word = text.trim().to_lowercase();
    choices.iter().copied().find(|choice| *choice == word).ok_or_else(|| {
        let hint = nearest(&word, choices).map(|near| format!("; did you mean {near}?"));
        let (choices, hint) = (choices.join(", "), hint.unwrap_or_default());
        config_error(format!("{text:?} is not one of {choices}{hint}"))
    })
}
