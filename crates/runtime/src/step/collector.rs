//! The thread that receives replies as they come, where a worker's send may wait for that.

use std::future::poll_fn;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};

use dist_core::fork::lock;
use dist_core::{Error, Result};

use super::receiver::Wait;
use super::ticket::Replies;

type Requests = mpsc::Sender<Arc<Mutex<Replies>>>;

pub(super) struct Collector(Option<(Requests, JoinHandle<()>)>);

impl Collector {
    pub(super) fn start() -> Result<Self> {
        let (sender, requests) = mpsc::channel::<Arc<Mutex<Replies>>>();
        let collect = move || {
            for replies in requests {
                // Its ticket can be polled meanwhile, and meets any error by itself.
                _ = pollster::block_on(poll_fn(|it| {
                    lock(&replies).receive(Wait::Wake(it.waker()))
                }));
            }
        };
        let thread = thread::Builder::new().name("dist-replies".into()).spawn(collect);
        Ok(Self(Some((sender, thread.map_err(|cause| Error::io("start a thread", cause))?))))
    }

    pub(super) fn add(&self, replies: &Arc<Mutex<Replies>>) {
        self.0.iter().for_each(|(sender, _)| _ = sender.send(replies.clone()));
    }
}

impl Drop for Collector {
    /// All replies have come by now, or the group has failed.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}
