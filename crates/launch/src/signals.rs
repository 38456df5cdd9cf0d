//! The launcher's own signals.
#![allow(unsafe_code)]

use std::sync::mpsc::Sender;

use dist_core::{Error, Result};
use rustix::process::{Signal, getpid, kill_process};
use signal_hook::iterator::{Handle, Signals};

use crate::events::Event;
use crate::start_thread;

const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
const OTHERS: [Signal; 4] = [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::CONT];

pub(crate) fn ends_job(signal: Signal) -> bool {
    ENDING.contains(&signal)
}

/// What Ctrl-Z would have done, had it not been caught.
pub(crate) fn suspend_self() {
    let _ = kill_process(getpid(), Signal::STOP);
}

pub(crate) fn name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), str::to_owned)
}

/// Turns signals into events until it is dropped.
pub(crate) struct Catcher(Handle);

impl Catcher {
    pub(crate) fn start(events: Sender<Event>) -> Result<Self> {
        let under_nohup = is_ignored(Signal::HUP);
        let wanted =
            ENDING.into_iter().chain(OTHERS).filter(|&s| !(under_nohup && s == Signal::HUP));
        // With that caught, a write past `ulimit -f` is an error.
        let mut caught = Signals::new(wanted.chain([Signal::XFSZ]).map(Signal::as_raw))
            .map_err(|cause| Error::io("catch signals", cause))?;
        let this = Self(caught.handle());
        start_thread("dist-signals", move || {
            let signals = caught.forever().filter_map(Signal::from_named_raw);
            for signal in signals.filter(|&signal| signal != Signal::XFSZ) {
                let _ = events.send(Event::Signal(signal));
            }
        })?;
        Ok(this)
    }
}

impl Drop for Catcher {
    fn drop(&mut self) {
        self.0.close();
    }
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
