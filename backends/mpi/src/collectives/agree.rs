//! Before any data moves, the ranks make sure that they are in the same call. MPI does not.

use dist_core::backend::Signature;
use dist_core::{DType, Error, ErrorKind, ReduceOp, Result};

use super::Collective;
use super::staging::Step;
use super::wire::Wire;

impl Collective<'_> {
    /// Compares signatures, which is also a barrier.
    pub(super) fn agree(&mut self) -> Result<()> {
        let [a, b, c] = Signature::of(self.op, self.sequence).to_words();
        // If the greatest of a word and of its complement are both ours, so are everyone's.
        let ours = [a, b, c, !a, !b, !c];
        if self.greatest(ours)? == ours {
            return Ok(());
        }
        let all = self.trade(Step::AllGather { even: true }, &[[a, b, c]])?;
        let calls = all.into_iter().map(Signature::from_words);
        let error = Signature::compare(self.group.members.iter().copied().zip(calls));
        Err(error.unwrap_or_else(|| Error::new(ErrorKind::Backend, "MPI_MAX gave a wrong result")))
    }

    /// Compares an uneven all-to-all's counts pair by pair, and returns the greatest on any rank.
    pub(super) fn agree_on_counts(&mut self, sent: &[usize], expected: &[usize]) -> Result<usize> {
        let sent: Vec<_> = sent.iter().map(|&count| [count as u64]).collect();
        let coming = self.trade(Step::AllToAll { even: true }, &sent)?.into_flattened();
        if let Some(from) = (0..coming.len()).find(|&from| coming[from] != expected[from] as u64) {
            let (sender, me) = (self.group.members[from], self.group.members[self.group.rank]);
            let message = format!(
                "mismatch: rank {sender} sends {} elements to rank {me}, which expects {}",
                coming[from], expected[from]
            );
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        // No rank gets past this unless all got past the comparison.
        let [longest] = self.greatest([coming.into_iter().max().unwrap_or(0)])?;
        Ok(longest as usize)
    }

    /// The greatest of each word, read as signed, over all ranks.
    fn greatest<const N: usize>(&mut self, words: [u64; N]) -> Result<[u64; N]> {
        let max = Wire::new(DType::I64, Some(ReduceOp::Max)).reduction()?;
        self.stage_words(&[words], 1);
        self.step(Step::AllReduce(max))?;
        Ok(self.words_from(0))
    }

    /// Runs `step`, which sends `parts` and brings one such part from each rank.
    fn trade<const N: usize>(&mut self, step: Step, parts: &[[u64; N]]) -> Result<Vec<[u64; N]>> {
        self.stage_words(parts, self.size());
        self.step(step)?;
        Ok((0..self.size()).map(|rank| self.words_from(rank)).collect())
    }

    fn stage_words<const N: usize>(&mut self, parts: &[[u64; N]], coming: usize) {
        let staging = self.pending.memory();
        staging.send.lay_out(std::iter::repeat_n(8 * N, parts.len()));
        staging.receive.lay_out(std::iter::repeat_n(8 * N, coming));
        for (index, words) in parts.iter().enumerate() {
            staging.send.part(index).copy_from_slice(bytemuck::cast_slice(words));
        }
    }

    fn words_from<const N: usize>(&mut self, index: usize) -> [u64; N] {
        let mut words = [0; N];
        words.copy_from_slice(bytemuck::cast_slice(self.pending.memory().receive.part(index)));
        words
    }
}
