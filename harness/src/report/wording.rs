//! What reports call the two sides and their disagreement. A device can be wrong, but two
//! recordings can only differ, since either may be the faulty one.

use serde::Serialize;

use crate::data::Report;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Wording {
    /// Labels for the two sides.
    pub device: &'static str,
    pub reference: &'static str,
    /// The two sides in a sentence.
    pub the_device: &'static str,
    pub the_reference: &'static str,
    /// As in "the first wrong step".
    pub wrong: &'static str,
    /// As in "3 of 8 rows wrong".
    pub rows_wrong: &'static str,
    pub clean: &'static str,
    pub error: &'static str,
    pub sign: &'static str,
}

const AGAINST_THE_REFERENCE: Wording = Wording {
    device: "device",
    reference: "reference",
    the_device: "the device",
    the_reference: "the reference",
    wrong: "wrong",
    rows_wrong: "wrong",
    clean: "clean",
    error: "error",
    sign: "✕",
};

const AGAINST_A_RECORDING: Wording = Wording {
    device: "new",
    reference: "old",
    the_device: "the new run",
    the_reference: "the old run",
    wrong: "differing",
    rows_wrong: "differ",
    clean: "alike",
    error: "difference",
    sign: "≠",
};

impl Wording {
    pub fn of(report: &Report) -> &'static Self {
        if report.comparison.is_some() { &AGAINST_A_RECORDING } else { &AGAINST_THE_REFERENCE }
    }
}
