use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::axis::Span;
use crate::{Error, MAX_WORLD_SIZE, check_rank};

const MAX_AXES: usize = 64;

/// A grid of ranks with named axes, outermost first. It reads and prints as `dp=2,pp=2,tp=2`.
///
/// ```
/// // vLLM's layout, with experts over `dp` and `tp` together.
/// let mesh: dist_topology::Mesh = "dp=2,pp=2,tp=2".parse()?;
/// assert_eq!(mesh.coordinates(6)?, [1, 1, 0]);
/// assert_eq!(mesh.group(6, &["dp", "tp"])?, [2, 3, 6, 7]);
/// # Ok::<(), dist_topology::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mesh {
    axes: Vec<(String, Span)>,
    world_size: usize,
}

impl Mesh {
    /// A mesh of 1 to 64 axes, outermost first. Names are letters, digits, `_`, `-` and `.`.
    pub fn new<N: Into<String>>(axes: impl IntoIterator<Item = (N, usize)>) -> Result<Self, Error> {
        let mut mesh = Self { axes: Vec::new(), world_size: 1 };
        for (name, size) in axes {
            mesh.push_innermost(name.into(), size)?;
        }
        if mesh.axes.is_empty() {
            return Err(Error("a mesh needs at least one axis, as in dp=2,tp=4".into()));
        }
        Ok(mesh)
    }

    fn push_innermost(&mut self, name: String, size: usize) -> Result<(), Error> {
        let refuse = |why: &str| Err(Error(format!("mesh axis {name:?} of size {size} {why}")));
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c)) {
            return refuse("needs a name of letters, digits, `_`, `-` and `.`");
        }
        if self.size(&name).is_some() {
            return refuse("has the name of an earlier axis");
        }
        if size == 0 {
            return refuse("leaves no ranks: every size must be at least 1");
        }
        if self.world_size.saturating_mul(size) > MAX_WORLD_SIZE || self.axes.len() == MAX_AXES {
            return refuse(&format!(
                "passes the limit of {MAX_WORLD_SIZE} ranks on {MAX_AXES} axes"
            ));
        }
        self.world_size *= size;
        self.axes.iter_mut().for_each(|(_, outer)| outer.stride *= size);
        self.axes.push((name, Span { size, stride: 1 }));
        Ok(())
    }

    /// The product of its sizes.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// Names and sizes, outermost first.
    pub fn axes(&self) -> impl Iterator<Item = (&str, usize)> {
        self.axes.iter().map(|(name, span)| (name.as_str(), span.size))
    }

    /// The size of the axis with this name.
    pub fn size(&self, axis: &str) -> Option<usize> {
        self.axes().find_map(|(name, size)| (name == axis).then_some(size))
    }

    /// A rank's position along each axis, outermost first.
    pub fn coordinates(&self, rank: usize) -> Result<Vec<usize>, Error> {
        check_rank(rank, self.world_size)?;
        Ok(self.axes.iter().map(|(_, span)| span.coordinate(rank)).collect())
    }

    /// The ranks that differ from `rank` only along `axes`, itself included, lowest first.
    pub fn group(&self, rank: usize, axes: &[&str]) -> Result<Vec<usize>, Error> {
        check_rank(rank, self.world_size)?;
        Ok(members(rank, &self.spans(axes)?))
    }

    /// Every group along `axes`, by lowest member. Each rank is in exactly one.
    pub fn groups(&self, axes: &[&str]) -> Result<impl Iterator<Item = Vec<usize>> + use<>, Error> {
        let spans = self.spans(axes)?;
        let along = spans.clone();
        let is_first = move |rank: &usize| along.iter().all(|span| span.coordinate(*rank) == 0);
        Ok((0..self.world_size).filter(is_first).map(move |first| members(first, &spans)))
    }

    /// The named axes, outermost first.
    fn spans(&self, axes: &[&str]) -> Result<Vec<Span>, Error> {
        if let Some(unknown) = axes.iter().find(|axis| self.size(axis).is_none()) {
            return Err(Error(format!("the mesh {self} has no axis {unknown:?}")));
        }
        let named = self.axes.iter().filter(|(name, _)| axes.contains(&name.as_str()));
        Ok(named.map(|(_, span)| *span).collect())
    }
}

fn members(rank: usize, spans: &[Span]) -> Vec<usize> {
    spans.iter().fold(vec![rank], |ranks, span| {
        ranks.into_iter().flat_map(|rank| span.group(rank)).collect()
    })
}

impl FromStr for Mesh {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let axes = entries.map(|entry| {
            let axis = entry
                .split_once('=')
                .and_then(|(name, size)| Some((name.trim(), size.trim().parse().ok()?)));
            axis.ok_or_else(|| {
                Error(format!("{entry:?} is not NAME=SIZE; write a mesh like dp=2,tp=4"))
            })
        });
        Self::new(axes.collect::<Result<Vec<_>, _>>()?)
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(
            &self.axes().map(|(name, size)| format!("{name}={size}")).collect::<Vec<_>>().join(","),
        )
    }
}

impl TryFrom<String> for Mesh {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Mesh> for String {
    fn from(mesh: Mesh) -> Self {
        mesh.to_string()
    }
}
