//! Saying goodbye when the process exits without dropping its groups.
//!
//! Otherwise `process::exit` after the last collective would look like a death to a rank that is
//! still finishing that collective.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, Once, Weak};

use super::Control;
use crate::lock;

static LIVE: Mutex<Vec<Weak<Control>>> = Mutex::new(Vec::new());
static OWNER: std::sync::OnceLock<u32> = std::sync::OnceLock::new();

pub(super) fn say_goodbye_at_exit(control: &Arc<Control>) {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| {
        OWNER.get_or_init(std::process::id);
        // SAFETY: the function lives as long as the process, since backends are never unloaded.
        unsafe { libc::atexit(leave_all) };
    });
    let mut live = lock(&LIVE);
    live.retain(|control| control.strong_count() > 0);
    live.push(Arc::downgrade(control));
}

extern "C" fn leave_all() {
    // A forked child shares our sockets, and must not speak for its parent.
    if OWNER.get() == Some(&std::process::id()) {
        for control in lock(&LIVE).iter().filter_map(Weak::upgrade) {
            control.leave(&mut lock(&control.state));
        }
    }
}
