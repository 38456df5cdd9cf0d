//! Choosing the next token.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// The likeliest token at temperature 0, and otherwise a draw that `seed` decides.
///
/// It adds Gumbel noise and takes the largest. Layouts round their logits differently; that
/// changes this draw only if the best two nearly tie, whereas it would shift every boundary of a
/// cumulative sum.
pub(crate) fn choose(logits: &[f32], temperature: f32, seed: u64) -> u32 {
    let mut random = SmallRng::seed_from_u64(seed);
    let mut best = (f64::NEG_INFINITY, 0);
    for (token, &logit) in (0..).zip(logits) {
        let mut score = f64::from(logit);
        if temperature > 0.0 {
            score -= f64::from(temperature) * (-random.random::<f64>().ln()).ln();
        }
        if score > best.0 {
            best = (score, token);
        }
    }
    best.1
}
