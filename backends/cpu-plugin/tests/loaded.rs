//! The CPU backend does the same whether it is linked or loaded.

use std::sync::Arc;

use dist_core::{Backend, Backends, ErrorKind};
use dist_plugin::{Plugin, SearchPath};
use dist_test::ThreadRanks;
use dist_test::conformance::Suite;

#[allow(unsafe_code)]
fn loaded() -> Arc<dyn Backend> {
    let built = std::env::current_exe().unwrap().with_file_name("");
    let file = SearchPath::new(built.to_str().unwrap()).find("cpu").unwrap();
    // SAFETY: it is this package's own library.
    Arc::new(unsafe { Plugin::load(&file) }.unwrap())
}

/// Three ranks, dealt out over `hosts`: with two, both transports are used.
fn ranks(backend: Arc<dyn Backend>, hosts: usize) -> ThreadRanks {
    ThreadRanks::new(3, Backends::new(backend)).options(|rank, options| {
        options.host = format!("host{}", rank % hosts);
        options.deterministic = hosts > 1;
        options.params.insert("cpu.chunk_bytes".into(), "1024".into());
    })
}

#[test]
fn the_suite_passes_with_the_same_bits_linked_and_loaded() {
    for hosts in [1, 2] {
        let backends = [Arc::new(dist_cpu::CpuBackend::new()), loaded()];
        let [linked, loaded] =
            backends.map(|it| ranks(it, hosts).run(|world| Suite::new().run(world)));
        assert_eq!(linked, loaded);
    }
}

#[test]
fn shared_buffers_and_failures_cross_the_boundary() {
    let blamed = ranks(loaded(), 1).run(|world| {
        assert_eq!(world.alloc_shared::<f32>(1000)?.is_shared(), cfg!(target_os = "linux"));
        let odd = usize::from(world.rank() == 2);
        let error =
            world.all_gather(&vec![0_u8; 1 + odd], &mut vec![0_u8; 3 + 3 * odd]).unwrap_err();
        Ok((error.kind(), error.peer()))
    });
    assert_eq!(blamed, [(ErrorKind::Mismatch, Some(2)); 3]);
}
