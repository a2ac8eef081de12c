//! What Offramp needs in the cluster, as YAML for `kubectl apply`.

use http::Uri;
use offramp_model::token::Token;

const RBAC: &str = include_str!("../../../../deploy/rbac.yaml");
const WEBHOOK: &str = include_str!("webhook.yaml");
const STOP_DELAY: &str = include_str!("stop-delay.yaml");
const SURGE: &str = include_str!("surge.yaml");

/// It never quotes the URL, which holds the token.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("cannot use the gate's URL: {0}; it is the stack's output GateUrl, followed by GateToken")]
pub struct BadUrl(&'static str);

/// The RBAC and, given the gate's URL with its token, the webhook configuration.
pub fn render(gate_url: Option<&str>) -> Result<String, BadUrl> {
    let Some(url) = gate_url else { return Ok(RBAC.to_owned()) };
    let quoted = serde_json::Value::from(checked(url.trim())?.to_string()).to_string();
    Ok(format!("{RBAC}---\n{}", WEBHOOK.replace("$URL", &quoted)))
}

/// The admission policy that gives pods a stop delay, to follow [`render`]'s text. `version` is of its API, as in `v1`.
pub fn stop_delay_policy(version: &str) -> String {
    format!("---\n{}", STOP_DELAY.replace("$VERSION", version))
}

/// The right to start a pod's replacement first, and the admission policy that narrows it, to follow [`render`]'s text.
pub fn surge() -> String {
    format!("---\n{SURGE}")
}

/// The API server's own rules for a webhook's URL, and the gate's for its path.
fn checked(text: &str) -> Result<Uri, BadUrl> {
    let url: Uri = text.parse().map_err(|_| BadUrl("it is not a URL"))?;
    let token = url.path().trim_matches('/');
    match url.authority().filter(|it| url.scheme_str() == Some("https") && !it.host().is_empty()) {
        None => Err(BadUrl("it does not start with https:// and a host")),
        Some(host) if host.as_str().contains('@') => Err(BadUrl("it has a user name")),
        Some(_) if text.contains(['?', '#']) => Err(BadUrl("it has a query or a fragment")),
        Some(_) if token.is_empty() => Err(BadUrl("it has no token, so the gate would hold nothing")),
        // Another host may be a proxy, with paths of its own.
        Some(host) if host.host().contains(".lambda-url.") && !Token::is_well_formed(token) => {
            Err(BadUrl("its path is not 32 to 256 letters, digits, hyphens or underscores, as a token is"))
        }
        Some(_) => Ok(url),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_a_url_as_it_is_pasted_and_keeps_it_text() {
        let clean = render(Some("https://gate.example/se$URL'cret")).unwrap();
        assert_eq!(render(Some(" HTTPS://gate.example/se$URL'cret\n")).unwrap(), clean);
        assert_eq!(clean.matches(r#"url: "https://gate.example/se$URL'cret""#).count(), 2);
        assert!(clean.starts_with(&render(None).unwrap()) && !render(None).unwrap().contains("Webhook"));
    }

    #[test]
    fn names_what_is_wrong_with_a_url_and_never_its_token() {
        for (url, cause) in [
            ("http://gate.example/secret", "https://"),
            ("/secret", "https://"),
            ("https://gate.example/secret\nkind: Secret", "not a URL"),
            ("https://me@gate.example/secret", "user name"),
            ("https://gate.example/?secret", "query"),
            ("https://gate.example/#secret", "fragment"),
            ("https://gate.example", "no token"),
            ("https://gate.example//", "no token"),
            ("https://abc.lambda-url.us-east-1.on.aws/secret", "32 to 256"),
        ] {
            let error = render(Some(url)).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("secret"), "{error}");
        }
    }
}
