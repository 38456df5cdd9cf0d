//! Flight records: each rank's last calls, who waits for whom, and where the ranks parted ways.

mod clock;
mod diagnose;
mod logbook;
mod record;
mod recorder;
mod ring;
mod site;
mod status;
mod trace;
mod verdict;

pub use diagnose::diagnose;
#[doc(hidden)]
pub use logbook::{Logbook, Observer};
pub use record::FlightRecord;
pub(crate) use recorder::Recorder;
#[doc(hidden)]
pub use recorder::Waiting;
pub(crate) use ring::Origin;
#[doc(hidden)]
pub use site::Site;
#[doc(hidden)]
pub use status::{Activity, Ranks, Span, Status};
pub use trace::write_trace;
#[doc(hidden)]
pub use verdict::{Finding, Silence, Survey, Verdict};
