//! Naming the rank behind a timeout. A backend sees one group, where the absent may only be waiting.

use std::time::Duration;

use super::engine::Engine;
use crate::flight::Finding;
use crate::{Error, ErrorKind};

/// A call that failed sooner has only met the timeout of others.
const WAITED: Duration = Duration::from_millis(5);

impl Engine {
    /// What to report for `cause`, which a call has just met.
    pub(super) fn explain(&self, cause: Error) -> Error {
        let logbook = &self.world.logbook;
        let is_ours =
            cause.kind() == ErrorKind::Timeout && cause.group() == Some(&self.recorder.name);
        // Another thread may have waited far longer in another group.
        let longest = || {
            let status = logbook.status();
            status.waits().filter(|it| it.group == self.recorder.name).filter_map(|it| it.age).max()
        };
        let waited = is_ours.then(longest).flatten();
        let finding = waited.filter(|&waited| waited >= WAITED).and_then(|waited| {
            self.world.supervision.get()?.observers.iter().find_map(|it| it.explain_timeout(waited))
        });
        let Some(explained) = finding.and_then(|finding| reworded(&cause, &finding)) else {
            return cause;
        };
        logbook.excuse_all(&explained, Some(&cause));
        self.recorder.explained.get_or_init(|| explained).clone()
    }
}

fn reworded(timeout: &Error, finding: &Finding) -> Option<Error> {
    let (Finding { waiters, culprits, cause, .. }, said) = (finding, timeout.message());
    let verdict = finding.text.replace('\n', "\n  ");
    let culprit =
        timeout.peer().filter(|&peer| culprits.contains(peer)).or(culprits.iter().next())?;
    let message = match timeout.peer() {
        // The backend's absentee has made the call since, or this rank waits for others too.
        Some(peer) if peer != culprit && !waiters.contains(peer) => return None,
        Some(peer) if !waiters.contains(peer) => format!("{said}\n  {verdict}"),
        // The rank that timed out has gone on, so this is a wait that came of its timeout.
        _ if timeout.reporter().is_some_and(|reporter| !waiters.contains(reporter)) => return None,
        _ => format!("timed out because of {cause}\n  {verdict}\n  {said}"),
    };
    Some(timeout.clone().with_message(message).with_peer(culprit))
}

#[cfg(test)]
mod tests {
    use super::reworded;
    use crate::flight::Finding;
    use crate::{Error, ErrorKind};

    #[test]
    fn only_a_wait_that_held_up_the_reporter_moves_the_blame() {
        let timeout = Error::new(ErrorKind::Timeout, "").with_peer(2).reported_by(1);
        let blamed = |waiters: &[usize]| {
            let (waiters, culprits) =
                (waiters.iter().copied().collect(), [0].into_iter().collect());
            let finding = Finding { waiters, culprits, cause: String::new(), text: String::new() };
            reworded(&timeout, &finding).unwrap_or(timeout.clone()).peer()
        };
        assert_eq!(blamed(&[1, 2]), Some(0));
        // Rank 2 woke after the others had gone on, and only then waited for rank 0.
        assert_eq!(blamed(&[2]), Some(2));
    }
}
