//! Does a launcher's business with the store in order, so that the launcher itself never waits.

use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;

use dist_core::Result;
use dist_core::membership::announce_loss;

use super::Link;
use super::history::{Decision, History};
use super::inbox::{Message, post};
use crate::events::{Event, News};

pub(super) enum Request {
    Post(Message),
    Append(Decision),
    Stop {
        attempt: usize,
    },
    Lost {
        attempt: usize,
        rank: usize,
    },
    /// Read the world's changes, to learn whether this rank was admitted before it failed.
    Look {
        attempt: usize,
        rank: usize,
    },
}

pub(super) fn serve(link: &Link, requests: &Receiver<Request>) -> Result<()> {
    // The attempt, and how many of its changes have been passed on.
    let mut read = (0, 0);
    let mut history = History::default();
    while let Ok(first) = requests.recv() {
        let mut messages = Vec::new();
        for request in [first].into_iter().chain(requests.try_iter()) {
            match request {
                Request::Post(mut message) => {
                    if let Message::Done { attempt, report, .. } = &mut message
                        && let Some(first) = report.outcome.failures.first_mut()
                    {
                        let verdict =
                            dist_status::recent_verdict(&link.ranks_keys(*attempt), first.rank);
                        first.verdict = verdict.map(|finding| finding.text);
                    }
                    messages.push(message);
                }
                Request::Append(decision) => {
                    decision.append(&link.keys, link.decisions.load(Ordering::Relaxed))?;
                }
                Request::Stop { attempt } => {
                    let known = link.decisions.load(Ordering::Relaxed);
                    history.stop(&link.keys, known, attempt, link.node)?;
                }
                Request::Lost { attempt, rank } => {
                    announce_loss(&link.ranks_keys(attempt), rank..rank + 1)?;
                }
                Request::Look { attempt, rank } => {
                    read = read.max((attempt, 0));
                    while let Some(change) = link.change(attempt, read.1)? {
                        link.send(Event::News(attempt, News::Changed(change)));
                        read.1 += 1;
                    }
                    link.send(Event::News(attempt, News::Looked(rank)));
                }
            }
        }
        if !messages.is_empty() {
            post(&link.keys, &messages)?;
        }
    }
    Ok(())
}
