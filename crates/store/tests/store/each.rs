//! Each store keeps the contract.

use std::sync::Arc;

use dist_core::{MemoryStore, PrefixStore};
use dist_store::FileStore;
use dist_store::limits::VALUE_BYTES;

use crate::contract::{check, check_leases, check_limits};
use crate::{LONG, connect, job, serve};

#[test]
fn memory_store() {
    let store = MemoryStore::new();
    check(&store, &store);
}

#[test]
fn prefix_store() {
    let inner = Arc::new(MemoryStore::new());
    for prefix in ["one", "two"] {
        check(&PrefixStore::new(prefix, inner.clone()), &PrefixStore::new(prefix, inner.clone()));
    }
}

#[test]
fn tcp_store() {
    for credentials in [job("", None), job("job", Some("secret"))] {
        let server = serve(&credentials);
        let [a, b] = [(); 2].map(|()| connect(server.local_addr().port(), &credentials).unwrap());
        check(&a, &b);
        check_limits(&a, VALUE_BYTES);
        check_leases(a, &b);
    }
}

#[test]
fn file_store() {
    let directory = tempfile::tempdir().unwrap();
    let [a, b] = [(); 2].map(|()| FileStore::join(directory.path().join("store"), LONG).unwrap());
    check(&a, &b);
    check_limits(&a, VALUE_BYTES);
}
