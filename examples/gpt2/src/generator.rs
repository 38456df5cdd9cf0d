//! The generation loop on rank 0, and the loop in which the other ranks follow it.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use dist_runtime::topology::Axis;
use dist_runtime::{Engine, StepLeader, StepWorker};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};
use tokenizers::Tokenizer;

use crate::{Stage, sampling};

/// One pass through the model.
#[derive(Serialize, Deserialize)]
struct Step {
    tokens: Vec<u32>,
    position: usize,
    temperature: f32,
    seed: u64,
}

impl Step {
    /// This rank's share of the step. One rank gets the next token.
    fn run(&self, stage: &mut Stage) -> Result<Option<u32>> {
        let logits = stage.forward(&self.tokens, self.position)?;
        Ok(logits.map(|logits| sampling::choose(&logits, self.temperature, self.seed)))
    }
}

/// Runs rank 0's steps until it finishes. Every other rank calls this.
pub fn follow(engine: &Engine, mut stage: Stage) -> Result<()> {
    let mut steps = StepWorker::<Step, u32>::new(engine.world())?;
    while let Some(step) = steps.recv()? {
        if let Some(token) = step.run(&mut stage)? {
            steps.reply(&token)?;
        }
    }
    Ok(())
}

/// How to continue a prompt.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// 0 is greedy.
    pub temperature: f32,
    /// Makes sampling repeatable.
    pub seed: Option<u64>,
}

/// What was generated for one prompt.
#[derive(Debug, Default)]
pub struct Completion {
    /// The new tokens, with the end-of-text token if there was one.
    pub tokens: Vec<u32>,
    /// Their text.
    pub text: String,
    /// Whether the model ended the text itself.
    pub stopped: bool,
    /// The time that all tokens but the first took.
    pub decoding: Duration,
    /// Rank 0's part of that time in tensor-parallel collectives.
    pub in_collectives: Duration,
}

/// Rank 0: it owns the tokenizer, leads the steps, and computes its own shard too.
pub struct Generator {
    stage: Stage,
    tokenizer: Tokenizer,
    steps: StepLeader<Step, u32>,
    /// The rank that chooses each token, unless this one does.
    chooser: Option<usize>,
}

impl Generator {
    /// Opens the step queue, while the other ranks call [`follow`].
    pub fn new(engine: &Engine, stage: Stage, folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let tokenizer = Tokenizer::from_file(&path).map_err(Error::from_boxed);
        let tokenizer = tokenizer.with_context(|| format!("cannot use {}", path.display()))?;
        let chooser = engine.place().group(Axis::Pp).pop().filter(|&rank| rank > 0);
        Ok(Self { stage, tokenizer, steps: StepLeader::new(engine.world())?, chooser })
    }

    /// Calls `report` once nothing more can be generated, even if no step is under way.
    pub fn on_failure(&mut self, report: impl FnOnce(Error) + Send + 'static) -> Result<()> {
        Ok(self.steps.on_failure(|error| report(error.into()))?)
    }

    /// The tokens of `text`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, false).map_err(Error::from_boxed)?.get_ids().to_vec())
    }

    /// Refuses what the model cannot do, before any rank has begun.
    pub fn check(&self, prompt: &[u32], options: Options) -> Result<()> {
        let (words, positions) = (self.stage.config.vocab_size, self.stage.config.n_positions);
        let Options { max_tokens, temperature, .. } = options;
        ensure!(!prompt.is_empty(), "the prompt is empty");
        ensure!((0.0..=100.0).contains(&temperature), "the temperature must be 0 to 100");
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= words) {
            bail!("there is no token {token}; the model's are 0 to {}", words - 1);
        }
        ensure!(
            prompt.len().saturating_add(max_tokens) <= positions,
            "a prompt of {} tokens and {max_tokens} more pass the model's {positions} positions",
            prompt.len()
        );
        Ok(())
    }

    /// Continues `prompt`, and hands each piece of text to `on_text`, which may end it early.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        options: Options,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        self.check(prompt, options)?;
        let mut seeds = SmallRng::seed_from_u64(options.seed.unwrap_or_else(rand::random));
        let mut step = Step {
            tokens: prompt.to_vec(),
            position: 0,
            temperature: options.temperature,
            seed: 0,
        };
        let mut completion = Completion::default();
        // Tokens are bytes, so one may end in the middle of a character.
        let mut unsaid = Vec::new();
        for index in 0..options.max_tokens {
            step.seed = seeds.random();
            let (started, spent) = (Instant::now(), self.stage.time_in_collectives());
            let token = self.run(&step)?;
            if index > 0 {
                completion.decoding += started.elapsed();
                completion.in_collectives += self.stage.time_in_collectives() - spent;
            }
            step.position += step.tokens.len();
            step.tokens = vec![token];
            completion.tokens.push(token);
            completion.stopped = Some(token) == self.stage.config.eos_token_id;

            unsaid.push(token);
            let text = self.tokenizer.decode(&unsaid, true).map_err(Error::from_boxed)?;
            let is_last = completion.stopped || index + 1 == options.max_tokens;
            if is_last || !text.ends_with(char::REPLACEMENT_CHARACTER) {
                unsaid.clear();
                completion.text += &text;
                if on_text(&text).is_break() || is_last {
                    break;
                }
            }
        }
        Ok(completion)
    }

    fn run(&mut self, step: &Step) -> Result<u32> {
        let mut run = || {
            self.steps.request_from(step, self.chooser.as_slice())?;
            let ours = step.run(&mut self.stage)?;
            ours.or(self.steps.collect()?.pop()).context("no rank chose a token")
        };
        // The ranks are no longer in step, so nothing more can be generated.
        run().inspect_err(|error| self.steps.abort(&error.to_string()))
    }

    /// Lets the other ranks end.
    pub fn finish(self) -> Result<()> {
        Ok(self.steps.finish()?)
    }
}
