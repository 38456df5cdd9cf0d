//! A scope in which `tracing` warnings are failures.

use std::fmt::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};

use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Event, Level, Metadata, Subscriber};

/// Runs `body`, and then fails the test if a `tracing` warning or error was logged meanwhile.
///
/// In a body that has a process to itself (`ranks`, `isolated`), events of all threads count.
/// Elsewhere other tests share the process, so only this thread's do.
///
/// # Panics
/// With the events. In a process of its own, also if another global subscriber is installed,
/// since other threads' events would go unseen.
#[track_caller]
pub fn deny_warnings<T>(body: impl FnOnce() -> T) -> T {
    let collector = collector();
    let earlier = collector.events().len();
    // While only one dispatcher exists, `tracing` disables for good a call site that is first
    // reached on a thread without it.
    let _second = Dispatch::new(NoSubscriber::new());
    let value = tracing::subscriber::with_default(collector.clone(), body);
    let events = &collector.events()[earlier..];
    assert!(events.is_empty(), "warnings are denied, but there were:\n{}", events.join("\n"));
    value
}

#[track_caller]
fn collector() -> Collector {
    #[cfg(feature = "ranks")]
    if crate::process::is_running_a_body() {
        static GLOBAL: std::sync::LazyLock<Option<Collector>> = std::sync::LazyLock::new(|| {
            let collector = Collector::default();
            tracing::subscriber::set_global_default(collector.clone()).ok().map(|()| collector)
        });
        return GLOBAL
            .clone()
            .expect("`deny_warnings` must be the only global `tracing` subscriber");
    }
    Collector::default()
}

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<String>>>);

impl Collector {
    fn events(&self) -> Vec<String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let site = event.metadata();
        let (file, line) = (site.file().unwrap_or(site.target()), site.line().unwrap_or(0));
        let mut text = format!("{} at {file}:{line}:", site.level());
        event.record(&mut |field: &tracing::field::Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, " {value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(text);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
