//! Every foreseen failure. Only the command line turns one into an exit code.

use std::fmt::Display;
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Something that the user gave us cannot be used.
    #[error("{cause}")]
    Input { cause: String, remedy: String },
    /// The backend cannot be used at all.
    #[error("{cause}")]
    Backend { cause: String, remedy: String },
    /// Nothing trustworthy can be compared.
    #[error("{cause}")]
    Inconclusive { cause: String, remedy: String },
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    pub(crate) fn input(cause: impl Display, remedy: impl Display) -> Self {
        Self::Input { cause: cause.to_string(), remedy: remedy.to_string() }
    }

    pub(crate) fn backend(cause: impl Display, remedy: impl Display) -> Self {
        Self::Backend { cause: cause.to_string(), remedy: remedy.to_string() }
    }

    pub(crate) fn inconclusive(cause: impl Display, remedy: impl Display) -> Self {
        Self::Inconclusive { cause: cause.to_string(), remedy: remedy.to_string() }
    }

    /// A failed file operation; `action` is a verb such as "read".
    pub(crate) fn file(action: &str, path: &Path, source: &std::io::Error) -> Self {
        use std::io::ErrorKind;
        let remedy = match source.kind() {
            ErrorKind::NotFound => "check the path",
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                "fix the permissions, or choose another path"
            }
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                "free some disk space, or choose another disk"
            }
            ErrorKind::IsADirectory => "give a file, not a folder",
            ErrorKind::UnexpectedEof => "the file is cut short: copy or write it again",
            _ => "check the path and the disk that it is on",
        };
        Self::input(format!("cannot {action} {}: {source}", path.display()), remedy)
    }

    /// Prefixes an input error with the file or tensor that it is about.
    pub(crate) fn within(self, place: impl Display) -> Self {
        match self {
            Self::Input { cause, remedy } => Self::input(format!("{place}: {cause}"), remedy),
            other => other,
        }
    }

    /// What to do about it.
    pub fn remedy(&self) -> Option<&str> {
        match self {
            Self::Input { remedy, .. }
            | Self::Backend { remedy, .. }
            | Self::Inconclusive { remedy, .. } => Some(remedy),
            Self::Interrupted => None,
        }
    }
}
