use std::collections::{BTreeMap, BTreeSet};

use dist_core::Result;
use dist_env::{Endpoint, Environment, Identity, Launcher, Rendezvous, Settings, StoreHost};
use proptest::prelude::*;
use serde_json::json;

use crate::{assert_refused, cases, env, seeded};

const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 \
                    SLURM_STEP_NUM_NODES=4 SLURM_STEP_NODELIST=gpu-a-[08-11]";
const MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=77";

fn identity(words: &str) -> Result<Identity> {
    Identity::detect(&env(words), &Settings::load(&env(words))?)
}

fn rendezvous(words: &str) -> Result<Rendezvous> {
    Rendezvous::resolve(&env(words), &Settings::load(&env(words))?, &identity(words)?)
}

fn tcp(host: &str, port: u16, served_by: StoreHost) -> Rendezvous {
    Rendezvous::Tcp(Endpoint { host: host.into(), port }, served_by)
}

#[test]
fn recorded_launchers_resolve_as_expected() {
    let cases = cases(include_str!("data/launchers.jsonl"));
    assert_eq!(cases.len(), 72);
    let mut ports = BTreeMap::<String, BTreeSet<_>>::new();
    for case in cases {
        let variables = case["env"].as_object().unwrap();
        let env: Environment = variables.iter().map(|(k, v)| (k, v.as_str().unwrap())).collect();
        let me = Identity::detect(&env, &Settings::default()).unwrap();
        Rendezvous::resolve(&env, &Settings::default(), &me).unwrap();
        if case["expect"]["launcher"].is_null() {
            assert_eq!((me.launcher, me.rank, me.world_size), (None, 0, 1), "{case}");
            continue;
        }
        let found = json!({
            "launcher": me.launcher.map(Launcher::name), "rank": me.rank,
            "world_size": me.world_size, "local_rank": me.local_rank,
            "local_world_size": me.local_world_size, "node_rank": me.node_rank,
            "nnodes": me.nnodes, "master_addr": me.master_addr,
        });
        assert_eq!(found, case["expect"], "{case}");
        ports.entry(case["case"].to_string()).or_default().insert(me.master_port);
    }
    assert!(ports.values().all(|ports| ports.len() == 1), "{ports:?}");
}

#[test]
fn slurm_steps_get_their_first_host_and_ports_of_their_own() {
    let me = identity(STEP).unwrap();
    assert_eq!(rendezvous(STEP), Ok(tcp("gpu-a-08", me.master_port.unwrap(), StoreHost::Rank0)));
    assert_eq!(me.origin("master_addr"), Some("SLURM_STEP_NODELIST"));
    let port = |(job, step)| {
        identity(&format!("{STEP} SLURM_JOB_ID={job} SLURM_STEP_ID={step}")).unwrap().master_port
    };
    let steps = (5000..5020).flat_map(|job| (0..20).map(move |step| (job, step)));
    assert_eq!(steps.map(port).collect::<BTreeSet<_>>().len(), 400);
    let named = format!("{STEP} MASTER_ADDR=ib0 MASTER_PORT=5");
    assert_eq!(rendezvous(&named), Ok(tcp("ib0", 5, StoreHost::Rank0)));
}

#[test]
fn the_shell_of_an_interactive_allocation_is_alone() {
    let me = identity("SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=4").unwrap();
    assert_eq!((me.launcher, me.world_size), (None, 1));
}

#[test]
fn mistakes_name_the_variable_its_value_and_the_fix() {
    let refusals: &[(&str, &[&str])] = &[
        ("RANK=4 WORLD_SIZE=4", &["RANK=4", "WORLD_SIZE=4", "0 to 3"]),
        ("RANK=0 WORLD_SIZE=0", &["WORLD_SIZE=0"]),
        ("RANK=0 WORLD_SIZE=99999999999", &["WORLD_SIZE=99999999999"]),
        ("RANK=0 WORLD_SIZE=4 LOCAL_RANK=2 LOCAL_WORLD_SIZE=2", &["LOCAL_RANK=2"]),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=4", &["LOCAL_WORLD_SIZE=4"]),
        ("RANK=0", &["RANK=0", "WORLD_SIZE"]),
        ("WORLD_SIZE=4", &["WORLD_SIZE=4", "RANK"]),
        ("LOCAL_RANK=0", &["LOCAL_RANK=0", "RANK and WORLD_SIZE"]),
        ("MASTER_ADDR=a MASTER_PORT=1", &["MASTER_ADDR=a", "DIST_LAUNCHER=none"]),
        ("OMPI_COMM_WORLD_SIZE=2", &["OMPI_COMM_WORLD_RANK"]),
        ("MPI_LOCALRANKID=0", &["PMI_RANK"]),
        ("PMI_RANK=1", &["PMI_RANK=1", "PMI_SIZE"]),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=2 PALS_APID=abc", &["PALS_RANKID=0", "WORLD_SIZE"]),
        ("MV2_COMM_WORLD_RANK=1", &["MV2_COMM_WORLD_SIZE"]),
        ("ALPS_APP_PE=0", &["ALPS_APP_PE=0", "RANK and WORLD_SIZE"]),
        ("LSF_PM_TASKID=2", &["LSF_PM_TASKID=2"]),
        ("PBS_VNODENUM=1", &["PBS_VNODENUM=1"]),
        ("DIST_PORT_RANGE=29600-29500", &["DIST_PORT_RANGE", "29500-29600"]),
        ("SLURM_PROCID=2 SLURM_NTASKS=4", &["SLURM_PROCID=2", "SLURM_STEP_ID"]),
        ("RANK= WORLD_SIZE=", &["RANK=\"\"", "number"]),
        ("RANK=-1 WORLD_SIZE=2", &["RANK=\"-1\"", "number"]),
        ("RANK=0 WORLD_SIZE=two", &["WORLD_SIZE=\"two\"", "number"]),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1", &["MASTER_ADDR is not set"]),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", &["MASTER_PORT is not set"]),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a:1", &["MASTER_ADDR=\"a:1\"", "MASTER_PORT"]),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", &["70000", "65535"]),
        ("DIST_LAUNCHER=slurm SLURM_PROCID=0 SLURM_NTASKS=4", &["slurm", "srun"]),
        ("DIST_LAUNCHER=slrum", &["DIST_LAUNCHER", "slrum", "did you mean slurm"]),
        (&format!("{STEP} WORLD_SIZE=8"), &["WORLD_SIZE=8", "4 processes"]),
        (&format!("{STEP} SLURM_STEP_NODELIST=n[1"), &["SLURM_STEP_NODELIST", "n[1"]),
    ];
    for (words, expected) in refusals {
        assert_refused(rendezvous(words), expected);
    }
}

#[test]
fn other_sites_launchers_give_an_identity_unless_they_only_imitate_one() {
    let pals = "PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PALS_NODEID=1";
    for (name, words) in [
        ("pals", &*format!("{pals} PMI_RANK=3 PMI_SIZE=4")),
        ("pals", &format!("{pals} WORLD_SIZE=4")),
        ("mvapich", "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1"),
        (
            "jsrun",
            "JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1 PMIX_RANK=3",
        ),
        ("flux", &format!("{STEP} FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1")),
        ("pmi", "PMI_RANK=3 PMI_SIZE=4 PMI_LOCAL_RANK=1"),
        ("slurm", &format!("{STEP} {pals} SLURM_PROCID=3 SLURM_LOCALID=1")),
    ] {
        let me = identity(words).unwrap();
        let found = (me.launcher.map(Launcher::name), me.rank, me.world_size, me.local_rank);
        assert_eq!(found, (Some(name), 3, 4, Some(1)), "{words}");
        assert_eq!(identity(&format!("{words} DIST_LAUNCHER={name}")), Ok(me));
    }
    assert_eq!(identity("PBS_VNODENUM=0 LSF_PM_TASKID=1 PMI_RANK=0").unwrap().world_size, 1);
}

#[test]
fn a_port_that_is_derived_lies_in_the_range_and_one_that_is_given_stands() {
    for range in ["29500-29600", "29500:29600", "29500–29600"] {
        let port =
            |more| identity(&format!("{STEP} DIST_PORT_RANGE={range} {more}")).unwrap().master_port;
        assert!((29500..=29550).contains(&port("").unwrap()));
        assert_eq!(port("MASTER_PORT=5"), Some(5));
    }
}

#[test]
fn a_named_launcher_overrides_the_order() {
    let all = format!("{STEP} {MPI} RANK=3 WORLD_SIZE=4");
    let launcher = |name| identity(&format!("{all} DIST_LAUNCHER={name}")).unwrap().launcher;
    assert_eq!(launcher("auto"), Some(Launcher::Torchrun));
    assert_eq!(launcher("MPI"), Some(Launcher::OpenMpi));
    assert_eq!(launcher("Slurm"), Some(Launcher::Slurm));
    assert_eq!(launcher("none"), None);
    assert_eq!(identity(&format!("{STEP} WORLD_SIZE=4")).unwrap().launcher, Some(Launcher::Slurm));
}

#[test]
fn explicit_values_win_and_drop_the_launchers_layout() {
    let resolve =
        |words, rank, size| Identity::resolve(&env(words), &Settings::default(), rank, size);
    let launched = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=3";
    let me = resolve(launched, Some(0), Some(2)).unwrap();
    assert_eq!((me.launcher, me.rank, me.world_size, me.local_rank), (None, 0, 2, None));
    assert_eq!(resolve(launched, None, Some(4)).unwrap().local_rank, Some(3));
    assert_refused(resolve(launched, None, Some(2)), &["rank=3", "world_size=2"]);
    assert_refused(resolve("", None, Some(2)), &["both"]);
}

#[test]
fn mpirun_needs_an_address_only_across_nodes() {
    let local = |size| format!("{MPI} OMPI_COMM_WORLD_LOCAL_SIZE={size}");
    assert_eq!(rendezvous(&local(4)), Ok(Rendezvous::ThisNode));
    assert_eq!(rendezvous(&local(2)), Ok(Rendezvous::Mpi));
    let addressed = rendezvous(&format!("{} MASTER_ADDR=a", local(2)));
    assert!(matches!(addressed, Ok(Rendezvous::Tcp(_, StoreHost::Rank0))));
}

#[test]
fn torchruns_agent_serves_only_the_address_it_exported() {
    let agent =
        "RANK=0 WORLD_SIZE=2 MASTER_ADDR=[::1] MASTER_PORT=9 TORCHELASTIC_USE_AGENT_STORE=True";
    let by = |url| rendezvous(&format!("{agent} DIST_INIT_METHOD={url}"));
    assert_eq!(by("env://"), Ok(tcp("::1", 9, StoreHost::Torch)));
    assert_eq!(by("tcp://[::1]:9"), Ok(tcp("::1", 9, StoreHost::Torch)));
    assert_eq!(by("TCP://[::1]:10"), Ok(tcp("::1", 10, StoreHost::Rank0)));
    assert_eq!(by("file:///tmp/Job"), Ok(Rendezvous::File("/tmp/Job".into())));
    assert_refused(by("tcp://a"), &["no port"]);
    assert_refused(by("a:1"), &["tcp://HOST:PORT"]);
    assert_refused(by("file://job"), &["absolute"]);
}

#[test]
fn an_etcd_is_a_list_of_members() {
    let by = |url| rendezvous(&format!("RANK=0 WORLD_SIZE=2 DIST_INIT_METHOD={url}"));
    let members = [("a", 1), ("::1", 2), ("b", 2379)];
    let members = members.map(|(host, port)| Endpoint { host: host.into(), port });
    assert_eq!(by("ETCD://a:1,[::1]:2,b/"), Ok(Rendezvous::Etcd(members.into())));
    for url in ["etcd://", "etcd://a:1,"] {
        assert_refused(by(url), &["HOST:PORT"]);
    }
    assert_refused(by("etcd://a:0"), &["port 0"]);

    // A lone rank meets at its launcher's store alone, so that others can join it later.
    let lone = |store| {
        let launcher = format!("DIST_LAUNCHER_KEYS=keys DIST_LAUNCHER_STORE={store}");
        rendezvous(&format!("RANK=0 WORLD_SIZE=1 DIST_INIT_METHOD=etcd://a {launcher}"))
    };
    assert_eq!(lone("etcd://a:2379"), by("etcd://a"));
    assert_eq!([lone("etcd://b"), lone("a:2379")], [Ok(Rendezvous::Alone), Ok(Rendezvous::Alone)]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn endpoints_read_back_as_printed(ip: std::net::IpAddr, name in "[a-z][a-z0-9.-]{0,9}", port: u16) {
        for host in [ip.to_string(), name] {
            let endpoint = Endpoint { host, port };
            prop_assert_eq!(Endpoint::parse(&endpoint.to_string(), None), Ok(endpoint));
        }
    }

    #[test]
    fn task_counts_are_looked_up_by_node(runs in prop::collection::vec((1..9usize, 1..4usize), 1..5)) {
        let counts: Vec<_> = runs.iter().map(|(tasks, nodes)| format!("{tasks}(x{nodes})")).collect();
        for (node, tasks) in runs.iter().flat_map(|&(tasks, nodes)| vec![tasks; nodes]).enumerate() {
            let me = identity(&format!(
                "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=99 SLURM_NODEID={node} \
                 SLURM_STEP_TASKS_PER_NODE={}", counts.join(",")
            ));
            prop_assert_eq!(me.unwrap().local_world_size, Some(tasks));
        }
    }
}
