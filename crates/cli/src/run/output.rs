//! The flags for the ranks' output.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use dist_core::Result;
use dist_launch::{Console, Output};

use super::number;
use crate::print;

#[derive(clap::Args)]
#[group(id = "output")]
pub(super) struct Args {
    /// Also write each rank's output to files under this directory
    #[arg(long, alias = "log_dir", env = "PET_LOG_DIR", value_name = "DIR")]
    log_dir: Option<PathBuf>,
    /// Tag lines with their rank: 1 standard output, 2 standard error, 3 both; or LOCAL_RANK:3,...
    #[arg(short, long, env = "PET_TEE", value_name = "0-3", default_value = "0")]
    #[arg(value_parser = Streams::parse)]
    tee: Streams,
    /// Write these streams only to the logs; as for --tee
    #[arg(
        short,
        long,
        alias = "re",
        env = "PET_REDIRECTS",
        value_name = "0-3",
        default_value = "0"
    )]
    #[arg(value_parser = Streams::parse)]
    redirects: Streams,
    /// Show only the output of these local ranks
    #[arg(
        long,
        alias = "local_ranks_filter",
        env = "PET_LOCAL_RANKS_FILTER",
        value_name = "I,..."
    )]
    #[arg(value_parser = parse_ranks)]
    local_ranks_filter: Option<Box<[usize]>>,
    /// The tag, with ${rank}, ${local_rank}, ${role_name} and ${hostname}
    #[arg(long, alias = "log_line_prefix_template", value_name = "TEXT")]
    #[arg(env = "PET_LOG_LINE_PREFIX_TEMPLATE")]
    log_line_prefix_template: Option<String>,
    /// Give the ranks the launcher's own output streams, for prompts and debuggers
    #[arg(long, alias = "raw_output")]
    #[arg(conflicts_with_all = ["tee", "log_dir", "redirects", "local_ranks_filter"])]
    raw_output: bool,
}

/// Bit 0 is standard output, and bit 1 standard error.
#[derive(Clone, Default)]
struct Streams {
    of_all: u8,
    by_local_rank: HashMap<usize, u8>,
}

impl Streams {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let bits = |text| number(text).ok().filter(|bits| *bits <= 3);
        let pair = |pair: &str| {
            let (rank, streams) = pair.split_once(':')?;
            Some((number(rank).ok()?, number(streams).ok().filter(|bits| *bits <= 3)?))
        };
        let of_all = bits(text).map(|of_all| Self { of_all, ..Self::default() });
        let by_rank = || {
            Some(Self {
                of_all: 0,
                by_local_rank: text.split(',').map(pair).collect::<Option<_>>()?,
            })
        };
        of_all.or_else(by_rank).ok_or("give 0, 1, 2 or 3, or those by local rank, as in 0:1,1:3")
    }

    fn has(&self, local_rank: usize, bit: u8) -> bool {
        self.by_local_rank.get(&local_rank).unwrap_or(&self.of_all) & bit != 0
    }
}

fn parse_ranks(text: &str) -> Result<Box<[usize]>, &'static str> {
    let ranks = text.split(',').filter(|rank| !rank.trim().is_empty()).map(number);
    ranks.collect::<Result<_, _>>().map_err(|_| "give local ranks, as in 0,1,2")
}

impl Args {
    pub(super) fn output(&self, nproc: usize, has_role: bool) -> Result<Output> {
        let filter = self.local_ranks_filter.as_deref().unwrap_or_default();
        let mut needs_log = false;
        let mut console = |rank, bit| {
            let (is_teed, is_redirected) = (self.tee.has(rank, bit), self.redirects.has(rank, bit));
            let is_shown =
                (filter.is_empty() || filter.contains(&rank)) && (is_teed || !is_redirected);
            needs_log |= !is_shown && (is_teed || is_redirected);
            match is_shown {
                true if is_teed => Console::Tagged,
                true => Console::Plain,
                false => Console::Hidden,
            }
        };
        let mut output = Output::default();
        // The launcher refuses more ranks than this.
        let ranks = 0..nproc.min(1 << 16);
        output.consoles = ranks.map(|rank| [1, 2].map(|bit| console(rank, bit))).collect();
        output.raw = self.raw_output;
        output.tag = (self.log_line_prefix_template.clone().filter(|it| !it.is_empty()))
            .or_else(|| {
                std::env::var("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
                    .ok()
                    .filter(|it| !it.is_empty())
            })
            .or_else(|| has_role.then(|| "[${role_name}${local_rank}]:".into()));
        output.log_dir = self.log_dir.clone().filter(|it| it != Path::new("/dev/null"));
        if needs_log && self.log_dir.is_none() {
            let directory =
                std::env::temp_dir().join(format!("distctl-{:.12}", dist_core::auth::random_id()?));
            print::note(format_args!(
                "distctl: the output that is not shown is in {}",
                directory.display()
            ));
            output.log_dir = Some(directory);
        }
        Ok(output)
    }
}
