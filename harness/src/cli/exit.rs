//! Exit codes.

use super::console;
use crate::data::Verdict;
use crate::support::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Pass = 0,
    Fail = 1,
    Usage = 2,
    Error = 3,
    Inconclusive = 4,
    Interrupted = 130,
}

impl Exit {
    /// Prints errors that did not prevent a verdict. They change the exit code unless the verdict
    /// is a failure.
    pub fn despite(self, errors: &[Error]) -> Self {
        errors.iter().for_each(console::print_error);
        if errors.is_empty() || self == Self::Fail { self } else { Self::Usage }
    }
}

impl From<Verdict> for Exit {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Pass => Self::Pass,
            Verdict::Fail => Self::Fail,
            Verdict::Error => Self::Error,
            Verdict::Inconclusive => Self::Inconclusive,
        }
    }
}
