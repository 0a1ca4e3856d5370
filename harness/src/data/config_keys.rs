//! The keys of a model's config, nested or not, and edits of them.

use serde_json::{Map, Value};

use crate::data::{Edit, Outline};

pub struct Key<'a> {
    pub path: Vec<&'a str>,
    pub value: &'a Value,
    /// Otherwise the value is the reference's default.
    pub is_in_file: bool,
}

impl Key<'_> {
    pub fn name(&self) -> &str {
        self.path.last().unwrap_or(&"")
    }

    pub fn dotted(&self) -> String {
        self.path.join(".")
    }
}

impl Outline {
    /// The file's keys come first, and an object before its members.
    pub fn keys(&self) -> Vec<Key<'_>> {
        fn add<'a>(
            map: &'a Map<String, Value>,
            above: &[&'a str],
            is_in_file: bool,
            keys: &mut Vec<Key<'a>>,
        ) {
            for (name, value) in map {
                let path = [above, &[name]].concat();
                if keys.iter().all(|key| key.path != path) {
                    keys.push(Key { path: path.clone(), value, is_in_file });
                }
                value.as_object().into_iter().for_each(|inner| add(inner, &path, is_in_file, keys));
            }
        }
        let mut keys = Vec::new();
        add(&self.config, &[], true, &mut keys);
        add(&self.defaults, &[], false, &mut keys);
        keys
    }

    /// The config with `value` at `path`, or without that key.
    pub fn with_key(&self, path: &[&str], value: Option<Value>) -> Edit {
        let mut config = Value::Object(self.config.clone());
        let (mut place, mut default) = (&mut config, Some(&self.defaults));
        let Some((last, above)) = path.split_last() else { return Edit::default() };
        for &name in above {
            default = default.and_then(|it| it.get(name)?.as_object());
            if !place[name].is_object() {
                place[name] = Value::Object(default.cloned().unwrap_or_default());
            }
            place = &mut place[name];
        }
        match value {
            Some(value) => place[last] = value,
            None => _ = place.as_object_mut().map(|it| it.shift_remove(*last)),
        }
        Edit { config: config.as_object().cloned(), ..Edit::default() }
    }
}
