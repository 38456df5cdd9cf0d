//! Running a call that has arrived.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use dist_core::{Error, ErrorKind, Result};

use crate::net::channel::PeerChannel;
use crate::net::frame::Head;
use crate::node::Node;
use crate::pages::CallersPages;
use crate::roster::MemberInfo;
use crate::spin::Moment;
use crate::{Agent, Context, invalid, lock};
use dist_core::codec::Payload;

thread_local! {
    static NEXT_DEPTH: Cell<u8> = const { Cell::new(0) };
}

/// 0 outside handlers, and one more than the served call's depth within one.
pub(crate) fn depth_of_next_call() -> u8 {
    NEXT_DEPTH.get()
}

pub(crate) struct Request {
    pub(crate) channel: Arc<PeerChannel>,
    pub(crate) caller: Arc<MemberInfo>,
    pub(crate) head: Head,
    /// The caller's, on this process's clock.
    pub(crate) deadline: Moment,
    pub(crate) name: Vec<u8>,
    pub(crate) payload: Payload,
}

impl Request {
    pub(crate) fn submit(self, node: &Arc<Node>) {
        let (channel, head, size) = (Arc::clone(&self.channel), self.head, self.payload.size());
        let agent = Agent::new(Arc::clone(node));
        let pool = &node.pools[usize::from(head.depth)];
        if let Err(cause) = pool.submit(channel.id, Box::new(move || self.run(&agent))) {
            let action = format_args!("start a handler's thread on {}", node.info.member);
            channel.answer_call(head, size, Err(Error::io(action, cause)));
        }
    }

    fn run(self, agent: &Agent) {
        // A peer may hear that the world has formed, and call, before this process hears it.
        agent.node.join_ended.wait();
        let Some(request) = Arc::clone(&self.channel).park_if_backlogged(self) else { return };
        let Self { channel, caller, head, deadline, name, mut payload } = request;
        let (name, size) = (String::from_utf8_lossy(&name), payload.size());
        NEXT_DEPTH.set(head.depth + 1);
        let result = channel.check().and_then(|()| {
            if deadline <= agent.node.mailbox.clock.now() {
                return Err(Error::new(ErrorKind::Timeout, "its deadline passed before it began"));
            }
            let pages = &CallersPages::take(&channel, head, deadline, &mut payload)?;
            let context = Context { agent, caller: &caller.member, pages };
            context.conclude(invoke(&context, &name, payload))
        });
        let me = agent.me();
        let result = result.map_err(|error| {
            let message = format!("{name} failed on {me}: {}", error.message());
            Error::new(error.kind(), message).with_peer(me.global_rank)
        });
        channel.answer_call(head, size, result);
    }
}

fn invoke(context: &Context<'_>, name: &str, arguments: Payload) -> Result<Payload> {
    let node = &context.agent.node;
    let handler = lock(&node.handlers).get(name).cloned();
    let Some(handler) = handler else {
        let mut names: Vec<_> = lock(&node.handlers).keys().cloned().collect();
        names.sort();
        return Err(invalid(format!("it has no such handler, only {names:?}")));
    };
    catch_unwind(AssertUnwindSafe(|| handler(context, arguments))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("with no message");
        Err(Error::new(ErrorKind::Remote, format!("the handler panicked: {text}")))
    })
}
