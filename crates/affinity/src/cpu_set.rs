use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use crate::Error;

/// One more than the highest CPU number that a list may hold. Linux itself stops at 8192.
pub(crate) const MAX_CPUS: usize = 1 << 14;

/// A set of hardware threads, by the kernel's numbers. It reads and prints as `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CpuSet(BTreeSet<usize>);

impl CpuSet {
    /// The CPUs, lowest first.
    pub fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        self.0.iter().copied()
    }

    /// How many CPUs it holds.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it holds `cpu`.
    pub fn contains(&self, cpu: usize) -> bool {
        self.0.contains(&cpu)
    }

    /// The CPUs that are in both sets.
    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    pub(crate) fn union<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self {
        sets.into_iter().flat_map(Self::iter).collect()
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl FromStr for CpuSet {
    type Err = Error;

    /// Reads the kernel's list format. Blank text is the empty set; CPUs end at 16383.
    fn from_str(text: &str) -> Result<Self, Error> {
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let mut ranges = entries.map(parse_range).collect::<Result<Vec<_>, _>>()?;
        // Visiting each CPU once keeps a long list of wide ranges cheap.
        ranges.sort_unstable();
        let mut cpus = BTreeSet::new();
        for (first, last) in ranges {
            cpus.extend(cpus.last().map_or(first, |seen| first.max(seen + 1))..=last);
        }
        Ok(Self(cpus))
    }
}

fn parse_range(entry: &str) -> Result<(usize, usize), Error> {
    let refuse = |why: &str| Error(format!("{entry:?} in a CPU list {why}"));
    let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first > last => Err(refuse("runs backwards")),
        (Ok(first), Ok(last)) if last < MAX_CPUS => Ok((first, last)),
        (Ok(_), Ok(_)) => Err(refuse(&format!("is past the highest CPU, {}", MAX_CPUS - 1))),
        _ => Err(refuse("is neither a number nor a range; write a list like 0-3,8")),
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<usize> = self.iter().collect();
        let runs = cpus.chunk_by(|low, high| low + 1 == *high).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.pad(&runs.collect::<Vec<_>>().join(","))
    }
}
