//! Checks against NVIDIA's own library, header and assembler, none of which needs a GPU.

use std::fmt::Write;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::library::{Nccl, Version, in_python_path};
use crate::ptx;
use crate::sys::{self, Config, UniqueId};

macro_rules! from_wheel {
    ($wheel:literal, $file:literal) => {
        match in_python_path($file) {
            Ok(path) => path,
            Err(why) => dist_test::skip!("needs `pip install --no-deps {}`: {why}", $wheel),
        }
    };
}

fn run(command: &mut Command) -> Result<(), String> {
    let output = command.output().unwrap();
    match output.status.success() {
        true => Ok(()),
        false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
    }
}

fn c_type(rust: &str) -> String {
    if let Some(pointee) = rust.strip_prefix("*mut ") {
        return format!("{}*", c_type(pointee));
    }
    match rust {
        "*const c_char" => "const char*",
        "c_int" => "int",
        "usize" => "size_t",
        "In" => "const void*",
        "Out" => "void*",
        "Code" => "ncclResult_t",
        "Comm" => "ncclComm_t",
        "Config" => "ncclConfig_t",
        "DataType" => "ncclDataType_t",
        "RedOp" => "ncclRedOp_t",
        "Stream" => "cudaStream_t",
        "UniqueId" => "ncclUniqueId",
        other => panic!("no C type is known for {other}"),
    }
    .to_owned()
}

/// What `sys` believes, as C expressions.
fn beliefs() -> Vec<String> {
    let mut beliefs: Vec<_> =
        sys::CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}LL")).collect();
    for (name, arguments, result) in sys::PROTOTYPES {
        let arguments: Vec<_> = arguments.iter().map(|argument| c_type(argument)).collect();
        let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
        let result = c_type(result);
        beliefs
            .push(format!("__builtin_types_compatible_p(typeof({name}), {result}({arguments}))"));
    }
    beliefs.push("__builtin_types_compatible_p(typeof(ncclGetVersion), ncclResult_t(int*))".into());
    let config = Config::NON_BLOCKING;
    macro_rules! fields {
        ($($field:ident)*) => {
            [$((stringify!($field), offset_of!(Config, $field), size_of_val(&config.$field))),*]
        };
    }
    for (field, offset, size) in fields!(
        size magic version blocking cgaClusterSize minCTAs maxCTAs netName splitShare trafficClass
        commName collnetEnable CTAPolicy shrinkShare nvlsCTAs
    ) {
        beliefs.push(format!("offsetof(ncclConfig_t, {field}) == {offset}"));
        beliefs.push(format!("sizeof(((ncclConfig_t*)0)->{field}) == {size}"));
    }
    // Our size must end at a field's end, or NCCL would copy padding into the next one.
    beliefs.push(format!("offsetof(ncclConfig_t, nChannelsPerNetPeer) == {}", config.size));
    beliefs.push(format!("NCCL_API_MAGIC == {}", config.magic));
    beliefs.push(format!("NCCL_VERSION(2, 27, 0) == {}", config.version));
    beliefs.push(format!("sizeof(ncclUniqueId) == {}", size_of::<UniqueId>()));
    beliefs.push(format!("_Alignof(ncclUniqueId) == {}", align_of::<UniqueId>()));
    let enums = ["ncclResult_t", "ncclDataType_t", "ncclRedOp_t"];
    beliefs.extend(enums.map(|name| format!("sizeof({name}) == sizeof(int)")));
    beliefs
}

/// Has the C compiler check `beliefs` against `header`.
fn confirm(header: &Path, beliefs: &[String]) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| -> PathBuf {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name)
    };
    // All that the header needs of the CUDA toolkit.
    write("cuda_fp16.h", "");
    write(
        "cuda_runtime.h",
        "#include <stddef.h>\ntypedef struct stream* cudaStream_t;\n\
         typedef struct event* cudaEvent_t;\n",
    );
    let mut source = String::new();
    for belief in beliefs {
        writeln!(source, "_Static_assert({belief}, {belief:?});").unwrap();
    }
    let mut cc = Command::new("cc");
    cc.args(["-std=gnu11", "-fsyntax-only", "-I"]).arg(folder.path());
    run(cc.arg("-include").arg(header).arg(write("check.c", &source)))
}

#[test]
fn our_declarations_match_the_header() {
    let header = from_wheel!("nvidia-nccl-cu13", "nvidia/nccl/include/nccl.h");
    if let Err(complaints) = confirm(&header, &beliefs()) {
        panic!("{complaints}");
    }
    let wrong = "__builtin_types_compatible_p(typeof(ncclCommAbort), ncclResult_t(void*))";
    assert!(confirm(&header, &[wrong.into()]).unwrap_err().contains("ncclCommAbort"));
}

#[test]
fn the_wheel_has_every_function_and_the_version_of_its_header() {
    let library = from_wheel!("nvidia-nccl-cu13", "nvidia/nccl/lib/libnccl.so.2");
    let nccl = Nccl::find(library.to_str()).unwrap();
    assert!(nccl.can_shrink(), "{} cannot revoke", nccl.version);
    let header = library.with_file_name("../include/nccl.h");
    let spelled = nccl.version.to_string().replace('.', ", ");
    let same = [nccl.version.0.to_string(), format!("NCCL_VERSION({spelled})")];
    confirm(&header, &same.map(|ours| format!("NCCL_VERSION_CODE == {ours}"))).unwrap();
    assert!(nccl.describe(sys::REMOTE_ERROR).contains("remote process exited"));
}

#[test]
fn the_wheel_is_found_and_gives_unique_ids() {
    from_wheel!("nvidia-nccl-cu13", "nvidia/nccl/lib/libnccl.so.2");
    // Each id is a listening socket, and only the environment can keep that on loopback.
    dist_test::Ranks::new(1).env("NCCL_SOCKET_IFNAME", "=lo").run_bare(|_| {
        let nccl = Nccl::find(None)?;
        assert_ne!(nccl.unique_id()?.0, nccl.unique_id()?.0);
        Ok(())
    });
}

#[test]
fn nvidias_assembler_accepts_our_kernels() {
    let ptxas = from_wheel!("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/bin/ptxas");
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("fold.ptx"), ptx::module()).unwrap();
    for gpu in ["sm_60", "sm_90"] {
        let mut assemble = Command::new(&ptxas);
        assemble.args(["--warning-as-error", "--gpu-name", gpu, "fold.ptx"]);
        if let Err(complaints) = run(assemble.current_dir(folder.path())) {
            panic!("{complaints}");
        }
    }
}

#[test]
fn versions_are_spelled_as_nccl_spells_them() {
    let spelled = [2708, 20906, 22809].map(|code| Version(code).to_string());
    assert_eq!(spelled, ["2.7.8", "2.9.6", "2.28.9"]);
}
