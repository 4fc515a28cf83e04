//! One line of a config file.
//!
//! The C tool takes a keyword, one separator and one word, and ignores all else. What it reads
//! keeps its meaning here, what it ignores is reported, and more forms are understood.

use anyhow::{Context, Result, anyhow, ensure};

use crate::flags::{C_FLAGS, FLAGS, Flag, Takes};
use crate::{features, spelling};

pub(crate) enum Line<'a> {
    Empty,
    /// It does not start with a letter. This says what to do about it.
    Ignored(&'static str),
    Setting {
        flag: &'static Flag,
        value: String,
        /// What follows the value.
        ignored: &'a str,
        /// Whether the C tool, which knows the flag, would have found another value.
        departs: bool,
    },
}

/// White space, and the invisible marks that pasting and joining files leave behind.
fn is_blank(it: char) -> bool {
    it.is_whitespace() || matches!(it, '\u{feff}' | '\u{200b}')
}

fn trim(text: &str) -> &str {
    text.trim_matches(is_blank)
}

/// The first word, and what follows it.
fn word(text: &str) -> (&str, &str) {
    text.split_once(is_blank).map_or((text, ""), |(word, rest)| (word, trim(rest)))
}

/// A `#` within a word is a group's TOS.
pub(crate) fn without_comment(text: &str) -> &str {
    let starts_word = |&at: &usize| at == 0 || text[..at].ends_with(is_blank);
    let comment = text.match_indices('#').map(|(at, _)| at).find(starts_word);
    trim(&text[..comment.unwrap_or(text.len())])
}

/// Reads a line that is [`without_comment`].
pub(crate) fn read(text: &str) -> Result<Line<'_>> {
    match text.chars().next() {
        None => return Ok(Line::Empty),
        Some('-') => return Ok(Line::Ignored("write a long flag without its dashes")),
        Some('0'..='9') => return Ok(Line::Ignored("a group needs `multicast` before it")),
        Some(first) if !first.is_alphabetic() => {
            return Ok(Line::Ignored("a setting starts with a letter, and a comment with #"));
        }
        Some(_) => {}
    }
    let (flag, after) = keyword(text)?;
    let long = flag.long;
    let rest = past_separator(after);
    let (value, ignored) = match flag.takes {
        Takes::Nothing => (String::new(), rest),
        _ if matches!(long, "enable" | "disable") => feature(rest)?,
        _ => argument(rest).map(|(value, rest)| (value.to_owned(), rest))?,
    };
    if let Takes::Value(name) = flag.takes {
        ensure!(!value.is_empty(), "`{long}` needs a value: write `{long} {name}`");
    }
    let is_old = C_FLAGS.contains(&long);
    ensure!(
        is_old || ignored.is_empty(),
        "'{ignored}' follows the value of `{long}`: write the value without spaces or in quotes, \
         and start a comment with #"
    );
    let in_c = after.get(1..).and_then(|it| it.split(|it: char| it.is_ascii_whitespace()).next());
    let departs = is_old && !value.is_empty() && in_c != Some(&value);
    Ok(Line::Setting { flag, value, ignored, departs })
}

/// The flag that the line starts with, and what follows its name.
fn keyword(text: &str) -> Result<(&'static Flag, &str)> {
    let found = FLAGS.iter().filter_map(|flag| {
        let (name, after) = text.split_at_checked(flag.long.len())?;
        let is_named = name.replace('_', "-").eq_ignore_ascii_case(flag.long);
        // The C tool takes any character for a separator. Elsewhere that would hide a misspelling.
        let separates = |it: char| match crate::flags::C_FLAGS.contains(&flag.long) {
            true => !it.is_alphanumeric(),
            false => is_blank(it) || "=:".contains(it),
        };
        (is_named && after.chars().next().is_none_or(separates)).then_some((flag, after))
    });
    let end = text.find(|it: char| !it.is_alphanumeric() && !"-_".contains(it));
    let word = &text[..end.unwrap_or(text.len())];
    // `roce-to-id` is a mistyped `roce-to-ib`, and does not name the device `to-id`.
    let is_meant = |(flag, _): &(&Flag, &str)| {
        let longer = FLAGS.iter().map(|it| it.long).filter(|it| it.starts_with(flag.long));
        word.len() == flag.long.len()
            || spelling::nearest(word, longer.filter(|it| *it != flag.long)).is_none()
    };
    found.max_by_key(|(flag, _)| flag.long.len()).filter(is_meant).ok_or_else(|| {
        let hint = match features::names().find(|name| name.eq_ignore_ascii_case(word)) {
            Some(name) => format!(". It is a feature: write `enable {name}` or `disable {name}`"),
            None => spelling::hint(word, FLAGS.iter().map(|flag| flag.long)),
        };
        anyhow!("there is no setting '{word}'{hint}")
    })
}

/// Skips any one character, as the C tool does, or an `=` or `:` with blanks around it.
fn past_separator(after: &str) -> &str {
    let mut characters = after.chars();
    let is_spaced = characters.next().is_some_and(is_blank);
    let rest = trim(characters.as_str());
    rest.strip_prefix(['=', ':']).filter(|_| is_spaced).map_or(rest, trim)
}

/// A word or a quoted text, and what follows it.
fn argument(text: &str) -> Result<(&str, &str)> {
    let Some(quote) = text.chars().next().filter(|it| matches!(it, '"' | '\'')) else {
        return Ok(word(text));
    };
    let parts = text[1..].split_once(quote);
    let (value, rest) = parts.with_context(|| format!("{text} has no closing quote"))?;
    Ok((value, trim(rest)))
}

/// `NAME`, `NAME=VALUE` with or without blanks, or `NAME VALUE`, and what follows it.
fn feature(text: &str) -> Result<(String, &str)> {
    let (name, rest) = argument(text)?;
    let is_bare = !name.contains('=');
    let (name, (value, after)) = if let Some(name) = name.strip_suffix('=') {
        (name, word(rest))
    } else if let Some(rest) = rest.strip_prefix('=').filter(|_| is_bare) {
        (name, word(trim(rest)))
    } else if is_bare && features::starts_with_value(name, word(rest)) {
        (name, word(rest))
    } else {
        return Ok((name.to_owned(), rest));
    };
    ensure!(
        !after.starts_with(|it: char| it.is_ascii_digit()),
        "'{value} {after}' is not one value: write a number without spaces"
    );
    Ok((format!("{name}={value}"), after))
}
