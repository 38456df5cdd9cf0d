//! Slurm's compressed lists of host names.

use dist_core::{Error, ErrorKind, Result};

use crate::config_error;

/// The most hosts that a list may expand to.
pub const MAX_HOSTS: usize = 1 << 17;

/// The longest name that DNS allows. With [`MAX_HOSTS`] it bounds an expansion's memory.
const MAX_NAME: usize = 253;

/// Expands a Slurm host list such as `login,gpu-[08-11]`, keeping its order and zero padding.
///
/// A list of more than [`MAX_HOSTS`] hosts is refused before anything is expanded.
pub fn expand_hostlist(list: &str) -> Result<Vec<String>> {
    let shown: String = list.chars().take(200).collect();
    let patterns =
        parse(list).map_err(|why| config_error(format!("{shown:?} is no host list: {why}")))?;
    let past_limit = |what: String| {
        Err(Error::new(ErrorKind::LimitExceeded, format!("the host list {shown:?} has {what}")))
    };
    if patterns.iter().map(Pattern::count).fold(0, u64::saturating_add) > MAX_HOSTS as u64 {
        return past_limit(format!("more than {MAX_HOSTS} hosts"));
    }
    if patterns.iter().any(|pattern| pattern.longest_name() > MAX_NAME) {
        return past_limit(format!("a name of more than {MAX_NAME} bytes"));
    }
    Ok(patterns.iter().flat_map(Pattern::expand).collect())
}

struct Range {
    first: u64,
    last: u64,
    width: usize,
}

/// Pieces of text, each followed by a bracket, and the text after the last bracket.
#[derive(Default)]
struct Pattern<'a> {
    brackets: Vec<(&'a str, Vec<Range>)>,
    tail: &'a str,
}

impl Pattern<'_> {
    fn count(&self) -> u64 {
        let length = |range: &Range| (range.last - range.first).saturating_add(1);
        let choices = |ranges: &[Range]| ranges.iter().map(length).fold(0, u64::saturating_add);
        self.brackets.iter().map(|(_, ranges)| choices(ranges)).fold(1, u64::saturating_mul)
    }

    fn longest_name(&self) -> usize {
        let digits = |range: &Range| range.width.max(range.last.to_string().len());
        let widest = |ranges: &[Range]| ranges.iter().map(digits).max().unwrap_or(0);
        let pieces = self.brackets.iter().map(|(text, ranges)| text.len() + widest(ranges));
        pieces.sum::<usize>() + self.tail.len()
    }

    fn expand(&self) -> Vec<String> {
        let mut names = vec![String::new()];
        for (text, ranges) in &self.brackets {
            for stem in std::mem::take(&mut names) {
                for &Range { first, last, width } in ranges {
                    names.extend((first..=last).map(|n| format!("{stem}{text}{n:0width$}")));
                }
            }
        }
        names.into_iter().map(|name| name + self.tail).collect()
    }
}

fn parse(mut rest: &str) -> Result<Vec<Pattern<'_>>, String> {
    let mut patterns = Vec::new();
    let mut pattern = Pattern::default();
    loop {
        let ends_text = |c: char| matches!(c, '[' | ']' | ',') || c.is_whitespace();
        let (text, after) = rest.split_at(rest.find(ends_text).unwrap_or(rest.len()));
        let mut after = after.chars();
        let delimiter = after.next();
        rest = after.as_str();
        match delimiter {
            Some('[') => {
                let (inside, after) = rest.split_once(']').ok_or("a `[` is never closed")?;
                let ranges = inside.split(',').map(parse_range).collect::<Result<_, _>>()?;
                pattern.brackets.push((text, ranges));
                rest = after;
            }
            Some(']') => return Err("a `]` closes nothing".into()),
            _ => {
                if !text.is_empty() || !pattern.brackets.is_empty() {
                    patterns.push(Pattern { tail: text, ..std::mem::take(&mut pattern) });
                }
                if delimiter.is_none() {
                    break;
                }
            }
        }
    }
    if patterns.is_empty() { Err("it names no host".into()) } else { Ok(patterns) }
}

fn parse_range(text: &str) -> Result<Range, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let number = |digits: &str| {
        let plain = digits.trim().bytes().all(|byte| byte.is_ascii_digit());
        let number = digits.trim().parse::<u64>().ok().filter(|_| plain);
        number.ok_or_else(|| format!("{text:?} is not a number or a range such as 1-4"))
    };
    let range = Range { first: number(first)?, last: number(last)?, width: first.trim().len() };
    if range.first > range.last {
        return Err(format!("the range {text} runs backwards"));
    }
    Ok(range)
}
