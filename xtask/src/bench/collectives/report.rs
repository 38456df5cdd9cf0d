//! A comparison as tables.

use super::{Cell, Comparison, Entry, size_label};
use crate::bench::cases::{Transport, Variant};
use crate::bench::hosts::{SHAPED_BITS_A_SECOND, least_bytes};
use crate::bench::{median, ratio};

fn fastest(times: &[f64]) -> f64 {
    times.iter().copied().fold(f64::INFINITY, f64::min)
}

/// The entry that does best against `ours` in `cell`, with its times.
fn best<'a>(entries: &'a [Entry], cell: &Cell, ours: &[f64]) -> Option<(&'a str, &'a [f64])> {
    let named = |entry: &'a Entry| Some((&*entry.contender.name, &**entry.times.get(cell)?));
    entries.iter().filter_map(named).min_by(|a, b| ratio(ours, a.1).total_cmp(&ratio(ours, b.1)))
}

pub(super) fn print(Comparison { case, ours, theirs, probes }: &Comparison<'_>) {
    println!("\n{}: {case} (a cache line crossed cores in {probes:.0?} ns)", case.name);
    print_table(&ours[0].contender.name, &ours[0], theirs, "");
    if case.transport == (Transport::Hosts { is_shaped: true }) {
        print_share_of_link(&ours[0], theirs, case.ranks);
    }
    for (entry, &variant) in ours[1..].iter().zip(case.variants) {
        match variant {
            Variant::SharedBuffers => print_table(&entry.contender.name, entry, theirs, ""),
            Variant::Encrypted => {
                print_cost("encrypted", "plain", entry, &ours[0], Some(case.ranks))
            }
            Variant::Bf16 | Variant::F16 => {
                print_cost(variant.label(), "f32", entry, &ours[0], None)
            }
        }
        if variant == Variant::Bf16 {
            print_table("bf16, against Gloo's", entry, theirs, "_bf16");
        }
    }
}

/// What a variant costs over the usual way. Given the ranks on two hosts, also the rate at which it
/// moves the bytes that the busier host must send.
fn print_cost(
    title: &str,
    usual_title: &str,
    variant: &Entry,
    usual: &Entry,
    ranks: Option<usize>,
) {
    let rate = if ranks.is_some() { "    GB/s" } else { "" };
    println!("{title:<26}   ours (us){usual_title:>7} (us)   times as long  extra (us){rate}");
    for (cell @ (op, bytes), times) in &variant.times {
        // Elements of another size may round the size differently.
        let Some(usual) = usual.times.get(cell) else { continue };
        let extra = median(&Vec::from_iter(times.iter().zip(usual).map(|(it, usual)| it - usual)));
        print!("  {op:<15}{:>9}{:>12.3}", size_label(*bytes), median(times));
        print!("{:>12.3}{:>16.2}{extra:>12.2}", median(usual), ratio(usual, times));
        match ranks {
            Some(ranks) => {
                println!("{:>8.2}", least_bytes(op, *bytes, ranks) as f64 / median(times) / 1e3)
            }
            None => println!(),
        }
    }
}

/// The time that the least possible bytes take at the link's rate, over the time taken.
fn print_share_of_link(ours: &Entry, rivals: &[Entry], ranks: usize) {
    println!("{:<26}  limit (us)    ours (%)  best rival (%)", "share of the link's limit");
    for (cell @ (op, bytes), times) in ours.times.iter().filter(|((_, bytes), _)| *bytes > 0) {
        let limit = least_bytes(op, *bytes, ranks) as f64 * 8e6 / SHAPED_BITS_A_SECOND as f64;
        let percent = |times| 100.0 * limit / median(times);
        print!("  {op:<15}{:>9}{limit:>12.0}{:>12.1}", size_label(*bytes), percent(times));
        match best(rivals, cell, times) {
            Some((_, theirs)) => println!("{:>16.1}", percent(theirs)),
            None => println!(),
        }
    }
}

/// The rivals' name for an operation is ours and then `suffix`.
fn print_table(title: &str, ours: &Entry, rivals: &[Entry], suffix: &str) {
    println!("{title:<26}   ours (us)   best (us)   ratio  of fastest runs  best rival");
    let mut logarithms = Vec::new();
    for ((op, bytes), times) in &ours.times {
        let cell = (format!("{op}{suffix}"), *bytes);
        print!("  {op:<15}{:>9}{:>12.3}", size_label(*bytes), median(times));
        if let Some((name, theirs)) = best(rivals, &cell, times) {
            let runs = rivals.iter().filter_map(|entry| entry.times.get(&cell));
            let quickest = fastest(&Vec::from_iter(runs.map(|times| fastest(times))));
            let (ratio, of_fastest) = (ratio(times, theirs), quickest / fastest(times));
            print!("{:>12.3}{ratio:>8.2}{of_fastest:>17.2}  {name}", median(theirs));
            logarithms.push(ratio.ln());
        }
        println!();
    }
    if logarithms.len() > 1 {
        let mean = logarithms.iter().sum::<f64>() / logarithms.len() as f64;
        println!("  {:<48}{:>8.2}", "geometric mean", mean.exp());
    }
}
