//! Breaks advice into lines, and never inside a command, which must stay fit to paste.

/// A word, or a command between backticks, that is wider than `width` has a line to itself.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut is_quoted = false;
    let words = text.split(|c| {
        is_quoted ^= c == '`';
        c == ' ' && !is_quoted
    });
    let mut lines: Vec<String> = Vec::new();
    for word in words {
        match lines.last_mut() {
            Some(line) if line.chars().count() + 1 + word.chars().count() <= width => {
                line.push(' ');
                line.push_str(word);
            }
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    #[test]
    fn fills_each_line_and_keeps_a_command_whole() {
        let lines = super::wrap("to mend it, run `kubectl get pods`, and é é", 11);
        assert_eq!(lines, ["to mend it,", "run", "`kubectl get pods`,", "and é é"]);
    }
}
