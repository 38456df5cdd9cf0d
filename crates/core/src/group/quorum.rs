//! Who may go on, by the reports of one round. Ranks are indices into its candidates.

use serde::{Deserialize, Serialize};

use super::regroup::Terms;
use crate::backend::Absence;

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) terms: Terms,
    pub(super) is_first_try: bool,
    /// Whether it has never been in a group.
    pub(super) is_new: bool,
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
    has_member: bool,
    pub(super) has_newcomer: bool,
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
        for &(rank, how) in reports.iter().flatten().flat_map(|report| &report.absences) {
            if let Some(known) = absences.get_mut(rank) {
                *known = Some(how).max(*known);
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
            has_member: kept().any(|it| !it.is_new),
            has_newcomer: kept().any(|it| it.is_new),
            of_one_group: kept().all(|it| it.is_first_try && !it.terms.admits),
            admits: kept().all(|it| it.terms.admits),
        }
    }

    pub(super) fn is_met(&self) -> bool {
        self.kept.len() >= self.needed && self.has_member
    }

    /// Whether it would not be met even if all came who can.
    pub(super) fn is_hopeless(&self) -> bool {
        self.living < self.needed || self.living == self.kept.len() && !self.has_member
    }
}

/// A rank that is cut off from its peers can report all the same, and calls them absent. But more
/// call it so. The one that most do goes first, and its word with it.
fn drop_the_cut_off(reports: &mut [Option<&Report>]) {
    let mut accusers = vec![0_isize; reports.len()];
    let count = |accusers: &mut [isize], report: &Report, sign: isize| {
        for &(rank, _) in &report.absences {
            accusers.get_mut(rank).into_iter().for_each(|count| *count += sign);
        }
    };
    reports.iter().flatten().for_each(|report| count(&mut accusers, report, 1));
    let mut accused = Vec::from_iter((0..reports.len()).filter(|&rank| reports[rank].is_some()));
    loop {
        accused.retain(|&rank| accusers[rank] > 0 && reports[rank].is_some());
        let Some(&worst) = accused.iter().max_by_key(|&&rank| accusers[rank]) else { return };
        reports[worst].take().inspect(|report| count(&mut accusers, report, -1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Absence::{Died, Left, Unreachable};

    fn says(absences: &[(usize, Absence)]) -> Option<Report> {
        let terms = Terms { least: None, admits: false };
        Some(Report { terms, is_first_try: true, is_new: false, absences: absences.to_vec() })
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
        let alone = || says(&[(0, Unreachable), (1, Unreachable)]);
        assert!(!count(&[None, None, alone()]).is_met());
        let quorum = count(&[says(&[(2, Unreachable)]), says(&[(2, Unreachable)]), alone()]);
        assert!(quorum.is_met() && quorum.kept == [0, 1] && quorum.left_out == [2]);
    }

    #[test]
    fn half_may_go_on_only_once_the_store_has_lost_the_rest() {
        let reports = [says(&[(1, Unreachable)]), None];
        assert!(!count(&reports).is_met() && !count(&reports).is_hopeless());
        assert!(Quorum::of(&reports, [(1, Died)].into_iter()).is_met());
    }

    #[test]
    fn newcomers_do_not_go_on_by_themselves() {
        let newcomer = says(&[(0, Died)]).map(|report| Report { is_new: true, ..report });
        let quorum = count(&[None, newcomer]);
        assert!(!quorum.is_met() && quorum.is_hopeless());
    }
}
