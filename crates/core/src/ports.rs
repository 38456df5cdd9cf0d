//! The setting `port_range`.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// The ports that a firewall leaves open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    first: u16,
    last: u16,
}

impl PortRange {
    /// At least one, and never 0.
    pub fn ports(self) -> RangeInclusive<u16> {
        self.first..=self.last
    }
}

impl FromStr for PortRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ends = ["-", ":", "\u{2013}", "to"].iter().find_map(|between| text.split_once(between));
        match ends.map(|(first, last)| (first.trim().parse(), last.trim().parse())) {
            Some((Ok(first @ 1..), Ok(last))) if first <= last => Ok(Self { first, last }),
            _ => Err("write the lowest and the highest port, as in 29500-29600"),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}
