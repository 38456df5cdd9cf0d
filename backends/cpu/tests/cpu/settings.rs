use dist_core::{Backend, ErrorKind, GroupOptions};
use dist_cpu::CpuBackend;

use crate::{Layout, ranks_with, set};

fn failure_to_connect(layout: Layout, adjust: fn(usize, &mut GroupOptions)) -> String {
    ranks_with(3, layout, adjust).try_run(|_| Ok(())).unwrap_err().to_string()
}

#[test]
fn no_rank_chooses_an_algorithm_on_its_own() {
    let error = failure_to_connect(Layout::Shm, |rank, options| {
        set(options, "cpu.chunk_bytes", 4096 << (rank / 2))
    });
    assert!(error.contains("differs on rank 2") && error.contains("chunk_bytes: 8192"), "{error}");
    let error = failure_to_connect(Layout::Tcp, |rank, options| options.deterministic = rank == 1);
    assert!(error.contains("differs on rank 1") && error.contains("deterministic true"), "{error}");
}

#[test]
fn no_rank_turns_encryption_off_on_its_own() {
    let error = failure_to_connect(Layout::Tcp, |rank, it| it.credentials.encrypt = rank != 1);
    assert!(error.contains("differs on rank 1") && error.contains("encrypt = false"), "{error}");
}

#[test]
fn shared_memory_alone_cannot_span_hosts() {
    let error =
        failure_to_connect(Layout::Blocks(2), |_, options| set(options, "transport", "shm"));
    assert!(
        error.contains("rank 2 (host1, pid") && error.contains("set transport to auto"),
        "{error}"
    );
}

#[test]
fn a_bad_value_names_its_setting() {
    for (key, value) in
        [("transport", "rdma"), ("cpu.chunk_bytes", "8"), ("keepalive", "NaN"), ("cpu.spin", "x")]
    {
        let mut options = GroupOptions::default();
        set(&mut options, key, value);
        let error = CpuBackend::new().probe(&options).unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.message().contains(key), "{error}");
    }
}

#[test]
fn ranks_talk_over_ipv6() {
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        dist_test::skip!("needs IPv6 on loopback");
    }
    let over_ipv6 =
        |_, options: &mut GroupOptions| options.address = std::net::Ipv6Addr::LOCALHOST.into();
    let all = ranks_with(3, Layout::Blocks(2), over_ipv6)
        .run(|group| group.all_gather_value(&group.rank()));
    assert_eq!(all, [[0, 1, 2]; 3]);
}

#[test]
fn with_no_token_a_world_listens_beyond_loopback_only_if_insecure() {
    let connect = |insecure| {
        let mut options = GroupOptions::default();
        (options.address, options.credentials.insecure) = ([192, 0, 2, 1].into(), insecure);
        options.timeout = std::time::Duration::from_millis(1);
        let backends = dist_core::Backends::new(std::sync::Arc::new(CpuBackend::new()));
        let store = std::sync::Arc::new(dist_core::MemoryStore::new());
        dist_core::Group::connect(backends, store, 1, 2, options).unwrap_err().kind()
    };
    // The one that is let through goes on to wait for rank 0.
    assert_eq!([false, true].map(connect), [ErrorKind::Config, ErrorKind::Timeout]);
}
