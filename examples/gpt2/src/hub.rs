//! Finds a model's files: in a folder, or on the Hugging Face hub.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

/// The folder that holds `model`, which is a folder itself or a hub name such as
/// `distilbert/distilgpt2`. What is missing is downloaded into `dist-gpt2` in the user's cache.
pub fn fetch(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        for file in FILES {
            ensure!(Path::new(model).join(file).is_file(), "the folder {model} has no {file}");
        }
        return Ok(model.into());
    }
    let is_word = |word: &str| {
        word.starts_with(|letter: char| letter.is_ascii_alphanumeric())
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    ensure!(
        model.split('/').count() <= 2 && model.split('/').all(is_word),
        "{model:?} is neither a folder nor a hub name such as distilbert/distilgpt2"
    );
    let folder = cache()?.join(model.replace('/', "--"));
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    // One rank of a host downloads, and the others wait here.
    let lock = File::create(folder.join("lock"))?;
    lock.lock()?;
    let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".to_owned());
    for file in FILES.into_iter().filter(|file| !folder.join(file).exists()) {
        let url = format!("{}/{model}/resolve/main/{file}", endpoint.trim_end_matches('/'));
        download(&url, &folder.join(file)).with_context(|| {
            format!("cannot download {url}; check the name, or give --model a folder")
        })?;
    }
    Ok(folder)
}

fn cache() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let cache = chosen.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(cache.context("there is no home directory; set XDG_CACHE_HOME")?.join("dist-gpt2"))
}

/// `path` appears only once it is complete.
fn download(url: &str, path: &Path) -> Result<()> {
    let tls = TlsConfig::builder().provider(TlsProvider::NativeTls);
    let config = ureq::Agent::config_builder()
        .tls_config(tls.root_certs(RootCerts::PlatformVerifier).build())
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_recv_response(Some(Duration::from_secs(300)))
        .timeout_recv_body(Some(Duration::from_secs(3600)));
    let body = ureq::Agent::from(config.build()).get(url).call()?.into_body();
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta}")?;
    let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(style).with_message(url.rsplit('/').next().unwrap_or(url).to_owned());
    let unfinished = path.with_extension("part");
    let mut file = File::create(&unfinished)?;
    io::copy(&mut bar.wrap_read(body.into_reader()), &mut file)?;
    file.sync_all()?;
    bar.finish();
    Ok(fs::rename(unfinished, path)?)
}
