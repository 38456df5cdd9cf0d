//! What a schedule is made of.

use crate::reduce::Stage;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Area {
    Input,
    Output,
    /// This rank's slot for the next round. It is only written.
    Outbox,
    /// The slot of the last round, of the rank with this index on the host. It is only read.
    Posted(usize),
    /// Memory of the group's own, which grows as it is used and keeps its contents.
    Scratch(usize),
}

/// What scratch is for. Each use has as many areas as it likes.
#[derive(Clone, Copy)]
pub(super) enum Scratch {
    Partial,
    Received,
    Staged,
}

impl Scratch {
    pub(super) fn area(self, index: usize) -> Area {
        Area::Scratch(3 * index + self as usize)
    }
}

/// A range of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) area: Area,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Span {
    pub(super) const NOTHING: Self = Self { area: Area::Input, start: 0, len: 0 };

    pub(crate) fn end(self) -> usize {
        self.start + self.len
    }

    /// Adds `len` bytes at its end, and returns those.
    pub(super) fn grow(&mut self, len: usize) -> Self {
        self.len += len;
        Self { start: self.end() - len, len, ..*self }
    }

    /// Takes `next` in, if that follows at once.
    pub(super) fn join(&mut self, next: Self) -> bool {
        let follows = (self.area, self.end()) == (next.area, next.start);
        self.len += if follows { next.len } else { 0 };
        follows
    }
}

#[derive(Debug)]
pub(crate) enum Work {
    /// `from` and `to` do not overlap.
    Copy { from: Span, to: Span },
    /// Combines `count` elements of `sources`, from left to right.
    Reduce { sources: Vec<Span>, to: Span, count: usize, stage: Stage },
}

impl Work {
    /// Adds a copy to `all`, as part of the last if it can.
    pub(super) fn copy(all: &mut Vec<Self>, from: Span, to: Span) {
        assert_eq!(from.len, to.len);
        match all.last_mut() {
            _ if from.len == 0 || from == to => {}
            Some(Self::Copy { from: a, to: b })
                if (a.area, a.end(), b.area, b.end())
                    == (from.area, from.start, to.area, to.start) =>
            {
                a.len += from.len;
                b.len += to.len;
            }
            _ => all.push(Self::Copy { from, to }),
        }
    }

    pub(crate) fn target(&self) -> Span {
        let (Self::Copy { to, .. } | Self::Reduce { to, .. }) = *self;
        to
    }

    pub(crate) fn sources(&self) -> &[Span] {
        match self {
            Self::Copy { from, .. } => std::slice::from_ref(from),
            Self::Reduce { sources, .. } => sources,
        }
    }
}

/// A message, with the rank at its other end. Those of two ranks match in order.
pub(crate) type Transfer = (usize, Span);

/// Its parts begin in this order, and it ends when the sends and receives have.
#[derive(Debug, Default)]
pub(crate) struct Step {
    pub(crate) before: Vec<Work>,
    pub(crate) sends: Vec<Transfer>,
    /// While the sends are on their way.
    pub(crate) beside: Vec<Work>,
    /// Whether the ranks of the host post their slots, and wait for each other's.
    pub(crate) has_round: bool,
    pub(crate) receives: Vec<Transfer>,
}

impl Step {
    pub(super) fn is_empty(&self) -> bool {
        !self.has_round && self.spans().next().is_none()
    }

    /// All the memory that it touches.
    pub(crate) fn spans(&self) -> impl Iterator<Item = Span> {
        let work = self.before.iter().chain(&self.beside);
        let transfers = self.sends.iter().chain(&self.receives).map(|&(_, span)| span);
        work.flat_map(|it| it.sources().iter().copied().chain([it.target()])).chain(transfers)
    }
}
