//! From flagged rows to findings: the pattern in words, and the cause where one is confirmed.

mod describe;

use crate::error::Result;
use crate::judge::{Flag, Settings, Sign};
use crate::measure::Reference;
use crate::progress::Progress;
use crate::stats::Measured;
use crate::verdict::Finding;

pub fn findings(
    _reference: &Reference,
    rows: &[Measured],
    flags: Vec<Flag>,
    _settings: &Settings,
    _progress: &dyn Progress,
) -> Result<Vec<Finding>> {
    let families: [&[Sign]; 3] =
        [&[Sign::Logits, Sign::NonFinite, Sign::Tokens], &[Sign::Picks], &[Sign::Text]];
    let of = |signs: &[Sign]| {
        flags.iter().copied().filter(|f| signs.contains(&f.sign)).collect::<Vec<_>>()
    };
    let groups = families.into_iter().map(of).filter(|flags| !flags.is_empty());
    Ok(groups.map(|flags| describe::finding(rows, &flags)).collect())
}
