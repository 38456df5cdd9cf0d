//! A monitor's thread: it answers requests, and notices a wait that has lasted long.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use dist_core::log;
use dist_net::{Acceptor, Deadline, attempt};
use mio::{Events, Interest, Poll, Token};

use crate::monitor::Shared;
use crate::wire::{Answer, Line, MOST_REQUEST_BYTES, Request, encode};

pub(crate) const WAKER: Token = Token(0);
pub(crate) const ACCEPTOR: Token = Token(1);
/// How long a connection may move no byte.
const IDLE: Duration = Duration::from_secs(10);

pub(crate) fn serve(
    shared: &Arc<Shared>,
    mut poll: Poll,
    mut acceptor: Acceptor,
) -> io::Result<()> {
    let (mut events, mut last_token) = (Events::with_capacity(64), ACCEPTOR);
    let mut lines: HashMap<Token, (Line, Deadline)> = HashMap::new();
    let mut next_look = Deadline::after(shared.warn_after);
    let (finished, answers) = mpsc::channel();
    while !shared.is_over.load(Acquire) {
        let idle = (!lines.is_empty()).then_some(IDLE);
        let timeout =
            acceptor.next_timeout().into_iter().chain(idle).fold(next_look.left(), Ord::min);
        attempt(|| poll.poll(&mut events, Some(timeout)))?;
        let mut ready = Vec::from_iter(events.iter().map(|event| event.token()));
        // It has warned if it is out of descriptors, and tries again.
        for mut connection in acceptor.accept().unwrap_or_default() {
            last_token.0 += 1;
            let interest = Interest::READABLE | Interest::WRITABLE;
            if poll.registry().register(&mut connection.stream, last_token, interest).is_ok() {
                lines.insert(last_token, (Line::new(connection.stream), Deadline::after(IDLE)));
                ready.push(last_token);
            }
        }
        for (token, answer) in answers.try_iter() {
            lines.entry(token).and_modify(|(line, _)| line.queue(answer));
            ready.push(token);
        }
        for token in ready {
            let Some((line, deadline)) = lines.get_mut(&token) else { continue };
            let before = line.progress();
            match advance(shared, line, token, &finished) {
                Ok(false) if line.progress() > before => *deadline = Deadline::after(IDLE),
                Ok(false) => {}
                Ok(true) | Err(_) => _ = lines.remove(&token),
            }
        }
        lines.retain(|_, (_, deadline)| !deadline.is_over());
        if next_look.is_over() {
            next_look = Deadline::after(shared.look_for_long_wait());
        }
    }
    Ok(())
}

/// Says whether the answer has been sent.
fn advance(
    shared: &Arc<Shared>,
    line: &mut Line,
    token: Token,
    finished: &Sender<(Token, Vec<u8>)>,
) -> io::Result<bool> {
    match (!line.has_input()).then(|| line.read(MOST_REQUEST_BYTES)).transpose()?.flatten() {
        Some(request @ (Request::Status { .. } | Request::Tell { has_failed: false, .. })) => {
            line.queue(encode(&answer(shared, request)));
        }
        // A long record or a slow disk must not make this rank look stopped.
        Some(request) => {
            let (shared, finished) = (shared.clone(), finished.clone());
            std::thread::Builder::new().name("dist-record".into()).spawn(move || {
                _ = finished.send((token, encode(&answer(&shared, request))));
                _ = shared.waker.wake();
            })?;
        }
        None => {}
    }
    Ok(line.has_output() && line.flush()?)
}

fn answer(shared: &Shared, request: Request) -> Answer {
    let mut answer = Answer { neighbours: shared.contact().cards, ..Answer::default() };
    let save = || {
        // A world that has ended has written more than it knows now.
        let open = shared.logbooks().into_iter().filter(|logbook| !logbook.is_closed());
        let errors = open.filter_map(|logbook| logbook.save().err());
        errors.for_each(|error| log::error!("{error}"));
    };
    match request {
        Request::Status { teller } => {
            answer.teller = teller.map(|teller| shared.inquiry.expect_verdict(teller));
            answer.status = shared.status();
        }
        Request::Tell { finding, has_failed } => {
            shared.inquiry.take_verdict(finding, has_failed);
            if has_failed {
                save();
            }
        }
        Request::Save => {
            shared.logbooks().iter().for_each(|logbook| logbook.expect_end());
            save();
        }
        Request::Records => {
            answer.records = shared.logbooks().iter().map(|it| it.record()).collect()
        }
    }
    answer
}
