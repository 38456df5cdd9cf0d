//! One process's state, which its agents, handlers and I/O thread share.

use std::borrow::Cow;
use std::collections::HashMap;
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use dist_core::auth::random_id;
use dist_core::fork::Owner;
use dist_core::{Error, ErrorKind, Result};
use dist_net::{Acceptor, Listener};
use dist_store::TcpServer;
use serde::de::DeserializeOwned;

use crate::builder::Config;
use crate::limits::DEEPEST;
use crate::master::{Master, Scope};
use crate::method::Handler;
use crate::net::channel::PeerChannel;
use crate::net::dialing::Dialing;
use crate::net::frame::Kind;
use crate::net::mailbox::Mailbox;
use crate::net::reactor::Reactor;
use crate::pool::Pool;
use crate::rejoin::Link;
use crate::reply::Slot;
use crate::roster::{MemberInfo, Roster};
use crate::spin::Spinner;
use crate::{Member, Reply, Target, invalid, lock, serve, shut_down};
use dist_core::codec::Payload;

pub(crate) struct Node {
    /// Checked before any lock is taken.
    pub(crate) owner: Owner,
    pub(crate) config: Config,
    pub(crate) info: MemberInfo,
    /// What an unspecified address on a member's info stands for.
    pub(crate) master_ip: Mutex<IpAddr>,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) spinner: Arc<Spinner>,
    pub(crate) roster: Mutex<Roster>,
    pub(crate) handlers: Mutex<HashMap<String, Handler>>,
    /// By depth.
    pub(crate) pools: Vec<Arc<Pool>>,
    /// Set once joining has succeeded or failed.
    pub(crate) join_ended: OnceLock<()>,
    pub(crate) link: Link,
    /// Why this process was shut down, if another has taken its rank.
    pub(crate) replaced: OnceLock<Error>,
    /// Each is held during this process's part in a round of that scope.
    pub(crate) in_round: [Mutex<()>; Scope::COUNT],
    pub(crate) calls_started: AtomicU64,
    /// Everyone is shutting down, so only handlers may still make calls.
    pub(crate) draining: AtomicBool,
    /// On the master, the store that the others find it by.
    pub(crate) store_server: Mutex<Option<TcpServer>>,
    closed: AtomicBool,
    io_thread: Mutex<Option<JoinHandle<()>>>,
}

impl Node {
    /// Starts listening and serving. The node has yet to join.
    pub(crate) fn start(
        config: Config,
        member: Member,
        listener: Listener,
        master_ip: IpAddr,
    ) -> Result<Arc<Self>> {
        let failed = |cause| Error::io("start RPC", cause);
        let address: SocketAddr = listener.local_addr().map_err(failed)?;
        let master = (member.global_rank == 0).then(|| Master::new(config.terms, &member));
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let pid = std::process::id();
        let info = MemberInfo { member, host, pid, address, listener_id: random_id()?, serial: 0 };
        let acceptor =
            Acceptor::new(listener, crate::net::options(&config, &info)).map_err(failed)?;
        let (reactor, mailbox) = Reactor::new(acceptor, master).map_err(failed)?;
        let spinner = Arc::new(Spinner::new(config.spin));
        let node = Arc::new(Self {
            pools: (0..=DEEPEST).map(|_| Pool::new(config.threads, Arc::clone(&spinner))).collect(),
            owner: Owner::current(),
            config,
            info,
            master_ip: Mutex::new(master_ip),
            mailbox: Arc::new(mailbox),
            spinner,
            roster: Mutex::default(),
            handlers: Mutex::default(),
            join_ended: OnceLock::new(),
            link: Link::default(),
            replaced: OnceLock::new(),
            in_round: Default::default(),
            calls_started: AtomicU64::new(0),
            draining: AtomicBool::new(false),
            store_server: Mutex::new(None),
            closed: AtomicBool::new(false),
            io_thread: Mutex::new(None),
        });
        let (driven, thread) = (Arc::clone(&node), thread::Builder::new().name("dist-rpc".into()));
        *lock(&node.io_thread) = Some(thread.spawn(move || reactor.run(&driven)).map_err(failed)?);
        Ok(node)
    }

    pub(crate) fn learn(&self, info: &MemberInfo, present: bool) {
        // Failing calls wakes their tasks, so it waits until the roster is unlocked.
        let replaced = lock(&self.roster).learn(info, present);
        if let Some(channel) = replaced {
            let describe = |old| format!("lost {old}: {info} has taken its place");
            channel.fail(channel.blame(ErrorKind::PeerLost, describe));
        }
    }

    /// `None` in a forked child, which knows of nobody.
    pub(crate) fn roster(&self) -> Option<MutexGuard<'_, Roster>> {
        (!self.owner.is_inherited()).then(|| lock(&self.roster))
    }

    /// Fails after shutdown, and in a forked child.
    pub(crate) fn joined(&self) -> Result<()> {
        self.owner.check()?;
        match self.closed.load(SeqCst) {
            true => Err(self.replaced.get().cloned().unwrap_or_else(shut_down)),
            false => Ok(()),
        }
    }

    /// `lend` gets the call's connection and id before it is sent.
    pub(crate) fn call<R: DeserializeOwned>(
        &self,
        target: Target<'_>,
        (kind, method): (Kind, Cow<'static, str>),
        arguments: &Payload,
        timeout: Duration,
        lend: impl FnOnce(&Arc<PeerChannel>, u64),
    ) -> Result<Reply<R>> {
        let depth = serve::depth_of_next_call();
        if depth > DEEPEST {
            let message =
                format!("cannot call {method}: calls are nested more than {DEEPEST} deep");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        if depth == 0 && self.draining.load(SeqCst) {
            return Err(shut_down());
        }
        let (channel, callee) = self.channel_to(target)?;
        let slot = Arc::new(Slot::new(method, callee, Arc::clone(&self.spinner)));
        channel.start((kind, depth), &slot, arguments, timeout, |id| lend(&channel, id))?;
        self.calls_started.fetch_add(1, SeqCst);
        Ok(Reply::new(slot))
    }

    fn channel_to(&self, target: Target<'_>) -> Result<(Arc<PeerChannel>, Arc<MemberInfo>)> {
        self.joined()?;
        let (me, terms) = (&self.info.member, self.config.terms);
        let mut roster = lock(&self.roster);
        let global_rank = roster.global_rank(&terms, target)?;
        let (role, rank) = terms.locate(global_rank)?;
        if !me.role.may_call(role) {
            return Err(invalid(format!(
                "{me} cannot call {role} {rank}: workers call only workers, and servers and \
                 clients only servers and clients"
            )));
        }
        let Some(peer) = roster.peers.get_mut(&global_rank) else {
            let error = Error::new(ErrorKind::PeerLost, format!("{role} {rank} has not joined"));
            return Err(error.with_peer(global_rank));
        };
        let info = Arc::clone(&peer.info);
        let channel = match &peer.channel {
            _ if !peer.present => {
                return Err(info.blame(ErrorKind::PeerLost, format!("{info} has died or left")));
            }
            Some(channel) if channel.failed_at().is_none() => channel,
            _ => {
                let channel = Dialing::start(self, Arc::clone(&info))?;
                channel.tell(Kind::Hello, &self.link.hello());
                peer.channel.insert(channel)
            }
        };
        Ok((Arc::clone(channel), info))
    }

    /// Stops serving and fails every pending call, after at most `flush_within` for output.
    pub(crate) fn close(&self, flush_within: Duration) {
        if self.owner.is_inherited() {
            return;
        }
        self.closed.store(true, SeqCst);
        self.join_ended.get_or_init(|| ());
        self.link.wake();
        lock(&self.store_server).take();
        self.pools.iter().for_each(|pool| pool.close());
        self.mailbox.stop(flush_within);
        // A task's waker runs on the I/O thread, and may drop the task's `Rpc` there.
        let io_thread = lock(&self.io_thread).take();
        if let Some(io_thread) = io_thread.filter(|it| it.thread().id() != thread::current().id()) {
            _ = io_thread.join();
        }
        // Handlers may own agents, which would keep this node alive.
        let handlers = mem::take(&mut *lock(&self.handlers));
        drop(handlers);
        lock(&self.roster).peers.values_mut().for_each(|peer| peer.channel = None);
    }
}
