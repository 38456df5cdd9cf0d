//! The blocking calls, each a shorthand for running one [`Call`].

use super::Group;
use crate::{Buf, BufMut, Call, ReduceOp, Result};

macro_rules! blocking {
    ($($(#[$doc:meta])* $name:ident($($argument:ident: $kind:ty),*);)*) => {
        impl Group {$(
            $(#[$doc])*
            #[doc = concat!("See [`Call::", stringify!($name), "`].")]
            #[inline]
            #[track_caller]
            pub fn $name<'a, T: 'a>(&self, $($argument: $kind),*) -> Result<()> {
                self.run(Call::$name($($argument),*))
            }
        )*}
    };
}

blocking! {
    /// Reduces every rank's `buffer` in place.
    all_reduce(buffer: impl Into<BufMut<'a, T>>, op: ReduceOp);
    /// Reduces every rank's `input` into `output`.
    all_reduce_into(input: impl Into<Buf<'a, T>>, output: impl Into<BufMut<'a, T>>, op: ReduceOp);
    /// Reduces every rank's `buffer` into the root's.
    reduce(buffer: impl Into<BufMut<'a, T>>, op: ReduceOp, root: usize);
    /// Copies the root's `buffer` to every rank.
    broadcast(buffer: impl Into<BufMut<'a, T>>, root: usize);
    /// Joins all ranks' inputs on every rank.
    all_gather(input: impl Into<Buf<'a, T>>, output: impl Into<BufMut<'a, T>>);
    /// Joins inputs of different lengths on every rank.
    all_gather_uneven(
        input: impl Into<Buf<'a, T>>, output: impl Into<BufMut<'a, T>>, counts: &'a [usize]
    );
    /// Joins row-major tensors along an inner axis on every rank.
    all_gather_inner(input: impl Into<Buf<'a, T>>, output: impl Into<BufMut<'a, T>>, rows: usize);
    /// Joins all ranks' inputs on the root.
    gather(input: impl Into<Buf<'a, T>>, output: impl Into<BufMut<'a, T>>, root: usize);
    /// Deals the root's input out in equal parts.
    scatter(input: impl Into<Buf<'a, T>>, output: impl Into<BufMut<'a, T>>, root: usize);
    /// Reduces the inputs, and gives each rank an equal part of the result.
    reduce_scatter(input: impl Into<Buf<'a, T>>, output: impl Into<BufMut<'a, T>>, op: ReduceOp);
    /// Reduces the inputs, and gives rank `r` `counts[r]` elements of the result.
    reduce_scatter_uneven(
        input: impl Into<Buf<'a, T>>, output: impl Into<BufMut<'a, T>>, counts: &'a [usize], op: ReduceOp
    );
    /// Sends an equal part of the input to each rank.
    all_to_all(input: impl Into<Buf<'a, T>>, output: impl Into<BufMut<'a, T>>);
    /// Sends parts of any lengths to each rank.
    all_to_all_uneven(
        input: impl Into<Buf<'a, T>>, input_counts: &'a [usize],
        output: impl Into<BufMut<'a, T>>, output_counts: &'a [usize]
    );
    /// Sends a message to one rank.
    send(buffer: impl Into<Buf<'a, T>>, to: usize, tag: u32);
    /// Receives a message from one rank.
    recv(buffer: impl Into<BufMut<'a, T>>, from: usize, tag: u32);
}

impl Group {
    /// Waits until every rank has made this call.
    #[inline]
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::barrier())
    }

    /// Reduces several buffers in place, in one call.
    #[track_caller]
    pub fn all_reduce_many<'a, T: 'a>(
        &self,
        buffers: impl IntoIterator<Item: Into<BufMut<'a, T>>>,
        op: ReduceOp,
    ) -> Result<()> {
        let calls = buffers.into_iter().map(|buffer| Call::all_reduce(buffer, op));
        self.batch(&mut calls.collect::<Vec<_>>())
    }
}
