//! Who may go on, by the reports of one round. Ranks are indices into its candidates.

use serde::{Deserialize, Serialize};

use super::regroup::Terms;
use crate::backend::Absence;

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) terms: Terms,
    pub(super) is_first_try: bool,
    pub(super) absences: Vec<(usize, Absence)>,
}

/// All lists are in order.
#[derive(Debug)]
pub(super) struct Quorum {
    /// Those that have reported, and can reach each other.
    pub(super) kept: Vec<usize>,
    /// Those that have not, and may yet.
    pub(super) awaited: Vec<usize>,
    /// All that are not kept, but for those that left of their own accord.
    pub(super) left_out: Vec<usize>,
    /// Those of them that are not known to have ended.
    pub(super) absent: Vec<usize>,
    pub(super) needed: usize,
    /// How many are not known to have ended.
    living: usize,
    pub(super) of_one_group: bool,
    pub(super) admits: bool,
}

impl Quorum {
    /// `lapsed` are the ranks that the store has lost, whatever they have reported.
    pub(super) fn of(
        reports: &[Option<Report>],
        lapsed: impl Iterator<Item = (usize, Absence)>,
    ) -> Self {
        let size = reports.len();
        let mut reports = Vec::from_iter(reports.iter().map(Option::as_ref));
        let mut absences = vec![None; size];
        for (rank, how) in lapsed {
            (reports[rank], absences[rank]) = (None, Some(how));
        }
        let has_reported = Vec::from_iter(reports.iter().map(Option::is_some));
        drop_the_cut_off(&mut reports);
        let doubts = doubts(&reports);
        for (reporter, report) in reports.iter().enumerate() {
            // That a rank is out of reach may be the fault of one that is in doubt itself.
            let least = if doubts[reporter] > 0 { Absence::Died } else { Absence::Unreachable };
            for (rank, how) in claims(*report, size).filter(|&(_, how)| how >= least) {
                absences[rank] = absences[rank].max(Some(how));
            }
        }
        let ranks =
            |holds: &dyn Fn(usize) -> bool| Vec::from_iter((0..size).filter(|&it| holds(it)));
        let living = absences.iter().filter(|&&it| it <= Some(Absence::Unreachable)).count();
        let kept = || reports.iter().flatten();
        let needed = kept().map(|it| it.terms.least.unwrap_or(living / 2 + 1)).max();
        Self {
            kept: ranks(&|rank| reports[rank].is_some()),
            awaited: ranks(&|rank| !has_reported[rank] && absences[rank].is_none()),
            left_out: ranks(&|it| reports[it].is_none() && absences[it] != Some(Absence::Left)),
            absent: ranks(&|it| {
                reports[it].is_none() && absences[it] <= Some(Absence::Unreachable)
            }),
            needed: needed.unwrap_or(1).max(1),
            living,
            of_one_group: kept().all(|it| it.is_first_try && !it.terms.admits),
            admits: kept().all(|it| it.terms.admits),
        }
    }

    pub(super) fn is_met(&self) -> bool {
        self.kept.len() >= self.needed
    }

    /// Whether it would not be met even if all came who can.
    pub(super) fn is_hopeless(&self) -> bool {
        self.living < self.needed
    }
}

fn claims(report: Option<&Report>, size: usize) -> impl Iterator<Item = (usize, Absence)> {
    report.into_iter().flat_map(|it| &it.absences).copied().filter(move |&(rank, _)| rank < size)
}

/// For each rank, how many call it absent, at first or second hand.
fn doubts(reports: &[Option<&Report>]) -> Vec<usize> {
    let mut all = vec![0; reports.len()];
    let claims = reports.iter().flat_map(|&report| claims(report, reports.len()));
    claims.for_each(|(rank, _)| all[rank] += 1);
    all
}

/// A rank that is cut off from its peers can report all the same, and calls them absent. But more
/// have heard that it is. Of two that cannot reach each other that one goes, and its word with it.
fn drop_the_cut_off(reports: &mut [Option<&Report>]) {
    loop {
        let (size, doubts) = (reports.len(), doubts(reports));
        let accused = |rank: usize| {
            claims(reports[rank], size).filter(|it| it.1 > Absence::Doubted).map(|it| it.0)
        };
        let conflicts = (0..size).flat_map(|rank| {
            accused(rank)
                .filter(|&other| reports[other].is_some())
                .flat_map(move |other| [rank, other])
        });
        let Some(worst) = conflicts.max_by_key(|&it| (doubts[it], accused(it).count(), it)) else {
            return;
        };
        reports[worst] = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Absence::{Died, Doubted, Left, Unreachable};

    fn says(absences: &[(usize, Absence)]) -> Option<Report> {
        let terms = Terms { least: None, admits: false };
        Some(Report { terms, is_first_try: true, absences: absences.to_vec() })
    }

    fn count(reports: &[Option<Report>]) -> Quorum {
        Quorum::of(reports, [].into_iter())
    }

    #[test]
    fn the_dead_and_the_departed_are_neither_awaited_nor_counted() {
        let quorum =
            count(&[says(&[(2, Died), (3, Left)]), None, None, None, says(&[(5, Died)]), None]);
        assert_eq!((&quorum.awaited, &quorum.left_out), (&vec![1], &vec![1, 2, 5]));
        assert!(quorum.is_met() && quorum.needed == 2);
    }

    #[test]
    fn a_rank_that_is_cut_off_cannot_vote_the_others_out() {
        let (witness, hearer) = (|| says(&[(0, Unreachable)]), || says(&[(0, Doubted)]));
        for accused in [&[(1, Unreachable)][..], &[(1, Unreachable), (2, Unreachable)]] {
            assert!(!count(&[says(accused), None, None]).is_met());
            let quorum = count(&[says(accused), witness(), hearer()]);
            assert!(quorum.is_met() && quorum.kept == [1, 2] && quorum.left_out == [0]);
        }
        assert_eq!(count(&[says(&[(1, Unreachable)]), None, hearer()]).awaited, [1]);
    }

    #[test]
    fn half_may_go_on_only_once_the_store_has_lost_the_rest() {
        let reports = [says(&[(1, Unreachable)]), None];
        assert!(!count(&reports).is_met() && !count(&reports).is_hopeless());
        assert!(Quorum::of(&reports, [(1, Died)].into_iter()).is_met());
    }
}
