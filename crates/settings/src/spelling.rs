//! What a mistyped word may have meant.

/// The candidate that is most like `word`, in any letter case, if one is near enough to suggest.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // The comparison is quadratic, and no word of ours is this long.
    let word = word.chars().take(32).collect::<String>().to_lowercase();
    let length = word.chars().count();
    let near = candidates.into_iter().filter_map(|candidate| {
        let lower = candidate.to_lowercase();
        let edits = strsim::osa_distance(&word, &lower);
        let is_part = length >= 3 && (lower.starts_with(&word) || word.starts_with(&lower));
        (edits <= (length + 1) / 3 || is_part).then_some((edits, candidate))
    });
    near.min_by_key(|&(edits, _)| edits).map(|(_, candidate)| candidate)
}

/// A sentence to end an error with, or nothing.
pub(crate) fn hint<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    nearest(word, candidates).map(|it| format!(". Did you mean '{it}'?")).unwrap_or_default()
}
