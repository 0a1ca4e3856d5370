//! A server's URL and credentials. Nothing that is shown or stored contains the credentials.

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use ureq::http::Uri;

use crate::support::{Error, Result, http};

/// No other variable is read, since a key that was set for another service must not reach `--url`.
pub const KEY_VARIABLE: &str = "LOGITDIFF_API_KEY";

pub struct Address {
    /// Without credentials, query or `/v1`.
    pub root: String,
    pub authorization: Option<String>,
    query: Option<String>,
    secrets: Vec<String>,
}

impl Address {
    pub fn parse(url: &str, key: Option<&str>) -> Result<Self> {
        let (public, login, query) = http::split_url(url);
        let root = ["/", "/completions", "/chat", "/v1"]
            .iter()
            .fold(public.as_str(), |url, suffix| url.strip_suffix(suffix).unwrap_or(url));
        let key = key.map(str::trim).filter(|key| !key.is_empty());
        if key.is_some_and(|key| !key.chars().all(|c| c.is_ascii_graphic() || c == ' ')) {
            return Err(Error::input(
                "the API key has a character that an HTTP header cannot carry",
                format!("check {KEY_VARIABLE}"),
            ));
        }
        let basic = login.map(|login| {
            let colon = if login.contains(':') { "" } else { ":" };
            BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&format!("{login}{colon}"))))
        });
        let password = login.and_then(|login| login.rsplit(':').next());
        let decoded = password.map(|text| percent_decode_str(text).decode_utf8_lossy().into());
        let pairs = query.iter().flat_map(|query| query.split('&'));
        let values = pairs.filter_map(|pair| pair.splitn(2, '=').last());
        let secrets = key.into_iter().chain(password).chain(values).map(str::to_owned);
        let address = Self {
            root: root.to_owned(),
            authorization: (basic.as_ref().map(|basic| format!("Basic {basic}")))
                .or_else(|| key.map(|key| format!("Bearer {key}"))),
            query: query.map(str::to_owned),
            secrets: secrets.chain(basic).chain(decoded).filter(|s| !s.is_empty()).collect(),
        };
        let usable = |uri: Uri| {
            let host = uri.host().unwrap_or_default();
            let port_is_valid = uri.port_u16().is_some()
                || uri.authority().is_some_and(|authority| authority.as_str() == host);
            matches!(uri.scheme_str(), Some("http" | "https")) && !host.is_empty() && port_is_valid
        };
        let asks_before_login =
            login.is_some_and(|login| login.contains('?') && login.contains('='));
        if asks_before_login {
            // Guessing wrong here would send the secret to another host.
            return Err(Error::input("--url has `@` after `?`", "write it as %40"));
        }
        if !address.url("/").parse().is_ok_and(usable) {
            return Err(Error::input(
                format!("--url {public} is not an http or https address"),
                "for example --url http://localhost:8000",
            ));
        }
        Ok(address)
    }

    pub fn url(&self, path: &str) -> String {
        match &self.query {
            Some(query) => format!("{}{path}?{query}", self.root),
            None => format!("{}{path}", self.root),
        }
    }

    pub fn is_loopback(&self) -> bool {
        let uri: Uri = self.root.parse().unwrap_or_default();
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
    }

    /// Servers echo credentials in their errors.
    pub fn scrub(&self, text: &str) -> String {
        self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "***"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_url_has_the_same_root() {
        for suffix in ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions"] {
            for url in [format!("http://host:80/a{suffix}"), format!(" host:80/a{suffix}")] {
                assert_eq!(Address::parse(&url, None).unwrap().root, "http://host:80/a");
            }
        }
    }

    #[test]
    fn credentials_in_a_url_are_sent_but_never_shown() {
        let url = "https://me:p%40ss/w@host/v1?key=hunter2";
        let address = Address::parse(url, Some("sk-1\n")).unwrap();
        assert_eq!(http::without_credentials(url), "https://host/v1");
        assert_eq!(address.url("/v1/models"), "https://host/v1/models?key=hunter2");
        assert_eq!(address.authorization.as_deref(), Some("Basic bWU6cEBzcy93"));
        assert_eq!(address.scrub("sk-1 p@ss/w hunter2 bWU6cEBzcy93"), "*** *** *** ***");
    }

    #[test]
    fn a_bad_url_or_key_is_refused_without_echoing_secrets() {
        for (url, key) in [
            ("", None),
            ("ftp://me:hunter2@host", None),
            ("http://me:hunter2@host:port", None),
            ("http://host?key=a@hunter2", None),
            ("http://host", Some("hunter2\nmore")),
        ] {
            let error = Address::parse(url, key).err().unwrap();
            assert!(matches!(&error, Error::Input { cause, .. } if !cause.contains("hunter2")));
        }
    }
}
