//! All-reduce's time against size, a panel for each case.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::{Comparison, Entry, size_label};
use crate::bench::median;

const PANEL: (u32, u32) = (500, 420);
/// One for each of our first three ways and one for each peer, told apart with any kind of colour vision.
const OUR_COLOURS: [RGBColor; 3] =
    [RGBColor(0, 90, 181), RGBColor(0, 158, 115), RGBColor(86, 180, 233)];
const THEIR_COLOURS: [(&str, RGBColor); 4] = [
    ("Open MPI", RGBColor(213, 94, 0)),
    ("MPICH", RGBColor(204, 121, 167)),
    ("Intel MPI", RGBColor(230, 159, 0)),
    ("Gloo", RGBColor(110, 110, 110)),
];

/// Microseconds by size.
type Curve = BTreeMap<u64, f64>;

pub(super) fn draw(comparisons: &[Comparison<'_>], file: &Path) -> Result<(), Box<dyn Error>> {
    let is_shown = |it: &&Comparison<'_>| !it.case.rewrite && best_of(&it.ours).len() > 1;
    let shown: Vec<_> =
        comparisons.iter().filter(|it| it.case.ops == "all_reduce").filter(is_shown).collect();
    if shown.is_empty() {
        return Ok(());
    }
    let (rows, columns) = (shown.len().div_ceil(2), shown.len().min(2));
    let size = (PANEL.0 * columns as u32, PANEL.1 * rows as u32);
    let page = SVGBackend::new(file, size).into_drawing_area();
    page.fill(&WHITE)?;
    for (comparison, panel) in shown.into_iter().zip(page.split_evenly((rows, columns))) {
        draw_panel(comparison, &panel)?;
    }
    page.present()?;
    println!("\ndrew {}", file.display());
    Ok(())
}

/// The least of the entries' median times at each size.
fn best_of<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Curve {
    let mut curve = Curve::new();
    let cells = entries.into_iter().flat_map(|entry| &entry.times);
    for ((_, bytes), times) in cells.filter(|((op, _), _)| op == "all_reduce") {
        let best = curve.entry(*bytes).or_insert(f64::INFINITY);
        *best = best.min(median(times));
    }
    curve
}

fn draw_panel(
    comparison: &Comparison<'_>,
    panel: &DrawingArea<SVGBackend<'_>, Shift>,
) -> Result<(), Box<dyn Error>> {
    let ours = (comparison.ours.iter().zip(OUR_COLOURS))
        .map(|(entry, colour)| (&*entry.contender.name, colour, best_of([entry])));
    let theirs = THEIR_COLOURS.map(|(name, colour)| {
        let settings = comparison.theirs.iter().filter(|it| it.contender.name.starts_with(name));
        (name, colour, best_of(settings))
    });
    let curves: Vec<_> = ours.chain(theirs).filter(|(.., curve)| !curve.is_empty()).collect();
    // Both axes count powers, of 2 and of 10.
    let points = |curve: &Curve| {
        Vec::from_iter(curve.iter().map(|(&bytes, time)| ((bytes as f64).log2(), time.log10())))
    };
    let (sizes, times): (Vec<_>, Vec<_>) = curves.iter().flat_map(|it| points(&it.2)).unzip();
    let span = |values: &[f64]| {
        let ends = (f64::INFINITY, f64::NEG_INFINITY);
        values.iter().fold(ends, |(least, most), &it| (least.min(it), most.max(it)))
    };
    let ((left, right), (bottom, top)) = (span(&sizes), span(&times));
    let marks = Vec::from_iter(points(&curves[0].2).iter().map(|(size, _)| size.round() as i32));
    let (bottom, top) = ((bottom - 0.1).floor(), top.ceil());
    let mut chart = ChartBuilder::on(panel)
        .caption(format!("All-reduce: {}", comparison.case), ("sans-serif", 19))
        .margin(12)
        .x_label_area_size(22)
        .y_label_area_size(56)
        .build_cartesian_2d(left - 1.0..right + 1.0, bottom..top)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .set_tick_mark_size(LabelAreaPosition::Bottom, 0)
        .x_labels(64)
        .y_labels((top - bottom) as usize + 1)
        .max_light_lines(0)
        .label_style(("sans-serif", 14))
        .x_label_formatter(
            &|power| match power.fract() == 0.0 && marks.contains(&(*power as i32)) {
                true => size_label(1 << *power as u32),
                false => String::new(),
            },
        )
        .y_label_formatter(&|power| match 10_f64.powf(*power) {
            micros if micros < 1e3 => format!("{} µs", micros as f32),
            micros => format!("{} ms", (micros / 1e3) as f32),
        })
        .draw()?;
    for (name, colour, curve) in &curves {
        let style = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(points(curve), style.filled()).point_size(2))?
            .label(*name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 13)).margin(4);
    Ok(legend.draw()?)
}
