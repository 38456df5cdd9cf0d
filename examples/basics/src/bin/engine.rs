//! A dense and an MoE layer on 8 ranks, checked against the same layers in one process.
//!
//! Attention runs as 4 replicas of tp 2, the dense MLP as 2 copies of tp 4, and each rank holds
//! one of 8 experts. The replicas have uneven batches, and one has none.
//!
//! Run it with `distctl run -n 8 target/debug/engine`.

use std::error::Error;
use std::ops::Range;

use dist_runtime::topology::{Axis, Mlp, Sizes};
use dist_runtime::{Engine, EngineConfig};

const HIDDEN: usize = 16;
const HEADS: usize = 4;
const HEAD_SIZE: usize = HIDDEN / HEADS;
const INNER: usize = 32;
const EXPERTS: usize = 8;
const REPLICA_TOKENS: [usize; 4] = [5, 0, 1, 10];

fn main() -> Result<(), Box<dyn Error>> {
    let mut config =
        EngineConfig::new(Sizes::default().attn_tp(2).attn_dp(4).dense_tp(4).moe_ep(8));
    config.hidden_size = Some(HIDDEN);
    config.max_tokens = Some(REPLICA_TOKENS.iter().sum());
    let engine = Engine::start(&config)?;
    let place = engine.place();

    // In a real engine, each replica knows only its own batch.
    let replica = place.coordinate(Axis::AttnDp);
    let input = prompt(replica, REPLICA_TOKENS[replica]);
    let replica_tokens = engine.group(Axis::AttnDp)?.all_gather_value(&(input.len() / HIDDEN))?;

    let mut rows = input.clone();
    for mlp in [Mlp::Dense, Mlp::Moe] {
        let plan = engine.plan(mlp, &replica_tokens)?;
        let partial = attention(&rows, place.share(Axis::AttnTp, HEADS));
        rows = engine.exchange(&plan.before_mlp, partial, HIDDEN)?;
        let partial = match mlp {
            Mlp::Dense => dense(&rows, place.share(Axis::DenseTp, INNER)),
            _ => moe(&rows, place.share(Axis::MoeEp, EXPERTS)),
        };
        rows = engine.exchange(&plan.after_mlp, partial, HIDDEN)?;
    }

    let expected = dense(&attention(&input, 0..HEADS), 0..INNER);
    let expected = moe(&attention(&expected, 0..HEADS), 0..EXPERTS);
    let close = |(got, want): (&f32, &f32)| (got - want).abs() < 1e-4;
    if rows.len() != expected.len() || !rows.iter().zip(&expected).all(close) {
        return Err(format!("{engine}: the result differs from one process's").into());
    }
    println!("{engine}: {} tokens match one process", rows.len() / HIDDEN);
    Ok(())
}

/// A fixed pseudo-random vector, which stands in for a row of a weight matrix.
fn weights(matrix: usize, row: usize) -> [f32; HIDDEN] {
    std::array::from_fn(|column| {
        (((matrix * 997 + row * 61 + column).pow(2) % 1009) as f32).sin() / 2.0
    })
}

fn prompt(replica: usize, tokens: usize) -> Vec<f32> {
    (0..tokens).flat_map(|token| weights(100 + replica, token)).collect()
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

fn add_scaled(sum: &mut [f32], scale: f32, vector: &[f32]) {
    sum.iter_mut().zip(vector).for_each(|(sum, element)| *sum += scale * element);
}

/// Where a partial sum starts: the rank with the first share carries the residual.
fn residual(rows: &[f32], share: &Range<usize>) -> Vec<f32> {
    if share.start == 0 { rows.to_vec() } else { vec![0.0; rows.len()] }
}

/// What `heads` add to causal self-attention over `rows`.
fn attention(rows: &[f32], heads: Range<usize>) -> Vec<f32> {
    let mut output = residual(rows, &heads);
    for head in heads {
        let columns = head * HEAD_SIZE..(head + 1) * HEAD_SIZE;
        let [queries, keys, values] = [0, 1, 2].map(|matrix| {
            let project =
                |row| columns.clone().map(|column| dot(row, &weights(matrix, column))).collect();
            rows.chunks(HIDDEN).map(project).collect::<Vec<Vec<f32>>>()
        });
        for (token, sum) in output.chunks_mut(HIDDEN).enumerate() {
            let scores: Vec<f32> =
                keys[..=token].iter().map(|key| (dot(&queries[token], key) / 8.0).exp()).collect();
            let total: f32 = scores.iter().sum();
            for (score, value) in scores.iter().zip(&values) {
                for (element, column) in value.iter().zip(columns.clone()) {
                    add_scaled(sum, score / total * element / 4.0, &weights(3, column));
                }
            }
        }
    }
    output
}

/// Adds what `columns` of the MLP with weights `matrix` make of one row.
fn add_mlp(sum: &mut [f32], scale: f32, row: &[f32], matrix: usize, columns: Range<usize>) {
    for column in columns {
        let activation = dot(row, &weights(matrix, column)).tanh();
        add_scaled(sum, scale * activation / 4.0, &weights(matrix + 1, column));
    }
}

/// What `columns` of the inner dimension add to the dense MLP.
fn dense(rows: &[f32], columns: Range<usize>) -> Vec<f32> {
    let mut output = residual(rows, &columns);
    for (row, sum) in rows.chunks(HIDDEN).zip(output.chunks_mut(HIDDEN)) {
        add_mlp(sum, 1.0, row, 4, columns.clone());
    }
    output
}

/// What `experts` add to an MoE layer that sends each token to its best two.
fn moe(rows: &[f32], experts: Range<usize>) -> Vec<f32> {
    let mut output = residual(rows, &experts);
    for (row, sum) in rows.chunks(HIDDEN).zip(output.chunks_mut(HIDDEN)) {
        let mut ranking: Vec<_> =
            (0..EXPERTS).map(|expert| (dot(row, &weights(6, expert)), expert)).collect();
        ranking.sort_by(|left, right| right.0.total_cmp(&left.0));
        for (_, expert) in ranking[..2].iter().filter(|(_, expert)| experts.contains(expert)) {
            add_mlp(sum, 0.5, row, 10 + 2 * expert, 0..INNER);
        }
    }
    output
}
