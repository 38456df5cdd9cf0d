//! The connection to the master, and finding the master again once that has failed.
//!
//! A member tries the last master, which may only have been cut off. If the master is restartable,
//! one that came by `connect` asks the store at the same address instead. One that came by `join`
//! has no store any more, so a new master summons it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use dist_core::codec::Payload;
use dist_core::{Error, ErrorKind, Result, Store};
use dist_net::Deadline;
use dist_store::{ClientOptions, TcpStore};

use crate::join::{ANSWER_WITHIN, Verdict, read_info};
use crate::master::Application;
use crate::net::channel::PeerChannel;
use crate::node::Node;
use crate::roster::MemberInfo;
use crate::terms::Terms;
use crate::{lock, shut_down};

const RETRY_EVERY: Duration = Duration::from_millis(250);

#[derive(Default)]
struct State {
    control: Option<Arc<PeerChannel>>,
    /// This process's info with its serial, encoded for the start of each connection.
    hello: Payload,
    summoner: Option<MemberInfo>,
}

impl State {
    fn is_up(&self) -> bool {
        self.control.as_ref().is_some_and(|control| control.failed_at().is_none())
    }
}

/// A process's connection to the master. No other lock is taken under its own.
#[derive(Default)]
pub(crate) struct Link {
    state: Mutex<State>,
    changed: Condvar,
}

impl Link {
    pub(crate) fn set(&self, control: Arc<PeerChannel>, hello: Payload) {
        let mut state = lock(&self.state);
        (state.control, state.hello) = (Some(control), hello);
        self.changed.notify_all();
    }

    pub(crate) fn hello(&self) -> Payload {
        lock(&self.state).hello.clone()
    }

    /// A connection has failed, or this process has shut down.
    pub(crate) fn wake(&self) {
        let _state = lock(&self.state);
        self.changed.notify_all();
    }
}

/// Where `connect` found the master's store.
pub(crate) struct StoreAddress {
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) options: ClientOptions,
}

impl Node {
    pub(crate) fn control(&self) -> Result<Arc<PeerChannel>> {
        self.joined()?;
        lock(&self.link.state).control.clone().ok_or_else(shut_down)
    }

    /// In a dynamic world, starts the thread that joins again whenever the master is lost.
    pub(crate) fn stay_joined(self: &Arc<Self>, store: Option<StoreAddress>) -> Result<()> {
        if self.config.terms.dynamic {
            let (node, thread) = (Arc::clone(self), thread::Builder::new());
            let run = move || while node.rejoin_once_lost(store.as_ref()).is_ok() {};
            let started = thread.name("dist-rpc-rejoin".into()).spawn(run);
            started.map_err(|cause| Error::io("start RPC", cause))?;
        }
        Ok(())
    }

    /// Says whether this process will join `master`.
    pub(crate) fn accept_summons(&self, terms: Terms, master: MemberInfo) -> bool {
        let accepted =
            terms == self.config.terms && terms.restartable_master && !self.draining.load(SeqCst);
        if accepted {
            lock(&self.link.state).summoner = Some(master);
            self.link.wake();
        }
        accepted
    }

    /// Waits until this process has a master again. `loss` is how it lost the last.
    pub(crate) fn await_master(&self, loss: Error) -> Result<()> {
        let time = self.config.join_timeout;
        if self.await_link(time, State::is_up)? {
            return Ok(());
        }
        let message = format!("{}, and no master came back within {time:?}", loss.message());
        Err(Error::new(ErrorKind::PeerLost, message).with_peer(0))
    }

    fn await_link(&self, time: Duration, ready: impl Fn(&State) -> bool) -> Result<bool> {
        let waits = |state: &mut State| self.joined().is_ok() && !ready(state);
        let waited = self.link.changed.wait_timeout_while(lock(&self.link.state), time, waits);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        self.joined().map(|()| ready(&state))
    }

    /// One try. It fails once this process is ending.
    fn rejoin_once_lost(&self, store: Option<&StoreAddress>) -> Result<()> {
        self.await_link(Duration::MAX, |state| !state.is_up() || state.summoner.is_some())?;
        let (control, summoner) = (self.control()?, lock(&self.link.state).summoner.take());
        let last = control.peer.get().filter(|_| !self.draining.load(SeqCst));
        let last = last.ok_or_else(shut_down)?;
        if control.check().is_ok() && summoner.as_ref().is_none_or(|it| it.is(last)) {
            return Ok(());
        }
        let describe = |last| format!("lost {last}: another process has taken its place");
        control.fail(control.blame(ErrorKind::PeerLost, describe));
        lock(&self.roster).peers.entry(0).and_modify(|master| master.present = false);

        let master = match (&summoner, store) {
            _ if self.info.member.global_rank == 0 => Ok(self.info.clone()),
            (Some(summoner), None) => Ok(summoner.clone()),
            (None, None) => Ok(MemberInfo::clone(last)),
            (_, Some(store)) => self.look_up_master(store),
        };
        self.joined()?;
        let verdict = master.map(|master| {
            let roster = lock(&self.roster);
            let known = roster.peers.values().map(|it| (MemberInfo::clone(&it.info), it.present));
            let application =
                Application { returning: true, known: known.collect(), ..self.application() };
            drop(roster);
            self.apply(master, application, Deadline::after(ANSWER_WITHIN))
        });
        match verdict {
            Ok(Verdict::Final(Ok(()))) => return Ok(()),
            Ok(Verdict::Taken(error)) => {
                let message = format!("this process was replaced: {}", error.message());
                dist_core::log::warn!("{message}");
                self.replaced.get_or_init(|| Error::new(ErrorKind::Aborted, message));
                self.close(Duration::ZERO);
            }
            _ => {}
        }
        // A summoner is tried until it admits this process, or another summons it.
        if !self.await_link(RETRY_EVERY, |state| state.summoner.is_some())? {
            let newer = &mut lock(&self.link.state).summoner;
            *newer = newer.take().or(summoner);
        }
        Ok(())
    }

    fn look_up_master(&self, at: &StoreAddress) -> Result<MemberInfo> {
        let mut options = at.options.clone();
        options.timeout = ANSWER_WITHIN;
        let store = TcpStore::connect_within(&at.host, at.port, &options, ANSWER_WITHIN)?;
        let key = self.key(store.add(&self.key("latest"), 0)?);
        let master = read_info(&key, store.get(&key, ANSWER_WITHIN)?)?;
        *lock(&self.master_ip) = store.server_addr().ip();
        Ok(master)
    }
}
