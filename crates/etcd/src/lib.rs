//! A [`Store`](dist_core::Store) on etcd, which outlives any one host.
//!
//! ```no_run
//! use dist_core::Store;
//! use dist_env::{Environment, Secret, Settings};
//! use dist_etcd::EtcdStore;
//!
//! let env = Environment::current();
//! let settings = Settings::load(&env)?;
//! let credentials = Secret::load(&env, &settings)?.credentials("job-7");
//! let store = EtcdStore::connect("etcd://a:2379,b:2379,c:2379", &credentials, &settings)?;
//! store.set("step", b"1")?;
//! # Ok::<(), dist_core::Error>(())
//! ```
//!
//! Building it takes `protoc`: on Debian, `protobuf-compiler` and `libprotobuf-dev`.
//!
//! # How long keys last
//!
//! The clients of one job id that overlap in time are a *run*, and share their keys. A client that
//! finds no living one begins a new run, which is empty.
//!
//! | keys | end at once when | and within `keepalive` when |
//! |---|---|---|
//! | taken with `lease` | their client is dropped | it dies, exits undropped, is cut off or suspended |
//! | all others | the last client is dropped | the last one ends in such a way |
//!
//! A change of etcd's leader starts that time anew. Until it has passed, a killed client counts as
//! living. So a job that is started again within `keepalive` of a kill continues the old run: it
//! sees the leased keys until they lapse, and keeps the others alive for as long as it runs.
//!
//! # What is in etcd
//!
//! | key | lease | value |
//! |---|---|---|
//! | `dist/JOB/run` | the run's, whose random id is `RUN` | that lease's time to live, encrypted |
//! | `dist/JOB/RUN/clients/ID` | the client's own | the number and outcome of its last write |
//! | `dist/JOB/RUN/keys/HMAC` | the run's, or a client's | the value, encrypted |

mod cipher;
mod cluster;
mod driver;
mod failure;
mod options;
mod route;
mod run;
mod session;
mod store;

pub use store::{EtcdStore, VALUE_BYTES};
