//! Downloads from the Hugging Face Hub into the cache that its other clients use.
//!
//! The hf-hub crate would add some 200 crates and a C build, and has no time-outs or offline switch.

#[cfg(test)]
mod tests;
mod transfer;

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use ureq::Body;
use ureq::config::{ConfigBuilder, RedirectAuthHeaders};
use ureq::http::Response;
use ureq::typestate::AgentScope;

use super::checkpoint::{ENTRY_FILES, has_all_weights, weight_files};
use super::common::CommonConfig;
use super::fields::Fields;
use crate::support::{Error, Progress, Result, files, http, interrupt, secrets};

const CONFIG: &str = "config.json";
const OPTIONAL_FILES: [&str; 9] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "hf_quant_config.json",
    // vLLM builds a multimodal model's processor even to serve text.
    "preprocessor_config.json",
    "processor_config.json",
];
/// In a row, with no new bytes.
const ATTEMPTS: u32 = 3;
/// The longest total wait for the Hub's rate limit, whose window is five minutes.
const LONGEST_WAIT: Duration = SECOND.saturating_mul(330);
const MOST_REDIRECTS: usize = 5;
const PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 300 });
const SECOND: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 1000 });

pub struct Hub {
    endpoint: String,
    pub(super) cache: PathBuf,
    token: Option<String>,
    offline: bool,
    agent: ureq::Agent,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    ConfigAndTokenizer,
    Everything,
}

pub struct Snapshot {
    pub dir: PathBuf,
    pub commit: String,
}

/// What the Hub says of a file.
struct Remote {
    commit: Option<String>,
    etag: Option<String>,
    size: Option<u64>,
}

enum Failure {
    /// Worth another try, or a look in the cache.
    Unreachable(String),
    /// HTTP 429, with how long the Hub asks us to wait.
    RateLimited(Duration),
    /// Worth only a look in the cache.
    Refused(Error),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

pub fn is_id(text: &str) -> bool {
    text.split('/').count() <= 2 && text.split('/').all(is_name)
}

/// Safe both as part of a URL and as a file name.
fn is_name(text: &str) -> bool {
    (1..=200).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

fn path_variable(names: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(variable(names)?);
    match (path.strip_prefix("~"), dirs::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

fn header<'r>(response: &'r Response<Body>, names: &[&str]) -> Option<&'r str> {
    names.iter().find_map(|name| response.headers().get(*name)?.to_str().ok())
}

/// The wait is in `RateLimit: "resolvers";r=0;t=55`, or else in `Retry-After`.
fn failure(response: &Response<Body>, context: &str) -> Failure {
    let reset = header(response, &["ratelimit"])
        .and_then(|limit| limit.split([';', ',']).find_map(|it| it.trim().strip_prefix("t=")));
    let seconds = reset.or(header(response, &["retry-after"])).and_then(|it| it.parse().ok());
    match response.status().as_u16() {
        429 => Failure::RateLimited(SECOND.saturating_mul(seconds.unwrap_or(30u32).max(1))),
        status => Failure::Unreachable(format!("{context}HTTP status {status}")),
    }
}

fn agent(patience: Duration) -> ConfigBuilder<AgentScope> {
    let agent = http::agent().timeout_per_read(Some(patience));
    agent.redirect_auth_headers(RedirectAuthHeaders::SameHost)
}

impl Hub {
    pub fn from_environment() -> Self {
        let home = path_variable(&["HF_HOME"]).unwrap_or_else(|| {
            let usual = dirs::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache");
            path_variable(&["XDG_CACHE_HOME"]).unwrap_or(usual).join("huggingface")
        });
        let token_path = path_variable(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home.join("token"));
        let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            .or_else(|| std::fs::read_to_string(token_path).ok());
        token.iter().for_each(|token| _ = secrets::remember("HF_TOKEN", token.trim()));
        let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
        let patience = variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|text| text.parse().ok());
        let patience = Duration::from_secs(patience.unwrap_or(30u64).clamp(1, 3600));
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path_variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
                .unwrap_or_else(|| home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: variable(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]).is_some_and(|value| {
                matches!(value.to_lowercase().as_str(), "1" | "true" | "yes" | "on")
            }),
            agent: agent(patience).build().new_agent(),
        }
    }

    pub fn fetch(
        &self,
        id: &str,
        revision: Option<&str>,
        wanted: Wanted,
        progress: &dyn Progress,
    ) -> Result<Snapshot> {
        let revision = revision.unwrap_or("main");
        if !revision.split('/').all(is_name) {
            return Err(Error::input(
                format!("\"{revision}\" is not a revision"),
                "give a branch, a tag or a commit",
            ));
        }
        let dir = self.cache.join(format!("models--{}", id.replace('/', "--")));
        let (finished, furthest) = Default::default();
        let repo = Repo { hub: self, id, revision, wanted, dir, progress, finished, furthest };
        if self.offline {
            return repo.cached().ok_or_else(|| {
                Error::input(
                    format!(
                        "{id} at {revision} is not in the Hub cache, and the Hub is set offline"
                    ),
                    "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or give a model folder",
                )
            });
        }
        let (mut failures, mut waited) = (0, Duration::ZERO);
        loop {
            let before = repo.furthest.get();
            let why = match repo.download() {
                Ok(snapshot) => return Ok(snapshot),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Refused(error)) => {
                    let note = format!("The Hub refused access ({error}); using the cached {id}");
                    return repo.cached().inspect(|_| progress.note(&note)).ok_or(error);
                }
                Err(Failure::RateLimited(wait)) if repo.cached().is_none() => {
                    waited += wait;
                    if waited > LONGEST_WAIT {
                        return Err(Error::input(
                            format!("the Hub limits this machine's requests, and withholds {id}"),
                            "try later, set HF_TOKEN for a higher limit, or give a model folder",
                        ));
                    }
                    let seconds = wait.as_secs();
                    progress.note(&format!("The Hub limits requests; waiting {seconds} s"));
                    interrupt::sleep(wait)?;
                    continue;
                }
                Err(Failure::RateLimited(_)) => "it limits this machine's requests".into(),
                Err(Failure::Unreachable(why)) => why,
            };
            failures = if repo.furthest.get() > before { 0 } else { failures + 1 };
            interrupt::check()?;
            if let Some(snapshot) = repo.cached() {
                progress.note(&format!("Cannot reach the Hub ({why}); using the cached {id}"));
                return Ok(snapshot);
            }
            if failures == ATTEMPTS {
                return Err(Error::input(
                    format!("cannot download {id} from {}: {why}", self.endpoint),
                    "check the network, the proxy and HF_ENDPOINT, or give a model folder",
                ));
            }
            std::thread::sleep(PAUSE * failures);
        }
    }

    fn authorised<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        let request = request.header("accept-encoding", "identity");
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}

struct Repo<'a> {
    hub: &'a Hub,
    id: &'a str,
    revision: &'a str,
    wanted: Wanted,
    dir: PathBuf,
    progress: &'a dyn Progress,
    /// The bytes of the files that were downloaded whole.
    finished: Cell<u64>,
    /// The most that those and a partial file have come to.
    furthest: Cell<u64>,
}

impl Repo<'_> {
    fn snapshot(&self, commit: String) -> Snapshot {
        Snapshot { dir: self.dir.join("snapshots").join(&commit), commit }
    }

    fn ref_path(&self) -> PathBuf {
        self.dir.join("refs").join(self.revision)
    }

    fn known_commit(&self) -> Option<String> {
        let stored = std::fs::read_to_string(self.ref_path()).ok();
        let commit = stored.as_deref().unwrap_or(self.revision).trim();
        is_commit(commit).then(|| commit.to_owned())
    }

    /// The last snapshot of this revision, if it has all that is wanted.
    fn cached(&self) -> Option<Snapshot> {
        let snapshot = self.snapshot(self.known_commit()?);
        let lacks_weights = self.wanted == Wanted::Everything && !has_all_weights(&snapshot.dir);
        (snapshot.dir.join(CONFIG).exists() && !lacks_weights).then_some(snapshot)
    }

    fn download(&self) -> Result<Snapshot, Failure> {
        let commit = if is_commit(self.revision) {
            self.revision.to_owned()
        } else {
            let remote = self.describe(self.revision, CONFIG)?.ok_or_else(|| self.unknown())?;
            remote.commit.ok_or(Failure::Unreachable("its answer names no commit".into()))?
        };
        let snapshot = self.snapshot(commit);
        if !self.ensure(&snapshot, CONFIG)? {
            return Err(self.unknown().into());
        }
        // A model that would be refused is refused before its weights are fetched.
        CommonConfig::parse(&Fields::read(&snapshot.dir.join(CONFIG))?, None)?;
        for name in OPTIONAL_FILES {
            self.ensure(&snapshot, name)?;
        }
        if self.wanted == Wanted::Everything {
            self.ensure_weights(&snapshot)?;
        }
        // A snapshot without weights must not take the place of one that works offline.
        let is_better = |known: String| known != snapshot.commit && has_all_weights(&snapshot.dir);
        if self.known_commit().is_none_or(is_better) {
            files::write(&self.ref_path(), snapshot.commit.as_bytes())?;
        }
        Ok(snapshot)
    }

    fn ensure_weights(&self, snapshot: &Snapshot) -> Result<(), Failure> {
        let lacks = |what: &str| {
            Error::input(
                format!("{} has no {what} on the Hub", self.id),
                "give a model with complete safetensors or pytorch_model.bin weights",
            )
        };
        let present = ENTRY_FILES.into_iter().filter(|name| snapshot.dir.join(name).exists());
        for entry in present.chain(ENTRY_FILES) {
            if self.ensure(snapshot, entry)? {
                for shard in weight_files(&snapshot.dir, entry)? {
                    if !self.ensure(snapshot, &shard)? {
                        return Err(lacks(&shard).into());
                    }
                }
                return Ok(());
            }
        }
        Err(lacks("weights").into())
    }

    /// Puts a file in the snapshot; false if the repository does not have it.
    fn ensure(&self, snapshot: &Snapshot, name: &str) -> Result<bool, Failure> {
        let path = snapshot.dir.join(name);
        if path.exists() || self.absence(&snapshot.commit, name).exists() {
            return Ok(path.exists());
        }
        let Some(remote) = self.describe(&snapshot.commit, name)? else { return Ok(false) };
        let url = self.url(&snapshot.commit, name);
        let Some(etag) = &remote.etag else {
            return self.transfer(&url, name, &remote, &path).map(|()| true);
        };
        let blob = self.dir.join("blobs").join(etag);
        if !remote.fits(&blob) {
            self.transfer(&url, name, &remote, &blob)?;
        }
        files::create_dir(path.parent().unwrap_or(&snapshot.dir))?;
        let target = format!("{}blobs/{etag}", "../".repeat(name.split('/').count() + 1));
        // Another process may have made the link meanwhile, and some file systems have none.
        if std::os::unix::fs::symlink(target, &path).is_err() && !path.exists() {
            std::fs::rename(&blob, &path).map_err(|e| Error::file("write", &path, &e))?;
        }
        Ok(true)
    }

    /// The marker that a commit has no such file, which lasts, and which transformers obeys too.
    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.dir.join(".no_exist").join(commit).join(name)
    }

    fn url(&self, revision: &str, name: &str) -> String {
        format!("{}/{}/resolve/{}/{name}", self.hub.endpoint, self.id, revision.replace('/', "%2F"))
    }

    /// Follows redirects within the Hub only: the one to storage carries the headers we need.
    fn describe(&self, revision: &str, name: &str) -> Result<Option<Remote>, Failure> {
        let mut url = self.url(revision, name);
        let mut commit = None;
        for _ in 0..MOST_REDIRECTS {
            interrupt::check()?;
            let request = self.hub.authorised(self.hub.agent.head(&url));
            let response = request.config().max_redirects(0).build().call().map_err(unreachable)?;
            let text = |names| header(&response, names);
            commit =
                text(&["x-repo-commit"]).filter(|c| is_commit(c)).map(str::to_owned).or(commit);
            let moved = response.status().is_redirection();
            if let Some(path) = text(&["location"]).filter(|to| moved && to.starts_with('/')) {
                let origin: Vec<_> = self.hub.endpoint.split('/').take(3).collect();
                url = origin.join("/") + path;
                continue;
            }
            match response.status().as_u16() {
                200..=399 => {}
                404 => {
                    // A proxy's passing 404 has neither the Hub's code nor a commit.
                    let is_certain = text(&["x-error-code"]) == Some("EntryNotFound");
                    if let Some(commit) = commit.filter(|_| is_certain && name != CONFIG) {
                        // Without the marker, as in a read-only cache, we only ask again next time.
                        let _ = files::write(&self.absence(&commit, name), b"");
                    }
                    return Ok(None);
                }
                401 | 403 => return Err(Failure::Refused(self.refused(text(&["x-error-code"])))),
                _ => return Err(failure(&response, "")),
            }
            let etag = text(&["x-linked-etag", "etag"]);
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let size = text(&["x-linked-size"]).or(text(&["content-length"]).filter(|_| !moved));
            return Ok(Some(Remote {
                commit,
                etag: etag.filter(|etag| is_name(etag)).map(str::to_owned),
                size: size.and_then(|size| size.parse().ok()).filter(|&size| size > 0),
            }));
        }
        Err(Failure::Unreachable("too many redirects".into()))
    }

    fn unknown(&self) -> Error {
        Error::input(
            format!(
                "{} is not a folder, nor a Hub model with a revision {}",
                self.id, self.revision
            ),
            "check the spelling of the model and the revision; the model needs a config.json",
        )
    }

    fn refused(&self, code: Option<&str>) -> Error {
        match code {
            Some("GatedRepo") => Error::input(
                format!("the model {} is gated", self.id),
                "accept its terms on the Hub, and set HF_TOKEN to a token of that account",
            ),
            _ => Error::input(
                format!("{} is not a folder, and the Hub has no such model open to you", self.id),
                "check the spelling; for a private or gated model, set HF_TOKEN",
            ),
        }
    }
}

fn unreachable(error: impl ToString) -> Failure {
    Failure::Unreachable(error.to_string())
}
