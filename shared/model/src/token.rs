//! The secret path of the gate's URL.

use std::{fmt, ops::RangeInclusive};

use subtle::ConstantTimeEq;

/// The ValidatingWebhookConfiguration that holds the URL.
pub const GATE_WEBHOOK: &str = "offramp-gate";
const LENGTHS: RangeInclusive<usize> = 32..=256;

/// It cannot be printed, and is compared in constant time.
#[derive(Clone, Eq)]
pub struct Token(String);

impl Token {
    pub const ALLOWED: &str = "32 to 256 letters, digits, hyphens or underscores";

    pub fn parse(text: &str) -> Option<Self> {
        Self::is_well_formed(text).then(|| Self(text.to_owned()))
    }

    pub fn is_well_formed(text: &str) -> bool {
        LENGTHS.contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    }

    /// Whether it is the whole of a URL's path. The time taken can tell its length, and nothing else.
    pub fn is(&self, path: &str) -> bool {
        self.0.as_bytes().ct_eq(path.trim_matches('/').as_bytes()).into()
    }
}

impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        self.is(&other.0)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

#[cfg(test)]
mod tests {
    use crate::settings::{GATE_TOKEN, SettingError, Settings};

    const GOOD: &str = "0123456789abcdef0123456789ABCD-_";

    fn settings(token: &str) -> Result<Settings, SettingError> {
        Settings::read(|name| (name == GATE_TOKEN).then(|| token.to_owned()))
    }

    #[test]
    fn is_the_whole_path_and_nothing_like_it() {
        let settings = settings(&format!(" {GOOD}\n")).unwrap();
        let is = |path: String| settings.gate_token().unwrap().is(&path);
        assert!(is(format!("/{GOOD}")) && is(format!("//{GOOD}/")));
        for wrong in ["/".into(), GOOD[1..].into(), GOOD.to_lowercase(), format!("/{GOOD}/x")] {
            assert!(!is(wrong));
        }
    }

    #[test]
    fn is_never_printed_even_when_it_is_refused() {
        assert!(!format!("{:?}", settings(GOOD)).contains("0123"));
        for bad in [&GOOD[..31], &format!("{GOOD}?"), &GOOD.repeat(9)] {
            let error = settings(bad).unwrap_err();
            let said = format!("{error} {error:?}");
            assert!(
                said.contains(GATE_TOKEN) && said.contains("32 to 256") && !said.contains("0123"),
                "{said}"
            );
        }
        assert!(settings("").unwrap().gate_token().unwrap_err().to_string().contains("is not set"));
    }
}
