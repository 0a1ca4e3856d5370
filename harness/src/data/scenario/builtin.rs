//! The scenarios that ship in the binary.

pub const ALL: &[(&str, &str)] = &[
    ("quick", include_str!("../../../scenarios/quick.toml")),
    ("nightly", include_str!("../../../scenarios/nightly.toml")),
    ("chat", include_str!("../../../scenarios/chat.toml")),
    ("sweep", include_str!("../../../scenarios/sweep.toml")),
    ("families", include_str!("../../../scenarios/families.toml")),
    ("tnx-94", include_str!("../../../scenarios/tnx-94.toml")),
    ("tnx-13", include_str!("../../../scenarios/tnx-13.toml")),
    ("tt-metal-17443", include_str!("../../../scenarios/tt-metal-17443.toml")),
];

/// Prose that lengthens prompts and is fed to forced rows.
pub const PASSAGE: &str = include_str!("../../../scenarios/passage.txt");

pub fn find(name: &str) -> Option<&'static str> {
    ALL.iter().find(|(known, _)| *known == name).map(|(_, toml)| *toml)
}

pub fn names() -> Vec<&'static str> {
    ALL.iter().map(|(name, _)| *name).collect()
}

#[cfg(test)]
mod tests {
    use crate::data::Scenario;

    #[test]
    fn every_built_in_scenario_is_valid_and_survives_saving() {
        for name in super::names() {
            let scenario = Scenario::load(name).unwrap();
            scenario.validate().unwrap();
            assert_eq!(scenario.name, name);
            assert_eq!(Scenario::parse(&scenario.to_toml().unwrap(), name).unwrap(), scenario);
        }
    }
}
