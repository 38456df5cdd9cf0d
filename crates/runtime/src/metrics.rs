//! Passes the groups' [`Stats`] on to the `metrics` facade, once a second and when the world ends.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use dist_core::flight::{Logbook, Observer};
use dist_core::fork::{Owner, lock};
use dist_core::{Error, Result, Stats};
use metrics::{Unit, counter, describe_counter};

const EVERY: Duration = Duration::from_secs(1);
const CALLS: &str = "dist_calls_total";
const BYTES: &str = "dist_bytes_total";
const WAITED: &str = "dist_waited_microseconds_total";

/// Each world, and what has been published of it.
type Worlds = Vec<(Arc<Logbook>, HashMap<String, Stats>)>;

#[derive(Debug)]
struct Counters {
    rank: String,
    worlds: Mutex<Worlds>,
}

#[derive(Debug)]
pub(crate) struct Publisher(Arc<Counters>, Owner);

impl Publisher {
    pub(crate) fn start(rank: usize) -> Result<Self> {
        let counters = Arc::new(Counters { rank: rank.to_string(), worlds: Mutex::default() });
        let weak: Weak<_> = Arc::downgrade(&counters);
        let publish = move || {
            while weak.upgrade().map(|counters| counters.publish()).is_some() {
                std::thread::sleep(EVERY);
            }
        };
        let thread = std::thread::Builder::new().name("dist-metrics".into()).spawn(publish);
        thread.map_err(|cause| Error::io("start a thread", cause))?;
        Ok(Self(counters, Owner::current()))
    }
}

impl Counters {
    fn publish(&self) {
        describe_counter!(CALLS, Unit::Count, "Calls begun");
        describe_counter!(BYTES, Unit::Bytes, "The sizes of each call's larger buffer");
        describe_counter!(WAITED, Unit::Microseconds, "Time spent waiting for other ranks");
        let figures = |it: Stats| [it.calls, it.bytes, it.waited.as_micros() as u64];
        lock(&self.worlds).retain_mut(|(logbook, published)| {
            let is_open = !logbook.is_closed();
            for (group, stats) in logbook.totals() {
                let before = figures(published.insert(group.clone(), stats).unwrap_or_default());
                let labels = [("rank", self.rank.clone()), ("group", group)];
                for ((name, now), before) in
                    [CALLS, BYTES, WAITED].into_iter().zip(figures(stats)).zip(before)
                {
                    counter!(name, &labels).increment(now.saturating_sub(before));
                }
            }
            is_open
        });
    }
}

impl Observer for Publisher {
    fn watch(&self, logbook: &Arc<Logbook>, _: &[usize]) {
        lock(&self.0.worlds).push((logbook.clone(), HashMap::new()));
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            self.0.publish();
        }
    }
}
