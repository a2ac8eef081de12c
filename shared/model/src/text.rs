//! Text from outside: a message from AWS or a webhook, or a field of an event.

/// Room for the longest of AWS's denials, whose reason comes last.
pub const MOST_BYTES: usize = 1000;
const ELLIPSIS: char = '…';

/// The text as one line of at most [`MOST_BYTES`], with all that a terminal would obey escaped. Clipping
/// twice changes nothing.
pub fn clip(text: &str) -> String {
    let mut clipped = String::new();
    for c in text.chars() {
        if is_obeyed(c) {
            clipped.extend(c.escape_default());
        } else {
            clipped.push(c);
        }
        if clipped.len() > MOST_BYTES {
            clipped.truncate(clipped.floor_char_boundary(MOST_BYTES - ELLIPSIS.len_utf8()));
            clipped.push(ELLIPSIS);
            break;
        }
    }
    clipped
}

/// Control characters, and those that break lines or reorder text.
pub fn is_obeyed(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_a_terminal_obeys_and_nothing_else() {
        assert_eq!(clip("é \"a\"\n\u{1b}[2J\u{202e}"), r#"é "a"\n\u{1b}[2J\u{202e}"#);
    }

    #[test]
    fn cuts_only_past_the_limit_between_characters_and_once() {
        assert_eq!(clip(&"a".repeat(MOST_BYTES)), "a".repeat(MOST_BYTES));
        for unit in ["a", "é", "🦀", "\0"] {
            let clipped = clip(&unit.repeat(MOST_BYTES + 1));
            assert!(clipped.len() <= MOST_BYTES && clipped.ends_with(ELLIPSIS), "{clipped}");
            assert_eq!(clip(&clipped), clipped);
        }
    }
}
