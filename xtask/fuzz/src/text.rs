//! The parsers of text. None may panic, and what they accept must mean the same when read again.

use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::sync::LazyLock;

use dist_device::{DeviceId, parse_device_list};
use dist_env::{Endpoint, Environment, Identity, MAX_HOSTS, Rendezvous, Settings, expand_hostlist};

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn reads_back<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(bytes: &[u8]) {
    if let Ok(value) = text(bytes).parse::<T>() {
        assert_eq!(value.to_string().parse::<T>().unwrap(), value);
    }
}

pub(crate) fn host_list(bytes: &[u8]) {
    let Ok(hosts) = expand_hostlist(&text(bytes)) else { return };
    assert!(hosts.len() <= MAX_HOSTS);
    for host in hosts.iter().take(4) {
        assert_eq!(expand_hostlist(host).unwrap(), [host.as_str()]);
    }
}

pub(crate) fn device_list(bytes: &[u8]) {
    let devices = parse_device_list(&text(bytes));
    let spell = |device: &DeviceId| match device {
        DeviceId::Index(index) => index.to_string(),
        DeviceId::Uuid(uuid) => uuid.clone(),
        other => panic!("the fuzzer does not know {other:?}"),
    };
    assert_eq!(
        parse_device_list(&devices.iter().map(spell).collect::<Vec<_>>().join(",")),
        devices
    );
    reads_back::<dist_affinity::PciId>(bytes);
}

pub(crate) fn cpu_list(bytes: &[u8]) {
    reads_back::<dist_affinity::CpuSet>(bytes);
}

pub(crate) fn mesh(bytes: &[u8]) {
    reads_back::<dist_topology::Mesh>(bytes);
}

static DEFAULTS: LazyLock<Settings> =
    LazyLock::new(|| Settings::load(&Environment::default()).unwrap());

/// The first byte picks a setting of each kind.
pub(crate) fn settings(bytes: &[u8]) {
    const KEYS: [&str; 9] = [
        "timeout",
        "cpu.chunk_bytes",
        "deterministic",
        "transport",
        "backend",
        "init_method",
        "job_id",
        "port_range",
        "flight_calls",
    ];
    let Some((&key, value)) = bytes.split_first() else { return };
    let (key, value) = (KEYS[usize::from(key) % KEYS.len()], text(value));
    let _ = Endpoint::parse(&value, Some(1));
    let mut settings = DEFAULTS.clone();
    if settings.set(key, &value).is_ok()
        && let Some(normal) = settings.get(key).map(str::to_owned)
    {
        let timeout = settings.timeout();
        settings.set(key, &normal).unwrap();
        assert!(settings.timeout().abs_diff(timeout) <= timeout / 1_000_000);
        assert!(key == "timeout" || settings.get(key) == Some(&normal));
    }
}

/// Each line is a launcher's variable, picked by its first byte, and its value.
pub(crate) fn launchers(bytes: &[u8]) {
    const NAMES: &str = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR \
        MASTER_PORT OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK \
        OMPI_COMM_WORLD_LOCAL_SIZE PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS SLURM_JOB_ID \
        SLURM_STEP_ID SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_NTASKS SLURM_STEP_NUM_TASKS \
        SLURM_STEP_NUM_NODES SLURM_STEP_NODELIST SLURM_STEP_TASKS_PER_NODE SLURM_PTY_PORT \
        SLURM_TASK_PID MV2_COMM_WORLD_RANK MV2_COMM_WORLD_SIZE JSM_NAMESPACE_RANK JSM_NAMESPACE_SIZE \
        FLUX_TASK_RANK FLUX_JOB_SIZE FLUX_JOB_NNODES FLUX_TASK_LOCAL_ID PALS_RANKID PALS_NODEID \
        PALS_LOCAL_RANKID PALS_LOCAL_SIZE PMIX_RANK LSF_PM_TASKID KUBERNETES_SERVICE_HOST DIST_NEWCOMER";
    let names: Vec<_> = NAMES.split_whitespace().collect();
    let lines = bytes.split(|&byte| byte == b'\n').filter_map(<[u8]>::split_first);
    let env: Environment =
        lines.map(|(&name, value)| (names[usize::from(name) % names.len()], text(value))).collect();
    if let Ok(me) = Identity::resolve(&env, &DEFAULTS, None, None) {
        assert!(me.rank < me.world_size);
        let _ = Rendezvous::resolve(&env, &DEFAULTS, &me);
    }
}
