//! What goes before a rank's lines.

/// Replaces each `$name` or `${name}` of `macros`, as Python's `safe_substitute` does for torchrun.
pub(crate) fn expand(template: &str, macros: &[(&str, &str)]) -> String {
    let mut parts = template.split('$');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| {
        let end = part.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(part.len());
        let braced = part.strip_prefix('{').and_then(|it| it.split_once('}'));
        let (name, rest) = braced.unwrap_or(part.split_at(end));
        match macros.iter().find(|(known, _)| *known == name) {
            Some((_, value)) => text + value + rest,
            None => text + "$" + part,
        }
    })
}
