//! One rank's part of the model: its shard of the layers of one pipeline stage.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use dist_runtime::topology::Axis;
use dist_runtime::{Engine, Group};
use serde::Deserialize;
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
    pub(crate) config: Config,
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
    pub fn load(folder: &Path, config: Config, engine: &Engine) -> Result<Self> {
        let (place, group) = (*engine.place(), engine.group(Axis::AttnTp)?.clone());
        let tp = TensorParallel { group, place, spent: Duration::ZERO };
        let pipeline = engine.group(Axis::Pp)?.clone();
        let device = dist_candle::device(engine.world())?;
        let weights = &mut Weights::open(&folder.join("model.safetensors"), &device)?;

        let input = match place.previous_stage() {
            Some(previous) => Input::FromStage(previous),
            None => Input::Embed(
                Words::load(weights, &config, &tp)?,
                weights.whole("wpe.weight", &[config.n_positions, config.n_embd])?,
            ),
        };
        let layers = place.layers(config.n_layer)?;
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

    /// Runs `tokens`, which start at `position`, through this stage. The first rank of the last
    /// stage gets the logits of the next token.
    ///
    /// On a GPU a failed call leaves garbage that only its own group knows of. So each group's
    /// results are waited for before they go to the other group, or to the sampler.
    pub(crate) fn forward(&mut self, tokens: &[u32], position: usize) -> Result<Option<Vec<f32>>> {
        let count = tokens.len();
        let mut x = match &self.input {
            Input::Embed(words, positions) => {
                (words.embed(tokens, &mut self.tp)? + positions.narrow(0, position, count)?)?
            }
            Input::FromStage(previous) => {
                let hidden = dist_candle::recv(&self.pipeline, *previous, 0, &self.device)?;
                dist_candle::wait(&self.pipeline, &self.device)?;
                hidden
            }
        };
        for block in &mut self.blocks {
            x = block.forward(&x, position, &mut self.tp)?;
        }
        match &self.output {
            Output::ToStage(next) => {
                dist_candle::wait(&self.tp.group, &self.device)?;
                dist_candle::send(&self.pipeline, &x, *next, 0)?;
                Ok(None)
            }
            Output::Logits(norm, words) => {
                let last = norm.forward(&x.narrow(0, count - 1, 1)?)?;
                let logits = words.logits(&last, &mut self.tp)?;
                dist_candle::wait(&self.tp.group, &self.device)?;
                Ok((self.tp.group.rank() == 0).then(|| logits.squeeze(0)?.to_vec1()).transpose()?)
            }
        }
    }
}
