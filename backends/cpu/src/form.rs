//! Forming a group: one barrier over the endpoint, which also says where the group's boards are.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;

use dist_core::Result;
use dist_core::backend::Connect;

use crate::collectives::{Algorithm, Runner, Waiter, block_on};
use crate::group::Group;
use crate::schedule::{Plan, Sizes};
use crate::shm::{Board, BoardLayout, BoardMemory, Segment};
use crate::transport::{Transfer, forming};
use crate::wait::Stop;

/// No board lies at the start of the shared memory.
const NO_BOARD: u64 = 0;

/// What a host has for a group that spans several. The worst counts for all.
const ROOMY: u64 = 0;
const SCARCE: u64 = 1;
const LACKING: u64 = 2;

/// The members that share memory with this one, if any do.
struct Locals<'a> {
    segment: &'a Arc<Segment>,
    ranks: Box<[usize]>,
    /// Their indices among the peers of the host.
    indices: Box<[usize]>,
    /// The rank that finds room for the board.
    first: usize,
}

impl Locals<'_> {
    fn board(&self, offset: u64, layout: BoardLayout) -> Option<BoardMemory> {
        let (ranks, indices) = (self.ranks.clone(), self.indices.clone());
        BoardMemory::new(self.segment, offset as usize, layout, ranks, indices)
    }
}

impl Group {
    /// Call it once, before anything else.
    pub(crate) fn form(&self, request: &Connect) -> Result<()> {
        let options = &request.options;
        // Here, because a transfer may use them until the group has failed.
        let mut words = [0; 2];
        let mut waiter = Waiter::blocking(self, options.timeout);
        let algorithm = match self.locals() {
            Some(locals) if locals.ranks.len() == self.members.size() => {
                block_on(self.form_on_one_host(&locals, request, &mut words, &mut waiter))
            }
            locals => block_on(self.form_on_hosts(locals, request, &mut words, &mut waiter)),
        };
        let algorithm = algorithm.map_err(|stop| self.fail(stop, options.timeout))?;
        // SAFETY: nobody else has the group yet.
        *unsafe { self.algorithm() } = Some(algorithm);
        self.complete(0);
        self.endpoint.act(|state| state.protocol.formed(self.id));
        Ok(())
    }

    fn locals(&self) -> Option<Locals<'_>> {
        let segment = self.endpoint.segment()?;
        let peers = self.members.peers.iter().enumerate();
        let (ranks, indices): (Vec<_>, Vec<_>) =
            peers.filter_map(|(rank, &peer)| Some((rank, segment.local_of(peer)?))).unzip();
        let first = *ranks.iter().min_by_key(|&&rank| self.members.peers[rank])?;
        (ranks.len() > 1).then(|| Locals {
            segment,
            ranks: ranks.into(),
            indices: indices.into(),
            first,
        })
    }

    fn keep(&self, memory: BoardMemory) -> Board {
        let memory = self.board.get_or_init(|| Arc::new(memory)).clone();
        Board::new(memory, self.members.rank, self.endpoint.config.tuning)
    }

    async fn form_on_one_host(
        &self,
        locals: &Locals<'_>,
        request: &Connect,
        words: &mut [u64; 2],
        waiter: &mut Waiter<'_>,
    ) -> Result<Algorithm, Stop> {
        let (Self { members, endpoint, .. }, size) = (self, self.members.size());
        let chunk_bytes =
            if request.only_compares { 0 } else { endpoint.config.tuning.chunk_bytes };
        let layout = BoardLayout::for_whole_group(size, chunk_bytes);
        let allocate = || locals.segment.allocate_board(layout, &locals.indices, true);
        let own = (locals.first == members.rank).then(allocate).flatten();
        words[0] = own.map_or(NO_BOARD, |offset| offset as u64);
        self.agree(words, waiter).await?;
        // One host reduces in rank order, with a board or without.
        let plan = || Plan::new(members.rank, Plan::apart(size), self.sizes(ROOMY), true);
        Ok(match locals.board(words[0], layout) {
            Some(memory) => Algorithm::Board(self.keep(memory)),
            None => self.scheduled(plan(), None),
        })
    }

    fn scheduled(&self, plan: Plan, board: Option<Board>) -> Algorithm {
        Algorithm::Scheduled(
            Runner::new(plan, board, self.endpoint.config.tuning.uncached_bytes).into(),
        )
    }

    fn sizes(&self, room: u64) -> Sizes {
        Sizes::new(self.members.size(), &self.endpoint.config.tuning, room == SCARCE)
    }

    async fn form_on_hosts(
        &self,
        locals: Option<Locals<'_>>,
        request: &Connect,
        words: &mut [u64; 2],
        waiter: &mut Waiter<'_>,
    ) -> Result<Algorithm, Stop> {
        let me = self.members.rank;
        let layout = |it: &Locals<'_>, room| {
            BoardLayout::for_host(it.ranks.len(), self.sizes(room).slot_bytes())
        };
        let allocate = |it: &Locals<'_>| {
            let with = |room| {
                Some(
                    it.segment.allocate_board(layout(it, room), &it.indices, room == SCARCE)?
                        as u64
                        | room,
                )
            };
            (!request.only_compares)
                .then(|| with(ROOMY))
                .flatten()
                .or_else(|| with(SCARCE))
                .unwrap_or(NO_BOARD | LACKING)
        };
        // An offset is that of a page, so it shares a word with the room.
        let own = locals.as_ref().filter(|it| it.first == me).map_or(ROOMY, allocate);
        words[0] = own & 3;
        self.agree(words, waiter).await?;
        let (worst, mut memory) = (words[0], None);
        if let Some(locals) = &locals {
            words[0] = own;
            let (word, is_first) = (words.as_mut_ptr().cast(), locals.first == me);
            let transfer = |rank| Transfer::new(is_first, rank, forming(&self.members), word, 8);
            let others = locals.ranks.iter().copied().filter(|&rank| is_first && rank != me);
            // SAFETY: the caller keeps the words until the group has failed, if this does.
            unsafe {
                let sending = waiter.send(others.map(transfer))?;
                waiter.receive((!is_first).then(|| transfer(locals.first)), sending, 0).await?;
            }
            memory = locals.board(words[0] & !3, layout(locals, words[0] & 3));
        }
        let (hosts, board) = match worst {
            LACKING => (Plan::apart(self.members.size()), None),
            _ => (self.hosts(), memory.map(|memory| self.keep(memory))),
        };
        let plan = Plan::new(me, hosts, self.sizes(worst), request.options.deterministic);
        Ok(self.scheduled(plan, board))
    }

    /// Leaves the greatest of all members' first `words` there. It goes round in the order of the
    /// roster, so that ranks which list the members differently still meet, and see that they do.
    async fn agree(&self, words: &mut [u64; 2], waiter: &mut Waiter<'_>) -> Result<(), Stop> {
        let call = forming(&self.members);
        for distance in self.members.distances() {
            let ([to, from], [mine, theirs]) = (self.members.around(distance), &mut *words);
            let transfer =
                |is_send, rank, word: *mut u64| Transfer::new(is_send, rank, call, word.cast(), 8);
            // SAFETY: the caller keeps the words until the group has failed, if this does.
            unsafe {
                let sending = waiter.send([transfer(true, to, mine)])?;
                waiter.receive([transfer(false, from, theirs)], sending, 0).await?;
            }
            words[0] = words[0].max(words[1]);
        }
        Ok(())
    }

    /// The ranks of each host, in order.
    fn hosts(&self) -> Vec<Vec<usize>> {
        let roster =
            self.endpoint.act(|state| state.protocol.roster().cloned()).unwrap_or_default();
        let (mut hosts, mut numbers) = (Vec::<Vec<_>>::new(), HashMap::new());
        for (rank, &peer) in self.members.peers.iter().enumerate() {
            let host = *numbers.entry(roster[peer].host).or_insert(hosts.len());
            hosts.resize(hosts.len().max(host + 1), Vec::new());
            hosts[host].push(rank);
        }
        hosts
    }
}
