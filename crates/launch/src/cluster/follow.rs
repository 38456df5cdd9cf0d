//! Reads the job's decisions, and tells this launcher what each means for it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result, Store, log};
use dist_env::Endpoint;
use dist_store::TcpStore;

use super::history::{Decision, History, Round};
use super::{Link, Over, Share, plan};
use crate::events::{Event, News};

/// How long the first node's server, which listened before the plan was made, gets to answer.
const REACH: Duration = Duration::from_secs(2);

pub(super) fn follow(link: &Link, mut history: History) -> Result<Over> {
    let (keys, me) = (&link.keys, link.node);
    let (mut has_run, mut _pytorch_store) = (false, None);
    if history.round.as_ref().is_some_and(Round::is_running) && !link.me.position.joins {
        log::warn!("the job is running already; this node waits for a place in it");
    }
    loop {
        if history.round.as_ref().is_some_and(Round::is_running) {
            link.decisions.store(history.length, Ordering::Relaxed);
        }
        let joinable = |it: &&Round| it.is_running() && it.node_rank(me).is_none();
        let decision = match history.round.as_ref().filter(joinable) {
            Some(&Round { attempt, .. }) if link.me.position.joins => history
                .propose(keys, &Decision::Join { attempt, node: me, nproc: link.me.nproc })?,
            _ => history.next(keys)?,
        };
        if !history.apply(&decision) {
            continue;
        }
        let seated = history.round.as_ref().and_then(|it| Some((it, it.node_rank(me)?)));
        let tell = |round: &Round, news| link.send(Event::News(round.attempt, news));
        match (decision, seated) {
            (Decision::Plan(_), Some((round, node_rank))) => {
                let share = share(link, round, node_rank)?;
                let store = prepare_for_pytorch(link, &share);
                _pytorch_store = store.inspect_err(|error| tracing::debug!("{error}")).ok();
                has_run = true;
                link.send(Event::Begin(share));
            }
            (Decision::Join { node, .. }, Some((round, node_rank))) if node == me => {
                has_run = true;
                link.send(Event::Begin(share(link, round, node_rank)?));
            }
            (Decision::Replace { node, local_rank, .. }, Some((round, _))) if node == me => {
                tell(round, News::Replace { local_rank, rank: round.next_rank - 1 });
            }
            (Decision::Changed(change), Some((round, _))) => tell(round, News::Changed(change)),
            (Decision::Stop { .. }, Some((round, _))) => tell(round, News::Stop),
            (Decision::Restart { why, .. }, Some(_)) => log::warn!("{why}"),
            (Decision::Dismiss(dismissals), _) => {
                if let Some(own) = dismissals.iter().find(|it| it.node == me) {
                    return Ok(own.error.clone().map_or(Over::Left, Over::Failed));
                }
                let losses = dismissals.iter().filter_map(|it| it.loss.as_ref());
                for loss in losses.filter(|loss| loss.is_allowed) {
                    log::warn!("{}; the job goes on", loss.error);
                }
            }
            (Decision::End(outcome), _) => {
                let position = &link.me.position;
                let is_fixed = !position.joins && position.least == position.most;
                if !has_run && is_fixed && history.round.is_some() {
                    return Ok(Over::Failed(plan::too_many(position.most)));
                }
                return Ok(Over::Verdict(outcome));
            }
            (Decision::Abandon, _) if !has_run => return Ok(Over::Stale),
            (Decision::Abandon, _) => {
                let message = "the job lost all its nodes before it admitted this one";
                return Ok(Over::Failed(Error::new(ErrorKind::PeerLost, message)));
            }
            _ => {}
        }
    }
}

fn share(link: &Link, round: &Round, node_rank: usize) -> Result<Share> {
    let plan = &round.plan;
    let master = plan.pytorch_store.as_deref().map(|text| Endpoint::parse(text, None));
    Ok(Share {
        attempt: round.attempt,
        restarts: plan.restarts,
        max_restarts: plan.terms.max_restarts,
        session: plan.session.clone(),
        node_rank,
        nnodes: round.seats.len(),
        first_rank: round.seats[node_rank].first_ranks.start,
        world_size: round.world_size,
        master: master.transpose()?.unwrap_or_else(|| link.me.position.master.clone()),
        keys: link.ranks_prefix(round.attempt),
    })
}

/// Has the first node's server admit this host's PyTorch workers, and forget the last attempt's
/// keys. If that fails the node is lost, which our own workers may outlive.
fn prepare_for_pytorch(link: &Link, share: &Share) -> Result<Arc<TcpStore>> {
    let (Endpoint { host, port }, options) = (&share.master, &link.me.client);
    let store = match &link.tcp {
        Some(store) => store.clone(),
        None => Arc::new(TcpStore::connect_within(host, *port, options, REACH)?),
    };
    let cleared = format!("{}/cleared", share.keys);
    match (share.attempt, share.node_rank) {
        (0, _) => {}
        (_, 0) => store.clear_pytorch_keys().and_then(|()| store.set(&cleared, b"+"))?,
        _ => drop(store.get(&cleared, options.keepalive)?),
    }
    Ok(store)
}
