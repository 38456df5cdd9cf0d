//! Devices are found through a stand-in for NVIDIA's driver and through made-up sysfs trees.

mod amd;
mod list;
mod machine;
mod nvidia;

use std::fs;
use std::path::Path;

use dist_device::{Gpu, Gpus};

fn write(root: &Path, path: &str, text: impl ToString) {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text.to_string() + "\n").unwrap();
}

fn under(all: &Gpus, variables: &[(&str, &str)]) -> Gpus {
    all.clone().visible_with(|name| {
        variables.iter().find(|(set, _)| *set == name).map(|(_, value)| value.to_string())
    })
}

fn indices(gpus: &Gpus) -> Vec<usize> {
    gpus.iter().map(Gpu::index).collect()
}
