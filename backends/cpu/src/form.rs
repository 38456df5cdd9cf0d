//! Forming a group: one barrier over the endpoint, which also says where the group's board is.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;

use dist_core::{GroupOptions, Result};

use crate::collectives::{Algorithm, Runner, Waiter, block_on};
use crate::group::Group;
use crate::schedule::Plans;
use crate::shm::{Board, BoardMemory};
use crate::transport::{Transfer, forming};
use crate::wait::Stop;

/// No board lies at the start of the shared memory.
const NO_BOARD: u64 = 0;

impl Group {
    /// Call it once, before anything else.
    pub(crate) fn form(&self, options: &GroupOptions) -> Result<()> {
        let (members, tuning) = (&self.members, self.endpoint.config.tuning);
        let segment = self.endpoint.segment();
        let locals =
            segment.and_then(|it| members.peers.iter().map(|&peer| it.local_of(peer)).collect());
        let on_one_host: Option<(_, Box<[usize]>)> = segment.zip(locals);
        let allocate = on_one_host.as_ref().filter(|_| members.place() == 0);
        let own = allocate.and_then(|(segment, _)| segment.allocate_board(members.size()));
        // Here, because a transfer may use them until the group has failed.
        let mut words = [own.map_or(NO_BOARD, |offset| offset as u64), NO_BOARD];
        let waiter = Waiter::blocking(self, options.timeout);
        block_on(self.agree(&mut words, waiter))
            .map_err(|stop| self.fail(stop, options.timeout))?;

        let is_on_one_host = on_one_host.is_some();
        let board = |(segment, locals)| BoardMemory::new(segment, words[0] as usize, locals);
        let algorithm = match on_one_host.and_then(board) {
            Some(memory) => {
                let memory = self.board.get_or_init(|| Arc::new(memory));
                Algorithm::Board(Board::new(memory.clone(), members.rank, tuning))
            }
            // One host reduces in rank order, with a board or without.
            None => {
                let in_order = options.deterministic || is_on_one_host;
                Algorithm::Scheduled(Runner::new(Plans::new(
                    members.rank,
                    &self.hosts(),
                    &tuning,
                    in_order,
                )))
            }
        };
        // SAFETY: nobody else has the group yet.
        *unsafe { self.algorithm() } = Some(algorithm);
        self.complete(0);
        self.endpoint.act(|state| state.protocol.formed(self.id));
        Ok(())
    }

    /// Leaves the greatest of all members' first `words` there. It goes round in the order of the
    /// roster, so that ranks which list the members differently still meet, and see that they do.
    async fn agree(&self, words: &mut [u64; 2], mut waiter: Waiter<'_>) -> Result<(), Stop> {
        let call = forming(&self.members);
        for distance in self.members.distances() {
            let ([to, from], [mine, theirs]) = (self.members.around(distance), &mut *words);
            let transfer =
                |is_send, rank, word: *mut u64| Transfer::new(is_send, rank, call, word.cast(), 8);
            let transfers = [transfer(true, to, mine), transfer(false, from, theirs)];
            // SAFETY: the caller keeps the words until the group has failed, if this does.
            unsafe { waiter.exchange(transfers, 0).await? };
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
