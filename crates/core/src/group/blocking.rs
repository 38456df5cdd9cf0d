//! The blocking calls, each a shorthand for running one [`Call`].

use std::time::Duration;

use super::{Group, validate};
use crate::{Buf, BufMut, Call, Device, Envelope, OpKind, ReduceOp, Result};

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
    /// Joins all ranks' parts of `buffer` on every rank.
    all_gather_in_place(buffer: impl Into<BufMut<'a, T>>);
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
    /// Reduces the buffers, and leaves each rank its part of the result in its own.
    reduce_scatter_in_place(buffer: impl Into<BufMut<'a, T>>, op: ReduceOp);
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

    /// Receives the oldest message with `tag` from any rank. See [`Call::recv_up_to`].
    #[track_caller]
    pub fn recv_any<'a, T: 'a>(
        &self,
        buffer: impl Into<BufMut<'a, T>>,
        tag: u32,
    ) -> Result<Envelope> {
        self.recv_up_to(buffer, None, tag)
    }

    /// Receives a message that may be shorter than `buffer`. See [`Call::recv_up_to`].
    #[track_caller]
    pub fn recv_up_to<'a, T: 'a>(
        &self,
        buffer: impl Into<BufMut<'a, T>>,
        from: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<Envelope> {
        let (buffer, mut envelope) = (buffer.into(), Envelope::default());
        self.run(Call::recv_up_to::<T>(buffer, from, tag, &mut envelope))?;
        Ok(envelope)
    }

    /// Describes the message that a receive with these arguments would get, and leaves it there.
    ///
    /// `None` means that none came within `wait`, which may be zero and harms nothing.
    #[track_caller]
    pub fn probe(
        &self,
        from: impl Into<Option<usize>>,
        tag: u32,
        wait: Duration,
    ) -> Result<Option<Envelope>> {
        let (engine, from, unused) = (&self.engine, from.into(), &mut Envelope::default());
        engine.owner.check()?;
        let nothing: &mut [u8] = &mut [];
        let Call(op) = Call::recv_up_to(nothing, from, tag, unused);
        validate::check(&op, &op, self.rank(), self.size())?;
        let lacks = || engine.lacks(Device::Host, "probe for a message");
        let probed = engine.host.progress().ok_or_else(lacks)?.probe(from, tag, wait);
        probed.map_err(|error| engine.failed(OpKind::Recv, 0, error))
    }
}
