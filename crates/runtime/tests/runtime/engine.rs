//! The engine initializer, with ranks as threads on the CPU backend.

use std::sync::Arc;
use std::time::Duration;
use std::{ptr, thread};

use dist_runtime::topology::{Axis, Mlp, Sizes};
use dist_runtime::{
    Device, DeviceKind, Engine, EngineConfig, Environment, Error, ErrorKind, Group, Init,
    MemoryStore, ReduceOp, Result,
};

use crate::assert_says;

/// Runs `body` on each rank, with what that rank needs to meet the others.
fn on_ranks<T: Send>(size: usize, body: impl Fn(usize, Init) -> T + Sync) -> Vec<T> {
    let init = Init::new().environment(Environment::default()).store(Arc::new(MemoryStore::new()));
    // Other tests come and go between two ranks' readings of the host's memory.
    let init = init.world_size(size).timeout(Duration::from_secs(60)).set("min_memory_percent", 10);
    thread::scope(|scope| {
        let start = |rank| {
            let (body, init) = (&body, init.clone().rank(rank));
            scope.spawn(move || body(rank, init))
        };
        let ranks: Vec<_> = (0..size).map(start).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn on_engines<T: Send>(
    size: usize,
    config: &EngineConfig,
    body: impl Fn(&Engine) -> Result<T> + Sync,
) -> Vec<T> {
    on_ranks(size, |_, init| body(&Engine::start_with(config, init).unwrap()).unwrap())
}

/// The error that all ranks got.
#[track_caller]
fn common_error(outcomes: Vec<Result<()>>) -> Error {
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{outcomes:?}");
    outcomes[0].clone().unwrap_err()
}

/// The global ranks that really take part in `group`.
fn participants(group: &Group) -> Result<Vec<usize>> {
    group.all_gather_value(&group.global_rank())
}

#[test]
fn every_axis_reaches_its_members_at_sizes_that_are_no_power_of_two() {
    let sizes = Sizes::default();
    for (size, sizes) in [
        (1, sizes),
        (3, sizes),
        (6, sizes.pp(2).attn_dp(3).moe_ep(3)),
        (6, sizes.attn_tp(3).dense_tp(2).vision_tp(1)),
    ] {
        let least_free = on_engines(size, &EngineConfig::new(sizes), |engine| {
            for &axis in Axis::ALL {
                assert_eq!(
                    participants(engine.group(axis)?)?,
                    engine.place().group(axis),
                    "{axis}"
                );
            }
            Ok(engine.least_free_memory())
        });
        assert!(least_free.iter().all(|&bytes| bytes > 0 && bytes == least_free[0]));
    }
}

#[test]
fn equal_member_lists_share_a_group_and_rare_ones_connect_on_first_use() {
    on_engines(
        4,
        &EngineConfig::new(
            Sizes::default().attn_tp(4).dense_tp(2).moe_tp(2).moe_ep(2).vision_tp(1),
        ),
        |engine| {
            assert!(ptr::eq(engine.group(Axis::DenseTp)?, engine.group(Axis::MoeTp)?));
            assert!(ptr::eq(engine.group(Axis::DenseDp)?, engine.group(Axis::MoeEp)?));
            assert_eq!(engine.group(Axis::AttnTp)?.name(), "world");
            Ok(())
        },
    );
    on_engines(4, &EngineConfig::new(Sizes::default().dense_tp(2)), |engine| {
        let has_copies = || format!("{:?}", engine.world().flight_record()).contains("dense.dp");
        assert!(!has_copies());
        // Ranks 1 and 3 never ask for theirs.
        if engine.world().rank() % 2 == 0 {
            assert_eq!(participants(engine.group(Axis::DenseDp)?)?, [0, 2]);
            assert!(has_copies());
        }
        engine.world().barrier()
    });
}

#[test]
fn ranks_form_only_their_own_group_whatever_they_formed_before() {
    let sums = on_engines(4, &EngineConfig::default(), |engine| {
        let (world, rank) = (engine.world(), engine.world().rank());
        let _earlier =
            (0..rank).map(|_| world.subgroup("own", &[rank])).collect::<Result<Vec<_>>>()?;
        let pair =
            world.subgroup("pair", if [0, 3].contains(&rank) { &[0, 3] } else { &[1, 2] })?;
        let mut sum = [10_u32.pow(rank as u32)];
        pair.all_reduce(&mut sum, ReduceOp::Sum).map(|()| sum[0])
    });
    assert_eq!(sums, [1001, 110, 110, 1001]);
}

#[test]
fn a_plan_gathers_three_none_and_one_tokens_with_the_custom_all_reduce_on_and_off() {
    for custom_all_reduce in [true, false] {
        let mut config = EngineConfig::new(Sizes::default().attn_dp(3).moe_ep(3));
        config.custom_all_reduce = custom_all_reduce;
        config.backend = Some("cpu:gloo,cuda:nccl".into());
        let batches: [&[i32]; 3] = [&[1, 2, 3, 4, 5, 6], &[], &[7, 8]];
        let results = on_engines(3, &config, |engine| {
            assert_eq!(engine.world().alloc_shared::<u8>(64)?.is_shared(), custom_all_reduce);
            let plan = engine.plan(Mlp::Moe, &[3, 0, 1])?;
            let refusal = engine.exchange(&plan.before_mlp, vec![0_i32; 5], 2).unwrap_err();
            assert_says(&refusal, &["rows of 2", "there are 5"]);

            let all =
                engine.exchange(&plan.before_mlp, batches[engine.world().rank()].to_vec(), 2)?;
            assert_eq!(all, [1, 2, 3, 4, 5, 6, 7, 8]);
            engine.exchange(&plan.after_mlp, all, 2)
        });
        assert_eq!(results, [&[3, 6, 9, 12, 15, 18][..], &[], &[21, 24]]);
    }
}

#[test]
fn a_rank_with_another_config_is_named_on_every_rank() {
    type Change = fn(&mut EngineConfig);
    let changes: [(&str, Change); 4] = [
        ("moe.tp", |config| config.mapping.moe_ep = Some(3)),
        ("max_tokens", |config| config.max_tokens = Some(512)),
        ("deterministic", |config| config.deterministic = true),
        ("custom_all_reduce", |config| config.custom_all_reduce = false),
    ];
    for (field, change) in changes {
        let error = common_error(on_ranks(3, |rank, init| {
            let mut config = EngineConfig::default();
            if rank == 2 {
                change(&mut config);
            }
            Engine::start_with(&config, init).map(drop)
        }));
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Mismatch, Some(2)));
        assert_says(&error, &[field]);
    }
}

#[test]
fn a_rank_that_cannot_start_fails_every_rank() {
    let error = common_error(on_ranks(3, |rank, init| {
        let config = EngineConfig::new(Sizes::default().nnodes(if rank == 1 { 3 } else { 1 }));
        Engine::start_with(&config, init).map(drop)
    }));
    assert_says(&error, &["rank 1", "cannot start", "nnodes 3"]);
}

#[test]
fn what_can_never_work_is_refused_without_waiting_for_other_ranks() {
    let refusal = |config: &EngineConfig| {
        let init =
            Init::new().environment(Environment::default()).store(Arc::new(MemoryStore::new()));
        Engine::start_with(config, init.rank(0).world_size(6).timeout(Duration::from_secs(5)))
            .unwrap_err()
    };
    assert_says(
        &refusal(&EngineConfig::new(Sizes::default().attn_tp(4))),
        &["6 = 1 × 4 + 2", "attn.tp 3"],
    );
    let mut config = EngineConfig::default();
    config.backend = Some("nccl".into());
    assert_says(&refusal(&config), &["set device to cuda"]);
    let with_device = Init::new().environment(Environment::default()).device(Device::Cuda(1));
    assert_says(&Engine::start_with(&config, with_device).unwrap_err(), &["base_device"]);
}

/// In a process of its own, since another test's engine of one rank would pin all threads.
#[test]
fn ranks_divide_the_inherited_cpus_unless_pinning_is_off() {
    dist_test::isolated(|| {
        let inherited = dist_affinity::allowed_cpus().unwrap();
        let masks = |config| on_engines(2, config, |_| Ok(dist_affinity::allowed_cpus().unwrap()));
        let planned: Vec<_> =
            dist_affinity::plan_here(&[None; 2]).iter().map(|it| it.cpus().clone()).collect();
        let (pinned, mut free) = (EngineConfig::default(), EngineConfig::default());
        free.pin = false;
        assert_eq!(masks(&pinned), planned);
        assert_eq!(masks(&free), [inherited.clone(), inherited.clone()]);
        assert_eq!(
            dist_affinity::allowed_cpus().unwrap(),
            inherited,
            "ranks that are threads move alone"
        );
        Ok(())
    });
}

#[test]
fn a_rank_that_its_launcher_has_pinned_keeps_its_cpus() {
    dist_test::isolated(|| {
        // Rank 1 has one CPU to itself, so rank 0 is alone with the full mask and does not halve it.
        let alone = dist_affinity::plan_here(&[None]).remove(0);
        let one_cpu = dist_affinity::plan_here(&[None; 1024]).remove(0);
        let masks = on_ranks(2, |rank, init| {
            if rank == 1 {
                one_cpu.apply_to_thread();
            }
            let _engine = Engine::start_with(&EngineConfig::default(), init).unwrap();
            dist_affinity::allowed_cpus().unwrap()
        });
        assert_eq!(masks, [alone.cpus().clone(), one_cpu.cpus().clone()]);
        Ok(())
    });
}

#[test]
fn a_config_is_read_from_plain_data() {
    let read = |text| serde_json::from_str::<EngineConfig>(text);
    let config = read(r#"{"device": "cuda", "mapping": {"attn_tp": 2}, "timeout": "5m"}"#).unwrap();
    assert_eq!((config.device, config.timeout), (DeviceKind::Cuda, Some(Duration::from_secs(300))));
    assert!(config.pin && config.custom_all_reduce);
    let written = serde_json::to_string(&config).unwrap();
    assert_eq!(read(&written).unwrap(), config);
    for (text, cause) in [
        (r#"{"timout": 1}"#, "timout"),
        (r#"{"timeout": -1}"#, "negative"),
        (r#"{"timeout": []}"#, "5m"),
    ] {
        assert!(read(text).unwrap_err().to_string().contains(cause), "{text}");
    }
}
