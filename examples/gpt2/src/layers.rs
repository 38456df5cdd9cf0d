//! One rank's shard of each kind of layer. Hidden states have the shape `[tokens, hidden]`.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::{D, DType, Tensor};
use dist_runtime::topology::{Axis, Place};
use dist_runtime::{Group, ReduceOp};

use crate::Config;
use crate::model::{Piece, rows};
use crate::weights::Weights;

/// The ranks that share each layer, and the time that their collectives have taken.
pub(crate) struct TensorParallel {
    pub(crate) group: Group,
    pub(crate) place: Place,
    pub(crate) spent: Duration,
}

impl TensorParallel {
    /// This rank's part of `count` heads, columns or words.
    fn share(&self, count: usize) -> Range<usize> {
        self.place.share(Axis::AttnTp, count)
    }

    fn timed<T>(&mut self, call: impl FnOnce(&Group) -> dist_candle::Result<T>) -> Result<T> {
        let started = Instant::now();
        let outcome = call(&self.group);
        self.spent += started.elapsed();
        Ok(outcome?)
    }

    fn sum(&mut self, part: &Tensor) -> Result<Tensor> {
        self.timed(|group| dist_candle::all_reduce(group, part, ReduceOp::Sum))
    }
}

pub(crate) struct Norm {
    weight: Tensor,
    bias: Tensor,
    epsilon: f64,
}

impl Norm {
    pub(crate) fn load(weights: &mut Weights, name: &str, config: &Config) -> Result<Self> {
        let mut load = |part| weights.whole(&format!("{name}.{part}"), &[config.n_embd]);
        Ok(Self {
            weight: load("weight")?,
            bias: load("bias")?,
            epsilon: config.layer_norm_epsilon,
        })
    }

    pub(crate) fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let centred = x.broadcast_sub(&x.mean_keepdim(1)?)?;
        let deviation = (centred.sqr()?.mean_keepdim(1)? + self.epsilon)?.sqrt()?;
        Ok(centred
            .broadcast_div(&deviation)?
            .broadcast_mul(&self.weight)?
            .broadcast_add(&self.bias)?)
    }
}

/// A linear layer of which each rank computes some outputs. It needs no communication.
struct ColumnParallel {
    weight: Tensor,
    bias: Tensor,
}

impl ColumnParallel {
    fn load(
        weights: &mut Weights,
        name: &str,
        shape: [usize; 2],
        columns: &[Range<usize>],
    ) -> Result<Self> {
        Ok(Self {
            weight: weights.slices(&format!("{name}.weight"), &shape, 1, columns)?,
            bias: weights.slices(&format!("{name}.bias"), &shape[1..], 0, columns)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.matmul(&self.weight)?.broadcast_add(&self.bias)?)
    }
}

/// A linear layer of which each rank has some inputs. The ranks' products are summed.
struct RowParallel {
    weight: Tensor,
    bias: Tensor,
}

impl RowParallel {
    fn load(
        weights: &mut Weights,
        name: &str,
        shape: [usize; 2],
        rows: Range<usize>,
    ) -> Result<Self> {
        Ok(Self {
            weight: weights.rows(&format!("{name}.weight"), &shape, rows)?,
            bias: weights.whole(&format!("{name}.bias"), &shape[1..])?,
        })
    }

    fn forward(&self, x: &Tensor, tp: &mut TensorParallel) -> Result<Tensor> {
        Ok(tp.sum(&x.matmul(&self.weight)?)?.broadcast_add(&self.bias)?)
    }
}

/// Attention over this rank's heads, and then its columns of the MLP.
pub(crate) struct Block {
    attention_norm: Norm,
    qkv: ColumnParallel,
    attention_out: RowParallel,
    mlp_norm: Norm,
    mlp_in: ColumnParallel,
    mlp_out: RowParallel,
    head_size: usize,
    /// The keys and values of each sequence so far, each `[heads, tokens, head_size]`.
    caches: HashMap<u64, (Tensor, Tensor)>,
}

impl Block {
    pub(crate) fn load(
        weights: &mut Weights,
        index: usize,
        config: &Config,
        tp: &TensorParallel,
    ) -> Result<Self> {
        let name = |part| format!("h.{index}.{part}");
        let (hidden, head_size) = (config.n_embd, config.n_embd / config.n_head);
        let inner = config.n_inner.unwrap_or(4 * hidden);
        let heads = tp.share(config.n_head);
        // The checkpoint holds all queries' columns, then the keys', then the values'.
        let qkv = [0, hidden, 2 * hidden]
            .map(|at| at + heads.start * head_size..at + heads.end * head_size);
        Ok(Self {
            attention_norm: Norm::load(weights, &name("ln_1"), config)?,
            qkv: ColumnParallel::load(weights, &name("attn.c_attn"), [hidden, 3 * hidden], &qkv)?,
            attention_out: RowParallel::load(
                weights,
                &name("attn.c_proj"),
                [hidden; 2],
                qkv[0].clone(),
            )?,
            mlp_norm: Norm::load(weights, &name("ln_2"), config)?,
            mlp_in: ColumnParallel::load(
                weights,
                &name("mlp.c_fc"),
                [hidden, inner],
                &[tp.share(inner)],
            )?,
            mlp_out: RowParallel::load(
                weights,
                &name("mlp.c_proj"),
                [inner, hidden],
                tp.share(inner),
            )?,
            head_size,
            caches: HashMap::new(),
        })
    }

    pub(crate) fn forget(&mut self, sequences: &[u64]) {
        sequences.iter().for_each(|sequence| _ = self.caches.remove(sequence));
    }

    pub(crate) fn forward(
        &mut self,
        x: &Tensor,
        pieces: &[Piece],
        tp: &mut TensorParallel,
    ) -> Result<Tensor> {
        let qkv = self.qkv.forward(&self.attention_norm.forward(x)?)?;
        let attend = |(piece, rows): (_, Range<_>)| {
            self.attend(&qkv.narrow(0, rows.start, rows.len())?, piece)
        };
        let attended = pieces.iter().zip(rows(pieces)).map(attend).collect::<Result<Vec<_>>>()?;
        let attended = Tensor::cat(&attended, 0)?;
        let x = (x + self.attention_out.forward(&attended, tp)?)?;
        let inner = self.mlp_in.forward(&self.mlp_norm.forward(&x)?)?.gelu()?;
        Ok((x + self.mlp_out.forward(&inner, tp)?)?)
    }

    fn attend(&mut self, qkv: &Tensor, piece: &Piece) -> Result<Tensor> {
        let (tokens, position) = (piece.tokens.len(), piece.position);
        let qkv = qkv.reshape((tokens, 3, (), self.head_size))?;
        let qkv = qkv.permute((1, 2, 0, 3))?.contiguous()?;
        let (queries, mut keys, mut values) = (qkv.get(0)?, qkv.get(1)?, qkv.get(2)?);
        if let Some((earlier_keys, earlier_values)) = self.caches.remove(&piece.sequence) {
            keys = Tensor::cat(&[earlier_keys, keys], 1)?;
            values = Tensor::cat(&[earlier_values, values], 1)?;
        }
        let seen = position + tokens;
        let is_future = |at: usize| at % seen > position + at / seen;
        let mask = (0..tokens * seen).map(|at| if is_future(at) { f32::NEG_INFINITY } else { 0.0 });
        let mask = Tensor::from_iter(mask, qkv.device())?.reshape((tokens, seen))?;

        let scores = (queries.matmul(&keys.t()?)? / (self.head_size as f64).sqrt())?;
        let scores = scores.broadcast_add(&mask)?;
        let odds = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
        let mixed = odds.broadcast_div(&odds.sum_keepdim(D::Minus1)?)?.matmul(&values)?;
        self.caches.insert(piece.sequence, (keys, values));
        Ok(mixed.transpose(0, 1)?.reshape((tokens, ()))?)
    }
}

/// This rank's rows of the word table, which serves the input and the output.
#[derive(Clone)]
pub(crate) struct Words {
    table: Tensor,
    ours: Range<usize>,
}

impl Words {
    pub(crate) fn load(
        weights: &mut Weights,
        config: &Config,
        tp: &TensorParallel,
    ) -> Result<Self> {
        let ours = tp.share(config.vocab_size);
        let table =
            weights.rows("wte.weight", &[config.vocab_size, config.n_embd], ours.clone())?;
        Ok(Self { table, ours })
    }

    /// Each token's row comes from the rank that has it; the others add zeros.
    pub(crate) fn embed(&self, tokens: &[u32], tp: &mut TensorParallel) -> Result<Tensor> {
        let row = |&token: &u32| match token as usize {
            token if self.ours.contains(&token) => self.table.get(token - self.ours.start),
            _ => Tensor::zeros(self.table.dim(1)?, DType::F32, self.table.device()),
        };
        let rows = tokens.iter().map(row).collect::<Result<Vec<_>, _>>()?;
        tp.sum(&Tensor::stack(&rows, 0)?)
    }

    /// Every word's logit, for each row of `x`.
    pub(crate) fn logits(&self, x: &Tensor, tp: &mut TensorParallel) -> Result<Tensor> {
        let ours = x.matmul(&self.table.t()?)?;
        tp.timed(|group| dist_candle::all_gather(group, &ours, 1))
    }
}
