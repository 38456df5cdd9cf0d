//! Where the elements of a slice lie, for one rank and one purpose.

use std::ops::Range;

use super::{Area, Span, Work, common};
use crate::reduce::Stage;

/// It may lack some elements, and hold the others in any number of places.
#[derive(Clone, Debug)]
pub(super) struct Map {
    /// The size of an element.
    width: usize,
    /// In order, each with the index of its first element.
    runs: Vec<(usize, Span)>,
}

impl Map {
    /// `runs` are elements, with the area and the byte at which they begin. They do not overlap.
    pub(super) fn new(
        width: usize,
        runs: impl IntoIterator<Item = (Range<usize>, Area, usize)>,
    ) -> Self {
        let run = |(it, area, start): (Range<usize>, _, _)| {
            (!it.is_empty()).then(|| (it.start, Span { area, start, len: it.len() * width }))
        };
        let mut runs = Vec::from_iter(runs.into_iter().filter_map(run));
        runs.sort_unstable_by_key(|&(first, _)| first);
        runs.dedup_by(|(next, span), (first, run)| {
            *first + run.len / width == *next && run.join(*span)
        });
        Self { width, runs }
    }

    /// These `ranges`, one after the other from the byte `start` of `area`.
    pub(super) fn packed(
        width: usize,
        ranges: impl IntoIterator<Item = Range<usize>>,
        area: Area,
        mut start: usize,
    ) -> Self {
        let place = |range: Range<usize>| {
            let len = range.len() * width;
            start += len;
            (range, area, start - len)
        };
        Self::new(width, ranges.into_iter().map(place))
    }

    pub(super) fn bytes(&self) -> usize {
        self.runs.iter().map(|(_, span)| span.len).sum()
    }

    /// The runs that it has of `range`.
    fn within(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, Span)> {
        let width = self.width;
        let after = self.runs.partition_point(|(first, it)| first + it.len / width <= range.start);
        self.runs[after..].iter().map_while(move |&(first, span)| {
            let part = common(&(first..first + span.len / width), &range);
            let start = span.start + (part.start - first) * width;
            (!part.is_empty())
                .then(|| (part.clone(), Span { start, len: part.len() * width, ..span }))
        })
    }

    /// The one place where all of `ranges` lie, in this order.
    pub(super) fn span(&self, ranges: impl IntoIterator<Item = Range<usize>>) -> Span {
        let (mut whole, mut count) = (None::<Span>, 0);
        for range in ranges {
            count += range.len();
            for (_, span) in self.within(range) {
                match &mut whole {
                    Some(whole) => assert!(whole.join(span), "a message lies in one place"),
                    None => whole = Some(span),
                }
            }
        }
        let whole = whole.unwrap_or(Span::NOTHING);
        assert_eq!(whole.len, count * self.width);
        whole
    }

    /// Copies what both have of `range`.
    pub(super) fn copy(&self, to: &Self, range: Range<usize>, work: &mut Vec<Work>) {
        for (run, from) in self.within(range) {
            for (part, to) in to.within(run.clone()) {
                let start = from.start + (part.start - run.start) * self.width;
                Work::copy(work, Span { start, len: to.len, ..from }, to);
            }
        }
    }

    /// Combines `range` of `sources` into this one. All have all of it.
    pub(super) fn reduce(
        &self,
        sources: &[&Self],
        mut range: Range<usize>,
        stage: Stage,
        work: &mut Vec<Work>,
    ) {
        while !range.is_empty() {
            let reach = |map: &&Self| map.within(range.clone()).next().map(|(run, _)| run.end);
            let end = sources.iter().chain([&self]).filter_map(reach).min().unwrap_or(range.end);
            let span = |map: &Self| map.span(Some(range.start..end));
            let sources = sources.iter().map(|map| span(map)).collect();
            work.push(Work::Reduce { sources, to: span(self), count: end - range.start, stage });
            range.start = end;
        }
    }
}
