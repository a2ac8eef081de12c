//! What people type at a shell, and what we give them to paste there.

/// What is wrong with something that was typed. Whoever shows it names the flag and the text.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(String);

impl BadInput {
    pub fn new(why: impl ToString) -> Self {
        Self(why.to_string())
    }
}

/// The text as one word of a shell's command line.
pub fn shell_word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// Adds `flags` to each command between backticks that runs `program`, so that it reaches the same account and
/// stack when it is pasted.
pub fn with_flags(advice: &str, program: &str, flags: &str) -> String {
    let runs_it = |part: &str| part.strip_prefix(program).is_some_and(|rest| rest.starts_with(' '));
    let parts = advice.split('`').enumerate().map(|(index, part)| {
        if index % 2 == 1 && runs_it(part) && !flags.is_empty() {
            format!("{part} {flags}")
        } else {
            part.to_owned()
        }
    });
    Vec::from_iter(parts).join("`")
}

#[cfg(test)]
mod tests {
    #[test]
    fn adds_flags_only_to_the_programs_own_commands() {
        let advice = "aws says: run `aws logs tail x`, not `awsx y` or `kubectl aws z`";
        assert_eq!(
            super::with_flags(advice, "aws", "--region r"),
            advice.replace("tail x", "tail x --region r")
        );
        assert_eq!(super::with_flags(advice, "aws", ""), advice);
    }

    #[test]
    fn quotes_only_what_a_shell_would_read_as_more_than_text() {
        for (text, word) in [("prod-1", "prod-1"), ("", "''"), ("a b", "'a b'"), ("$(it's)", r"'$(it'\''s)'")]
        {
            assert_eq!(super::shell_word(text), word);
        }
    }
}
