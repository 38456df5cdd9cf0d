//! Carries out schedules on real channels and buffers.
#![allow(unsafe_code)]

use dist_core::backend::{Op, Signature};
use mio::Interest;

use super::Lane;
use super::channel::{Channel, Routes, attend};
use super::frame::{Header, Incoming, Outgoing, fill};
use crate::reduce::{Job, Reducer, Stage};
use crate::schedule::{self, Area, Plans, Span, Steps, Transfer};
use crate::wait::{Poll, Stop, Waiter};

#[derive(Debug)]
struct Sending {
    peer: usize,
    span: Span,
    progress: Outgoing,
}

#[derive(Debug)]
struct Receiving {
    peer: usize,
    span: Span,
    header: Incoming,
    filled: usize,
}

/// What is kept from call to call, so that none allocates.
#[derive(Debug)]
struct Workshop {
    routes: Routes,
    channels: Vec<Option<Box<Channel>>>,
    scratch: Vec<u8>,
    sends: Vec<Sending>,
    receives: Vec<Receiving>,
    spans: Vec<Span>,
    sources: Vec<*const u8>,
}

// SAFETY: the pointers in `sources` are only used during the step that stores them.
unsafe impl Send for Workshop {}

#[derive(Debug)]
pub(crate) struct Runner {
    plans: Plans,
    workshop: Workshop,
}

impl Runner {
    pub(crate) fn new(routes: Routes, plans: Plans) -> Self {
        let channels = (0..routes.control.size()).map(|_| None).collect();
        let (scratch, sends, receives, spans, sources) = Default::default();
        Self {
            plans,
            workshop: Workshop { routes, channels, scratch, sends, receives, spans, sources },
        }
    }

    /// # Safety
    /// `op` is a collective that has passed the group's checks, and its buffers are valid.
    pub(crate) unsafe fn run(
        &mut self,
        op: &Op<'_>,
        call: Signature,
        reducer: Reducer,
        waiter: &mut Waiter<'_>,
    ) -> Result<(), Stop> {
        let mut running = Running { workshop: &mut self.workshop, op, call, reducer, waiter };
        schedule::run(&mut running, &self.plans, op)
    }
}

struct Running<'a, 'w> {
    workshop: &'a mut Workshop,
    op: &'a Op<'a>,
    call: Signature,
    reducer: Reducer,
    waiter: &'a mut Waiter<'w>,
}

/// The start and length of each area, valid until scratch next grows.
#[derive(Clone, Copy)]
struct Areas([(*mut u8, usize); 3]);

impl Areas {
    #[inline]
    fn locate(self, span: Span) -> *mut u8 {
        let (start, len) = self.0[span.area as usize];
        assert!(span.end() <= len, "a schedule stays within its buffers");
        start.wrapping_add(span.start)
    }
}

impl Workshop {
    /// Makes scratch hold `spans`, and says where everything is.
    fn areas(scratch: &mut Vec<u8>, op: &Op<'_>, spans: impl Iterator<Item = Span>) -> Areas {
        let needed = spans.filter(|span| span.area == Area::Scratch).map(Span::end).max();
        if let Some(needed) = needed.filter(|&needed| needed > scratch.len()) {
            scratch.resize(needed, 0);
        }
        let (input, output) =
            ((op.input.ptr, op.input.bytes()), (op.output.ptr, op.output.bytes()));
        Areas([input, output, (scratch.as_mut_ptr(), scratch.len())])
    }
}

impl Steps for Running<'_, '_> {
    fn exchange(
        &mut self,
        sends: impl IntoIterator<Item = Transfer>,
        receives: impl IntoIterator<Item = Transfer>,
    ) -> Result<(), Stop> {
        let workshop = &mut *self.workshop;
        workshop.sends.clear();
        workshop.receives.clear();
        let (progress, header) = Default::default();
        workshop.sends.extend(sends.into_iter().map(|(peer, span)| Sending {
            peer,
            span,
            progress,
        }));
        let receiving = |(peer, span)| Receiving { peer, span, header, filled: 0 };
        workshop.receives.extend(receives.into_iter().map(receiving));
        self.move_messages()
    }

    fn copy(&mut self, from: Span, to: Span) {
        let areas = Workshop::areas(&mut self.workshop.scratch, self.op, [from, to].into_iter());
        assert_eq!(from.len, to.len);
        // SAFETY: both spans lie in valid buffers.
        unsafe { areas.locate(to).copy_from(areas.locate(from), to.len) };
    }

    fn reduce(
        &mut self,
        sources: impl IntoIterator<Item = Span>,
        to: Span,
        count: usize,
        stage: Stage,
    ) {
        let Workshop { scratch, spans, sources: pointers, .. } = &mut *self.workshop;
        spans.clear();
        spans.extend(sources);
        let areas = Workshop::areas(scratch, self.op, spans.iter().copied().chain([to]));
        pointers.clear();
        pointers.extend(spans.iter().map(|&span| areas.locate(span).cast_const()));
        let job = Job { sources: pointers, result: areas.locate(to), copy: None, count };
        // SAFETY: the spans lie in valid buffers. The simulation checks that each holds `count`
        // elements, and that `to` is a source exactly or apart from all.
        unsafe { self.reducer.run(job, stage) };
    }
}

impl Running<'_, '_> {
    fn move_messages(&mut self) -> Result<(), Stop> {
        let Workshop { routes, channels, scratch, sends, receives, .. } = &mut *self.workshop;
        let spans = sends.iter().map(|send| send.span).chain(receives.iter().map(|it| it.span));
        let areas = Workshop::areas(scratch, self.op, spans);
        let (call, control, width) = (self.call, self.waiter.control, self.op.input.dtype.size());
        let open = |peer| Box::new(Channel::open(routes, peer, Lane::Collectives));

        self.waiter.until(control.bell(), |drowsy| {
            if drowsy && let Some(error) = control.left_before(call.sequence()) {
                return Err(Stop::Failed(error));
            }
            let mut moved = false;
            // A peer's second message waits while its first is unfinished.
            let mut held_up = None;
            for send in sends.iter_mut().filter(|send| !send.progress.is_done(send.span.len)) {
                if held_up == Some(send.peer) {
                    continue;
                }
                // SAFETY: the span lies in a valid buffer, and no receive of a step overlaps a send.
                let payload =
                    unsafe { std::slice::from_raw_parts(areas.locate(send.span), send.span.len) };
                let channel = channels[send.peer].get_or_insert_with(|| open(send.peer));
                moved |= attend(channel, drowsy, Interest::WRITABLE, |channel| {
                    Ok(send.progress.advance(channel, call, payload))
                })?;
                if !send.progress.is_done(payload.len()) {
                    held_up = Some(send.peer);
                }
            }
            let all_sent = held_up.take().is_none();
            for receive in receives.iter_mut().filter(|receive| !receive.is_done()) {
                let (peer, len) = (receive.peer, receive.span.len);
                if held_up == Some(peer) {
                    continue;
                }
                // SAFETY: as above, and the receives of a step do not overlap each other.
                let payload =
                    unsafe { std::slice::from_raw_parts_mut(areas.locate(receive.span), len) };
                let channel = channels[peer].get_or_insert_with(|| open(peer));
                moved |= attend(channel, drowsy, Interest::READABLE, |channel| {
                    let moved = receive.header.advance(channel);
                    match receive.header.header() {
                        None => Ok(moved),
                        Some(header) if header == (Header { call, len: len as u64 }) => {
                            Ok(fill(channel, payload, &mut receive.filled) | moved)
                        }
                        Some(header) if header.call != call => {
                            Err(Stop::differs(peer, header.call))
                        }
                        Some(header) => {
                            let coming = header.len as usize / width;
                            Err(Stop::Failed(control.counts_differ(peer, coming, len / width)))
                        }
                    }
                })?;
                if !receive.is_done() {
                    held_up = Some(peer);
                }
            }
            Ok(match (all_sent && held_up.is_none(), moved) {
                (true, _) => Poll::Done,
                (false, true) => Poll::Moved,
                (false, false) => Poll::Stuck,
            })
        })
    }
}

impl Receiving {
    #[inline]
    fn is_done(&self) -> bool {
        self.filled == self.span.len && self.header.header().is_some()
    }
}
