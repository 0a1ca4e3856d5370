//! The Neuron devices of this machine, and which of their cores we may use.

use std::collections::BTreeMap;
use std::process::Command;

use serde::Serialize;
use serde_json::Value;

use super::probe;

/// Where the SDK's tools are installed, which is not on every user's PATH.
pub const TOOLS_DIR: &str = "/opt/aws/neuron/bin";

#[derive(Clone, Debug, Default, Serialize)]
pub struct Host {
    pub instance_type: Option<String>,
    pub devices: Vec<Device>,
    /// The cores that the runtime's variables leave us, numbered across devices.
    pub visible_cores: Vec<usize>,
    /// How many of those one process may take.
    pub usable_cores: usize,
    /// The user has named the cores, so a process on the same device need not be in the way.
    #[serde(skip)]
    pub pinned: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Device {
    pub cores: usize,
    pub memory_bytes: Option<u64>,
    /// The ids of the processes that hold some of its cores.
    pub processes: Vec<u64>,
}

impl Host {
    pub fn inspect(variables: &BTreeMap<String, String>) -> Self {
        let product = probe::system_file("/sys/devices/virtual/dmi/id/product_name");
        let instance_type = product.filter(|name| is_instance_type(name));
        let listed = ["neuron-ls".into(), format!("{TOOLS_DIR}/neuron-ls")].iter().find_map(|ls| {
            parse_neuron_ls(&probe::output(Command::new(ls).arg("--json-output")).ok()?)
        });
        let devices = listed.unwrap_or_else(|| device_nodes(instance_type.as_deref()));
        Self::new(instance_type, devices, variables)
    }

    pub fn new(
        instance_type: Option<String>,
        devices: Vec<Device>,
        variables: &BTreeMap<String, String>,
    ) -> Self {
        let all = 0..devices.iter().map(|device| device.cores).sum();
        let named = variables.get("NEURON_RT_VISIBLE_CORES").and_then(|list| parse_ranges(list));
        let is_visible = |core: &usize| {
            named.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(core)))
        };
        let visible_cores: Vec<_> = all.filter(is_visible).collect();
        let count = variables.get("NEURON_RT_NUM_CORES").and_then(|n| n.trim().parse().ok());
        // To the runtime, a count of 0 means all.
        let limit = count.filter(|&count| count > 0 && named.is_none()).unwrap_or(usize::MAX);
        let usable_cores = visible_cores.len().min(limit);
        Self { instance_type, devices, visible_cores, usable_cores, pinned: named.is_some() }
    }

    /// Such as `inf2` or `trn1n`.
    pub fn family(&self) -> &str {
        self.instance_type.as_deref().and_then(|name| name.split('.').next()).unwrap_or("")
    }

    /// Inferentia2 or the first Trainium, which share their cores' design.
    pub fn is_inf2_or_trn1(&self) -> bool {
        matches!(self.family(), "inf2" | "trn1" | "trn1n")
    }

    pub fn is_trn2_or_newer(&self) -> bool {
        self.family().starts_with("trn") && !self.is_inf2_or_trn1()
    }

    /// The cores that a process must ask for to get `needed`: the runtime gives one core, or whole
    /// devices. `None` if no device is known.
    pub fn cores_to_claim(&self, needed: usize) -> Option<usize> {
        let per_device = self.devices.first()?.cores.max(1);
        Some(if needed == 1 { 1 } else { needed.next_multiple_of(per_device) })
    }

    /// A warning if the user's own count of cores is one that the runtime refuses.
    pub fn refused_claim(&self) -> Option<String> {
        let (asked, whole) = (self.usable_cores, self.cores_to_claim(self.usable_cores)?);
        (asked < self.visible_cores.len() && asked != whole).then(|| {
            format!(
                "NEURON_RT_NUM_CORES is {asked}, and the runtime gives only one core or whole \
                 devices: unset it, or make it {whole}"
            )
        })
    }

    pub fn memory_per_core(&self) -> Option<u64> {
        let device = self.devices.first()?;
        device.memory_bytes?.checked_div(device.cores as u64)
    }

    /// How many visible cores may be free, and the processes that hold the others.
    pub fn free_cores(&self) -> (usize, Vec<u64>) {
        let (mut first, mut free, mut holders) = (0, 0, Vec::new());
        for device in &self.devices {
            let own = first..first + device.cores;
            first = own.end;
            let visible = self.visible_cores.iter().filter(|core| own.contains(core)).count();
            let may_share = self.pinned && visible < device.cores;
            if device.processes.is_empty() || may_share {
                free += visible;
            } else if visible > 0 {
                holders.extend(&device.processes);
            }
        }
        holders.sort_unstable();
        holders.dedup();
        (free, holders)
    }
}

/// Outside EC2, the product name is that of a motherboard or a hypervisor.
fn is_instance_type(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || ".-".contains(c);
    name.contains('.') && name.chars().all(plain)
}

/// Every field is optional, since the tool's output has changed between releases.
fn parse_neuron_ls(output: &str) -> Option<Vec<Device>> {
    let array_at = |(start, _): (usize, &str)| {
        let mut values = serde_json::Deserializer::from_str(&output[start..]).into_iter();
        values.next()?.ok().filter(|list: &Vec<Value>| list.first().is_some_and(Value::is_object))
    };
    let device = |entry: &Value| {
        let processes = entry["neuron_processes"].as_array().into_iter().flatten();
        Device {
            cores: entry["nc_count"].as_u64().map_or(2, |count| count.min(64) as usize),
            memory_bytes: entry["memory_size"].as_u64(),
            processes: processes.filter_map(|process| process["pid"].as_u64()).collect(),
        }
    };
    Some(output.match_indices('[').find_map(array_at)?.iter().map(device).collect())
}

/// Containers often have the device files without the tools.
fn device_nodes(instance_type: Option<&str>) -> Vec<Device> {
    let is_node = |name: &str| name.strip_prefix("neuron").is_some_and(|n| n.parse::<u8>().is_ok());
    let newer =
        instance_type.is_some_and(|name| name.starts_with("trn") && !name.starts_with("trn1"));
    let entries = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let nodes = entries.filter(|entry| is_node(&entry.file_name().to_string_lossy()));
    nodes.map(|_| Device { cores: if newer { 4 } else { 2 }, ..Device::default() }).collect()
}

/// A list such as `0-3` or `0,1`.
fn parse_ranges(list: &str) -> Option<Vec<std::ops::RangeInclusive<usize>>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
    };
    list.split(',').map(range).collect()
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Devices of 32 GiB each; `busy` ones are held by process 77.
    pub fn host(instance: &str, count: usize, busy: &[usize], variables: &[(&str, &str)]) -> Host {
        let device = |index| Device {
            cores: if instance.starts_with("trn2") { 4 } else { 2 },
            memory_bytes: Some(32 << 30),
            processes: if busy.contains(&index) { vec![77] } else { vec![] },
        };
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        Host::new(Some(instance.into()), (0..count).map(device).collect(), &variables.collect())
    }

    #[test]
    fn the_listing_is_found_among_warnings() {
        let output = r#"[WARN] old driver
            [{"nc_count": 4, "memory_size": 1024, "neuron_processes": [{"pid": 9}]},
             {"neuron_processes": null}] done"#;
        let expected = [
            Device { cores: 4, memory_bytes: Some(1024), processes: vec![9] },
            Device { cores: 2, ..Device::default() },
        ];
        assert_eq!(parse_neuron_ls(output).unwrap(), expected);
        assert_eq!(parse_neuron_ls("no neuron device found []"), None);
    }

    #[test]
    fn the_runtimes_variables_limit_the_cores() {
        let usable = |variables| host("inf2.24xlarge", 6, &[], variables).usable_cores;
        assert_eq!(usable(&[]), 12);
        assert_eq!(usable(&[("NEURON_RT_NUM_CORES", "4")]), 4);
        assert_eq!(usable(&[("NEURON_RT_NUM_CORES", "0")]), 12);
        assert_eq!(usable(&[("NEURON_RT_VISIBLE_CORES", "0,1")]), 2);
        assert_eq!(usable(&[("NEURON_RT_VISIBLE_CORES", "4-99"), ("NEURON_RT_NUM_CORES", "1")]), 8);
    }

    #[test]
    fn a_claim_is_one_core_or_whole_devices() {
        let claims = |host: Host| [1, 2, 4, 6].map(|needed| host.cores_to_claim(needed));
        assert_eq!(claims(host("trn2.48xlarge", 16, &[], &[])), [1, 4, 4, 8].map(Some));
        assert_eq!(claims(host("inf2.24xlarge", 6, &[], &[])), [1, 2, 4, 6].map(Some));
        assert_eq!(claims(Host::default()), [None; 4]);
        let refusal = |count| host("trn2.3xlarge", 1, &[], &[("NEURON_RT_NUM_CORES", count)]);
        assert!(refusal("2").refused_claim().unwrap().ends_with("make it 4"));
        assert!(["0", "1", "4"].iter().all(|count| refusal(count).refused_claim().is_none()));
    }

    #[test]
    fn only_processes_on_our_cores_are_in_the_way() {
        let free = |variables| host("inf2.24xlarge", 2, &[0], variables).free_cores();
        assert_eq!(free(&[]), (2, vec![77]));
        assert_eq!(free(&[("NEURON_RT_VISIBLE_CORES", "2-3")]), (2, vec![]));
        assert_eq!(free(&[("NEURON_RT_VISIBLE_CORES", "1")]), (1, vec![]));
        assert_eq!(free(&[("NEURON_RT_VISIBLE_CORES", "0-1")]), (0, vec![77]));
    }
}
