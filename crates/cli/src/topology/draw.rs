//! The layout as a picture: a column for each rank and a row for each axis.

use dist_topology::Error;

use super::Layout;

const MOST_RANKS_DRAWN: usize = 128;
const RANKS_PER_BAND: usize = 16;

/// A label, and a cell for each rank.
struct Row {
    label: String,
    cells: Vec<String>,
    /// Whether equal neighbours are one group, and so are drawn as one bar.
    joins: bool,
}

pub(super) fn world(layout: &Layout) -> Result<String, Error> {
    let drawn = layout.world_size().min(MOST_RANKS_DRAWN);
    let numbers = |label: &str, joins, number: &dyn Fn(usize) -> usize| Row {
        label: label.to_owned(),
        cells: (0..drawn).map(|rank| number(rank).to_string()).collect(),
        joins,
    };
    let mut rows = vec![numbers("rank", false, &|rank| rank)];
    let mut band = RANKS_PER_BAND;
    if let Layout::Engine(mapping) = layout {
        let per_node = mapping.local_world_size();
        rows.insert(0, numbers("node", true, &|rank| rank / per_node));
        rows.push(numbers("device", false, &|rank| mapping.device_index(rank % per_node)));
        if per_node < band {
            band -= band % per_node;
        }
    }

    let mut alone = Vec::new();
    for (axis, groups) in layout.groups(drawn)? {
        if groups[0].len() == 1 {
            alone.push(axis);
            continue;
        }
        let mut cells = vec![String::new(); drawn];
        for (index, group) in groups.iter().enumerate() {
            group
                .iter()
                .take_while(|&&rank| rank < drawn)
                .for_each(|&rank| cells[rank] = letters(index));
        }
        rows.push(Row { label: format!("{axis}={}", groups[0].len()), cells, joins: true });
    }

    let label_width = rows.iter().map(|row| row.label.chars().count()).max().unwrap_or(0);
    let cell_width = rows.iter().flat_map(|row| &row.cells).map(String::len).max().unwrap_or(0) + 3;
    let mut text = String::new();
    for first in (0..drawn).step_by(band) {
        for row in &rows {
            let cells = row.line(first..drawn.min(first + band), cell_width);
            text += &format!("{:label_width$}  {}\n", row.label, cells.trim_end());
        }
        text += "\n";
    }
    text += "In each row, ranks with the same letter form a group.\n";
    if !alone.is_empty() {
        text += &format!("Size 1: {}.\n", alone.join(", "));
    }
    if drawn < layout.world_size() {
        let all = layout.world_size();
        text += &format!("These are the first {drawn} ranks of {all}; --rank shows any other.\n");
    }
    Ok(text)
}

impl Row {
    fn line(&self, ranks: std::ops::Range<usize>, cell_width: usize) -> String {
        let runs = self.cells[ranks].chunk_by(|left, right| self.joins && left == right);
        runs.map(|run| match run {
            [cell] => format!(" {cell:<width$}", width = cell_width - 1),
            _ => format!("[{:-<width$}] ", run[0], width = run.len() * cell_width - 3),
        })
        .collect()
    }
}

/// a to z, then aa, ab and so on.
fn letters(index: usize) -> String {
    let last = char::from(b'a' + (index % 26) as u8);
    if index < 26 { last.to_string() } else { format!("{}{last}", letters(index / 26 - 1)) }
}

pub(super) fn rank(layout: &Layout, rank: usize) -> Result<String, Error> {
    let mut text = format!("rank {rank} of {}", layout.world_size());
    text.extend(layout.location(rank)?.iter().map(|(name, value)| format!(", {name} {value}")));
    text += &format!("\n\n{:<12} {:>8} {:>8}  RANKS\n", "GROUP", "SIZE", "POSITION");
    for (axis, group) in layout.groups_of(rank)? {
        let position = group.partition_point(|&member| member < rank);
        let members = match group[..] {
            [first, second, .., last] if group.len() > RANKS_PER_BAND => {
                format!("{first} {second} ... {last}")
            }
            _ => group.iter().map(usize::to_string).collect::<Vec<_>>().join(" "),
        };
        text += &format!("{axis:<12} {:>8} {position:>8}  {members}\n", group.len());
    }
    Ok(text)
}
