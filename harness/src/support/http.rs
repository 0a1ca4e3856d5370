//! The HTTP client's settings: the platform's certificate store, and statuses left to the caller.

use std::sync::Arc;
use std::time::Duration;

use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// Finish it with `.build().new_agent()`.
pub fn agent() -> ConfigBuilder<AgentScope> {
    #[allow(deprecated, reason = "the alternative, aws-lc, needs a long C build")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("logitdiff/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .timeout_connect(Some(Duration::from_secs(20)))
}

/// Splits a URL into the part that is safe to show, its `user:password` and its query.
pub fn split_url(url: &str) -> (String, Option<&str>, Option<&str>) {
    let url = url.trim();
    let has_scheme = |(scheme, _): &(&str, &str)| scheme.chars().all(char::is_alphabetic);
    let (scheme, rest) = url.split_once("://").filter(has_scheme).unwrap_or(("http", url));
    // Split at the last `@`, since people paste passwords with `/`, `?` and `@` unescaped.
    let (login, rest) = rest.rsplit_once('@').map_or((None, rest), |(a, b)| (Some(a), b));
    let rest = rest.split('#').next().unwrap_or(rest);
    let (place, query) = rest.split_once('?').map_or((rest, None), |(a, b)| (a, Some(b)));
    (format!("{}://{place}", scheme.to_lowercase()), login, query)
}

pub fn without_credentials(url: &str) -> String {
    split_url(url).0
}
