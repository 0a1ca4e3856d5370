//! Finds in a second what would otherwise end an hour's compile.

use std::path::Path;

use indicatif::HumanBytes;

use super::host::Host;
use super::probe;
use crate::data::{Failure, FailureKind, Outcome};

/// The compiler's scratch files are taken to be as large as the weights, up to this.
const MOST_SCRATCH: u64 = 4 << 30;

pub struct Needs {
    pub cores: usize,
    pub device_bytes: u64,
    pub weight_bytes: u64,
    /// The stack shards all the weights in the host's memory before it loads them.
    pub holds_weights: bool,
}

/// What is free on the host, where that is known and matters.
#[derive(Default)]
pub struct Room {
    pub memory_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
}

/// Memory is judged by lower bounds, so that a run that could work is not refused.
pub fn check(needs: &Needs, host: &Host, room: &Room) -> Outcome<()> {
    let refuse = |kind, message: String, remedy: &str| {
        let remedy = Some(format!("{remedy} (--no-preflight tries anyway)"));
        Err(Failure { remedy, ..Failure::new(kind, message) })
    };
    let (free, holders) = host.free_cores();
    if free < needs.cores && !holders.is_empty() {
        let holders: Vec<_> = holders.iter().map(u64::to_string).collect();
        let (cores, holders) = (needs.cores, holders.join(", "));
        return refuse(
            FailureKind::Missing,
            format!(
                "{cores} Neuron cores are needed and {free} are free: process {holders} has the rest"
            ),
            "stop it, lower --tp, or name idle cores in NEURON_RT_VISIBLE_CORES",
        );
    }
    let short = |what: &str, needed: u64, found: Option<u64>| {
        let found = HumanBytes(found.filter(|&found| found < needed)?);
        Some(format!("{what}: at least {} is needed, and there is {found}", HumanBytes(needed)))
    };
    let on_cores = host.memory_per_core().map(|bytes| bytes.saturating_mul(needs.cores as u64));
    let what = format!("the weights and cache do not fit in {} Neuron cores", needs.cores);
    if let Some(message) = short(&what, needs.device_bytes, on_cores) {
        let remedy = "raise --tp, or lower --batch or --seq-len";
        return refuse(FailureKind::OutOfMemory, message, remedy);
    }
    let held = if needs.holds_weights { needs.weight_bytes } else { 0 };
    if let Some(message) = short("the host has too little memory", held, room.memory_bytes) {
        return refuse(FailureKind::OutOfMemory, message, "add swap, or use a larger instance");
    }
    let scratch = needs.weight_bytes.min(MOST_SCRATCH);
    if let Some(message) =
        short("the cache's disk is too full to compile", scratch, room.disk_bytes)
    {
        return refuse(FailureKind::Missing, message, "free some space, or move XDG_CACHE_HOME");
    }
    Ok(())
}

/// Available memory, within our container's limit, plus free swap.
pub fn free_memory() -> Option<u64> {
    let meminfo = probe::system_file("/proc/meminfo")?;
    let bytes = |name: &str| {
        let value = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        Some(value.trim_end_matches("kB").trim().parse::<u64>().ok()? * 1024)
    };
    let limit = probe::system_file("/sys/fs/cgroup/memory.max").and_then(|max| max.parse().ok());
    Some(bytes("MemAvailable:")?.min(limit.unwrap_or(u64::MAX)) + bytes("SwapFree:").unwrap_or(0))
}

pub fn free_disk(dir: &Path) -> Option<u64> {
    let stats = rustix::fs::statvfs(dir).ok()?;
    stats.f_bavail.checked_mul(stats.f_frsize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::neuron::host::tests::host;
    use crate::device::neuron::sizing::tests::llama;

    fn needs(batch: usize, seq_len: usize) -> Needs {
        let model = llama(8, 32, 32);
        let device_bytes = model.device_bytes(batch, seq_len);
        Needs { cores: 2, device_bytes, weight_bytes: model.weight_bytes, holds_weights: true }
    }

    fn refusal(needs: &Needs, busy: &[usize], room: &Room) -> Option<String> {
        check(needs, &host("inf2.8xlarge", 1, busy, &[]), room).err().map(|f| f.message)
    }

    #[test]
    fn an_8b_model_fits_one_device_until_its_cache_is_too_large() {
        let room = Room { memory_bytes: Some(100 << 30), disk_bytes: Some(10 << 30) };
        assert_eq!(refusal(&needs(32, 2048), &[], &room), None);
        assert!(refusal(&needs(32, 8192), &[], &room).unwrap().contains("2 Neuron cores"));
    }

    #[test]
    fn a_process_on_the_cores_is_named() {
        assert!(refusal(&needs(1, 128), &[0], &Room::default()).unwrap().contains("process 77"));
    }

    #[test]
    fn host_memory_matters_only_to_stacks_that_hold_the_weights() {
        let room = Room { memory_bytes: Some(14 << 30), disk_bytes: None };
        assert!(refusal(&needs(1, 128), &[], &room).unwrap().contains("too little memory"));
        assert_eq!(refusal(&Needs { holds_weights: false, ..needs(1, 128) }, &[], &room), None);
    }

    #[test]
    fn a_full_disk_is_refused() {
        let room = Room { memory_bytes: None, disk_bytes: Some(1 << 30) };
        assert!(refusal(&needs(1, 128), &[], &room).unwrap().contains("too full"));
        assert!(free_disk(&std::env::temp_dir()).is_some());
        assert_eq!(free_disk(Path::new("/no/such/folder")), None);
    }
}
