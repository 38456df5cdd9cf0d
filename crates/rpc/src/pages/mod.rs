//! Calls that send from and receive into their users' own memory.
//!
//! A call carries only the [`Shape`] of its pages. The caller's follow once the handler has said
//! where they go, so no connection ever holds pages that have no place yet.

mod caller;
mod handler;

use std::marker::PhantomData;

pub use caller::Transfer;
use dist_core::backend::RawBuf;
use dist_core::{Buf, BufMut, DType, Device, Error, ErrorKind, Result};
pub(crate) use handler::CallersPages;
use serde::{Deserialize, Serialize};

/// The memory that a call sends from and receives into: slices of any
/// [`Element`](dist_core::Element), or a [`Buf`] or [`BufMut`] for a dtype chosen at run time.
///
/// In each direction the two sides must have the same elements in the same order. They may cut
/// them into pages differently.
#[derive(Debug, Default)]
#[must_use]
pub struct Pages<'a> {
    sent: Vec<RawBuf>,
    received: Vec<RawBuf>,
    borrow: PhantomData<&'a mut ()>,
}

impl<'a> Pages<'a> {
    /// No pages yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds pages for the handler to [`receive`](crate::Context::receive).
    pub fn send<T: 'a>(mut self, pages: impl IntoIterator<Item: Into<Buf<'a, T>>>) -> Self {
        self.sent.extend(pages.into_iter().map(|page| page.into().raw()));
        self
    }

    /// Adds pages for what the handler will [`send`](crate::Context::send).
    pub fn receive<T: 'a>(mut self, pages: impl IntoIterator<Item: Into<BufMut<'a, T>>>) -> Self {
        self.received.extend(pages.into_iter().map(|page| page.into().raw()));
        self
    }
}

/// The runs of elements of one dtype in a list of pages.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Shape(Vec<(DType, usize)>);

impl Shape {
    /// Refuses all but host memory.
    fn of(pages: &[RawBuf]) -> Result<Self> {
        let mut runs = Vec::<(DType, usize)>::new();
        for &RawBuf { dtype, count, device, .. } in pages.iter().filter(|page| page.count > 0) {
            if device != Device::Host {
                let message = format!("RPC cannot move pages on {device}; copy them to the host");
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            match runs.last_mut() {
                Some((last, sum)) if *last == dtype => *sum = sum.saturating_add(count),
                _ => runs.push((dtype, count)),
            }
        }
        Ok(Self(runs))
    }

    /// The first run of each that differs, in words.
    fn difference(&self, other: &Self) -> Option<[String; 2]> {
        let at = (0..self.0.len().max(other.0.len())).find(|&i| self.0.get(i) != other.0.get(i))?;
        let place = if at == 0 { String::new() } else { format!(" after {at} runs that agree") };
        Some([self, other].map(|shape| match shape.0.get(at) {
            Some((dtype, count)) => format!("{count} {dtype}{place}"),
            None => format!("nothing{place}"),
        }))
    }
}
