//! One rank's part of the model: its shard of the layers of one pipeline stage.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use dist_runtime::topology::Axis;
use dist_runtime::{Engine, Group};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::layers::{Block, Norm, TensorParallel, Words};
use crate::weights::Weights;

/// The sizes in a model's `config.json`.
#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub(crate) vocab_size: usize,
    pub(crate) n_positions: usize,
    pub(crate) n_embd: usize,
    pub(crate) n_inner: Option<usize>,
    pub(crate) n_head: usize,
    n_layer: usize,
    pub(crate) layer_norm_epsilon: f64,
    pub(crate) eos_token_id: Option<u32>,
}

impl Config {
    /// Reads the file in `folder`, and refuses variants of GPT-2 that would be computed wrongly.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let read = || -> Result<Self> {
            let text = std::fs::read_to_string(&path)?;
            let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            let assumed = [
                ("model_type", json!("gpt2")),
                ("activation_function", json!("gelu_new")),
                ("scale_attn_weights", json!(true)),
                ("scale_attn_by_inverse_layer_idx", json!(false)),
                ("tie_word_embeddings", json!(true)),
            ];
            for (key, only) in assumed {
                let found = json.get(key).unwrap_or(&only);
                ensure!(*found == only, "{key} is {found}, but only {only} is supported");
            }
            let config = Self::deserialize(json)?;
            let sizes = [config.vocab_size, config.n_positions, config.n_embd, config.n_head];
            ensure!(!sizes.contains(&0) && config.n_inner != Some(0), "a size is 0");
            ensure!(config.n_embd.is_multiple_of(config.n_head), "n_head does not divide n_embd");
            Ok(config)
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    /// Checks that `tp` × `pp` ranks would each get some of the model.
    pub fn check_layout(&self, tp: usize, pp: usize) -> Result<()> {
        let Self { n_head, n_layer, .. } = *self;
        ensure!(
            (1..=n_head).contains(&tp),
            "the model has {n_head} heads, so --tp must be 1 to {n_head}"
        );
        ensure!(
            (1..=n_layer).contains(&pp),
            "the model has {n_layer} layers, so --pp must be 1 to {n_layer}"
        );
        Ok(())
    }

    /// The layers of stage `index` of `stages`. The last also computes the logits, which for
    /// distilgpt2 cost as much as four layers, so it gets fewer.
    fn layers(&self, index: usize, stages: usize) -> Range<usize> {
        let weights = 4 * self.n_embd + 2 * self.n_inner.unwrap_or(4 * self.n_embd);
        // A layer also attends, normalises, and takes every token of a prompt.
        let layer = weights + weights / 4;
        let all = self.n_layer + (self.vocab_size + layer / 2) / layer;
        let earlier = (all * (stages - 1)).div_ceil(stages).min(self.n_layer);
        let start = |index: usize| match index < stages {
            true => (earlier * index).div_ceil((stages - 1).max(1)),
            false => self.n_layer,
        };
        start(index)..start(index + 1)
    }
}

/// One sequence's part of a batch.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Piece {
    pub(crate) sequence: u64,
    pub(crate) tokens: Vec<u32>,
    /// That of the first token.
    pub(crate) position: usize,
}

/// The rows of a batch's hidden state that belong to each of its `pieces`.
pub(crate) fn rows(pieces: &[Piece]) -> impl Iterator<Item = Range<usize>> {
    pieces.iter().scan(0, |end, piece| {
        *end += piece.tokens.len();
        Some(*end - piece.tokens.len()..*end)
    })
}

enum Input {
    /// The tables of words and of positions.
    Embed(Words, Tensor),
    FromStage(usize),
}

enum Output {
    Logits(Norm, Words),
    ToStage(usize),
}

/// One rank's weights, cache and groups.
pub struct Stage {
    config: Config,
    device: Device,
    tp: TensorParallel,
    pipeline: Group,
    input: Input,
    blocks: Vec<Block>,
    output: Output,
    loaded_bytes: usize,
}

impl Stage {
    /// Loads this rank's shard of the model in `folder`.
    #[allow(unsafe_code)]
    pub fn load(folder: &Path, config: Config, engine: &Engine) -> Result<Self> {
        let file = std::fs::File::open(folder.join("model.safetensors"))?;
        // SAFETY: the file must not change while it is mapped, which is only while the model
        // loads. A download never writes to it: it renames a finished file into place.
        let checkpoint = unsafe { memmap2::Mmap::map(&file) }?;
        Self::new(&checkpoint, config, dist_candle::device(engine.world())?, engine)
    }

    /// The same shard of another checkpoint of this model.
    pub(crate) fn with_weights(&self, checkpoint: &[u8], engine: &Engine) -> Result<Self> {
        Self::new(checkpoint, self.config.clone(), self.device.clone(), engine)
    }

    fn new(checkpoint: &[u8], config: Config, device: Device, engine: &Engine) -> Result<Self> {
        let (place, group) = (*engine.place(), engine.group(Axis::AttnTp)?.clone());
        let tp = TensorParallel { group, place, spent: Duration::ZERO };
        let pipeline = engine.group(Axis::Pp)?.clone();
        let weights = &mut Weights::new(checkpoint, &device)?;

        let input = match place.previous_stage() {
            Some(previous) => Input::FromStage(previous),
            None => Input::Embed(
                Words::load(weights, &config, &tp)?,
                weights.whole("wpe.weight", &[config.n_positions, config.n_embd])?,
            ),
        };
        let layers = config.layers(pipeline.rank(), pipeline.size());
        let blocks =
            layers.map(|index| Block::load(weights, index, &config, &tp)).collect::<Result<_>>()?;
        let output = match place.next_stage() {
            Some(next) => Output::ToStage(next),
            None => {
                let words = match &input {
                    Input::Embed(words, _) => words.clone(),
                    Input::FromStage(_) => Words::load(weights, &config, &tp)?,
                };
                Output::Logits(Norm::load(weights, "ln_f", &config)?, words)
            }
        };
        let loaded_bytes = weights.loaded_bytes;
        Ok(Self { config, device, tp, pipeline, input, blocks, output, loaded_bytes })
    }

    /// How much of the checkpoint this rank has read.
    pub fn loaded_bytes(&self) -> usize {
        self.loaded_bytes
    }

    /// The time in tensor-parallel collectives so far, waiting for slower ranks included.
    pub(crate) fn time_in_collectives(&self) -> Duration {
        self.tp.spent
    }

    /// Frees the caches of these sequences.
    pub(crate) fn forget(&mut self, sequences: &[u64]) {
        self.blocks.iter_mut().for_each(|block| block.forget(sequences));
    }

    /// Runs a batch through this stage. The first rank of the last stage gets the logits of each
    /// piece's next token.
    ///
    /// On a GPU a failed call leaves garbage that only its own group knows of. So each group's
    /// results are waited for before they go to the other group, or to the sampler.
    pub(crate) fn forward(&mut self, pieces: &[Piece]) -> Result<Option<Vec<Vec<f32>>>> {
        let mut x = match &self.input {
            Input::Embed(words, positions) => {
                let tokens = Vec::from_iter(pieces.iter().flat_map(|it| &it.tokens).copied());
                let places =
                    pieces.iter().map(|it| positions.narrow(0, it.position, it.tokens.len()));
                let places = Tensor::cat(&places.collect::<Result<Vec<_>, _>>()?, 0)?;
                (words.embed(&tokens, &mut self.tp)? + places)?
            }
            Input::FromStage(previous) => {
                let hidden = dist_candle::recv(&self.pipeline, *previous, 0, &self.device)?;
                dist_candle::wait(&self.pipeline, &self.device)?;
                hidden
            }
        };
        for block in &mut self.blocks {
            x = block.forward(&x, pieces, &mut self.tp)?;
        }
        match &self.output {
            Output::ToStage(next) => {
                dist_candle::wait(&self.tp.group, &self.device)?;
                dist_candle::send(&self.pipeline, &x, *next, 0)?;
                Ok(None)
            }
            Output::Logits(norm, words) => {
                let last = rows(pieces).map(|rows| x.get(rows.end - 1));
                let last =
                    norm.forward(&Tensor::stack(&last.collect::<Result<Vec<_>, _>>()?, 0)?)?;
                let logits = words.logits(&last, &mut self.tp)?;
                dist_candle::wait(&self.tp.group, &self.device)?;
                Ok((self.tp.group.rank() == 0).then(|| logits.to_vec2()).transpose()?)
            }
        }
    }
}
